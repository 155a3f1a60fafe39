package group_test

import (
	"errors"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

var (
	auto            = kloop.WithProtocol(kloop.ProtocolAuto)
	isConsumerGroup = is[*kmsg.ConsumerGroupHeartbeatRequest]
)

func TestAutoPicksTheNewestProtocolThatTheBrokerHas(t *testing.T) {
	runClassic(t, func(t *testing.T, e *kit.Env) {
		want := kloop.ProtocolClassic
		if e.AtLeast("4.0") {
			want = kloop.ProtocolConsumer
		}
		m := join(e, filled(e, 1, 5), setup{opts: with(auto)})
		m.breakAt(3)
		require.Equal(t, want, m.status().Protocol)
		require.Equal(t, want.String(), e.Group(e.GroupID).Protocol)
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 3})
		require.Empty(t, m.logs.all())
	})
}

func TestOnAnOldBrokerAutoIsClassicAndConsumerNamesTheVersion(t *testing.T) {
	runClassicFake(t, func(t *testing.T, e *kit.Env) {
		topic := filled(e, 1, 5)
		err := firstError(e, e.Consumer(kloop.WithProtocol(kloop.ProtocolConsumer)), topic)
		require.ErrorIs(t, err, sarama.ErrUnsupportedVersion)
		require.ErrorContains(t, err, "4.0")

		m := join(e, topic, setup{opts: with(auto)})
		m.breakAt(3)
		require.Equal(t, kloop.ProtocolClassic, m.status().Protocol)
	}, cluster.Version("3.9"))
}

// A broker gives the first when KIP-848 is off, and the second for a classic
// group that it cannot convert, as when assignments carry user data.
var noConsumerGroups = byName(kerr.UnsupportedVersion, kerr.GroupIDNotFound)

func TestAutoJoinsAGroupThatRefusesTheNewProtocolAsClassic(t *testing.T) {
	each(t, runConsumerFake, noConsumerGroups, func(t *testing.T, e *kit.Env, code *kerr.Error) {
		refused := refuse(e, isConsumerGroup, code, forever)
		sticky := kloop.WithStrategies(sarama.NewBalanceStrategySticky())
		_, m := pair(e, setup{opts: with(sticky, kloop.WithProtocol(kloop.ProtocolClassic))}, setup{opts: with(sticky, auto)})
		e.Fill(m.topic, 2)
		require.NoError(t, m.Commit(e.Context(), m.awaitRecords(2)...))
		require.Equal(t, kloop.ProtocolClassic, m.status().Protocol)
		require.Empty(t, m.errs.all())
		require.NoError(t, m.Close())
		require.EqualValues(t, 1, refused.hits.Load())
	})
}

func TestConsumerFailsWithTheBrokersMessageWhereAutoWouldFallBack(t *testing.T) {
	each(t, runConsumerFake, noConsumerGroups, func(t *testing.T, e *kit.Env, code *kerr.Error) {
		refuse(e, isConsumerGroup, code, forever)
		m := newMember(e, setup{})
		err := firstError(e, m.Consumer, filled(e, 1, 1))
		require.ErrorIs(t, err, asSarama(code))
		require.ErrorContains(t, err, brokerMessage)
		require.Zero(t, m.sent(is[*kmsg.JoinGroupRequest]))
	})
}

func TestAutoDoesNotFallBackOnceItHasJoined(t *testing.T) {
	runConsumerFake(t, func(t *testing.T, e *kit.Env) {
		m, _ := steady(e, auto)
		refuse(e, isHeartbeat, kerr.GroupIDNotFound, 1)
		m.awaitCall(assigned, 2)
		require.Equal(t, kloop.ProtocolConsumer, m.status().Protocol)
	})
}

func TestCloseDuringTheFallbackJoinsNoGroup(t *testing.T) {
	runConsumerFake(t, func(t *testing.T, e *kit.Env) {
		refuse(e, isConsumerGroup, kerr.UnsupportedVersion, forever)
		link := e.Link()
		joining := link.HoldReply(kmsg.ConsumerGroupHeartbeat)
		m := join(e, e.Topic(1), setup{link: link, opts: with(auto)})
		joining.Wait()
		closed := start(e, m.Close)
		settle(e)
		joining.Release()
		require.NoError(t, closed.wait())
		require.Empty(t, e.Group(e.GroupID).Members)
	})
}

func TestTheServerAssignorIsTheOneAskedFor(t *testing.T) {
	type choice struct {
		opt  kloop.Option
		want string
	}
	choices := map[string]choice{
		"range":          {kloop.WithServerAssignor("range"), "range"},
		"uniform":        {kloop.WithServerAssignor("uniform"), "uniform"},
		"range strategy": {kloop.WithStrategies(sarama.NewBalanceStrategyRange()), "range"},
	}
	each(t, runConsumer, choices, func(t *testing.T, e *kit.Env, c choice) {
		m := join(e, e.Topic(2), setup{opts: with(auto, c.opt)})
		m.awaitAssignment(2)
		require.Equal(t, c.want, e.Group(e.GroupID).Assignor)
	})
}

