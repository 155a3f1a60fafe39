package group_test

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

func TestCommitMarksItsRecordsAndCommitsEveryPartition(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 2, 5), setup{manual: true, opts: with(kloop.WithAutoCommit(0))})
		recs := e.Poll(m.sub, 10)
		require.NoError(t, m.Mark(within(recs, m.tp(0))[1]))
		last := within(recs, m.tp(1))[3]
		require.NoError(t, m.Commit(e.Context(), last))
		require.Equal(t, offsets{0: 2, 1: 4}, m.stored())
		require.Equal(t, last.LeaderEpoch, e.Commits(e.GroupID, m.topic)[1].LeaderEpoch)
	})
}

func TestCommitWithNothingOwnedSucceeds(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := newMember(e, setup{})
		require.NoError(t, m.Commit(e.Context()))
		require.NoError(t, m.CommitOffsets(e.Context(), nil))
		require.Zero(t, m.sent(isCommit))
	})
}

func TestCommitOffsetsReplacesWhatIsDoneAndLeavesThePosition(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{manual: true, opts: with(kloop.WithAutoCommit(50 * time.Millisecond))})
		m.read(nil)
		recs := m.awaitRecords(10)
		require.NoError(t, m.Commit(e.Context(), recs[7]))

		back := map[kloop.TopicPartition]kloop.Checkpoint{m.tp(0): {Offset: 2, Metadata: "état 1"}}
		require.NoError(t, m.CommitOffsets(e.Context(), back))
		m.awaitHeartbeats(2)
		got, err := m.Committed(e.Context())
		require.NoError(t, err)
		require.Equal(t, back, got, "a timed commit undid it")

		back[m.tp(0)] = kloop.Checkpoint{Offset: 2, Metadata: "état 2"}
		require.NoError(t, m.CommitOffsets(e.Context(), back))
		require.Equal(t, "état 2", e.Commits(e.GroupID, m.topic)[0].Metadata)

		e.Fill(m.topic, 1)
		require.Equal(t, span(0, 11), offsetsOf(m.awaitRecords(11)))
		require.NoError(t, m.Commit(e.Context(), recs[4]))
		require.Equal(t, offsets{0: 5}, m.stored())
	})
}

func TestWhatCommitOffsetsSetsOutlivesOlderMarks(t *testing.T) {
	each(t, kit.Run, map[string]int64{"to zero": 0, "past the position": 8}, func(t *testing.T, e *kit.Env, offset int64) {
		m := join(e, filled(e, 1, 10), setup{})
		m.breakAt(3)
		require.NoError(t, m.Commit(e.Context()))
		require.NoError(t, m.CommitOffsets(e.Context(), checkpoint(m.tp(0), offset)))
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: offset})
	})
}

func TestCommitOffsetsWorksInOnAssigned(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		var m *member
		m = join(e, filled(e, 1, 10), setup{on: kloop.Listener{
			OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) error {
				if err := m.CommitOffsets(ctx, checkpoint(tps[0], 6)); err != nil {
					return err
				}
				return m.Seek(ctx, tps[0], kloop.AtCommitted())
			},
		}})
		require.Equal(t, span(6, 10), offsetsOf(e.Poll(m.sub, 4)))
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 6})
	})
}

func TestARefusedCheckpointDoesNotSpoilLaterCommits(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{manual: true, opts: with(noTimedCommit())})
		recs := e.Poll(m.sub, 10)
		if !cluster.IsReal() { // kfake has no limit of its own
			e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.OffsetCommit}, Err: kerr.OffsetMetadataTooLarge, Count: forever, When: func(req kmsg.Request) bool {
				commit, ok := req.(*kmsg.OffsetCommitRequest)
				return ok && len(*commit.Topics[0].Partitions[0].Metadata) > 4096
			}})
		}
		huge := map[kloop.TopicPartition]kloop.Checkpoint{m.tp(0): {Offset: 2, Metadata: strings.Repeat("x", 5000)}}
		require.ErrorIs(t, m.CommitOffsets(e.Context(), huge), asSarama(kerr.OffsetMetadataTooLarge))
		require.NoError(t, m.Commit(e.Context(), recs[5]))
		require.Equal(t, offsets{0: 6}, m.stored())
	})
}

