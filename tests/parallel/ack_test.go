package parallel_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// handOff reads topic with manual marks on another goroutine, and marks nothing.
func handOff(e *kit.Env, c *kloop.Consumer, topic string, opts ...kloop.SubscribeOption) *journal {
	e.T.Helper()
	held := newJournal(e)
	loop(e, e.Subscribe(c, topic, append(opts, manual)...), held.handle)
	return held
}

func TestCommitStopsAtTheFirstRecordThatIsNotAcked(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 8), e.Consumer()
		recs := e.Poll(e.Subscribe(c, topic, manual), 8)
		for _, step := range []struct{ ack, want int64 }{
			{3, 0}, {1, 0}, {0, 2}, {7, 2}, {3, 2}, {2, 4}, {0, 4}, {5, 4}, {6, 4}, {4, 8}, {4, 8},
		} {
			require.NoError(t, c.Ack(recs[step.ack]))
			require.Equal(t, step.want, commit(e, c, topic), "after the ack of %d", step.ack)
		}
	})
}

func TestMarkCoversTheHolesThatAcksLeft(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 8), e.Consumer()
		recs := e.Poll(e.Subscribe(c, topic, manual), 8)
		require.NoError(t, c.Ack(recs[1], recs[4], recs[5], recs[7]))
		require.NoError(t, c.Mark(recs[3]))
		require.EqualValues(t, 6, commit(e, c, topic))
		require.NoError(t, c.Ack(recs[0], recs[2]))
		require.EqualValues(t, 6, commit(e, c, topic))
		require.NoError(t, c.Ack(recs[6].Clone()))
		require.EqualValues(t, 8, commit(e, c, topic))
	})
}

// ackEachLast acks all records but one, for each in turn and in a new group. The
// commit must pass the record before that one and not that one, and then reach
// the end of the log.
func ackEachLast(e *kit.Env, topic string, want []int64, opts ...kloop.Option) {
	e.T.Helper()
	for last := range want {
		e.GroupID = e.Name("group")
		c := e.Consumer(opts...)
		recs := handOff(e, c, topic).await(len(want))
		require.Equal(e.T, want, offsetsIn(recs, 0))
		for i, rec := range slices.Backward(recs) {
			if i != last {
				require.NoError(e.T, c.Ack(rec))
			}
		}
		settle()
		got := commit(e, c, topic)
		require.LessOrEqual(e.T, got, want[last])
		if last > 0 {
			require.Greater(e.T, got, want[last-1])
		}
		require.NoError(e.T, c.Ack(recs[last]))
		end := e.EndOffsets(topic)[0]
		awaitPartition(e, c, part(topic, 0), "no lag", func(p kloop.PartitionStatus) bool { return p.Done == end && p.Lag == 0 && p.InFlight == 0 })
		require.NoError(e.T, c.Close())
		requireAllCommitted(e, topic)
	}
}

// transactions writes records 0, 5 and 6, aborted records 2, 3 and 8, and markers.
func transactions(e *kit.Env) string {
	topic := e.Topic(1)
	p := e.Producer(cluster.Transactional(e.Name("txn")))
	for _, txn := range []struct {
		keys string
		end  func()
	}{{"a", p.Commit}, {"xx", p.Abort}, {"bc", p.Commit}, {"x", p.Abort}} {
		p.Begin()
		p.Produce(topic, keyed(txn.keys)...)
		txn.end()
	}
	return topic
}

// compacted writes a log in which only 1, 4, 6, 8 and 9 are left.
func compacted(e *kit.Env) string {
	topic := e.Topic(1, "cleanup.policy=compact")
	for _, keys := range []string{"xax", "x", "bx", "xy", "y"} {
		e.Produce(topic, keyed(keys)...)
	}
	e.Produce(topic, keyed("z")...) // kfake leaves the last batch alone
	e.Kfake().Compact()
	return topic
}

func TestAcksPassMarkersAndAbortedRecords(t *testing.T) {
	kit.Run(t, func(_ *testing.T, e *kit.Env) {
		ackEachLast(e, transactions(e), []int64{0, 5, 6}, kloop.WithReadCommitted())
	})
}

func TestAcksPassCompactionGaps(t *testing.T) {
	kit.RunFake(t, func(_ *testing.T, e *kit.Env) { ackEachLast(e, compacted(e), []int64{1, 4, 6, 8, 9}) })
}

