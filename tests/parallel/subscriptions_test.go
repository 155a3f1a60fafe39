package parallel_test

import (
	"context"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func requireOnlyTopic(t *testing.T, topic string, recs []kloop.Record) {
	t.Helper()
	for _, rec := range recs {
		require.Equal(t, topic, rec.Topic)
	}
}

func TestSubscriptionsShareAMembershipAndKeepTheirOwnListeners(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		c := e.Consumer()
		topics := []string{filled(e, 1, 5), filled(e, 1, 5), filled(e, 1, 5)}
		seen, heard := []*journal{newJournal(e), newJournal(e), newJournal(e)}, make([]calls, 3)
		readers := []*task{
			loop(e, e.Subscribe(c, topics[0], heard[0].listener()), seen[0].handle),
			run(e, e.Subscribe(c, topics[1], heard[1].listener()), seen[1].handle, kloop.WithWorkers(3)),
			batches(e, e.Subscribe(c, topics[2], heard[2].listener()), 5, 0, seen[2].add),
		}
		for i := range topics {
			seen[i].await(5)
		}
		require.Equal(t, 3, e.AwaitStable(e.GroupID, 1).Assigned())
		require.NoError(t, c.Close())
		for i, topic := range topics {
			require.NoError(t, readers[i].wait())
			requireOnlyTopic(t, topic, seen[i].all())
			require.Equal(t, span(0, 5), seen[i].offsets(0))
			require.NotEmpty(t, heard[i].of("assigned"))
			require.Subset(t, []kloop.TopicPartition{part(topic, 0)}, heard[i].of("assigned"))
			require.Equal(t, heard[i].of("assigned"), heard[i].of("revoked"))
			requireAllCommitted(e, topic)
		}
	})
}

func TestUnsubscribeGivesUpOneSubscriptionAndTheOtherGoesOn(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		first, second, c := filled(e, 1, 3), filled(e, 1, 3), e.Consumer(cooperative)
		going, staying, heard := newJournal(e), newJournal(e), new(calls)
		sub := e.Subscribe(c, first)
		reading := loop(e, sub, going.handle)
		loop(e, e.Subscribe(c, second, heard.listener()), staying.handle)
		going.await(3)
		staying.await(3)
		member := status(e, c).MemberID

		require.NoError(t, sub.Unsubscribe(e.Context()))
		require.NoError(t, reading.wait())
		requireAllCommitted(e, first)
		e.Fill(first, 1)
		e.Fill(second, 1)
		_, next := join(e, first, cooperative)
		require.EqualValues(t, 3, next.await(1)[0].Offset)
		require.Equal(t, span(0, 4), offsetsIn(staying.await(4), 0))
		require.Empty(t, heard.of("revoked"))
		require.Equal(t, member, status(e, c).MemberID)
	})
}

func TestTopicGoesToItsNameThenToTheOldestPattern(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		prefix, c := e.Name("topic"), e.Consumer()
		named, both, rest := prefix+"-a1", prefix+"-a2", prefix+"-b"
		for _, topic := range []string{named, both, rest} {
			e.CreateTopic(topic, 1)
			e.Fill(topic, 2)
		}
		older, err := c.SubscribePattern(e.Context(), regexp.QuoteMeta(prefix)+"-a.")
		require.NoError(t, err)
		newer, err := c.SubscribePattern(e.Context(), regexp.QuoteMeta(prefix)+"-.*")
		require.NoError(t, err)
		seen := map[string]*journal{}
		for topic, sub := range map[string]*kloop.Subscription{named: e.Subscribe(c, named), both: older, rest: newer} {
			seen[topic] = newJournal(e)
			loop(e, sub, seen[topic].handle)
		}
		for topic, j := range seen {
			requireOnlyTopic(t, topic, j.await(2))
		}

		require.NoError(t, older.Unsubscribe(e.Context()))
		e.Fill(both, 1)
		passedOn := seen[rest].await(3)[2]
		require.Equal(t, both, passedOn.Topic)
		require.EqualValues(t, 2, passedOn.Offset)
	})
}

func TestNamingATopicTakesItFromAPatternWithNoRepeat(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, before, heard := filled(e, 1, 3), e.Consumer(), newJournal(e), new(calls)
		pattern, err := c.SubscribePattern(e.Context(), regexp.QuoteMeta(topic), heard.listener())
		require.NoError(t, err)
		loop(e, pattern, before.handle)
		before.await(3)
		named := e.Subscribe(c, topic)
		e.Await("OnRevoked", func() bool { return len(heard.of("revoked")) > 0 })
		e.Fill(topic, 1)
		require.Equal(t, []int64{3}, offsetsIn(e.Poll(named, 1), 0))
		require.Equal(t, 3, before.len())
	})
}

