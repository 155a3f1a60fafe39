package parallel_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

// requireRestIsRead reads on with a new reader, and checks that it gets every
// record of partition 0 that is not in finished, in order.
func requireRestIsRead(e *kit.Env, c *kloop.Consumer, sub *kloop.Subscription, topic string, finished []int64) {
	e.T.Helper()
	rest, end := newJournal(e), e.EndOffsets(topic)[0]
	reading := loop(e, sub, rest.handle)
	awaitPartition(e, c, part(topic, 0), "the rest to be done", func(p kloop.PartitionStatus) bool { return p.Done == end })
	require.NoError(e.T, c.Close())
	require.NoError(e.T, reading.wait())
	require.IsIncreasing(e.T, rest.offsets(0))
	require.Subset(e.T, append(rest.offsets(0), finished...), span(0, end))
	requireAllCommitted(e, topic)
}

func TestHandlerErrorEndsRunAndCommitsNothingAtOrPastIt(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, done := e.Topic(1), e.Consumer(), newJournal(e)
		e.Produce(topic, spread(1, 100, 10)...)
		sub := e.Subscribe(c, topic)
		err := sub.Run(e.Context(), func(ctx context.Context, rec kloop.Record) error {
			if rec.Offset == 25 {
				return errBoom
			}
			return done.handle(ctx, rec)
		}, opts...)
		require.ErrorIs(t, err, errBoom)
		var failure *kloop.PartitionError
		require.ErrorAs(t, err, &failure)
		require.Equal(t, part(topic, 0), failure.TopicPartition)
		require.EqualValues(t, 25, failure.Offset)

		require.Equal(t, done.firstMissing(0), commit(e, c, topic))
		requireRestIsRead(e, c, sub, topic, done.offsets(0))
	})
}

func TestHandlerPanicIsRaisedOnRunsGoroutineAndNeverRetried(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, done := filled(e, 1, 20), e.Consumer(), newJournal(e)
		sub := e.Subscribe(c, topic)
		var tries atomic.Int32
		var raised any
		func() {
			defer func() { raised = recover() }()
			_ = sub.Run(e.Context(), func(ctx context.Context, rec kloop.Record) error {
				if rec.Offset == 5 {
					tries.Add(1)
					panic(errBoom)
				}
				return done.handle(ctx, rec)
			}, append(opts, kloop.WithRetry(3, 0, 0), kloop.WithOnFailure(skip))...)
		}()
		require.Contains(t, fmt.Sprint(raised), "boom")
		require.EqualValues(t, 1, tries.Load())
		require.LessOrEqual(t, commit(e, c, topic), int64(5))
		requireRestIsRead(e, c, sub, topic, done.offsets(0))
	})
}

func TestGoexitInAHandlerEndsRunAndLeavesItsRecord(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, done := filled(e, 1, 20), e.Consumer(), newJournal(e)
		sub := e.Subscribe(c, topic)
		running := spawn(e, func(ctx context.Context) error {
			assert.Error(t, sub.Run(ctx, func(ctx context.Context, rec kloop.Record) error {
				if rec.Offset == 5 {
					runtime.Goexit()
				}
				return done.handle(ctx, rec)
			}, opts...))
			return nil
		})
		require.NoError(t, running.wait())
		require.LessOrEqual(t, commit(e, c, topic), int64(5))
		requireRestIsRead(e, c, sub, topic, done.offsets(0))
	})
}

func TestFailingRunWaitsForRunningHandlersAndStartsNoMore(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(cancel func()) error{
		"error":  func(func()) error { return errBoom },
		"panic":  func(func()) error { panic(errBoom) },
		"cancel": func(cancel func()) error { cancel(); return context.Canceled },
	} {
		t.Run(name, func(t *testing.T) {
			kit.RunFake(t, func(t *testing.T, e *kit.Env) {
				topic, c, s := filled(e, 1, 20), e.Consumer(), newStall(e, everyRecord)
				sub, now := e.Subscribe(c, topic), newSignal(e)
				running := spawn(e, func(ctx context.Context) (err error) {
					ctx, cancel := context.WithCancel(ctx)
					defer cancel()
					defer func() {
						if recover() != nil {
							err = errBoom
						}
					}()
					return sub.Run(ctx, func(ctx context.Context, rec kloop.Record) error {
						if rec.Offset == 2 {
							now.block()
							return fail(cancel)
						}
						defer func() { assert.Equal(t, name == "cancel", ctx.Err() != nil) }()
						return s.handle(ctx, rec)
					}, kloop.WithWorkers(4), unordered)
				})
				s.begun.await(3)
				now.fire()
				running.requireWaiting()
				s.release.fire()
				require.Error(t, running.wait())
				require.Equal(t, []int64{0, 1, 3}, s.begun.sorted(0))
				require.EqualValues(t, 2, commit(e, c, topic), "the handlers that finished count")
				requireRestIsRead(e, c, sub, topic, s.done.offsets(0))
			})
		})
	}
}