func TestRunCommitsPastMarkersAndAbortedRecords(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, seen := transactions(e), e.Consumer(kloop.WithReadCommitted()), newJournal(e)
		running := run(e, e.Subscribe(c, topic), seen.handle, opts...)
		awaitPartition(e, c, part(topic, 0), "the last marker", func(p kloop.PartitionStatus) bool { return p.Done == 10 })
		require.NoError(t, c.Close())
		require.NoError(t, running.wait())
		require.Equal(t, []int64{0, 5, 6}, seen.sorted(0))
		requireAllCommitted(e, topic)
	})
}

func TestAcksFromBeforeASeekCountForNothing(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 6), e.Consumer()
		sub := e.Subscribe(c, topic, manual)
		old := e.Poll(sub, 6)
		require.NoError(t, c.Ack(old[0], old[2], old[3]))
		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(1)))
		require.ErrorIs(t, c.Ack(old[1]), kloop.ErrSeeked)
		require.EqualValues(t, 1, commit(e, c, topic))

		again := e.Poll(sub, 5)
		require.ErrorIs(t, c.Ack(old[2], again[0]), kloop.ErrSeeked)
		require.EqualValues(t, 2, commit(e, c, topic), "the live ack counts, and the old acks behind it do not")
	})
}

func TestNextOwnerStartsAtTheFirstRecordThatIsNotAcked(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 6), e.Consumer()
		sub := e.Subscribe(c, topic, manual)
		recs := e.Poll(sub, 6)
		require.NoError(t, c.Ack(recs[0], recs[1], recs[3], recs[5]))
		require.NoError(t, sub.Unsubscribe(e.Context()))

		again := e.Poll(e.Subscribe(c, topic, manual), 4)
		require.Equal(t, span(2, 6), offsetsIn(again, 0))
		require.False(t, c.Owns(recs[2]))
		require.ErrorIs(t, c.Ack(recs[2]), kloop.ErrNotAssigned)
		require.EqualValues(t, 2, commit(e, c, topic))
	})
}

func TestDrainWaitsForWhatItsPartitionsHaveDelivered(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 2, 3), e.Consumer()
		held := handOff(e, c, topic)
		recs := held.await(6)
		slices.SortStableFunc(recs, func(a, b kloop.Record) int { return int(a.Partition - b.Partition) })
		one := spawn(e, func(ctx context.Context) error { return c.Drain(ctx, part(topic, 0)) })
		all := spawn(e, func(ctx context.Context) error { return c.Drain(ctx) })

		require.NoError(t, c.Ack(recs[2], recs[0]))
		one.requireWaiting()
		require.NoError(t, c.Ack(recs[1]))
		require.NoError(t, one.wait())
		all.requireWaiting()
		require.NoError(t, c.Mark(recs[5]))
		require.NoError(t, all.wait())
		require.NoError(t, c.Drain(e.Context()))
	})
}

func TestDrainDoesNotWaitForLaterRecords(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 3), e.Consumer()
		held := handOff(e, c, topic)
		recs := held.await(3)
		drain := spawn(e, func(ctx context.Context) error { return c.Drain(ctx) })
		drain.requireWaiting()
		e.Fill(topic, 3)
		held.await(6)
		require.NoError(t, c.Ack(recs...))
		require.NoError(t, drain.wait())
	})
}

func TestDrainEndsWithItsContextOrItsLease(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 3), e.Consumer()
		sub := e.Subscribe(c, topic, manual)
		e.Poll(sub, 3)
		ctx, cancel := context.WithTimeout(e.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, c.Drain(ctx), context.DeadlineExceeded)
		require.ErrorIs(t, c.Drain(e.Context(), part(topic, 1)), kloop.ErrNotAssigned)

		drain := spawn(e, func(ctx context.Context) error { return c.Drain(ctx) })
		drain.requireWaiting()
		require.NoError(t, sub.Unsubscribe(e.Context()))
		require.ErrorIs(t, drain.wait(), kloop.ErrNotAssigned)
	})
}

