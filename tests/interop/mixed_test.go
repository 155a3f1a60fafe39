package interop_test

import (
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kloop/kloop"
)

var (
	classic     = kloop.WithProtocol(kloop.ProtocolClassic)
	cooperative = kloop.WithStrategies(sarama.NewBalanceStrategyCooperativeSticky())
	roundRobin  = kloop.WithStrategies(sarama.NewBalanceStrategyRoundRobin())
	sticky      = kloop.WithStrategies(sarama.NewBalanceStrategySticky())
)

func TestSharesAClassicGroupAsFollowerAndAsLeader(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		peer     peer
		offer    kloop.Option // the zero Option leaves kloop's default strategies
		assignor string
	}{
		"java range":                 {javaClassic("RangeAssignor"), kloop.Option{}, "range"},
		"java cooperative":           {javaClassic("CooperativeStickyAssignor"), cooperative, "cooperative-sticky"},
		"java cooperative, we eager": {javaClassic("CooperativeStickyAssignor"), kloop.Option{}, "cooperative-sticky"},
		"java round-robin":           {javaClassic("RoundRobinAssignor"), roundRobin, "roundrobin"},
		"java sticky":                {javaClassic("StickyAssignor"), sticky, "sticky"},
		"franz-go default":           {franz(), kloop.Option{}, "cooperative-sticky"},
		"franz-go cooperative":       {franz(), cooperative, "cooperative-sticky"},
		"franz-go range":             {franz(kgo.Balancers(kgo.RangeBalancer())), kloop.Option{}, "range"},
		"sarama default":             {saramaWith(sarama.NewBalanceStrategyRange), kloop.Option{}, "range"},
		"sarama sticky":              {saramaWith(sarama.NewBalanceStrategySticky), sticky, "sticky"},
		"sarama cooperative":         {saramaWith(sarama.NewBalanceStrategyCooperativeSticky), cooperative, "cooperative-sticky"},
	} {
		t.Run(name, func(t *testing.T) {
			g := flowingGroup(t, realKafka(t))
			takeTurns(g, tc.peer, []kloop.Option{classic, tc.offer}, func(status kloop.Status, oldest bool) {
				require.Equal(t, kloop.ProtocolClassic, status.Protocol)
				require.Equal(t, tc.assignor, status.Assignor)
				require.Equal(t, oldest, status.Leader, "the oldest member leads")
			})
		})
	}
}

func TestSharesAGroupUnderTheConsumerProtocol(t *testing.T) {
	t.Parallel()
	for name, other := range map[string]peer{
		"java":             java("group.protocol=consumer"),
		"franz-go":         franz(kgo.ServerSideBalancer()),
		"classic java":     javaClassic("RangeAssignor"),
		"classic franz-go": franz(),
		"classic sarama":   saramaWith(sarama.NewBalanceStrategyRange),
	} {
		t.Run(name, func(t *testing.T) {
			c := realKafka(t)
			c.NeedVersion("4.0")
			g := flowingGroup(t, c)
			takeTurns(g, other, nil, func(status kloop.Status, _ bool) {
				require.Equal(t, kloop.ProtocolConsumer, status.Protocol)
				require.Equal(t, "consumer", g.Group(g.id).Protocol)
			})
		})
	}
}

// takeTurns has kloop join a peer's group and then the peer join kloop's, with
// records flowing. It calls check each time that both are reading.
func takeTurns(g *group, other peer, opts []kloop.Option, check func(status kloop.Status, oldest bool)) {
	join := other(g, "peer")
	leave := join()
	g.settle("peer")
	m := g.joinKloop("kloop", opts...)
	g.settle("peer", "kloop")
	check(m.status(), false)

	leave()
	g.settle("kloop")
	leave = join()
	g.settle("peer", "kloop")
	check(m.status(), true)

	m.leave()
	g.settle("peer")
	g.finish()
	leave()
}
