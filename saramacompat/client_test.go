package saramacompat_test

import (
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/saramacompat"
	"github.com/kloop/kloop/tests/cluster"
)

// library holds one implementation's constructors. Its types are those of sarama's.
type library struct {
	newGroupFromClient    func(string, sarama.Client) (sarama.ConsumerGroup, error)
	newConsumer           func([]string, *sarama.Config) (sarama.Consumer, error)
	newConsumerFromClient func(sarama.Client) (sarama.Consumer, error)
}

// onBothLibraries runs one program, with one set of expectations, on sarama and on kloop.
func onBothLibraries(t *testing.T, program func(*testing.T, *env, library)) {
	t.Parallel()
	for name, lib := range map[string]library{
		"sarama": {sarama.NewConsumerGroupFromClient, sarama.NewConsumer, sarama.NewConsumerFromClient},
		"kloop":  {saramacompat.NewConsumerGroupFromClient, saramacompat.NewConsumer, saramacompat.NewConsumerFromClient},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			program(t, newEnv(t, cluster.New(t), name, false), lib)
		})
	}
}

func (e *env) client() sarama.Client {
	e.t.Helper()
	client, err := sarama.NewClient(e.Brokers(), e.config)
	require.NoError(e.t, err)
	e.t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestAGroupFromAClientCommitsAndLeavesTheClientOpen(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		topic, client := e.filled(1, 5), e.client()
		g, err := lib.newGroupFromClient(e.groupID, client)
		require.NoError(t, err)
		require.NoError(t, g.Consume(e.Context(), []string{topic}, &handler{each: until(3)}))
		require.NoError(t, g.Close())
		require.Equal(t, offsets{0: 3}, e.Committed(e.groupID, topic))

		end, err := client.GetOffset(topic, 0, sarama.OffsetNewest)
		require.NoError(t, err)
		require.EqualValues(t, 5, end)
	})
}

func TestAGroupNeedsAnOpenClient(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		_, err := lib.newGroupFromClient(e.groupID, nil)
		require.Equal(t, sarama.ConfigurationError("client must not be nil"), err)
		client := e.client()
		require.NoError(t, client.Close())
		_, err = lib.newGroupFromClient(e.groupID, client)
		require.Equal(t, sarama.ErrClosedClient, err)
	})
}

func TestClosingTheClientEndsItsGroupsSession(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		e.config.Metadata.Retry.Max = 1
		topic, client := e.filled(1, 1), e.client()
		g, err := lib.newGroupFromClient(e.groupID, client)
		require.NoError(t, err)
		defer g.Close()
		h := &handler{each: func(session, claim, *message) error { return client.Close() }}
		_ = g.Consume(e.Context(), []string{topic}, h)
		require.NoError(t, e.Context().Err(), "Consume went on")
		require.Equal(t, 1, h.count("cleanup"))
		require.Error(t, g.Consume(e.Context(), []string{topic}, h))
	})
}

func TestAGroupFromAClientTakesOptionsAndRefusesBadOnesAtOnce(t *testing.T) {
	t.Parallel()
	e := newEnv(t, cluster.New(t), "classic", false)
	topic, client := e.filled(1, 1), e.client()
	_, err := saramacompat.NewConsumerGroupFromClientWith(e.groupID, client, kloop.WithLogger(nil))
	require.ErrorContains(t, err, "WithLogger")

	g, err := saramacompat.NewConsumerGroupFromClientWith(e.groupID, client, kloop.WithProtocol(kloop.ProtocolClassic))
	require.NoError(t, err)
	defer g.Close()
	require.NoError(t, g.Consume(e.Context(), []string{topic}, &handler{each: until(0)}))
	require.Equal(t, "classic", e.Group(e.groupID).Protocol)
}
