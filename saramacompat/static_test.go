package saramacompat_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/saramacompat"
	"github.com/kloop/kloop/tests/cluster"
)

func TestAStaticMemberThatCrashedIsReplacedAtOnce(t *testing.T) {
	t.Parallel()
	cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
		c.NeedVersion("2.8")
		e := newEnv(t, c, "default", false)
		e.config.Consumer.Group.InstanceId = "pod-0"
		topic, link, crashed, restarted := e.filled(1, 3), e.Link(), &handler{}, &handler{}
		e.start(crashed, topic, kloop.WithDialer(link.Dial))
		e.awaitCommitted(topic, offsets{0: 3})
		link.BlackHole()
		defer link.Heal()

		e.Fill(topic, 1)
		began := time.Now()
		e.start(restarted, topic)
		e.awaitRead(restarted, 0, 1)
		require.Less(t, time.Since(began), 20*time.Second, "the broker's KIP-848 session is 45 s")
		require.Equal(t, "classic", e.Group(e.groupID).Protocol)
	})
}

func TestAStaticMemberUsesKIP848WhenAskedTo(t *testing.T) {
	t.Parallel()
	cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
		c.NeedVersion("4.0")
		groupID, cfg := c.Name("group"), c.SaramaConfig()
		cfg.Consumer.Group.InstanceId = "pod-0"
		g, err := saramacompat.NewConsumerGroupWith(c.Brokers(), groupID, cfg, kloop.WithProtocol(kloop.ProtocolAuto))
		require.NoError(t, err)
		defer g.Close()
		ctx, cancel := context.WithCancel(c.Context())
		defer cancel()
		require.NoError(t, g.Consume(ctx, []string{c.Topic(1)}, &handler{setup: func(session) error {
			cancel()
			return nil
		}}))
		require.Equal(t, "consumer", c.Group(groupID).Protocol)
	})
}
