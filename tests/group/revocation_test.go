package group_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

// slowHeartbeats spaces heartbeats 15 s apart on kfake, so that a test can tell
// a request that is sent at once from one that waited for the interval.
func slowHeartbeats(e *kit.Env) kloop.Option {
	e.Kfake().SetGroupConfigs(e.GroupID, map[string]string{"consumer.heartbeat.interval.ms": "15000"})
	return kloop.WithHeartbeatInterval(15 * time.Second)
}

func TestARebalanceWaitsForTheBodyThenRevokesCommitsAndReleases(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 2, 10), setup{opts: with(noTimedCommit())})
		_, body := m.readUpTo(3)
		next := join(e, m.topic, setup{})
		next.read(nil)
		m.awaitRevoking()
		m.awaitHeartbeats(2)
		require.Equal(t, []kind{assigned}, m.kinds())

		body.open()
		moved := next.awaitOwned(1)[0]
		e.Fill(m.topic, 1)
		e.Await("every record", func() bool { return m.records.len()+next.records.len() >= 22 })
		require.Equal(t, span(0, 11), offsetsOf(within(slices.Concat(m.records.all(), next.records.all()), moved)))
	})
}

func TestOnRevokedMarksAndCommitsBeforeAnyoneElseHasThePartition(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		var m *member
		inCallback := newBarrier(e)
		m = join(e, filled(e, 2, 5), setup{manual: true, opts: with(cooperative(), noTimedCommit()), on: kloop.Listener{
			OnRevoked: func(ctx context.Context, tps []kloop.TopicPartition) error {
				recs := within(m.records.all(), tps...)
				owned, err := m.Assignment(ctx)
				assert.NoError(t, err)
				assert.Subset(t, owned, tps)
				assert.NoError(t, m.Commit(ctx, recs[1]))
				inCallback.hold()
				return m.Mark(recs[3])
			},
		}})
		m.read(nil)
		m.awaitRecords(10)
		next := join(e, m.topic, setup{opts: with(cooperative())})
		next.read(nil)
		inCallback.await()
		moved := m.of(revoked)[0].tps[0]
		m.awaitHeartbeats(2)
		require.EqualValues(t, 2, m.stored()[moved.Partition])
		require.Empty(t, next.kinds())

		commit := m.link.HoldRequest(kmsg.OffsetCommit)
		inCallback.open()
		commit.Wait()
		next.awaitHeartbeats(2)
		require.Empty(t, next.kinds(), "released before the commit was answered")
		commit.Release()
		require.EqualValues(t, 4, next.awaitRecords(1)[0].Offset)
		require.Empty(t, m.errs.all())
	})
}

func TestTheBrokerHearsOfAReleaseAtOnce(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		opts := with(slowHeartbeats(e), cooperative())
		m := join(e, e.Topic(2), setup{opts: opts})
		m.read(nil)
		m.awaitOwned(2)
		join(e, m.topic, setup{opts: opts}).read(nil)
		at := m.awaitCall(revoked, 1).at
		time.Sleep(time.Second)

		told := false
		for _, req := range m.link.Requests() {
			beat, ok := req.Body.(*kmsg.ConsumerGroupHeartbeatRequest)
			acknowledges := ok && len(beat.Topics) == 1 && len(beat.Topics[0].Partitions) == 1
			told = told || !req.At.Before(at) && req.At.Sub(at) < 100*time.Millisecond && (acknowledges || isJoin(req.Body))
		}
		require.True(t, told)
	})
}

func TestPartitionsThatStayKeepFlowingWhileAnotherIsRevoked(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 2, 1), setup{opts: with(cooperative())})
		other := m.also(e.Topic(1), setup{})
		m.read(nil)
		m.awaitDone(2)
		slow := newBarrier(e)
		other.read(func(kloop.Record) { slow.hold() })
		e.Fill(other.topic, 1)
		slow.await()

		unsubscribed := endings["Unsubscribe"].start(other)
		m.awaitRevoking()
		e.Fill(m.topic, 3)
		m.awaitRecords(8)
		require.True(t, unsubscribed.running())
		slow.open()
		require.NoError(t, unsubscribed.wait())
		require.Equal(t, []kind{assigned}, m.kinds())
	})
}

