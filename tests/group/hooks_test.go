package group_test

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func TestNothingIsLoggedAtInfoLevelWhileAllIsWell(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		a, b := pair(e, setup{}, setup{})
		e.Fill(a.topic, 5)
		require.NoError(t, a.Commit(e.Context(), a.awaitRecords(5)...))
		require.NoError(t, b.sub.Unsubscribe(e.Context()))
		a.awaitOwned(2)
		require.NoError(t, a.Pause(e.Context(), a.tp(0)))
		require.NoError(t, a.Seek(e.Context(), a.tp(0), kloop.AtStart()))
		require.NoError(t, a.Resume(e.Context(), a.tp(0)))
		a.awaitRecords(10)
		require.NoError(t, a.Close())
		require.NoError(t, b.Close())
		require.Empty(t, a.logs.all())
		require.Empty(t, b.logs.all())
	})
}

func TestALossIsLoggedAsAWarning(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m, _ := steady(e)
		m.evict()
		m.awaitCall(lost, 1)
		require.NoError(t, m.Close())
		require.NotEmpty(t, m.logs.all())
		require.Contains(t, m.logs.all()[0], "level=WARN")
	})
}

type tally struct{ records, bytes int }

func TestOnRecordsCountsWhatTheReaderTook(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		// Hooks run one at a time, and Close waits for them, so these need no lock.
		first, second := map[kloop.TopicPartition]tally{}, map[kloop.TopicPartition]tally{}
		count := func(into map[kloop.TopicPartition]tally) kloop.Option {
			return kloop.WithHooks(kloop.Hooks{OnRecords: func(tp kloop.TopicPartition, records, bytes int) {
				into[tp] = tally{into[tp].records + records, into[tp].bytes + bytes}
			}})
		}
		m := join(e, filled(e, 2, 7), setup{opts: with(count(first), count(second))})
		m.read(nil)
		m.awaitDone(14)
		require.NoError(t, m.Close())

		want := map[kloop.TopicPartition]tally{m.tp(0): {7, 7 * len("0@0")}, m.tp(1): {7, 7 * len("1@0")}}
		require.Equal(t, want, first)
		require.Equal(t, want, second)
	})
}

func TestOnCommitFollowsEachRequestWithItsTimeAndError(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		var took list[time.Duration]
		var errs list[error]
		m, _ := steady(e, kloop.WithHooks(kloop.Hooks{OnCommit: func(d time.Duration, err error) { took.add(d); errs.add(err) }}))
		failPartitions(e, kmsg.OffsetCommit, kerr.CoordinatorLoadInProgress, 1)
		held := m.link.HoldReply(kmsg.OffsetCommit)
		time.AfterFunc(300*time.Millisecond, held.Release)
		require.NoError(t, m.Commit(e.Context(), m.records.all()...))
		require.NoError(t, m.Close())

		require.Equal(t, []time.Duration{300 * time.Millisecond, 0}, took.all())
		require.ErrorIs(t, errs.all()[0], asSarama(kerr.CoordinatorLoadInProgress))
		require.NoError(t, errs.all()[1])
	})
}

func TestOnRebalanceCountsThePartitionsThatMoved(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		var changes list[kloop.Rebalance]
		hooks := kloop.WithHooks(kloop.Hooks{OnRebalance: changes.add})
		m := join(e, e.Topic(4), setup{opts: with(hooks, cooperative()), on: kloop.Listener{
			OnRevoked: func(context.Context, []kloop.TopicPartition) error { time.Sleep(time.Second); return nil },
		}})
		m.read(nil)
		e.Await("the first change", func() bool { return changes.len() == 1 })
		require.Equal(t, kloop.Rebalance{Assigned: 4}, changes.all()[0])

		next := join(e, m.topic, setup{opts: with(cooperative())})
		next.awaitAssignment(2)
		require.Equal(t, []kloop.Rebalance{{Revoked: 2, Took: time.Second}}, changes.all()[1:])

		m.evict()
		m.awaitCall(assigned, 2)
		m.awaitOwned(2)
		m.awaitHeartbeats(2)
		var sum kloop.Rebalance
		for _, c := range changes.all()[2:] {
			sum.Assigned, sum.Revoked, sum.Lost = sum.Assigned+c.Assigned, sum.Revoked+c.Revoked, sum.Lost+c.Lost
		}
		require.Equal(t, kloop.Rebalance{Assigned: 2, Lost: 2}, sum)
	})
}

