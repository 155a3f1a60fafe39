package interop_test

import (
	"fmt"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
)

func TestLiveGroupMovesToTheConsumerProtocolAndBack(t *testing.T) {
	t.Parallel()
	for name, offer := range map[string]kloop.Option{"eager": {}, "cooperative": cooperative} {
		t.Run(name, func(t *testing.T) {
			c := realKafka(t)
			c.NeedVersion("4.0")
			g := flowingGroup(t, c)
			names, members := make([]string, 3), make([]*member, 3)
			start := func(i int, protocol kloop.Protocol) {
				names[i] = fmt.Sprintf("kloop-%v-%d", protocol, i)
				members[i] = g.joinKloop(names[i], kloop.WithProtocol(protocol), offer)
			}
			// restart returns the group's protocol once the new member is reading.
			restart := func(i int, protocol kloop.Protocol) string {
				members[i].leave()
				start(i, protocol)
				described := g.settle(names...)
				require.Equal(t, protocol, members[i].status().Protocol)
				return described.Protocol
			}
			for i := range members {
				start(i, kloop.ProtocolClassic)
			}
			require.Equal(t, "classic", g.settle(names...).Protocol)
			for i := range members {
				require.Equal(t, "consumer", restart(i, kloop.ProtocolConsumer), "the first such member converts the group")
			}
			for i, want := range []string{"consumer", "consumer", "classic"} {
				require.Equal(t, want, restart(i, kloop.ProtocolClassic), "the last such member converts it back")
			}
			g.finish()
		})
	}
}

// sarama's sticky strategy puts user data in its assignments, and the broker
// will not convert such a group.
func TestGroupThatCannotBeConvertedStaysClassic(t *testing.T) {
	c := realKafka(t)
	c.NeedVersion("4.0")
	g := flowingGroup(t, c)
	saramaWith(sarama.NewBalanceStrategySticky)(g, "sarama")()
	g.settle("sarama")

	refusal := func(opts ...kloop.Option) error {
		consumer, sub := g.consumer("kloop-refused", opts...)
		defer consumer.Close()
		_, err := sub.Poll(g.Context())
		t.Log(err)
		return err
	}
	err := refusal(kloop.WithProtocol(kloop.ProtocolConsumer))
	require.ErrorIs(t, err, sarama.ErrGroupIDNotFound)
	require.ErrorContains(t, err, "custom assignor", "the broker's own words")

	err = refusal()
	require.ErrorIs(t, err, sarama.ErrInconsistentGroupProtocol, "it fell back, but does not offer sticky")
	require.ErrorContains(t, err, "cooperative-sticky")

	m := g.joinKloop("kloop", sticky)
	require.Equal(t, "classic", g.settle("sarama", "kloop").Protocol)
	require.Equal(t, kloop.ProtocolClassic, m.status().Protocol)
	g.finish()
}