func TestPartitionsThatStayKeepFlowingWhileTheLastCommitIsUnanswered(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 2, 1), setup{opts: with(cooperative(), noTimedCommit())})
		m.read(nil)
		m.awaitDone(2)
		commit := m.link.HoldReply(kmsg.OffsetCommit)
		next := join(e, m.topic, setup{opts: with(cooperative())})
		next.read(nil)
		commit.Wait()
		stays := m.awaitOwned(1)[0]

		e.Fill(m.topic, 3)
		require.Equal(t, span(0, 4), offsetsOf(within(m.awaitRecords(5), stays)))
		commit.Release()
		require.Equal(t, span(1, 4), offsetsOf(next.awaitRecords(3)))
		require.Equal(t, 5, m.records.len())
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
	})
}

func TestAPartitionThatWasNeverAnnouncedIsReleasedAtOnce(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		unread := join(e, e.Topic(2), setup{})
		unread.awaitAssignment(2)

		began := time.Now()
		next := join(e, unread.topic, setup{})
		next.read(nil)
		moved := next.awaitOwned(1)[0]
		require.Less(t, time.Since(began), promptly)
		require.Empty(t, unread.kinds())

		unread.read(nil)
		require.Equal(t, []kloop.TopicPartition{unread.tp(1 - moved.Partition)}, unread.awaitCall(assigned, 1).tps)
	})
}

func TestOnRevokedThatOverrunsTheDeadlineDoesNotHoldUpTheGroup(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		const interval = 10 * time.Second
		opts := with(cooperative(), noTimedCommit(), kloop.WithMaxPollInterval(interval))
		inCallback, expired := newBarrier(e), newBarrier(e)
		m := join(e, filled(e, 2, 5), setup{opts: opts, on: kloop.Listener{
			OnRevoked: func(ctx context.Context, _ []kloop.TopicPartition) error {
				defer context.AfterFunc(ctx, expired.reach)()
				inCallback.hold()
				return nil
			},
		}})
		m.read(nil)
		m.awaitDone(10)
		next := join(e, m.topic, setup{opts: opts})
		next.read(nil)
		call := m.awaitCall(revoked, 1)

		next.awaitCall(assigned, 1)
		expired.await()
		require.Less(t, time.Since(call.at), interval+4*time.Second)
		require.EqualValues(t, 5, m.stored()[call.tps[0].Partition])

		inCallback.open()
		m.awaitOwned(1)
		next.awaitOwned(1)
		require.Empty(t, next.records.all())
	})
}

func TestAStalledReaderIsWithdrawnAndRestored(t *testing.T) {
	stalls := map[string]func(*member) (resume func()){
		"in the body": func(m *member) func() {
			_, body := m.readUpTo(3)
			return body.open
		},
		"between reads": func(m *member) func() {
			m.breakAt(3)
			return func() { m.read(nil) }
		},
	}
	each(t, kit.Run, stalls, func(t *testing.T, e *kit.Env, stall func(*member) func()) {
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithMaxPollInterval(2*time.Second), noTimedCommit())})
		resume := stall(m)
		e.AwaitStable(e.GroupID, 0)
		require.Equal(t, offsets{0: 3}, m.stored())
		require.Equal(t, []kind{assigned}, m.kinds())
		require.False(t, m.status().Ready)

		before := m.records.len()
		resume()
		require.Equal(t, span(3, 10), offsetsOf(m.awaitRecords(before + 7)[before:]))
		require.Equal(t, []kind{assigned, lost, assigned}, m.kinds())
		require.Equal(t, 1, m.sent(isLeave))
	})
}

func TestAStalledReaderDoesNotHoldUpARebalanceForLongerThanTheMaxPollInterval(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		const interval = 10 * time.Second
		opts := with(kloop.WithMaxPollInterval(interval), noTimedCommit())
		m := join(e, filled(e, 2, 10), setup{opts: opts})
		_, body := m.readUpTo(3)
		began, held := time.Now(), m.records.all()[m.records.len()-1]
		next := join(e, m.topic, setup{opts: opts})
		next.read(nil)

		next.awaitOwned(2)
		require.Less(t, time.Since(began), interval+5*time.Second)
		require.EqualValues(t, 3, within(next.awaitRecords(21-m.records.len()), partitionOf(held))[0].Offset)
		require.ErrorIs(t, m.Mark(held), kloop.ErrNotAssigned)

		body.open()
		m.awaitCall(assigned, 2)
		require.Empty(t, m.of(revoked))
		require.Equal(t, 1, m.sent(isLeave))
	})
}

