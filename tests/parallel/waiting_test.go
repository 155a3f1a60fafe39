package parallel_test

import (
	"context"
	"fmt"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// clocked notes when each record of partition 0 was handled, counted from the first.
type clocked struct {
	mu    sync.Mutex
	first time.Time
	at    map[int64][]time.Duration
}

func (c *clocked) handle(_ context.Context, rec kloop.Record) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.at == nil {
		c.first, c.at = time.Now(), map[int64][]time.Duration{}
	}
	c.at[rec.Offset] = append(c.at[rec.Offset], time.Since(c.first).Round(time.Millisecond))
	return nil
}

func TestNotBeforeHoldsARecordAndItsKeyButNoWorkerAndNotReadiness(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		topic, c, done := e.Topic(1), e.Consumer(kloop.WithMaxPollInterval(10*time.Second)), newJournal(e)
		recs, due := keyed("abab"), time.Now().Add(5*time.Minute).Truncate(time.Second)
		recs[0].Timestamp = due
		e.Produce(topic, recs...)
		run(e, e.Subscribe(c, topic), func(ctx context.Context, rec kloop.Record) error {
			assert.Equal(t, string(rec.Key) == "a", time.Now().Equal(due))
			return done.handle(ctx, rec)
		}, workers, byKey, kloop.WithNotBefore(func(rec kloop.Record) time.Time { return rec.Timestamp }))
		done.await(2)
		time.Sleep(4 * time.Minute)
		got := status(e, c)
		require.True(t, got.Ready, got.Reason)
		require.Zero(t, got.Partitions[0].Blocker.Attempts)
		require.Equal(t, []int64{1, 3, 0, 2}, offsetsIn(done.await(4), 0))
	})
}

func TestExtremeDueTimesMeanNowAndNever(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, done := filled(e, 1, 2), e.Consumer(), newJournal(e)
		times := []time.Time{time.Unix(1<<60, 0), {}}
		run(e, e.Subscribe(c, topic), done.handle, unordered, kloop.WithNotBefore(func(rec kloop.Record) time.Time { return times[rec.Offset] }))
		done.await(1)
		settle()
		require.Equal(t, []int64{1}, done.offsets(0))
	})
}

func TestAPanicInNotBeforeLosesNoRecord(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, done := filled(e, 1, 10), e.Consumer(), newJournal(e)
		sub := e.Subscribe(c, topic)
		require.PanicsWithValue(t, errBoom, func() {
			_ = sub.Run(e.Context(), done.handle, kloop.WithNotBefore(func(rec kloop.Record) time.Time {
				if rec.Offset == 5 {
					panic(errBoom)
				}
				return time.Time{}
			}))
		})
		requireRestIsRead(e, c, sub, topic, done.offsets(0))
	})
}

func TestEachTenantGetsItsOwnRateAndEveryAttemptTakesAToken(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		topic, c, calls := e.Topic(1), e.Consumer(), new(clocked)
		e.Produce(topic, keyed("sssfffnn")...)
		limiters := map[string]*rate.Limiter{"s": rate.NewLimiter(1, 1), "f": rate.NewLimiter(10, 2)}
		require.NoError(t, e.Subscribe(c, topic, toEnd).Run(e.Context(), func(ctx context.Context, rec kloop.Record) error {
			_ = calls.handle(ctx, rec)
			if rec.Offset == 1 && kloop.Attempt(ctx) == 1 {
				return errBoom
			}
			return nil
		}, workers, byKey, kloop.WithRetry(2, 0, 0), kloop.WithLimiter(func(rec kloop.Record) *rate.Limiter { return limiters[string(rec.Key)] })))
		require.Equal(t, map[int64][]time.Duration{
			0: {0}, 1: {time.Second, 2 * time.Second}, 2: {3 * time.Second},
			3: {0}, 4: {0}, 5: {100 * time.Millisecond},
			6: {0}, 7: {0},
		}, calls.at)
	})
}

func TestOneLimiterSetsThePaceOfAllWorkers(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c, calls, limiter := e.Topic(1), e.Consumer(), new(clocked), rate.NewLimiter(100, 1)
		e.Produce(topic, spread(1, 1001, 300)...)
		require.NoError(t, e.Subscribe(c, topic, toEnd).Run(e.Context(), func(ctx context.Context, rec kloop.Record) error {
			defer time.Sleep(time.Second)
			return calls.handle(ctx, rec)
		}, kloop.WithWorkers(200), byKey, kloop.WithLimiter(func(kloop.Record) *rate.Limiter { return limiter })))
		require.Equal(t, []time.Duration{10 * time.Second}, calls.at[1000])
	})
}

// heldAfterFirst are ways to make every record but offset 0 wait for an hour.
func heldAfterFirst() map[string]kloop.RunOption {
	limiter := rate.NewLimiter(rate.Every(time.Hour), 1)
	return map[string]kloop.RunOption{
		"delay": kloop.WithNotBefore(func(rec kloop.Record) time.Time { return time.Now().Add(time.Duration(rec.Offset) * time.Hour) }),
		"limit": kloop.WithLimiter(func(kloop.Record) *rate.Limiter { return limiter }),
	}
}