func TestStalledSubscriptionStarvesNoOtherAndLosesNothing(t *testing.T) {
	t.Parallel()
	for name, stallIt := range map[string]func(*kit.Env, *kloop.Subscription, *stall) (resume func()){
		"in a loop body": func(e *kit.Env, sub *kloop.Subscription, s *stall) func() {
			loop(e, sub, s.handle)
			return s.release.fire
		},
		"in a handler": func(e *kit.Env, sub *kloop.Subscription, s *stall) func() {
			run(e, sub, s.handle, kloop.WithWorkers(4))
			return s.release.fire
		},
		"with no reader": func(e *kit.Env, sub *kloop.Subscription, s *stall) func() {
			for rec, err := range sub.Records(e.Context()) {
				require.NoError(e.T, err)
				s.begun.add(rec)
				break
			}
			s.release.fire()
			return func() { loop(e, sub, s.handle) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			kit.Run(t, func(t *testing.T, e *kit.Env) {
				const budget = 64 << 10
				stalled, other, c := e.Topic(3), e.Topic(1), e.Consumer(kloop.WithBufferBytes(budget), cooperative)
				for p := range int32(3) {
					fillLarge(e, stalled, p, 10)
				}
				s, seen := newStall(e, everyRecord), newJournal(e)
				loop(e, e.Subscribe(c, other), seen.handle)
				resume := stallIt(e, e.Subscribe(c, stalled), s)
				s.begun.await(1)
				settle()

				began := time.Now()
				fillLarge(e, other, 0, 30)
				require.Equal(t, span(0, 300), offsetsIn(seen.await(300), 0))
				require.Less(t, time.Since(began), time.Minute, "it did not wait for the max poll interval")
				require.LessOrEqual(t, status(e, c).BufferedBytes, 2*budget)

				resume()
				s.done.await(300)
				for p := range int32(3) {
					require.Equal(t, span(0, 100), s.done.offsets(p))
				}
			})
		})
	}
}

func TestOnlyTheSubscriptionWhoseReaderIsAwayIsWithdrawn(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		slow, other, c := filled(e, 1, 3), filled(e, 1, 1), e.Consumer(kloop.WithMaxPollInterval(10*time.Second), cooperative)
		s, seen, slowHeard, otherHeard := newStall(e, at(0, 1)), newJournal(e), new(calls), new(calls)
		run(e, e.Subscribe(c, slow, slowHeard.listener()), s.handle)
		run(e, e.Subscribe(c, other, otherHeard.listener()), seen.handle)
		s.begun.await(2)
		time.Sleep(time.Minute)
		require.Equal(t, other, awaitOwned(e, c, 1).Partitions[0].Topic)
		e.Fill(other, 1)
		seen.await(2)

		s.release.fire()
		require.Equal(t, []int64{0, 1, 1, 2}, offsetsIn(s.done.await(4), 0))
		require.Len(t, slowHeard.of("lost"), 1)
		require.Empty(t, append(otherHeard.of("lost"), otherHeard.of("revoked")...))
	})
}

func TestCloseFromOneSubscriptionsHandlerEndsThemAll(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		first, second, unread, c := e.Topic(1), filled(e, 1, 1), filled(e, 1, 1), e.Consumer(cooperative)
		s, heard := newStall(e, everyRecord), new(calls)
		closer := run(e, e.Subscribe(c, first), func(context.Context, kloop.Record) error { return c.Close() }, opts...)
		other := run(e, e.Subscribe(c, second), s.handle, opts...)
		require.NoError(t, c.Mark(e.Poll(e.Subscribe(c, unread, heard.listener()), 1)...))
		s.begun.await(1)
		e.Fill(first, 1)
		awaitGate(e, c, part(second, 0), kloop.GateRevoking)
		closer.requireWaiting()
		s.release.fire()
		require.NoError(t, closer.wait())
		require.Empty(t, e.Group(e.GroupID).Members)
		require.NoError(t, other.wait())
		require.Len(t, heard.of("revoked"), 1)
		for _, topic := range []string{first, second, unread} {
			requireAllCommitted(e, topic)
		}
	})
}

func TestHandlersThatUnsubscribeEachOtherEndByTheCloseTimeout(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		c, inside := e.Consumer(cooperative), newStall(e, everyRecord)
		subs := []*kloop.Subscription{e.Subscribe(c, filled(e, 1, 1)), e.Subscribe(c, filled(e, 1, 1))}
		var readers []*task
		for i, sub := range subs {
			readers = append(readers, run(e, sub, func(ctx context.Context, rec kloop.Record) error {
				_ = inside.handle(ctx, rec)
				_ = subs[1-i].Unsubscribe(context.WithoutCancel(ctx))
				return nil
			}, workers))
		}
		inside.begun.await(2)
		inside.release.fire()
		began := time.Now()
		for _, reader := range readers {
			require.NoError(t, reader.wait())
		}
		require.LessOrEqual(t, time.Since(began), 25*time.Second)
		require.Empty(t, status(e, c).Partitions)
	})
}