func TestCommittedAnswersForAnyPartitionAndLeavesOutThoseWithNothing(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic := filled(e, 2, 5)
		e.SetCommitted(e.GroupID, topic, offsets{1: 3})
		m := newMember(e, setup{})
		m.topic = topic
		want := checkpoint(m.tp(1), 3)
		ask := func() {
			t.Helper()
			got, err := m.Committed(e.Context(), m.tp(0), m.tp(1), m.tp(1), kloop.TopicPartition{Topic: e.Name("missing")})
			require.NoError(t, err)
			require.Equal(t, want, got)
		}
		ask()
		require.Zero(t, m.sent(isJoin))

		m = m.also(e.Topic(1), setup{})
		m.awaitAssignment(1)
		m.topic = topic
		ask()
	})
}

func TestWithoutAutoCommitNothingIsCommittedUnlessAsked(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		off := setup{opts: with(kloop.WithAutoCommit(0))}
		m := join(e, filled(e, 2, 5), off)
		m.read(nil)
		m.awaitDone(10)
		next := join(e, m.topic, off)
		next.read(nil)
		require.Equal(t, span(0, 5), offsetsOf(next.awaitRecords(5)))

		require.NoError(t, end.call(e.Context(), m))
		require.NoError(t, end.call(e.Context(), next))
		require.Zero(t, m.sent(isCommit)+next.sent(isCommit))
	})
}

func TestTheTimedCommitKeepsItsIntervalAndRestsWhenNothingIsNew(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 200), setup{})
		m.read(func(kloop.Record) { time.Sleep(100 * time.Millisecond) })
		m.awaitStored(offsets{0: 200})
		commits := m.sent(isCommit)
		require.InDelta(t, 4, commits, 1, "20 s of work at the default of 5 s")
		time.Sleep(20 * time.Second)
		require.Equal(t, commits, m.sent(isCommit))
	})
}

func TestACommitIsRetriedPastWhatTimeCanCure(t *testing.T) {
	errs := byName(kerr.CoordinatorLoadInProgress, kerr.NotCoordinator, kerr.CoordinatorNotAvailable, kerr.RequestTimedOut)
	each(t, kit.RunFake, errs, func(t *testing.T, e *kit.Env, err *kerr.Error) {
		m := join(e, filled(e, 1, 5), setup{opts: with(noTimedCommit())})
		rec := m.breakAt(2)
		fault := failPartitions(e, kmsg.OffsetCommit, err, 3)
		require.NoError(t, m.Commit(e.Context(), rec))
		require.Equal(t, 3, fault.Hits())
		require.Equal(t, offsets{0: 3}, m.stored())
		require.True(t, m.Owns(rec))
	})
}

func TestACommitWhoseReplyIsLostIsSentAgain(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{opts: with(noTimedCommit())})
		rec := m.breakAt(2)
		m.link.DropReply(kmsg.OffsetCommit)
		require.NoError(t, m.Commit(e.Context(), rec))
		require.Equal(t, []int64{3, 3}, m.commitsOf(0))
	})
}

func TestCommitGivesUpAfterAMinute(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{opts: with(slowHeartbeats(e), noTimedCommit(), kloop.WithFetchWait(10*time.Second, 1))})
		rec := m.breakAt(2)
		fault := failPartitions(e, kmsg.OffsetCommit, kerr.CoordinatorLoadInProgress, forever)
		began := time.Now()
		err := m.Commit(context.Background(), rec)
		require.ErrorIs(t, err, asSarama(kerr.CoordinatorLoadInProgress))
		require.InDelta(t, 60, time.Since(began).Seconds(), 5)
		require.Less(t, fault.Hits(), 150, "no backoff")

		fault.Remove()
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 3})
	})
}

