package parallel_test

import (
	"context"
	"iter"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

// onlyError returns the error of a loop that must yield that and nothing else.
func onlyError[T kloop.Record | []kloop.Record](t *testing.T, seq iter.Seq2[T, error]) error {
	t.Helper()
	var only error
	for _, err := range seq {
		require.NoError(t, only, "the loop went on")
		require.Error(t, err)
		only = err
	}
	return only
}

func TestSecondReaderGetsErrBusyAndDisturbsNothing(t *testing.T) {
	t.Parallel()
	for name, read := range map[string]func(*kit.Env, *kloop.Subscription, *journal) *task{
		"Records": func(e *kit.Env, sub *kloop.Subscription, j *journal) *task { return loop(e, sub, j.handle) },
		"Batches": func(e *kit.Env, sub *kloop.Subscription, j *journal) *task { return batches(e, sub, 2, 0, j.add) },
		"Run": func(e *kit.Env, sub *kloop.Subscription, j *journal) *task {
			return run(e, sub, j.handle, kloop.WithWorkers(2))
		},
	} {
		t.Run(name, func(t *testing.T) {
			kit.Run(t, func(t *testing.T, e *kit.Env) {
				topic, c, seen := filled(e, 1, 2), e.Consumer(), newJournal(e)
				sub := e.Subscribe(c, topic)
				reading := read(e, sub, seen)
				seen.await(2)
				_, polled := sub.Poll(e.Context())
				for _, err := range []error{
					polled, sub.Run(e.Context(), seen.handle),
					onlyError(t, sub.Records(e.Context())), onlyError(t, sub.Batches(e.Context(), 1, 0)),
				} {
					require.ErrorIs(t, err, kloop.ErrBusy)
					require.ErrorContains(t, err, "WithWorkers")
				}
				e.Fill(topic, 2)
				require.Equal(t, span(0, 4), offsetsIn(seen.await(4), 0))
				require.NoError(t, c.Close())
				require.NoError(t, reading.wait())
			})
		})
	}
}

func TestHandlerThatReadsItsOwnSubscriptionGetsErrBusy(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		sub := e.Subscribe(e.Consumer(), filled(e, 1, 1))
		require.ErrorIs(t, sub.Run(e.Context(), func(ctx context.Context, _ kloop.Record) error {
			_, err := sub.Poll(ctx)
			return err
		}, opts...), kloop.ErrBusy)
	})
}

func TestAckNeedsManualMarksAndARecordThatWasRead(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 2), e.Consumer()
		recs := e.Poll(e.Subscribe(c, topic), 2)
		err := c.Ack(recs[len(recs)-1])
		require.ErrorIs(t, err, kloop.ErrAutoMarks)
		require.ErrorContains(t, err, "WithManualMarks")
		require.Less(t, commit(e, c, topic), int64(2))

		require.Error(t, c.Ack(kloop.Record{Topic: topic}))
		require.Error(t, e.Consumer().Ack(recs[0]), "another consumer's record")
		require.NoError(t, c.Ack())
	})
}

func TestBadArgumentsSayWhatToPassAndLeaveTheSubscriptionUsable(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, seen := filled(e, 1, 2), e.Consumer(), newJournal(e)
		sub := e.Subscribe(c, topic, toEnd)
		for want, opt := range map[string]kloop.RunOption{
			"WithWorkers is 0; pass at least 1":             kloop.WithWorkers(0),
			"WithWorkers is -1; pass at least 1":            kloop.WithWorkers(-1),
			"WithMaxInFlight is 0; pass at least 1":         kloop.WithMaxInFlight(0),
			"not OrderByPartition, OrderByKey or":           kloop.WithOrder(3),
			"WithRetry: attempts is 0; pass at least 1":     kloop.WithRetry(0, 0, 0),
			"WithRetry: backoff is -1s; pass at least 0s":   kloop.WithRetry(2, -time.Second, 0),
			"WithRetry: maxBackoff is 1s; pass at least 1m": kloop.WithRetry(2, time.Minute, time.Second),
			"WithOnFailure: the function is nil":            kloop.WithOnFailure(nil),
		} {
			require.ErrorContains(t, sub.Run(e.Context(), seen.handle, opt), want)
		}
		require.ErrorContains(t, sub.Run(e.Context(), nil), "handle is nil")
		require.ErrorContains(t, onlyError(t, sub.Batches(e.Context(), 0, 0)), "size is 0; pass at least 1")
		require.ErrorContains(t, onlyError(t, sub.Batches(e.Context(), -5, 0)), "size is -5; pass at least 1")
		require.ErrorContains(t, onlyError(t, sub.Batches(e.Context(), 1, -time.Second)), "linger is -1s; pass 0")
		_, err := c.Subscribe(e.Context(), []string{"other"}, manual, kloop.WithBufferReuse())
		require.ErrorContains(t, err, "drop one")

		require.NoError(t, sub.Run(e.Context(), seen.handle, kloop.RunOption{},
			kloop.WithWorkers(math.MaxInt), kloop.WithMaxInFlight(math.MaxInt), kloop.WithRetry(math.MaxInt, math.MaxInt64, math.MaxInt64)))
		require.Equal(t, span(0, 2), seen.offsets(0))
	})
}

func TestTopicOfAnotherSubscriptionIsRefusedUntilItIsGivenUp(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		taken, free, c := filled(e, 1, 1), filled(e, 1, 1), e.Consumer()
		sub := e.Subscribe(c, taken)
		require.NoError(t, sub.Stop(e.Context()))
		_, err := c.Subscribe(e.Context(), []string{free, taken})
		require.ErrorContains(t, err, taken)
		require.Regexp(t, "(?i)unsubscribe", err.Error())
		_, err = c.Assign(e.Context(), map[kloop.TopicPartition]kloop.Position{part(free, 0): kloop.AtStart()})
		require.ErrorContains(t, err, "Assign")

		require.NoError(t, sub.Unsubscribe(e.Context()))
		both, err := c.Subscribe(e.Context(), []string{free, taken})
		require.NoError(t, err)
		require.Len(t, e.Poll(both, 2), 2)
	})
}
