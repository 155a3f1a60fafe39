package parallel_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func TestRevocationWaitsOnlyForTheHandlersOfPartitionsThatGo(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, heard := filled(e, 2, 5), e.Consumer(cooperative), new(calls)
		stalls := []*stall{newStall(e, at(0, 1)), newStall(e, at(1, 1))}
		run(e, e.Subscribe(c, topic, heard.listener()), func(ctx context.Context, rec kloop.Record) error {
			defer func() { assert.True(t, ctx.Err() == nil || t.Failed(), "a revocation lets a handler finish") }()
			return stalls[rec.Partition].handle(ctx, rec)
		}, kloop.WithWorkers(2))
		stalls[0].begun.await(2)
		stalls[1].begun.await(2)

		_, next := join(e, topic, cooperative)
		goes := awaitRevoking(e, c)[0]
		settle()
		require.Empty(t, heard.of("revoked"))
		require.Zero(t, next.len())

		stalls[goes].release.fire()
		require.Equal(t, span(2, 5), offsetsIn(next.await(3), goes))
		require.Equal(t, []kloop.TopicPartition{part(topic, goes)}, heard.of("revoked"))
		require.Equal(t, span(0, 2), stalls[goes].begun.offsets(goes))

		stays := stalls[1-goes]
		require.Equal(t, 1, stays.done.len())
		stays.release.fire()
		require.Equal(t, span(0, 5), offsetsIn(stays.done.await(5), 1-goes))
	})
}

func TestPartitionsThatStayFlowWhileARevocationWaits(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 2, 1), e.Consumer(cooperative)
		stalls := []*stall{newStall(e, everyRecord), newStall(e, everyRecord)}
		run(e, e.Subscribe(c, topic), func(ctx context.Context, rec kloop.Record) error {
			return stalls[rec.Partition].handle(ctx, rec)
		}, kloop.WithWorkers(2))
		stalls[0].begun.await(1)
		stalls[1].begun.await(1)
		join(e, topic, cooperative)
		goes := awaitRevoking(e, c)[0]
		stalls[1-goes].release.fire()
		e.Fill(topic, 10)
		stalls[1-goes].done.await(11)
		require.Equal(t, 1, stalls[goes].begun.len())
	})
}

func TestRunFillsHolesBeforeItLetsGoAndStartsNothingBeyondThem(t *testing.T) {
	eachEnding(t, func(t *testing.T, e *kit.Env, end ending) {
		topic, c, s := e.Topic(1), e.Consumer(), newStall(e, at(0, 0))
		e.Produce(topic, keyed("aabacaa")...)
		sub := e.Subscribe(c, topic, withoutRanges)
		running := run(e, sub, func(ctx context.Context, rec kloop.Record) error {
			defer func() { assert.NoError(t, ctx.Err(), "a graceful end cancels no handler") }()
			return s.handle(ctx, rec)
		}, kloop.WithWorkers(2), byKey)
		s.done.await(2)
		ended := spawn(e, func(ctx context.Context) error { return end(ctx, c, sub) })
		awaitPartition(e, c, part(topic, 0), "the end", func(p kloop.PartitionStatus) bool {
			return p.Gate == kloop.GateStopped || p.Gate == kloop.GateRevoking
		})
		running.requireWaiting()
		s.release.fire()
		require.NoError(t, running.wait())
		require.NoError(t, ended.wait())
		require.NoError(t, c.Close())
		require.Equal(t, span(0, 5), s.done.sorted(0))
		require.Equal(t, map[int32]int64{0: 5}, e.Committed(e.GroupID, topic))
	})
}