func TestOnRefusedMarkCountsTheDeadRecords(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		refused := map[kloop.TopicPartition]int{}
		m, _ := steady(e, kloop.WithHooks(kloop.Hooks{OnRefusedMark: func(tp kloop.TopicPartition, n int) { refused[tp] += n }}))
		old := m.records.all()
		require.NoError(t, m.Mark(old[0]))
		m.evict()
		live := m.awaitRecords(10)[5]

		require.Error(t, m.Mark(old[0], old[1], live, old[2]))
		require.Error(t, m.Ack(old[3]))
		require.Error(t, m.Commit(e.Context(), old[4]))
		require.NoError(t, m.Close())
		require.Equal(t, map[kloop.TopicPartition]int{m.tp(0): 5}, refused)
	})
}

func TestOnGapFollowsAJump(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic := filled(e, 1, 10)
		e.SetCommitted(e.GroupID, topic, offsets{0: 2})
		e.DeleteRecords(topic, 0, 6)
		var gaps list[kloop.Gap]
		m := join(e, topic, setup{opts: with(kloop.WithHooks(kloop.Hooks{OnGap: gaps.add}))})
		m.breakAt(6)
		require.NoError(t, m.Close())
		require.Equal(t, []kloop.Gap{{TopicPartition: m.tp(0), From: 2, To: 6, Cause: kloop.ErrRetention}}, gaps.all())
	})
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

func TestABlockedHookOrLoggerStallsNothing(t *testing.T) {
	blockers := map[string]func(*barrier) kloop.Option{
		"hook": func(b *barrier) kloop.Option {
			return kloop.WithHooks(kloop.Hooks{OnRebalance: func(kloop.Rebalance) { b.hold() }, OnCommit: func(time.Duration, error) {}})
		},
		"logger": func(b *barrier) kloop.Option {
			blocked := writerFunc(func(p []byte) (int, error) { b.hold(); return len(p), nil })
			return kloop.WithLogger(slog.New(slog.NewTextHandler(blocked, &slog.HandlerOptions{Level: slog.LevelDebug})))
		},
	}
	each(t, kit.Run, blockers, func(t *testing.T, e *kit.Env, blocker func(*barrier) kloop.Option) {
		blocked := newBarrier(e)
		defer blocked.open()
		refusals := kloop.WithHooks(kloop.Hooks{OnRefusedMark: func(kloop.TopicPartition, int) {}})
		m, _ := steady(e, blocker(blocked), refusals)
		m.evict()
		blocked.await()
		recs := m.awaitRecords(10)
		for range 5000 { // more calls than may wait
			require.Error(t, m.Mark(recs[0]))
		}
		require.NoError(t, m.Commit(e.Context(), recs[8]))
		require.NoError(t, m.Mark(recs[9]))

		began := time.Now()
		require.NoError(t, m.Close())
		require.Less(t, time.Since(began), promptly)
		m.requireLeft(offsets{0: 5})
	})
}

func TestAHookMayCallTheConsumer(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		made := make(chan *member, 1)
		var results list[error]
		m := join(e, filled(e, 1, 5), setup{opts: with(noTimedCommit(), kloop.WithHooks(kloop.Hooks{
			OnRefusedMark: func(kloop.TopicPartition, int) {
				m := <-made
				_, err := m.Status(e.Context())
				results.add(err)
				results.add(m.Close())
			},
		}))})
		made <- m
		rec := m.breakAt(3)
		require.NoError(t, m.Seek(e.Context(), m.tp(0), kloop.AtStart()))
		require.ErrorIs(t, m.Mark(rec), kloop.ErrSeeked)

		began := time.Now()
		e.Await("the hook to return", func() bool { return results.len() == 2 })
		require.Less(t, time.Since(began), promptly)
		require.Equal(t, []error{nil, nil}, results.all())
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 3})
	})
}

func TestAPanicInAHookDoesNotEndTheConsumer(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m, _ := steady(e, kloop.WithHooks(kloop.Hooks{OnRebalance: func(kloop.Rebalance) { panic("in the hook") }}))
		m.requireUndisturbed()
		require.NoError(t, m.Close())
		require.Contains(t, m.logs.all()[0], "in the hook")
	})
}
