package parallel_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

type batchHandler = func(context.Context, []kloop.Record) error

func runBatches(e *kit.Env, sub *kloop.Subscription, size int, linger time.Duration, handle batchHandler, opts ...kloop.RunOption) *task {
	return spawn(e, func(ctx context.Context) error { return sub.RunBatches(ctx, size, linger, handle, opts...) })
}

func (j *journal) handleBatch(_ context.Context, recs []kloop.Record) error {
	j.add(recs...)
	return nil
}

// failingOn fails every batch that has one of the offsets, and notes the others.
func failingOn(done *journal, err error, bad ...int64) batchHandler {
	return func(ctx context.Context, recs []kloop.Record) error {
		if slices.ContainsFunc(recs, func(rec kloop.Record) bool { return slices.Contains(bad, rec.Offset) }) {
			return err
		}
		return done.handleBatch(ctx, recs)
	}
}

func TestRunBatchesHandlesPartitionsInParallelAndEachInOrder(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, done := filled(e, 3, 3100), e.Consumer(), newJournal(e)
		var together sync.WaitGroup
		together.Add(3)
		require.NoError(t, e.Subscribe(c, topic, toEnd, kloop.WithBufferReuse()).RunBatches(e.Context(), 1500, time.Hour, func(_ context.Context, recs []kloop.Record) error {
			first := recs[0].Offset
			if first == 0 {
				together.Done()
				together.Wait()
			}
			assert.Equal(t, span(first, min(first+1500, 3100)), offsetsIn(recs, recs[0].Partition))
			for _, rec := range recs {
				done.add(rec.Clone())
			}
			clear(recs) // the slice is the handler's own
			return nil
		}, kloop.WithWorkers(3)))
		for p := range int32(3) {
			require.Equal(t, span(0, 3100), done.offsets(p))
		}
		require.NoError(t, c.Close())
		requireAllCommitted(e, topic)
	})
}

func TestRunBatchesLingersFromTheFirstRecord(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		topic, c, done := e.Topic(1), e.Consumer(kloop.WithMaxPollInterval(10*time.Second)), newJournal(e)
		runBatches(e, e.Subscribe(c, topic), 10, time.Minute, done.handleBatch, workers)
		time.Sleep(5 * time.Minute)
		e.Fill(topic, 2)
		time.Sleep(55 * time.Second)
		e.Fill(topic, 2)
		require.Zero(t, done.len())
		time.Sleep(6 * time.Second)
		require.Equal(t, span(0, 4), done.offsets(0))
	})
}

func TestABacklogComesInFullBatchesWhateverTheLinger(t *testing.T) {
	t.Parallel()
	for _, linger := range []time.Duration{0, 10 * time.Millisecond} {
		t.Run(linger.String(), func(t *testing.T) {
			eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
				topic, c := filled(e, 3, 1600), e.Consumer()
				var sizes [3][]int
				require.NoError(t, e.Subscribe(c, topic, toEnd).RunBatches(e.Context(), 500, linger, func(_ context.Context, recs []kloop.Record) error {
					sizes[recs[0].Partition] = append(sizes[recs[0].Partition], len(recs))
					time.Sleep(50 * time.Millisecond)
					return nil
				}, workers))
				for _, got := range sizes {
					require.Equal(t, []int{500, 500, 500, 100}, got)
				}
			})
		})
	}
}

func TestALingeringBatchIsHandledAndCommittedAtTheEnd(t *testing.T) {
	eachEnding(t, func(t *testing.T, e *kit.Env, end ending) {
		topic, c, done := filled(e, 1, 3), e.Consumer(), newJournal(e)
		sub := e.Subscribe(c, topic)
		running := runBatches(e, sub, 10, time.Hour, done.handleBatch, kloop.WithWorkers(2))
		awaitPartition(e, c, part(topic, 0), "the batch", func(p kloop.PartitionStatus) bool { return p.InFlight == 3 && p.Blocker != nil })
		require.NoError(t, end(e.Context(), c, sub))
		require.NoError(t, running.wait())
		require.NoError(t, c.Close())
		require.Equal(t, span(0, 3), done.offsets(0))
		requireAllCommitted(e, topic)
	})
}

func TestAFailedBatchIsSplitUntilOnlyTheBadRecordsReachOnFailure(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, done, decided := filled(e, 1, 100), e.Consumer(), newJournal(e), newJournal(e)
		handle := failingOn(done, errBoom, 0, 37, 38, 99)
		require.NoError(t, e.Subscribe(c, topic, toEnd).RunBatches(e.Context(), 64, time.Hour, func(ctx context.Context, recs []kloop.Record) error {
			if kloop.Attempt(ctx) == 1 {
				return context.DeadlineExceeded // a passing failure must condemn no record
			}
			return handle(ctx, recs)
		}, kloop.WithRetry(2, time.Millisecond, time.Millisecond), kloop.WithOnFailure(func(ctx context.Context, rec kloop.Record, err error) error {
			assert.ErrorIs(t, err, errBoom)
			decided.add(rec)
			return done.handle(ctx, rec)
		})))
		require.Equal(t, []int64{0, 37, 38, 99}, decided.offsets(0))
		require.Equal(t, span(0, 100), done.offsets(0))
		require.EqualValues(t, 100, commit(e, c, topic))
	})
}

func TestAFailedBatchEndsRunBatchesAndGoesToTheNextReader(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, done := filled(e, 1, 30), e.Consumer(), newJournal(e)
		sub := e.Subscribe(c, topic)
		var failure *kloop.PartitionError
		require.ErrorAs(t, sub.RunBatches(e.Context(), 10, time.Hour, failingOn(done, kloop.Permanent(errBoom), 15), kloop.WithRetry(9, time.Hour, time.Hour)), &failure)
		require.ErrorIs(t, failure, errBoom)
		require.EqualValues(t, 10, failure.Offset)
		require.EqualValues(t, 10, commit(e, c, topic))
		requireRestIsRead(e, c, sub, topic, done.offsets(0))
	})
}

func TestRunBatchesFillsItsBatchesFromABacklog(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		for _, linger := range []time.Duration{0, time.Millisecond} {
			var sizes []int
			sub := e.Subscribe(e.Consumer(), filled(e, 2, 3000), toEnd)
			require.NoError(t, sub.RunBatches(e.Context(), 500, linger, func(_ context.Context, recs []kloop.Record) error {
				sizes = append(sizes, len(recs))
				time.Sleep(5 * time.Millisecond)
				return nil
			}))
			require.Equal(t, slices.Repeat([]int{500}, 12), sizes, "linger %v", linger)
			require.NoError(t, sub.Unsubscribe(e.Context()))
		}
	})
}
