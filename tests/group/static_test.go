package group_test

import (
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

func static(e *kit.Env, id string, opts ...kloop.Option) setup {
	e.NeedVersion("2.4")
	return setup{opts: append(opts, kloop.WithInstanceID(id))}
}

// pair returns two members that read one partition each.
func pair(e *kit.Env, first, second setup) (a, b *member) {
	a = join(e, e.Topic(2), first)
	a.read(nil)
	a.awaitOwned(2)
	b = join(e, a.topic, second)
	b.read(nil)
	b.awaitOwned(1)
	a.awaitOwned(1)
	e.AwaitStable(e.GroupID, 2)
	return a, b
}

func TestARestartOfAStaticMemberMovesNoPartition(t *testing.T) {
	each(t, kit.Run, map[string]string{"first": "a", "second": "b"}, func(t *testing.T, e *kit.Env, id string) {
		restarts, stays := pair(e, static(e, "a"), static(e, "b"))
		if id == "b" {
			restarts, stays = stays, restarts
		}
		e.Fill(stays.topic, 3)
		restarts.awaitDone(3)
		owned, calls := restarts.owns(), stays.kinds()

		require.NoError(t, restarts.Close())
		require.Empty(t, restarts.owns())
		e.Fill(stays.topic, 2)
		stays.awaitHeartbeats(3)
		again := join(e, stays.topic, static(e, id))
		again.read(nil)
		require.Equal(t, span(3, 5), offsetsOf(again.awaitRecords(2)))
		require.Equal(t, owned, again.owns())
		stays.awaitHeartbeats(3)
		require.Equal(t, calls, stays.kinds())
	})
}

func TestPartitionsMadeWhileTheStaticLeaderWasDownAreRead(t *testing.T) {
	each(t, only(kloop.ProtocolClassic, cluster.Run), strategies(), func(t *testing.T, e *kit.Env, strategy kloop.Option) {
		leader, follower := pair(e, static(e, "a", strategy), static(e, "b", strategy))
		require.NoError(t, leader.Close())
		e.AddPartitions(follower.topic, 2)

		again := join(e, follower.topic, static(e, "a", strategy))
		again.read(nil)
		again.awaitOwned(2)
		follower.awaitOwned(2)
	})
}

func TestATopicThatAStaticFollowerAddsAtARestartIsRead(t *testing.T) {
	each(t, only(kloop.ProtocolClassic, cluster.Run), strategies(), func(t *testing.T, e *kit.Env, strategy kloop.Option) {
		leader, follower := pair(e, static(e, "a", strategy), static(e, "b", strategy))
		require.NoError(t, follower.Close())

		added := filled(e, 1, 1)
		sub, err := e.Consumer(static(e, "b", strategy).opts...).Subscribe(e.Context(), []string{leader.topic, added})
		require.NoError(t, err)
		require.Equal(t, added, e.Poll(sub, 1)[0].Topic)
	})
}

func strategies() map[string]kloop.Option {
	return map[string]kloop.Option{"cooperative": cooperative(), "eager": kloop.WithStrategies(sarama.NewBalanceStrategyRange())}
}

func TestCloseOptionsDecideWhetherThePartitionsMoveAtOnce(t *testing.T) {
	type closing struct {
		static bool
		opts   []kloop.CloseOption
		leaves bool
	}
	closings := map[string]closing{
		"dynamic":               {false, nil, true},
		"dynamic LeaveGroup":    {false, []kloop.CloseOption{kloop.LeaveGroup()}, true},
		"dynamic RemainInGroup": {false, []kloop.CloseOption{kloop.RemainInGroup()}, false},
		"static":                {true, nil, false},
		"static LeaveGroup":     {true, []kloop.CloseOption{kloop.LeaveGroup()}, true},
		"static RemainInGroup":  {true, []kloop.CloseOption{kloop.RemainInGroup()}, false},
	}
	each(t, kit.Run, closings, func(t *testing.T, e *kit.Env, c closing) {
		var s setup
		if c.static {
			s = static(e, "a")
		}
		m, other := pair(e, s, setup{})
		e.Fill(m.topic, 3)
		m.awaitDone(3)
		owned := m.owns()[0]

		require.NoError(t, m.CloseContext(e.Context(), c.opts...))
		require.EqualValues(t, 3, m.stored()[owned.Partition])
		if c.leaves {
			require.Len(t, e.Group(e.GroupID).Members, 1)
			other.awaitOwned(2)
			return
		}
		other.awaitHeartbeats(3)
		require.Len(t, e.Group(e.GroupID).Members, 2)
		require.Equal(t, []kind{assigned}, other.kinds())
	})
}

func TestTheFirstCloseChoosesTheOptions(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{})
		require.NoError(t, m.loop(e.Context(), func(kloop.Record) {
			require.NoError(t, m.CloseContext(e.Context(), kloop.RemainInGroup()))
			require.NoError(t, m.CloseContext(e.Context(), kloop.LeaveGroup()))
		}))
		require.Len(t, e.Group(e.GroupID).Members, 1)
	})
}

