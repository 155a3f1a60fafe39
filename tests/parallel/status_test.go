package parallel_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func TestStatusDescribesTheMember(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, began := filled(e, 3, 1), e.Consumer(), time.Now()
		idle := status(e, c)
		require.Equal(t, kloop.StateIdle, idle.State)
		require.False(t, idle.Ready)
		require.NotEmpty(t, idle.Reason)

		sub, seen := e.Subscribe(c, topic), newJournal(e)
		loop(e, sub, seen.handle)
		seen.await(3)
		s := e.AwaitStatus(c, "a stable member", func(s kloop.Status) bool { return s.State == kloop.StateStable && s.Ready })
		require.Empty(t, s.Reason)
		require.Equal(t, e.Protocol, s.Protocol)
		require.Equal(t, e.Classic(), s.Leader)
		require.Equal(t, e.Group(e.GroupID).Members[0].ID, s.MemberID)
		require.Positive(t, s.Epoch)
		require.Equal(t, e.Coordinator(e.GroupID), s.Coordinator)
		require.WithinRange(t, s.LastHeartbeat, began, time.Now())
		require.Len(t, s.Partitions, 3)
		for i, p := range s.Partitions {
			require.Equal(t, part(topic, int32(i)), p.TopicPartition)
		}
		e.AwaitStatus(c, "another heartbeat", func(now kloop.Status) bool { return now.LastHeartbeat.After(s.LastHeartbeat) })

		require.NoError(t, sub.Stop(e.Context()))
		require.False(t, status(e, c).Ready)
		require.NoError(t, c.Close())
		_, err := c.Status(e.Context())
		require.ErrorIs(t, err, kloop.ErrClosed)
	})
}

func TestStatusTellsPositionDoneAndCommittedApart(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := e.Topic(1), e.Consumer(kloop.WithAutoCommit(0), kloop.WithMaxPollRecords(1))
		e.Fill(topic, 20)
		recs := e.Poll(e.Subscribe(c, topic, manual), 10)
		require.NoError(t, c.Commit(e.Context(), recs[1]))
		require.NoError(t, c.Ack(recs[2], recs[3], recs[6], recs[7]))
		p := awaitPartition(e, c, part(topic, 0), "the end offset", func(p kloop.PartitionStatus) bool { return p.End == 20 })
		p.Gate, p.Behind = kloop.GateOpen, 0
		require.Equal(t, kloop.PartitionStatus{
			TopicPartition: part(topic, 0),
			Position:       10, Done: 4, Committed: 2, End: 20, Lag: 16, InFlight: 4, Oldest: 4,
		}, p)

		require.NoError(t, c.Mark(recs[9]))
		p = status(e, c).Partitions[0]
		require.Equal(t, []int64{10, 10, 0, -1}, []int64{p.Done, p.Lag, p.InFlight, p.Oldest})
	})
}

func TestStatusHasTheIDOfEachOwnedTopic(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		e.NeedVersion("2.8")
		topic := e.Topic(2)
		c, _ := join(e, topic)
		require.Equal(t, map[string][16]byte{topic: e.TopicID(topic)}, awaitOwned(e, c, 2).TopicIDs)
	})
}

func TestStatusCountsTheRecordThatALoopBodyHolds(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 5), e.Consumer()
		for rec, err := range e.Subscribe(c, topic, toEnd).Records(e.Context()) {
			require.NoError(t, err)
			p := status(e, c).Partitions[0]
			require.Equal(t, []int64{rec.Offset + 1, rec.Offset, 1, rec.Offset}, []int64{p.Position, p.Done, p.InFlight, p.Oldest})
		}
	})
}

func TestStatusSaysWhyAPartitionIsGated(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, link := e.Topic(2), e.Link()
		fillLarge(e, topic, 0, 10)
		c, tp, s := e.Consumer(kloop.WithDialer(link.Dial), kloop.WithBufferBytes(32<<10)), part(topic, 0), newStall(e, at(0, 0))
		lookup := link.HoldReply(kmsg.OffsetFetch)
		sub := e.Subscribe(c, topic, toEnd)
		p := awaitGate(e, c, tp, kloop.GateAnnouncing)
		require.Equal(t, []int64{-1, -1, -1, -1}, []int64{p.Position, p.Done, p.Committed, p.Oldest})

		loop(e, sub, s.handle)
		awaitGate(e, c, tp, kloop.GatePositioning)
		lookup.Release()
		s.begun.await(1)
		awaitGate(e, c, tp, kloop.GateBufferFull)
		require.Positive(t, status(e, c).BufferedBytes)
		awaitGate(e, c, part(topic, 1), kloop.GateAtEnd)
		require.NoError(t, c.Pause(e.Context(), tp))
		require.Equal(t, kloop.GatePaused, status(e, c).Partitions[0].Gate)
		require.NoError(t, sub.Stop(e.Context()))
		require.Equal(t, kloop.GateStopped, status(e, c).Partitions[0].Gate)
		closed := closing(e, c)
		awaitGate(e, c, tp, kloop.GateRevoking)
		require.False(t, status(e, c).Ready)
		s.release.fire()
		require.NoError(t, closed.wait())
	})
}

