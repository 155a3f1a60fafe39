package parallel_test

import (
	"context"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// fetchedSince returns the partitions of topic that fetches covered, leaving out
// the link's first skip requests. It follows sessions, in which a fetch covers
// partitions that it does not name.
func fetchedSince(e *kit.Env, link *cluster.Link, skip int, topic string) []int32 {
	id := e.TopicID(topic)
	is := func(name string, topicID [16]byte) bool { return name == topic || name == "" && topicID == id }
	sessions, covered := map[string]map[int32]bool{}, map[int32]bool{}
	for i, req := range link.Requests() {
		fetch, ok := req.Body.(*kmsg.FetchRequest)
		if !ok {
			continue
		}
		if fetch.SessionEpoch <= 0 {
			sessions[req.Broker] = map[int32]bool{}
		}
		session := sessions[req.Broker]
		for _, t := range fetch.Topics {
			for _, p := range t.Partitions {
				if is(t.Topic, t.TopicID) {
					session[p.Partition] = true
				}
			}
		}
		for _, t := range fetch.ForgottenTopics {
			for _, p := range t.Partitions {
				if is(t.Topic, t.TopicID) {
					delete(session, p)
				}
			}
		}
		if i >= skip {
			maps.Copy(covered, session)
		}
	}
	return slices.Sorted(maps.Keys(covered))
}

func TestStopEndsTheStreamAfterWhatIsHeldWithoutWaitingForIt(t *testing.T) {
	t.Parallel()
	for name, read := range map[string]func(*kit.Env, *kloop.Subscription, handler) *task{
		"Records": loop,
		"Run":     func(e *kit.Env, sub *kloop.Subscription, h handler) *task { return run(e, sub, h) },
		"Batches": func(e *kit.Env, sub *kloop.Subscription, h handler) *task {
			return batches(e, sub, 1, 0, func(recs ...kloop.Record) { _ = h(e.Context(), recs[0]) })
		},
	} {
		t.Run(name, func(t *testing.T) {
			kit.Run(t, func(t *testing.T, e *kit.Env) {
				topic, c, s, heard := filled(e, 1, 10), e.Consumer(), newStall(e, at(0, 3)), new(calls)
				sub := e.Subscribe(c, topic, heard.listener())
				reading := read(e, sub, s.handle)
				s.begun.await(4)
				require.NoError(t, sub.Stop(e.Context()))
				require.NoError(t, sub.Stop(e.Context()))
				s.release.fire()
				require.NoError(t, reading.wait())
				require.NoError(t, read(e, sub, s.handle).wait(), "a later reader ends at once")
				require.Equal(t, span(0, 4), s.done.offsets(0))
				require.EqualValues(t, 4, commit(e, c, topic))
				require.Empty(t, heard.of("revoked"))

				require.NoError(t, sub.Unsubscribe(e.Context()))
				require.Len(t, heard.of("revoked"), 1)
				require.NoError(t, sub.Stop(e.Context()))
			})
		})
	}
}

func TestStopWakesPollEvenWithAContextThatHasEnded(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := e.Topic(1), e.Consumer()
		sub := e.Subscribe(c, topic)
		polling := spawn(e, func(ctx context.Context) error {
			_, err := sub.Poll(ctx)
			return err
		})
		awaitGate(e, c, part(topic, 0), kloop.GateOpen)
		ended, cancel := context.WithCancel(e.Context())
		cancel()
		require.NoError(t, sub.Stop(ended))
		require.ErrorIs(t, polling.wait(), kloop.ErrStopped)
		_, err := sub.Poll(e.Context())
		require.ErrorIs(t, err, kloop.ErrStopped)
	})
}

func TestPollThatSaysStoppedMakesTheLastBatchDone(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 10), e.Consumer(kloop.WithMaxPollRecords(4))
		sub := e.Subscribe(c, topic)
		held := e.Poll(sub, 1)
		require.NoError(t, sub.Stop(e.Context()))
		require.Zero(t, commit(e, c, topic))
		_, err := sub.Poll(e.Context())
		require.ErrorIs(t, err, kloop.ErrStopped)
		require.EqualValues(t, len(held), commit(e, c, topic))
	})
}

func TestStoppedSubscriptionIsNeitherFetchedNorBufferedAndStillCommits(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		stopped, other, link, seen := e.Topic(1), filled(e, 3, 1), e.Link(), newJournal(e)
		fillLarge(e, stopped, 0, 10)
		c := e.Consumer(kloop.WithDialer(link.Dial), kloop.WithMaxPollRecords(4), cooperative)
		loop(e, e.Subscribe(c, other), seen.handle)
		sub := e.Subscribe(c, stopped, manual)
		held := e.Poll(sub, 4)
		seen.await(3)
		require.Equal(t, []int32{0}, fetchedSince(e, link, 0, stopped))

		require.NoError(t, sub.Stop(e.Context()))
		e.Fill(other, 1)
		seen.await(6) // a fetch from before Stop has left by now
		skip := len(link.Requests())
		fillLarge(e, stopped, 0, 1)
		e.Fill(other, 1)
		seen.await(9)
		settle()
		require.Empty(t, fetchedSince(e, link, skip, stopped))
		e.AwaitStatus(c, "an empty buffer", func(s kloop.Status) bool { return s.BufferedBytes == 0 })
		awaitGate(e, c, part(stopped, 0), kloop.GateStopped)

		require.True(t, c.Owns(held[0]))
		require.NoError(t, c.Commit(e.Context(), held[1]))
		require.Equal(t, map[int32]int64{0: 2}, e.Committed(e.GroupID, stopped))
		require.NoError(t, c.Ack(held[2]))
		require.NoError(t, sub.Unsubscribe(e.Context()))
		require.Equal(t, map[int32]int64{0: 3}, e.Committed(e.GroupID, stopped))
		require.ErrorIs(t, c.Ack(held[3]), kloop.ErrNotAssigned)
	})
}