func TestDrainInOnRevokedHandsOverWithNoRepeat(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, draining := filled(e, 2, 20), e.Consumer(), newSignal(e)
		held := handOff(e, c, topic, onRevoked(func(ctx context.Context, tps []kloop.TopicPartition) error {
			if draining.fired() {
				return nil
			}
			draining.fire()
			assert.NoError(t, c.Drain(ctx, tps...))
			return nil
		}))
		recs := held.await(40)
		_, next := join(e, topic)
		draining.await("OnRevoked")
		settle()
		for _, rec := range slices.Backward(recs) {
			require.NoError(t, c.Ack(rec))
		}
		awaitOwned(e, c, 1)
		e.Fill(topic, 1)
		require.EqualValues(t, 20, next.await(1)[0].Offset)
		require.EqualValues(t, 20, held.await(41)[40].Offset)
	})
}

func TestDrainThatCannotFinishDoesNotHoldCloseUp(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 3), e.Consumer(kloop.WithCloseTimeout(10*time.Second))
		recs := e.Poll(e.Subscribe(c, topic, manual, onRevoked(func(ctx context.Context, tps []kloop.TopicPartition) error {
			return c.Drain(ctx, tps...)
		})), 3)
		require.NoError(t, c.Ack(recs[0], recs[2]))
		began := time.Now()
		require.Error(t, c.Close())
		require.LessOrEqual(t, time.Since(began), 10*time.Second)
		require.Equal(t, map[int32]int64{0: 1}, e.Committed(e.GroupID, topic))
		require.Empty(t, e.Group(e.GroupID).Members)
	})
}

func TestDrainOfAPausedPartitionWaitsOnlyForHandlersThatHaveBegun(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, s := e.Topic(1), e.Consumer(), newStall(e, everyRecord)
		e.Produce(topic, spread(1, 50, 3)...)
		run(e, e.Subscribe(c, topic), s.handle, opts...)
		s.begun.await(1)
		settle()
		require.NoError(t, c.Pause(e.Context(), part(topic, 0)))
		drain := spawn(e, func(ctx context.Context) error { return c.Drain(ctx) })
		drain.requireWaiting()
		s.release.fire()
		require.NoError(t, drain.wait())
		require.EqualValues(t, s.begun.len(), commit(e, c, topic))

		require.NoError(t, c.Resume(e.Context(), part(topic, 0)))
		s.done.await(50)
		require.Equal(t, span(0, 50), s.done.sorted(0))
	})
}

func TestDrainOfEverythingInOnRevokedDoesNotWaitForRunItself(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		topic, c, drained := filled(e, 4, 200), e.Consumer(cooperative), newSignal(e)
		sub := e.Subscribe(c, topic, onRevoked(func(ctx context.Context, _ []kloop.TopicPartition) error {
			defer drained.fire()
			assert.NoError(t, c.Drain(ctx))
			return nil
		}))
		seen := newJournal(e)
		run(e, sub, func(ctx context.Context, rec kloop.Record) error {
			time.Sleep(100 * time.Millisecond)
			return seen.handle(ctx, rec)
		}, workers)
		// Whichever partitions stay, the reader is in one of them at some join.
		seen.await(1)
		for range 3 {
			other := e.Consumer(cooperative)
			e.Subscribe(other, topic)
			awaitOwned(e, other, 2)
			require.NoError(t, other.Close())
			time.Sleep(20 * time.Second)
		}
		require.True(t, drained.fired())
	})
}

func TestDrainInOnRevokedDoesNotWaitForARetryThatOnlyItsCallerCanMake(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c, tried := filled(e, 2, 3), e.Consumer(cooperative), newJournal(e)
		sub := e.Subscribe(c, topic, onRevoked(func(ctx context.Context, _ []kloop.TopicPartition) error { return c.Drain(ctx) }))
		running := run(e, sub, failAt(tried, 1), kloop.WithRetry(2, time.Hour, time.Hour))
		tried.await(4)
		began := time.Now()
		_, next := join(e, topic, cooperative)
		next.await(2)
		require.Less(t, time.Since(began), 30*time.Second)
		running.requireWaiting()
		require.Equal(t, 4, tried.len(), "the partition that stays goes on waiting")
		require.EqualValues(t, 2, awaitOwned(e, c, 1).Partitions[0].InFlight)
	})
}

func TestDrainInAHandlerIsAnErrorAndNotADeadlock(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		c := e.Consumer()
		err := e.Subscribe(c, filled(e, 1, 1)).Run(e.Context(), func(ctx context.Context, _ kloop.Record) error { return c.Drain(ctx) }, opts...)
		require.ErrorContains(t, err, "call it in OnRevoked")
	})
}