func TestAWaitEndsAtOnceWithTheStreamAndLeavesItsRecordNotDone(t *testing.T) {
	t.Parallel()
	for name := range heldAfterFirst() {
		t.Run(name, func(t *testing.T) {
			eachEnding(t, func(t *testing.T, e *kit.Env, end ending) {
				topic, c, done := filled(e, 1, 5), e.Consumer(), newJournal(e)
				sub := e.Subscribe(c, topic)
				running := run(e, sub, done.handle, kloop.WithWorkers(2), unordered, heldAfterFirst()[name])
				done.await(1)
				began := time.Now()
				require.NoError(t, end(e.Context(), c, sub))
				require.NoError(t, running.wait())
				require.Less(t, time.Since(began), 10*time.Second, "that is short of any deadline")
				require.NoError(t, c.Close())
				require.Equal(t, []int64{0}, done.offsets(0))
				require.Equal(t, map[int32]int64{0: 1}, e.Committed(e.GroupID, topic))
			})
		})
	}
}

func TestAWaitHoldsUpNeitherARevocationNorADrain(t *testing.T) {
	t.Parallel()
	for name := range heldAfterFirst() {
		t.Run(name, func(t *testing.T) {
			eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
				topic, c, done := filled(e, 2, 5), e.Consumer(cooperative), newJournal(e)
				sub := e.Subscribe(c, topic, onRevoked(func(ctx context.Context, _ []kloop.TopicPartition) error { return c.Drain(ctx) }))
				running := run(e, sub, done.handle, workers, heldAfterFirst()[name])
				done.await(1)
				began := time.Now()
				_, next := join(e, topic, cooperative)
				next.await(4)
				require.Less(t, time.Since(began), 30*time.Second)
				running.requireWaiting()
			})
		})
	}
}

func TestRetryAfterReplacesTheBackoffAndPermanentEndsTheAttempts(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c, calls := filled(e, 1, 3), e.Consumer(), new(clocked)
		errs := []error{
			fmt.Errorf("wrapped: %w", kloop.RetryAfter(errBoom, time.Minute)),
			kloop.RetryAfter(fmt.Errorf("wrapped: %w", kloop.Permanent(errBoom)), time.Minute),
			kloop.Permanent(kloop.RetryAfter(nil, time.Minute)),
		}
		var attempts, lastAttempts []int
		require.NoError(t, e.Subscribe(c, topic, toEnd).Run(e.Context(), func(ctx context.Context, rec kloop.Record) error {
			_ = calls.handle(ctx, rec)
			attempts = append(attempts, kloop.Attempt(ctx))
			return errs[rec.Offset]
		}, kloop.WithRetry(3, time.Second, time.Second), kloop.WithOnFailure(func(ctx context.Context, _ kloop.Record, err error) error {
			assert.ErrorIs(t, err, errBoom)
			assert.EqualError(t, err, "wrapped: boom")
			lastAttempts = append(lastAttempts, kloop.Attempt(ctx))
			return nil
		})))
		require.Equal(t, []time.Duration{0, time.Minute, 2 * time.Minute}, calls.at[0])
		require.Equal(t, []int{1, 2, 3, 1, 1}, attempts)
		require.Equal(t, []int{3, 1}, lastAttempts)
		require.Zero(t, kloop.Attempt(e.Context()))
	})
}

func TestHandlerTimeoutEndsEachAttemptButNotOnFailure(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		topic, c, calls, decided := filled(e, 1, 1), e.Consumer(), new(clocked), newJournal(e)
		require.NoError(t, e.Subscribe(c, topic, toEnd).Run(e.Context(), func(ctx context.Context, rec kloop.Record) error {
			_ = calls.handle(ctx, rec)
			<-ctx.Done()
			return ctx.Err()
		}, workers, kloop.WithHandlerTimeout(3*time.Second), kloop.WithRetry(2, time.Second, time.Second),
			kloop.WithOnFailure(func(ctx context.Context, rec kloop.Record, err error) error {
				assert.ErrorIs(t, err, context.DeadlineExceeded)
				decided.add(rec)
				return ctx.Err()
			})))
		require.Equal(t, []time.Duration{0, 4 * time.Second}, calls.at[0])
		require.Equal(t, 1, decided.len())
	})
}