func TestAReaderThatStallsWhileTheConsumerLeavesCausesOneLeave(t *testing.T) {
	each(t, kit.RunFake, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithMaxPollInterval(5*time.Second), noTimedCommit())})
		reader, body := m.readUpTo(3)
		ended := end.start(m)
		e.AwaitStable(e.GroupID, 0)
		joins := m.sent(isJoin)

		body.open()
		_ = ended.wait()
		require.NoError(t, reader.wait())
		time.Sleep(5 * time.Second)
		require.Equal(t, []kind{assigned, lost}, m.kinds())
		require.Equal(t, joins, m.sent(isJoin))
		m.requireLeft(offsets{0: 3})
	})
}

func TestOnlyTheStalledSubscriptionIsWithdrawn(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		healthy := join(e, e.Topic(1), setup{opts: with(cooperative(), kloop.WithMaxPollInterval(10*time.Second))})
		healthy.read(nil)
		stalled := healthy.also(filled(e, 1, 10), setup{})
		_, body := stalled.readUpTo(3)
		heir := join(e, stalled.topic, setup{opts: with(cooperative())})
		heir.read(nil)
		require.Equal(t, span(3, 10), offsetsOf(heir.awaitRecords(7)))
		e.Fill(healthy.topic, 2)
		healthy.awaitRecords(2)

		require.NoError(t, heir.Close())
		body.open()
		stalled.awaitCall(assigned, 2)
		require.Equal(t, []kind{assigned, lost, assigned}, stalled.kinds())
		require.Equal(t, []kind{assigned}, healthy.kinds())
		require.Zero(t, healthy.sent(isLeave))
	})
}

func TestTimeThatAReaderSpendsWaitingOrWorkingSteadilyIsNoStall(t *testing.T) {
	readers := map[string]func(*member) error{
		"Records": func(m *member) error {
			return m.loop(m.e.Context(), func(kloop.Record) { time.Sleep(time.Second) })
		},
		"Poll": func(m *member) error {
			for {
				if _, err := m.sub.Poll(m.e.Context()); err != nil {
					return err
				}
				time.Sleep(time.Second)
			}
		},
	}
	each(t, kit.RunFake, readers, func(t *testing.T, e *kit.Env, read func(*member) error) {
		m := join(e, e.Topic(1), setup{opts: with(kloop.WithMaxPollInterval(3*time.Second), kloop.WithMaxPollRecords(1))})
		start(e, func() error { return read(m) })
		time.Sleep(10 * time.Second)
		e.Fill(m.topic, 10)
		m.awaitDone(10)
		require.Equal(t, []kind{assigned}, m.kinds())
		require.Zero(t, m.sent(isLeave))
	})
}

func TestADeletedTopicIsRevokedWithNoCommit(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 2, 5), setup{opts: with(noTimedCommit())})
		reader := m.read(nil)
		m.awaitDone(10)

		e.DeleteTopic(m.topic)
		m.awaitOwned(0)
		require.NoError(t, m.Close())
		require.NoError(t, reader.wait())
		require.Empty(t, m.of(lost))
		require.Zero(t, m.sent(isCommit))
	})
}

func TestWithNoListenerARevocationStillWaitsForTheReaderToCommit(t *testing.T) {
	// Each leaves the reader away, with four records marked and none committed.
	ways := map[string]func(*kit.Env, *kloop.Consumer, *kloop.Subscription){
		"a polled batch": func(e *kit.Env, c *kloop.Consumer, sub *kloop.Subscription) {
			require.NoError(e.T, c.Mark(e.Poll(sub, 4)...))
		},
		"a break": func(e *kit.Env, c *kloop.Consumer, sub *kloop.Subscription) {
			for recs, err := range sub.Batches(e.Context(), 4, time.Minute) {
				require.NoError(e.T, err)
				require.NoError(e.T, c.Mark(recs...))
				break
			}
		},
	}
	each(t, kit.RunFake, ways, func(t *testing.T, e *kit.Env, leave func(*kit.Env, *kloop.Consumer, *kloop.Subscription)) {
		topic, c := filled(e, 2, 2), e.Consumer(kloop.WithAutoCommit(0))
		leave(e, c, e.Subscribe(c, topic, kloop.WithManualMarks()))
		e.Subscribe(e.Consumer(), topic)
		e.AwaitStatus(c, "a revocation", func(s kloop.Status) bool {
			return len(s.Partitions) < 2 || s.Partitions[0].Gate == kloop.GateRevoking || s.Partitions[1].Gate == kloop.GateRevoking
		})
		require.NoError(t, c.Commit(e.Context()))
		require.Equal(t, map[int32]int64{0: 2, 1: 2}, e.Committed(e.GroupID, topic))
	})
}