func TestACommitFailsPerPartition(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 2, 5), setup{manual: true, opts: with(noTimedCommit())})
		recs := e.Poll(m.sub, 10)
		failPartitions(e, kmsg.OffsetCommit, kerr.TopicAuthorizationFailed, 1, 1)

		err := m.Commit(e.Context(), recs...)
		require.ErrorIs(t, err, asSarama(kerr.TopicAuthorizationFailed))
		var failed *kloop.PartitionError
		require.ErrorAs(t, err, &failed)
		require.Equal(t, m.tp(1), failed.TopicPartition)
		require.Equal(t, offsets{0: 5}, m.stored())

		require.NoError(t, m.Commit(e.Context()))
		require.Equal(t, offsets{0: 5, 1: 5}, m.stored())
	})
}

func TestATimedCommitThatNeedsADecisionReachesTheReader(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{opts: with(kloop.WithAutoCommit(time.Second))})
		denied := failPartitions(e, kmsg.OffsetCommit, kerr.TopicAuthorizationFailed, forever)
		m.read(nil)
		require.NoError(t, denied.Wait(e.Context(), 3))
		require.NotEmpty(t, m.errs.all())
		require.ErrorIs(t, m.errs.all()[0], asSarama(kerr.TopicAuthorizationFailed))

		denied.Remove()
		m.awaitStored(offsets{0: 5})
	})
}

func TestARetryNeverOvertakesANewerCommit(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{manual: true, opts: with(noTimedCommit())})
		e.Poll(m.sub, 10)
		failPartitions(e, kmsg.OffsetCommit, kerr.CoordinatorLoadInProgress, 2)
		first := m.link.HoldReply(kmsg.OffsetCommit)
		var commits []*task
		for _, offset := range []int64{8, 9, 4} {
			commits = append(commits, start(e, func() error { return m.CommitOffsets(e.Context(), checkpoint(m.tp(0), offset)) }))
			settle(e)
		}
		first.Release()
		for _, commit := range commits {
			require.NoError(t, commit.wait())
		}
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 4})
		sent := m.commitsOf(0)
		require.Equal(t, []int64{4}, slices.Compact(sent[slices.Index(sent, 4):]))
	})
}

func TestACancelledCommitReturnsAtOnceAndKeepsItsMark(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{manual: true, opts: with(noTimedCommit())})
		rec := m.breakAt(4)
		held := m.link.HoldRequest(kmsg.OffsetCommit)
		ctx, cancel := context.WithCancel(e.Context())
		commit := start(e, func() error { return m.Commit(ctx, rec) })
		held.Wait()
		cancel()
		require.ErrorIs(t, commit.wait(), context.Canceled)

		held.Release()
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 5})
	})
}

func TestCloseAnswersTheCallsThatStillWait(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{manual: true, opts: with(kloop.WithCloseTimeout(2 * time.Second))})
		rec := m.breakAt(4)
		m.link.BlackHole()
		ctx := context.Background()
		calls := []*task{
			start(e, func() error { return m.Commit(ctx, rec) }),
			start(e, func() error { _, err := m.Committed(ctx); return err }),
			start(e, func() error { _, err := m.Offsets(ctx, kloop.AtEnd(), m.tp(0)); return err }),
			start(e, func() error { _, err := m.Partitions(ctx, "other"); return err }),
		}
		settle(e)
		require.Error(t, m.Close())
		settle(e)
		for i, call := range calls {
			require.False(t, call.running(), "call %d", i)
			require.Error(t, call.err, "call %d", i)
		}
	})
}

func TestHeartbeatsToASlowCoordinatorLeaveRoomForCommits(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{opts: with(noTimedCommit())})
		m.breakAt(3)
		var slow atomic.Bool
		slow.Store(true)
		defer slow.Store(false)
		fake := e.Kfake()
		fake.ControlKey(keyFor(e, kmsg.Heartbeat).Int16(), func(kmsg.Request) (kmsg.Response, error, bool) { //nolint:revive // kfake's signature.
			if fake.KeepControl(); slow.Load() {
				fake.SleepControl(func() { time.Sleep(6 * time.Second) }) // longer than the interval
			}
			return nil, nil, false
		})
		m.awaitHeartbeats(2)
		require.NoError(t, m.Commit(e.Context()))
		require.Equal(t, offsets{0: 3}, m.stored())
		slow.Store(false)
		time.Sleep(6 * time.Second) // the last slow reply
	})
}