func TestDeadLetterKeepsTheRecordAndSaysWhereItCameFrom(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, dead, c := e.Topic(1), e.Topic(1), e.Consumer()
		e.Produce(topic, cluster.Record{Value: []byte{}}, cluster.Record{Key: []byte("k"), Headers: []cluster.Header{
			{Key: "trace", Value: []byte("7")}, {Key: "__dlq.errors.offset", Value: []byte("earlier")}, {Key: "trace"},
		}})
		require.NoError(t, e.Subscribe(c, topic, toEnd, kloop.WithBufferReuse()).Run(e.Context(), func(_ context.Context, rec kloop.Record) error {
			if rec.Offset == 0 {
				return fmt.Errorf("x%s", strings.Repeat("é", 1<<20))
			}
			return errBoom
		}, kloop.WithRetry(2, 0, 0), kloop.WithOnFailure(kloop.DeadLetter(clusterSender{e}, dead))))
		require.EqualValues(t, 2, commit(e, c, topic))

		letters := e.Poll(e.Subscribe(c, dead), 2)
		require.Nil(t, letters[0].Key)
		require.Equal(t, []byte{}, letters[0].Value)
		require.Equal(t, "x"+strings.Repeat("é", 2047), string(letters[0].Headers[5].Value))
		require.Equal(t, "k", string(letters[1].Key))
		require.Nil(t, letters[1].Value)
		require.Equal(t, []kloop.Header{
			{Key: "trace", Value: []byte("7")},
			{Key: "trace"},
			{Key: "__dlq.errors.topic", Value: []byte(topic)},
			{Key: "__dlq.errors.partition", Value: []byte("0")},
			{Key: "__dlq.errors.offset", Value: []byte("1")},
			{Key: "__dlq.errors.group", Value: []byte(e.GroupID)},
			{Key: "__dlq.errors.delivery.count", Value: []byte("2")},
			{Key: "__dlq.errors.message", Value: []byte("boom")},
		}, letters[1].Headers)
	})
}

func TestADeadLetterThatCannotBeWrittenLeavesItsRecordNotDone(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 3), e.Consumer()
		err := e.Subscribe(c, topic).Run(e.Context(), failAt(newJournal(e), 1), kloop.WithOnFailure(kloop.DeadLetter(brokenSender{}, "dead")))
		require.ErrorIs(t, err, sarama.ErrOutOfBrokers)
		require.EqualValues(t, 1, commit(e, c, topic))
	})
}

// clusterSender stands in for sarama's SyncProducer, which cannot run in virtual time.
type clusterSender struct{ e *kit.Env }

func (s clusterSender) SendMessage(msg *sarama.ProducerMessage) (int32, int64, error) {
	var rec cluster.Record
	rec.Key, _ = msg.Key.(sarama.ByteEncoder)
	rec.Value, _ = msg.Value.(sarama.ByteEncoder)
	for _, h := range msg.Headers {
		rec.Headers = append(rec.Headers, cluster.Header{Key: string(h.Key), Value: h.Value})
	}
	return 0, s.e.Produce(msg.Topic, rec)[0], nil
}

type brokenSender struct{}

func (brokenSender) SendMessage(*sarama.ProducerMessage) (int32, int64, error) {
	return 0, 0, sarama.ErrOutOfBrokers
}

func TestBadRunArgumentsAreRefusedByNameBeforeAnyRecordIsRead(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, seen := filled(e, 1, 1), e.Consumer(), newJournal(e)
		sub, batch := e.Subscribe(c, topic, toEnd), func(_ context.Context, recs []kloop.Record) error {
			seen.add(recs...)
			return nil
		}
		for name, opt := range map[string]kloop.RunOption{
			"WithNotBefore": kloop.WithNotBefore(nil), "WithLimiter": kloop.WithLimiter(nil), "WithHandlerTimeout": kloop.WithHandlerTimeout(0),
			"DeadLetter: the Sender":  kloop.WithOnFailure(kloop.DeadLetter(nil, "dead")),
			`DeadLetter: topic "a b"`: kloop.WithOnFailure(kloop.DeadLetter(brokenSender{}, "a b")),
		} {
			require.ErrorContains(t, sub.Run(e.Context(), seen.handle, opt), name)
			require.ErrorContains(t, sub.RunBatches(e.Context(), 1, 0, batch, opt), name)
		}
		for name, opt := range map[string]kloop.RunOption{
			"WithOrder": byKey, "WithMaxInFlight": kloop.WithMaxInFlight(1), "WithNotBefore": heldAfterFirst()["delay"], "WithLimiter": heldAfterFirst()["limit"],
		} {
			require.ErrorContains(t, sub.RunBatches(e.Context(), 1, 0, batch, opt), name+" does not apply to RunBatches")
		}
		require.ErrorContains(t, sub.RunBatches(e.Context(), 0, 0, batch), "size")
		require.ErrorContains(t, sub.RunBatches(e.Context(), 1, -1, batch), "linger")
		require.ErrorContains(t, sub.RunBatches(e.Context(), 1, 0, nil), "handle")
		require.Zero(t, seen.len())
		require.NoError(t, sub.RunBatches(e.Context(), math.MaxInt, math.MaxInt64, batch, kloop.WithWorkers(math.MaxInt)))
		require.Equal(t, part(topic, 0), seen.await(1)[0].TopicPartition())
	})
}