func TestAStaticMemberThatUnsubscribesLeavesForGood(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), static(e, "a"))
		m.breakAt(2)
		require.NoError(t, m.sub.Unsubscribe(e.Context()))
		m.requireLeft(offsets{0: 2})
	})
}

func TestAStaticMemberWhoseSessionLapsedCommitsNothingAndJoinsAgain(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		s := static(e, "a", session(e, 5*time.Second), noTimedCommit())
		s.manual = true
		m := join(e, filled(e, 1, 5), s)
		m.read(nil)
		recs := m.awaitRecords(5)
		require.NoError(t, m.Mark(recs[1]))

		m.link.Refuse()
		e.AwaitStable(e.GroupID, 0)
		m.link.Heal()
		require.ErrorIs(t, m.Commit(e.Context(), recs[3]), kloop.ErrNotAssigned)
		require.Equal(t, span(0, 5), offsetsOf(m.awaitRecords(10)[5:]))
		require.NotContains(t, m.commitsOf(0), int64(2))
		require.NotContains(t, m.commitsOf(0), int64(4))
		require.Equal(t, []kind{assigned, lost, assigned}, m.kinds())
		require.Empty(t, m.errs.all())
	})
}

func TestOfTwoMembersWithOneInstanceIDOneFailsForGood(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		older := join(e, e.Topic(1), static(e, "twin"))
		olderRead := older.read(nil)
		older.awaitOwned(1)
		// Under KIP-848 the newcomer tries for as long as a session lasts.
		newer := join(e, older.topic, static(e, "twin", kloop.WithSessionTimeout(4*time.Second)))
		newerRead := newer.read(nil)

		winner, loser, failed, code := older, newer, newerRead, kerr.UnreleasedInstanceID
		if e.Classic() {
			winner, loser, failed, code = newer, older, olderRead, kerr.FencedInstanceID
		}
		require.ErrorIs(t, failed.wait(), asSarama(code))
		require.Equal(t, kloop.StateFailed, loser.status().State)
		require.NoError(t, loser.CloseContext(e.Context(), kloop.LeaveGroup()))

		winner.awaitHeartbeats(3)
		e.Fill(winner.topic, 2)
		require.NoError(t, winner.Commit(e.Context(), winner.awaitRecords(2)...))
		require.Equal(t, []kind{assigned}, winner.kinds())
	})
}

func TestAMemberWhoseJoinReplyIsLostJoinsAgain(t *testing.T) {
	each(t, kit.Run, map[string]bool{"static": true, "dynamic": false}, func(t *testing.T, e *kit.Env, isStatic bool) {
		e.NeedVersion("2.2")
		var s setup
		if isStatic {
			s = static(e, "a")
		}
		s.link = e.Link()
		dropped := s.link.DropReply(keyFor(e, kmsg.JoinGroup), isJoin)
		began := time.Now()
		m := join(e, filled(e, 2, 1), s)
		e.Poll(m.sub, 2)
		dropped.Wait()
		require.Less(t, time.Since(began), promptly)
		require.Len(t, e.Group(e.GroupID).Members, 1)
	})
}

func TestAStaticMemberThatMeetsItsOwnEntryLeavesAndJoinsAgain(t *testing.T) {
	runConsumerFake(t, func(t *testing.T, e *kit.Env) {
		s := static(e, "a")
		s.link = e.Link()
		m := newMember(e, s)
		s.link.DropReply(kmsg.ConsumerGroupHeartbeat, isJoin)
		refused := refuse(e, func(req kmsg.Request) bool { return isJoin(req) && m.sent(isJoin) > 1 && m.sent(isLeave) == 0 },
			kerr.UnreleasedInstanceID, forever)

		began := time.Now()
		e.Poll(m.also(filled(e, 2, 1), s).sub, 2)
		require.Less(t, time.Since(began), promptly)
		require.InDelta(t, 2, refused.hits.Load(), 1)
	})
}