func TestNextRunStartsWithTheRecordThatFailed(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, done := e.Topic(2), e.Consumer(), newJournal(e)
		e.Produce(topic, spread(2, 60, 3)...)
		sub := e.Subscribe(c, topic, kloop.WithReadToEnd())
		var count atomic.Int32
		handle := func(ctx context.Context, rec kloop.Record) error {
			if count.Add(1)%11 == 0 {
				return errBoom
			}
			return done.handle(ctx, rec)
		}
		err := errBoom
		for errors.Is(err, errBoom) {
			err = sub.Run(e.Context(), handle, kloop.WithWorkers(4))
		}
		require.NoError(t, err)
		require.Equal(t, span(0, 60), done.offsets(0))
		require.Equal(t, span(0, 60), done.offsets(1))
	})
}

func TestReadErrorEndsRunAfterItsHandlers(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := filled(e, 1, 1), e.Consumer(), newStall(e, everyRecord)
		running := run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(2))
		s.begun.await(1)
		e.Kfake().ControlKey(kmsg.Fetch.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
			e.Kfake().KeepControl()
			resp := kmsg.NewPtrFetchResponse()
			resp.Version = r.GetVersion()
			denied := kmsg.NewFetchResponseTopicPartition()
			denied.ErrorCode = int16(sarama.ErrTopicAuthorizationFailed)
			for _, asked := range r.(*kmsg.FetchRequest).Topics {
				resp.Topics = append(resp.Topics, kmsg.FetchResponseTopic{
					Topic: asked.Topic, TopicID: asked.TopicID, Partitions: []kmsg.FetchResponseTopicPartition{denied},
				})
			}
			if len(resp.Topics) == 0 {
				resp.ErrorCode = int16(sarama.ErrFetchSessionIDNotFound)
			}
			return resp, nil, true
		})
		running.requireWaiting()
		s.release.fire()
		require.ErrorIs(t, running.wait(), sarama.ErrTopicAuthorizationFailed)
		require.EqualValues(t, 1, commit(e, c, topic))
	})
}

func skip(context.Context, kloop.Record, error) error { return nil }

func TestRetryBackoffDoublesUpToItsLimit(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 1), e.Consumer()
		var waits []time.Duration
		var last time.Time
		err := e.Subscribe(c, topic).Run(e.Context(), func(context.Context, kloop.Record) error {
			if !last.IsZero() {
				waits = append(waits, time.Since(last))
			}
			last = time.Now()
			return errBoom
		}, kloop.WithRetry(6, time.Second, 5*time.Second))
		require.ErrorIs(t, err, errBoom)
		require.Equal(t, []time.Duration{time.Second, 2 * time.Second, 4 * time.Second, 5 * time.Second, 5 * time.Second}, waits)
		require.Zero(t, commit(e, c, topic))
	})
}

func TestRetryKeepsItsKeysOrderAndOccupiesNoWorker(t *testing.T) {
	t.Parallel()
	for _, workers := range []int{1, 2} {
		t.Run(fmt.Sprint(workers, " workers"), func(t *testing.T) {
			kit.Run(t, func(t *testing.T, e *kit.Env) {
				topic, c, done := e.Topic(1), e.Consumer(), newJournal(e)
				e.Produce(topic, keyed("abcabcc")...)
				run(e, e.Subscribe(c, topic), func(ctx context.Context, rec kloop.Record) error {
					if rec.Offset < 2 && done.len() < 3 {
						return errBoom
					}
					return done.handle(ctx, rec)
				}, kloop.WithWorkers(workers), byKey, kloop.WithRetry(1000, time.Millisecond, 50*time.Millisecond))
				order := offsetsIn(done.await(7), 0)
				require.Equal(t, []int64{2, 5, 6}, order[:3])
				require.Less(t, slices.Index(order, 0), slices.Index(order, 3))
				require.Less(t, slices.Index(order, 1), slices.Index(order, 4))
				require.NoError(t, c.Close())
				requireAllCommitted(e, topic)
			})
		})
	}
}