func TestRunFillsTheHolesOfAPartitionThatWasPausedAndResumed(t *testing.T) {
	eachEnding(t, func(t *testing.T, e *kit.Env, end ending) {
		topic, c := e.Topic(2), e.Consumer()
		stalls := []*stall{newStall(e, at(0, 0)), newStall(e, everyRecord)}
		e.Produce(topic, keyed("aaba")...)
		sub, holed := e.Subscribe(c, topic, withoutRanges), part(topic, 0)
		running := run(e, sub, func(ctx context.Context, rec kloop.Record) error {
			return stalls[rec.Partition].handle(ctx, rec)
		}, kloop.WithWorkers(2), byKey)
		stalls[0].done.await(1)
		require.NoError(t, c.Pause(e.Context(), holed))
		stalls[0].release.fire()
		require.NoError(t, c.Drain(e.Context(), holed))

		// The other partition takes up both workers, and queues more for them.
		busy := keyed("abcdefgh")
		for i := range busy {
			busy[i].Partition = 1
		}
		e.Produce(topic, busy...)
		stalls[1].begun.await(2)
		require.NoError(t, c.Resume(e.Context(), holed))
		ended := spawn(e, func(ctx context.Context) error { return end(ctx, c, sub) })
		awaitPartition(e, c, holed, "the end", func(p kloop.PartitionStatus) bool {
			return p.Gate == kloop.GateStopped || p.Gate == kloop.GateRevoking
		})
		stalls[1].release.fire()
		require.NoError(t, running.wait())
		require.NoError(t, ended.wait())
		require.NoError(t, c.Close())
		require.Equal(t, span(0, 3), stalls[0].done.sorted(0))
		require.Equal(t, map[int32]int64{0: 3, 1: 2}, e.Committed(e.GroupID, topic))
	})
}

func TestCloseFromAHandlerCommitsAndLeavesBeforeRunReturns(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, done, heard := e.Topic(2), e.Consumer(), newJournal(e), new(calls)
		e.Produce(topic, spread(2, 200, 5)...)
		require.NoError(t, e.Subscribe(c, topic, heard.listener()).Run(e.Context(), func(ctx context.Context, rec kloop.Record) error {
			done.add(rec)
			if rec.Offset >= 10 {
				return errors.Join(c.Close(), ctx.Err())
			}
			return nil
		}, opts...))
		require.Empty(t, e.Group(e.GroupID).Members)
		committed := e.Committed(e.GroupID, topic)
		for p := range int32(2) {
			require.Equal(t, done.firstMissing(p), committed[p])
			require.IsIncreasing(t, done.sorted(p), "no record is handled twice")
		}
		require.Less(t, done.len(), 400)
		require.ElementsMatch(t, heard.of("assigned"), heard.of("revoked"))
		require.NoError(t, c.Close())
		require.ElementsMatch(t, span(0, 200), append(done.offsets(0), readRest(e, topic)...), "the next member repeats nothing")
	})
}

func TestCloseFromAFailingHandlerOrItsHookStillCommitsAndLeaves(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c := filled(e, 1, 4), e.Consumer()
		err := e.Subscribe(c, topic).Run(e.Context(), failAt(newJournal(e), 3),
			append(opts, kloop.WithOnFailure(func(_ context.Context, _ kloop.Record, err error) error {
				assert.NoError(t, c.Close())
				return err
			}))...)
		require.ErrorIs(t, err, errBoom)
		require.Empty(t, e.Group(e.GroupID).Members)
		require.Equal(t, map[int32]int64{0: 3}, e.Committed(e.GroupID, topic))
	})
}

func TestUnsubscribeFromAHandlerCommitsBeforeRunReturns(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, done := filled(e, 1, 50), e.Consumer(), newJournal(e)
		sub := e.Subscribe(c, topic)
		require.NoError(t, sub.Run(e.Context(), func(ctx context.Context, rec kloop.Record) error {
			done.add(rec)
			return sub.Unsubscribe(ctx)
		}, opts...))
		require.LessOrEqual(t, done.len(), 4)
		require.Equal(t, map[int32]int64{0: int64(done.len())}, e.Committed(e.GroupID, topic))
		require.Empty(t, status(e, c).Partitions)
	})
}

func TestCloseFromACallbackUnderRunCommitsAndLeaves(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, done := filled(e, 2, 5), e.Consumer(), newJournal(e)
		running := run(e, e.Subscribe(c, topic, onRevoked(func(context.Context, []kloop.TopicPartition) error {
			return c.Close()
		})), done.handle, opts...)
		done.await(10)
		_, next := join(e, topic)
		require.NoError(t, running.wait())
		requireAllCommitted(e, topic)
		e.AwaitStable(e.GroupID, 1)
		require.Zero(t, next.len())
	})
}

func TestHandlerContextHasRunsValuesAndEndsWithIt(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		type key struct{}
		topic, c, begun := filled(e, 1, 1), e.Consumer(), newSignal(e)
		ctx, cancel := context.WithCancel(context.WithValue(t.Context(), key{}, "value"))
		defer cancel()
		sub := e.Subscribe(c, topic)
		running := spawn(e, func(context.Context) error {
			return sub.Run(ctx, func(ctx context.Context, _ kloop.Record) error {
				assert.Equal(t, "value", ctx.Value(key{}))
				begun.fire()
				<-ctx.Done()
				return nil
			}, opts...)
		})
		begun.await("the handler")
		running.requireWaiting()
		cancel()
		require.ErrorIs(t, running.wait(), context.Canceled)
		require.EqualValues(t, 1, commit(e, c, topic), "a handler that returns nil has done its record")
	})
}