func TestPartitionsGrantedAfterStopNeverStartAndOthersDo(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		stopped, other, link := e.Topic(3), e.Topic(3), e.Link()
		// Two members read one topic each, so an even share gives c one partition of each.
		first, _ := join(e, stopped, cooperative)
		second, _ := join(e, other, cooperative)
		awaitOwned(e, first, 3)
		awaitOwned(e, second, 3)
		c, held, seen, heard := e.Consumer(cooperative, kloop.WithDialer(link.Dial)), newJournal(e), newJournal(e), new(calls)
		sub := e.Subscribe(c, stopped, manual, heard.listener())
		loop(e, e.Subscribe(c, other), seen.handle)
		reading := loop(e, sub, held.handle)
		e.Await("an even share", func() bool { return balanced(e, []*kloop.Consumer{c, first, second}, 6) })
		e.Fill(stopped, 3)
		mine := held.await(3)[0].Partition

		require.NoError(t, sub.Stop(e.Context()))
		require.NoError(t, reading.wait())
		announced := heard.of("assigned")
		require.NoError(t, first.Close())
		require.NoError(t, second.Close())
		awaitOwned(e, c, 6)
		e.Fill(stopped, 1)
		e.Fill(other, 2)
		seen.await(6)
		settle()

		require.Len(t, fetchedSince(e, link, 0, stopped), len(announced))
		for p := range int32(3) {
			awaitGate(e, c, part(stopped, p), kloop.GateStopped)
		}
		require.True(t, status(e, c).Ready)
		require.Zero(t, e.Committed(e.GroupID, stopped)[mine])
		require.NoError(t, c.Commit(e.Context(), held.all()...))
		require.EqualValues(t, 3, e.Committed(e.GroupID, stopped)[mine])
		require.NoError(t, c.Close())
		require.Equal(t, 3, held.len())
		require.Less(t, len(announced), 3)
		require.Equal(t, announced, heard.of("assigned"))
		require.ElementsMatch(t, announced, heard.of("revoked"))
		requireAllCommitted(e, other)
	})
}

func TestRebalanceDuringAStopWaitsForItsCommits(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, heard := filled(e, 2, 3), e.Consumer(), new(calls)
		sub := e.Subscribe(c, topic, manual, heard.listener())
		held := e.Poll(sub, 6)
		require.NoError(t, sub.Stop(e.Context()))
		_, next := join(e, topic)
		awaitRevoking(e, c)
		settle()
		require.NoError(t, c.Commit(e.Context(), held...))
		requireAllCommitted(e, topic)

		require.NoError(t, sub.Unsubscribe(e.Context()))
		require.ElementsMatch(t, heard.of("assigned"), heard.of("revoked"))
		e.Fill(topic, 1)
		for _, rec := range next.await(2) {
			require.EqualValues(t, 3, rec.Offset)
		}
	})
}

func TestRebalanceWaitsForAStoppedSubscriptionNoLongerThanTheCloseTimeout(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		stopped, other, seen, heard := filled(e, 2, 3), e.Topic(1), newJournal(e), new(calls)
		c := e.Consumer(kloop.WithCloseTimeout(10*time.Second), kloop.WithAutoCommit(time.Hour), kloop.WithServerAssignor("range"))
		loop(e, e.Subscribe(c, other), seen.handle)
		sub := e.Subscribe(c, stopped, manual, heard.listener())
		held := e.Poll(sub, 6)
		require.NoError(t, sub.Stop(e.Context()))
		_, next := join(e, stopped, kloop.WithServerAssignor("range"))
		awaitRevoking(e, c)
		began := time.Now()
		for _, rec := range held {
			if rec.Offset == 1 {
				require.NoError(t, c.Mark(rec))
			}
		}

		moved := next.await(1)[0]
		require.WithinRange(t, time.Now(), began.Add(5*time.Second), began.Add(15*time.Second))
		require.EqualValues(t, 2, moved.Offset, "what was done is committed")
		e.Fill(other, 1)
		seen.await(1)
		require.NoError(t, c.Close())
		require.Contains(t, heard.of("lost"), part(stopped, moved.Partition))
		require.ElementsMatch(t, heard.of("assigned"), append(heard.of("lost"), heard.of("revoked")...))
	})
}

func TestStopSuspendsTheMaxPollInterval(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 3), e.Consumer(kloop.WithMaxPollInterval(10*time.Second))
		sub := e.Subscribe(c, topic, manual)
		held := e.Poll(sub, 3)
		require.NoError(t, sub.Stop(e.Context()))
		time.Sleep(2 * time.Minute)
		require.NoError(t, c.Mark(held...))
		time.Sleep(6 * time.Second)
		requireAllCommitted(e, topic)
		require.Equal(t, 1, e.Group(e.GroupID).Assigned())
	})
}

func TestStopBeforeTheFirstReadAnnouncesNothing(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, heard := filled(e, 2, 3), e.Consumer(), new(calls)
		sub := e.Subscribe(c, topic, heard.listener())
		awaitOwned(e, c, 2)
		require.NoError(t, sub.Stop(e.Context()))
		seen := newJournal(e)
		require.NoError(t, loop(e, sub, seen.handle).wait())
		_, next := join(e, topic)
		next.await(3)
		require.NoError(t, c.Close())
		require.Zero(t, seen.len())
		require.Empty(t, slices.Concat(heard.of("assigned"), heard.of("revoked"), heard.of("lost")))
	})
}