func TestRetryLongerThanTheMaxPollIntervalKeepsThePartition(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c, heard := filled(e, 1, 1), e.Consumer(kloop.WithMaxPollInterval(10*time.Second)), new(calls)
		err := e.Subscribe(c, topic, heard.listener()).Run(e.Context(), func(context.Context, kloop.Record) error {
			return errBoom
		}, kloop.WithRetry(3, time.Minute, time.Minute))
		require.ErrorIs(t, err, errBoom)
		require.Empty(t, heard.of("lost"))
	})
}

func TestOnFailureSkipsARecordOrEndsRun(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, tried, decided := filled(e, 1, 3), e.Consumer(), newJournal(e), newJournal(e)
		errGiveUp := errors.New("give up")
		running := run(e, e.Subscribe(c, topic), func(_ context.Context, rec kloop.Record) error {
			tried.add(rec)
			if rec.Offset%2 == 1 {
				return fmt.Errorf("offset %d: %w", rec.Offset, errBoom)
			}
			return nil
		}, append(opts, kloop.WithRetry(2, 0, 0), kloop.WithOnFailure(func(_ context.Context, rec kloop.Record, err error) error {
			assert.EqualError(t, err, fmt.Sprintf("offset %d: boom", rec.Offset))
			decided.add(rec)
			if rec.Offset == 3 {
				return errGiveUp
			}
			return nil
		}))...)
		awaitPartition(e, c, part(topic, 0), "the skip", func(p kloop.PartitionStatus) bool { return p.Done == 3 })
		e.Fill(topic, 1)
		require.ErrorIs(t, running.wait(), errGiveUp)
		require.Equal(t, []int64{0, 1, 1, 2, 3, 3}, tried.sorted(0))
		require.Equal(t, []int64{1, 3}, decided.offsets(0))
		require.EqualValues(t, 3, commit(e, c, topic))
	})
}

func TestCancelledRunSendsNoRecordToOnFailure(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c := filled(e, 1, 1), e.Consumer()
		ctx, cancel := context.WithCancel(e.Context())
		defer cancel()
		err := e.Subscribe(c, topic).Run(ctx, func(ctx context.Context, _ kloop.Record) error {
			cancel()
			<-ctx.Done()
			return ctx.Err()
		}, append(opts, kloop.WithOnFailure(skip))...)
		require.ErrorIs(t, err, context.Canceled)
		require.Zero(t, commit(e, c, topic), "a shutdown is no reason to skip a record")
	})
}

func TestBackoffIsCutShortAndLeavesTheRecordNotDone(t *testing.T) {
	eachEnding(t, func(t *testing.T, e *kit.Env, end ending) {
		topic, c, tried, heard := e.Topic(1), e.Consumer(), newJournal(e), new(calls)
		e.Produce(topic, keyed("abbc")...)
		sub := e.Subscribe(c, topic, heard.listener())
		running := run(e, sub, failAt(tried, 1), kloop.WithWorkers(2), byKey, kloop.WithRetry(2, time.Hour, time.Hour), kloop.WithOnFailure(skip))
		tried.await(3)
		settle()
		require.NoError(t, end(e.Context(), c, sub))
		require.NoError(t, running.wait())
		require.NoError(t, c.Close())
		require.Equal(t, []int64{0, 1, 3}, tried.sorted(0), "the record behind it in its key never starts")
		require.Equal(t, map[int32]int64{0: 1}, e.Committed(e.GroupID, topic))
		require.Len(t, heard.of("revoked"), 1)
	})
}

func failAt(tried *journal, offset int64) handler {
	return func(_ context.Context, rec kloop.Record) error {
		tried.add(rec)
		if rec.Offset == offset {
			return errBoom
		}
		return nil
	}
}

func TestRevocationCutsABackoffShort(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, tried, heard := filled(e, 2, 3), e.Consumer(cooperative), newJournal(e), new(calls)
		running := run(e, e.Subscribe(c, topic, heard.listener()), failAt(tried, 1), kloop.WithRetry(2, time.Hour, time.Hour))
		tried.await(4)
		_, next := join(e, topic, cooperative)
		moved := next.await(2)
		require.Equal(t, []int64{1, 2}, offsetsIn(moved, moved[0].Partition))
		require.Len(t, heard.of("revoked"), 1)
		running.requireWaiting()
		require.Equal(t, 4, tried.len(), "the partition that stays goes on waiting")
	})
}