// untilCancelled holds offset 2 for the first time until its context ends.
func untilCancelled(begun *journal, cancelled *signal) handler {
	return func(ctx context.Context, rec kloop.Record) error {
		begun.add(rec)
		if rec.Offset == 2 && !cancelled.fired() {
			<-ctx.Done()
			cancelled.fire()
			return ctx.Err()
		}
		return nil
	}
}

func eachWorkerCount(t *testing.T, test func(*testing.T, *kit.Env, kloop.RunOption)) {
	t.Parallel()
	for name, n := range map[string]int{"one worker": 1, "four workers": 4} {
		t.Run(name, func(t *testing.T) {
			kit.RunFake(t, func(t *testing.T, e *kit.Env) { test(t, e, kloop.WithWorkers(n)) })
		})
	}
}

func TestLossCancelsAHandlerAndRunGoesOn(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		topic, link, begun, cancelled, heard := filled(e, 1, 5), e.Link(), newJournal(e), newSignal(e), new(calls)
		c := e.Consumer(kloop.WithDialer(link.Dial))
		running := run(e, e.Subscribe(c, topic, heard.listener()), untilCancelled(begun, cancelled), workers,
			kloop.WithOnFailure(func(_ context.Context, _ kloop.Record, err error) error {
				t.Errorf("the next owner's record went to OnFailure, with %v", err)
				return nil
			}))
		begun.await(3)
		require.EqualValues(t, 2, commit(e, c, topic))
		link.Refuse()
		cancelled.await("the handler's context to end")
		running.requireWaiting()
		require.Len(t, heard.of("lost"), 1)

		link.Heal()
		require.Equal(t, []int64{0, 1, 2, 2, 3, 4}, offsetsIn(begun.await(6), 0))
	})
}

func TestStuckHandlerHoldsCloseOnlyUntilItsDeadline(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		topic, c, begun, cancelled := filled(e, 1, 5), e.Consumer(kloop.WithAutoCommit(time.Hour)), newJournal(e), newSignal(e)
		running := run(e, e.Subscribe(c, topic), untilCancelled(begun, cancelled), workers)
		begun.await(3)
		began := time.Now()
		_ = c.Close() // whether giving up on a reader is an error is not this test's subject
		require.WithinRange(t, time.Now(), began.Add(15*time.Second), began.Add(25*time.Second))
		cancelled.await("the handler's context to end")
		require.NoError(t, running.wait())
		require.Equal(t, map[int32]int64{0: 2}, e.Committed(e.GroupID, topic))
		require.Empty(t, e.Group(e.GroupID).Members)
	})
}

func TestStuckHandlerHoldsARebalanceOnlyUntilItsDeadline(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		limit := kloop.WithMaxPollInterval(30 * time.Second)
		topic, c, heard := filled(e, 2, 5), e.Consumer(limit, cooperative), new(calls)
		s := newStall(e, func(rec kloop.Record) bool { return rec.Offset == 2 })
		run(e, e.Subscribe(c, topic, heard.listener()), s.handle, kloop.WithWorkers(4))
		s.begun.await(6)
		_, next := join(e, topic, limit, cooperative)
		moved := next.await(3)[0]
		require.EqualValues(t, 2, moved.Offset)
		require.Empty(t, heard.of("lost"), "no callback runs while a handler holds a record of its partition")

		s.release.fire()
		e.Await("OnLost", func() bool { return slices.Contains(heard.of("lost"), part(topic, moved.Partition)) })
		require.NotContains(t, heard.of("revoked"), part(topic, moved.Partition))
	})
}

func TestCallbackErrorEndsRunAfterItsHandlers(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, done := filled(e, 2, 5), e.Consumer(), newJournal(e)
		running := run(e, e.Subscribe(c, topic, onRevoked(func(context.Context, []kloop.TopicPartition) error {
			return errBoom
		})), done.handle, opts...)
		done.await(10)
		other, _ := join(e, topic)
		require.ErrorIs(t, running.wait(), errBoom)
		awaitOwned(e, other, 1)
	})
}