func TestStatusIsNotReadyWhileAPartitionNeedsADecision(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 3), e.Consumer(kloop.WithOffsetReset(kloop.ResetNone))
		sub := e.Subscribe(c, topic)
		require.ErrorIs(t, sub.Run(e.Context(), newJournal(e).handle), kloop.ErrNoOffset)
		s := status(e, c)
		require.False(t, s.Ready)
		require.Contains(t, s.Reason, topic)
		require.ErrorIs(t, s.LastError, kloop.ErrNoOffset)
		require.Equal(t, kloop.GateError, s.Partitions[0].Gate)
		require.ErrorIs(t, s.Partitions[0].Err, kloop.ErrNoOffset)

		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtStart()))
		e.Poll(sub, 3)
		require.NoError(t, e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready }).Partitions[0].Err)
	})
}

func TestStatusNamesAMissingTopicUntilItAppears(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, seen := e.Name("topic"), e.Consumer(), newJournal(e)
		loop(e, e.Subscribe(c, topic), seen.handle)
		require.Equal(t, []string{topic}, e.AwaitStatus(c, "the missing topic", func(s kloop.Status) bool { return len(s.MissingTopics) > 0 }).MissingTopics)
		e.CreateTopic(topic, 1)
		e.Fill(topic, 1)
		seen.await(1)
		require.Empty(t, status(e, c).MissingTopics)
	})
}

func TestStatusMakesNoRequestAndAnswersAtOnceWithEveryBrokerGone(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"silent", "refusing"} {
		t.Run(how, func(t *testing.T) {
			kit.RunFake(t, func(t *testing.T, e *kit.Env) {
				topic, link := filled(e, 1, 1), e.Link()
				c, seen := join(e, topic, kloop.WithDialer(link.Dial))
				seen.await(1)
				settle()
				requests := len(link.Requests())
				require.True(t, status(e, c).Ready)
				require.NoError(t, status(e, c).LastError)
				require.Len(t, link.Requests(), requests)

				if how == "silent" {
					link.BlackHole()
				} else {
					link.Refuse()
				}
				gone := time.Now()
				var s kloop.Status
				for second := range 60 {
					time.Sleep(time.Second)
					asked := time.Now()
					s = status(e, c)
					require.Zero(t, time.Since(asked))
					require.False(t, s.LastHeartbeat.After(gone))
					if second < 5 {
						require.True(t, s.Ready, "a short outage does not fail the probe: %s", s.Reason)
					} else if second >= 15 {
						require.False(t, s.Ready, "after %d s", second)
					}
				}
				require.NotEmpty(t, s.Reason)
				require.Error(t, s.LastError)
				require.Equal(t, kloop.StateJoining, s.State)

				link.Heal()
				e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready })
			})
		})
	}
}

func TestStatusWorksInsideHandlersAndCallbacks(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 1), e.Consumer()
		var gates []kloop.Gate
		note := func(ctx context.Context, _ []kloop.TopicPartition) error {
			s, err := c.Status(ctx)
			if err == nil {
				gates = append(gates, s.Partitions[0].Gate)
			}
			return err
		}
		sub := e.Subscribe(c, topic, kloop.WithListener(kloop.Listener{OnAssigned: note, OnRevoked: note}))
		require.NoError(t, sub.Run(e.Context(), func(ctx context.Context, _ kloop.Record) error {
			if err := note(ctx, nil); err != nil {
				return err
			}
			return c.Close()
		}, kloop.WithWorkers(2)))
		require.Equal(t, []kloop.Gate{kloop.GateAnnouncing, kloop.GateOpen, kloop.GateRevoking}, gates)
	})
}

func TestAPassingFailureOfAPausedPartitionDoesNotKeepTheConsumerUnready(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, link := filled(e, 1, 1), e.Link()
		c := e.Consumer(kloop.WithDialer(link.Dial))
		e.Poll(e.Subscribe(c, topic), 1)
		link.Refuse()
		awaitGate(e, c, part(topic, 0), kloop.GateError)
		require.NoError(t, c.Pause(e.Context(), part(topic, 0)))
		link.Heal()
		time.Sleep(time.Minute)
		s := status(e, c)
		require.True(t, s.Ready, s.Reason)
	})
}