func TestAnUnknownServerAssignorIsTerminal(t *testing.T) {
	runConsumer(t, func(t *testing.T, e *kit.Env) {
		err := firstError(e, e.Consumer(auto, kloop.WithServerAssignor("no-such")), filled(e, 1, 1))
		require.ErrorIs(t, err, asSarama(kerr.UnsupportedAssignor))
	})
}

func TestARebalanceIsCooperativeOnlyIfEveryStrategyIs(t *testing.T) {
	type offer struct {
		opts     []kloop.Option
		assignor string
		revokes  int
	}
	strategy := func(s sarama.BalanceStrategy) []kloop.Option { return with(kloop.WithStrategies(s)) }
	offers := map[string]offer{
		"default":     {nil, "cooperative-sticky", 4},
		"range":       {strategy(sarama.NewBalanceStrategyRange()), "range", 4},
		"round robin": {strategy(sarama.NewBalanceStrategyRoundRobin()), "roundrobin", 4},
		"sticky":      {strategy(sarama.NewBalanceStrategySticky()), "sticky", 4},
		"cooperative": {with(cooperative()), "cooperative-sticky", 2},
	}
	each(t, runClassic, offers, func(t *testing.T, e *kit.Env, o offer) {
		a := join(e, filled(e, 4, 2), setup{opts: o.opts})
		a.read(nil)
		a.awaitDone(8)
		b := join(e, a.topic, setup{opts: o.opts})
		b.read(nil)
		all := append(b.awaitOwned(2), a.awaitOwned(2)...)

		require.ElementsMatch(t, []kloop.TopicPartition{a.tp(0), a.tp(1), a.tp(2), a.tp(3)}, all)
		require.Len(t, a.of(revoked)[0].tps, o.revokes)
		require.Equal(t, o.assignor, e.AwaitStable(e.GroupID, 2).Assignor)
		e.Fill(a.topic, 1)
		require.Equal(t, []int64{2, 2}, offsetsOf(b.awaitRecords(2)))
		require.Equal(t, []int64{2, 2}, offsetsOf(a.awaitRecords(10)[8:]))
	})
}

func TestMembersWithNoStrategyInCommonAreToldSo(t *testing.T) {
	runClassic(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 1), setup{opts: with(kloop.WithStrategies(sarama.NewBalanceStrategyRange()))})
		m.awaitAssignment(1)
		err := firstError(e, e.Consumer(kloop.WithStrategies(sarama.NewBalanceStrategyRoundRobin())), m.topic)
		require.ErrorIs(t, err, sarama.ErrInconsistentGroupProtocol)
		require.ErrorContains(t, err, "roundrobin")
	})
}

// oddOnly is a user's strategy. It hands out the odd partitions alone.
type oddOnly struct{ before func() error }

func (oddOnly) Name() string { return "odd-only" }

func (s oddOnly) Plan(members map[string]sarama.ConsumerGroupMemberMetadata, topics map[string][]int32) (sarama.BalanceStrategyPlan, error) {
	if s.before != nil {
		if err := s.before(); err != nil {
			return nil, err
		}
	}
	plan := sarama.BalanceStrategyPlan{}
	for id := range members {
		for topic, partitions := range topics {
			for _, p := range partitions {
				if p%2 == 1 {
					plan.Add(id, topic, p)
				}
			}
		}
		break
	}
	return plan, nil
}

func (oddOnly) AssignmentData(string, map[string][]int32, int32) ([]byte, error) { return nil, nil }

func TestAUsersStrategyMeansClassicAndDecidesTheAssignment(t *testing.T) {
	runClassic(t, func(t *testing.T, e *kit.Env) {
		m := join(e, e.Topic(4), setup{opts: with(auto, kloop.WithStrategies(oddOnly{}))})
		m.read(nil)
		require.Equal(t, []kloop.TopicPartition{m.tp(1), m.tp(3)}, m.awaitOwned(2))
		require.Equal(t, "odd-only", e.Group(e.GroupID).Assignor)
		require.Zero(t, m.sent(isConsumerGroup))
	})
}

func TestAStrategyThatFailsOrPanicsReachesTheReader(t *testing.T) {
	fails := map[string]func() error{
		"error": func() error { return errors.New("no plan today") },
		"panic": func() error { panic("no plan today") },
	}
	each(t, runClassic, fails, func(t *testing.T, e *kit.Env, fail func() error) {
		c := e.Consumer(kloop.WithStrategies(oddOnly{fail}))
		require.ErrorContains(t, firstError(e, c, e.Topic(2)), "no plan today")
		require.NoError(t, c.Close())
		require.Empty(t, e.Group(e.GroupID).Members)
	})
}

func TestAStrategyThatBlocksDoesNotBlockTheConsumer(t *testing.T) {
	runClassic(t, func(t *testing.T, e *kit.Env) {
		planning := newBarrier(e)
		m := join(e, e.Topic(2), setup{opts: with(kloop.WithStrategies(oddOnly{func() error { planning.hold(); return nil }}))})
		planning.await()
		require.NotEqual(t, kloop.StateStable, m.status().State)

		closed := start(e, m.Close)
		e.AwaitStable(e.GroupID, 0)
		planning.open()
		require.NoError(t, closed.wait())
	})
}
