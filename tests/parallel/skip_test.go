package parallel_test

import (
	"context"
	"encoding/json"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func awaitBlocker(e *kit.Env, c *kloop.Consumer, tp kloop.TopicPartition, offset int64, failed bool) kloop.PartitionStatus {
	e.T.Helper()
	return awaitPartition(e, c, tp, "the blocker", func(p kloop.PartitionStatus) bool {
		return p.Blocker != nil && p.Blocker.Offset == offset && (p.Blocker.Err != nil) == failed
	})
}

func awaitDone(e *kit.Env, c *kloop.Consumer, tp kloop.TopicPartition, done int64) kloop.PartitionStatus {
	e.T.Helper()
	return awaitPartition(e, c, tp, "the records to be done", func(p kloop.PartitionStatus) bool { return p.Done == done })
}

func TestBlockerNamesARecordInBackoffAndSkipGetsPastItWithNoRepeat(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		logger, logged := logTo()
		topic, c, tried, began := e.Topic(1), e.Consumer(logger), newJournal(e), time.Now()
		recs, tp := keyed("abcbd"), part(topic, 0)
		recs[1].Timestamp = began.Add(-time.Minute).Truncate(time.Second)
		e.Produce(topic, recs...)
		run(e, e.Subscribe(c, topic), failAt(tried, 1), append(opts, kloop.WithRetry(2, time.Hour, time.Hour))...)
		blocker := awaitBlocker(e, c, tp, 1, true).Blocker
		require.Equal(t, "b", string(blocker.Key))
		require.WithinDuration(t, recs[1].Timestamp, blocker.Timestamp, 0)
		require.WithinRange(t, blocker.Since, began, time.Now())
		require.Equal(t, 1, blocker.Attempts)
		require.ErrorIs(t, blocker.Err, errBoom)
		text, err := json.Marshal(blocker)
		require.NoError(t, err)
		require.Contains(t, string(text), `"Err":"boom"`)

		require.NoError(t, c.Skip(e.Context(), tp, 1))
		require.Nil(t, awaitDone(e, c, tp, 5).Blocker)
		require.Equal(t, span(0, 5), tried.sorted(0))
		require.Error(t, c.Skip(e.Context(), tp, 1), "it is done")
		require.NoError(t, c.Close())
		require.Len(t, logged("skipped"), 1)
	})
}

func TestSkipEndsOneHandlersContextAndFreesItsKeyOnceItHasReturned(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, cancelled := e.Topic(1), e.Consumer(), newSignal(e)
		s, tp := newStall(e, func(rec kloop.Record) bool { return rec.Offset < 2 }), part(topic, 0)
		e.Produce(topic, keyed("abaa")...)
		run(e, e.Subscribe(c, topic), func(ctx context.Context, rec kloop.Record) error {
			if rec.Offset == 0 {
				context.AfterFunc(ctx, cancelled.fire)
			}
			_ = s.handle(ctx, rec)
			assert.Equal(t, rec.Offset == 0, ctx.Err() != nil)
			return ctx.Err()
		}, kloop.WithWorkers(3), byKey, kloop.WithOnFailure(func(context.Context, kloop.Record, error) error { return errBoom }))
		s.begun.await(2)
		require.Equal(t, 1, awaitBlocker(e, c, tp, 0, false).Blocker.Attempts)
		require.NoError(t, c.Skip(e.Context(), tp, 0))
		cancelled.await("the context to end")
		require.EqualValues(t, 1, commit(e, c, topic))
		require.Error(t, c.Skip(e.Context(), tp, 0), "it is done")
		settle()
		require.Equal(t, 2, s.begun.len())

		s.release.fire()
		awaitDone(e, c, tp, 4)
		require.Equal(t, span(0, 4), s.begun.sorted(0))
	})
}

// After 300 quick records a worker holds many at once.
func TestSkipTellsApartTheRecordsThatOneWorkerHolds(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		topic, c, done := filled(e, 1, 400), e.Consumer(), newJournal(e)
		tp := part(topic, 0)
		require.NoError(t, e.Subscribe(c, topic, toEnd).Run(e.Context(), func(ctx context.Context, rec kloop.Record) error {
			if rec.Offset == 300 {
				assert.EqualValues(t, 300, status(e, c).Partitions[0].Blocker.Offset)
				assert.Error(t, c.Skip(ctx, tp, 299))
				assert.NoError(t, c.Skip(ctx, tp, 302))
				assert.NoError(t, ctx.Err())
				assert.NoError(t, c.Skip(ctx, tp, 300))
			}
			if ctx.Err() != nil {
				return errBoom
			}
			return done.handle(ctx, rec)
		}, workers))
		require.Equal(t, slices.Concat(span(0, 300), []int64{301}, span(303, 400)), done.offsets(0))
		require.EqualValues(t, 400, commit(e, c, topic))
	})
}

func TestSkipTakesOneRecordOutOfABatch(t *testing.T) {
	t.Parallel()
	for _, where := range []string{"in backoff", "in the handler"} {
		t.Run(where, func(t *testing.T) {
			kit.Run(t, func(t *testing.T, e *kit.Env) {
				topic, c, done, failed := filled(e, 1, 5), e.Consumer(), newJournal(e), newSignal(e)
				tp := part(topic, 0)
				runBatches(e, e.Subscribe(c, topic), 5, time.Hour, func(ctx context.Context, recs []kloop.Record) error {
					err := failingOn(done, errBoom, 2)(ctx, recs)
					failed.fire()
					if err != nil && where == "in the handler" {
						<-ctx.Done()
					}
					return err
				}, kloop.WithRetry(2, time.Hour, time.Hour))
				failed.await("the batch")
				awaitBlocker(e, c, tp, 0, where == "in backoff")
				require.NoError(t, c.Skip(e.Context(), tp, 2))
				awaitDone(e, c, tp, 5)
				require.Equal(t, []int64{0, 1, 3, 4}, done.offsets(0))
			})
		})
	}
}

func TestSkipRefusesWhatRunDoesNotHold(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := filled(e, 1, 3), e.Consumer(), newStall(e, at(0, 1))
		sub, tp := e.Subscribe(c, topic), part(topic, 0)
		for rec, err := range sub.Records(e.Context()) {
			require.NoError(t, err)
			require.ErrorContains(t, c.Skip(e.Context(), tp, rec.Offset), "under Run or RunBatches")
			require.Nil(t, status(e, c).Partitions[0].Blocker)
			break
		}
		run(e, sub, s.handle)
		s.begun.await(2)
		for _, offset := range []int64{-1, 0, 3} {
			require.ErrorContains(t, c.Skip(e.Context(), tp, offset), "no record with this offset")
		}
		require.ErrorIs(t, c.Skip(e.Context(), part(topic, 1), 1), kloop.ErrNotAssigned)
		require.EqualValues(t, 1, commit(e, c, topic))
		s.release.fire()
		require.NoError(t, c.Close())
		require.ErrorIs(t, c.Skip(e.Context(), tp, 1), kloop.ErrClosed)
	})
}
