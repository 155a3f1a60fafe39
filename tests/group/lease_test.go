package group_test

import (
	"context"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func shuffled(recs []kloop.Record) []kloop.Record {
	recs = slices.Clone(recs)
	rand.New(rand.NewPCG(1, 2)).Shuffle(len(recs), func(i, j int) { recs[i], recs[j] = recs[j], recs[i] })
	return recs
}

func checkpoint(tp kloop.TopicPartition, offset int64) map[kloop.TopicPartition]kloop.Checkpoint {
	return map[kloop.TopicPartition]kloop.Checkpoint{tp: {Offset: offset}}
}

// handOver returns a member that has read five records from each of two
// partitions, marked none, and then given one partition to next.
func handOver(e *kit.Env) (m, next *member, stays, moved kloop.TopicPartition) {
	m = join(e, filled(e, 2, 5), setup{manual: true, opts: with(cooperative(), kloop.WithAutoCommit(100*time.Millisecond))})
	m.read(nil)
	m.awaitRecords(10)
	next = join(e, m.topic, setup{opts: with(cooperative())})
	next.read(nil)
	moved = next.awaitOwned(1)[0]
	return m, next, m.awaitOwned(1)[0], moved
}

func TestRecordsBufferedAcrossARebalanceCannotMoveTheNewOwnersOffset(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m, next, stays, moved := handOver(e)
		buffer := shuffled(m.records.all())
		e.Fill(m.topic, 5)
		next.awaitDone(10)
		require.NoError(t, next.Commit(e.Context()))
		commits := m.commitsOf(moved.Partition)

		for _, rec := range buffer {
			if partitionOf(rec) == stays {
				require.True(t, m.Owns(rec))
				require.NoError(t, m.Mark(rec))
			} else {
				require.False(t, m.Owns(rec))
				require.ErrorIs(t, m.Mark(rec), kloop.ErrNotAssigned)
			}
		}
		require.NoError(t, m.Commit(e.Context()))
		m.awaitHeartbeats(2)
		want := offsets{stays.Partition: 5, moved.Partition: 10}
		require.Equal(t, want, m.stored())
		require.Equal(t, commits, m.commitsOf(moved.Partition), "the old owner went on committing")

		require.NoError(t, next.Close())
		m.awaitDone(15)
		for _, rec := range within(buffer, moved) {
			require.False(t, m.Owns(rec), "the partition has come back, but under a new lease")
			require.ErrorIs(t, m.Mark(rec), kloop.ErrNotAssigned)
			require.ErrorIs(t, m.Ack(rec), kloop.ErrNotAssigned)
			require.ErrorIs(t, m.Commit(e.Context(), rec.Clone()), kloop.ErrNotAssigned)
		}
		require.NoError(t, m.Close())
		m.requireLeft(want)
	})
}

func TestAnOlderMarkNeverReplacesANewerOne(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 20), setup{manual: true})
		recs := shuffled(e.Poll(m.sub, 20))
		var highest int64
		for _, rec := range append(recs, recs[:3]...) {
			highest = max(highest, rec.Offset+1)
			require.NoError(t, m.Commit(e.Context(), rec))
			require.Equal(t, offsets{0: highest}, m.stored())
		}
		require.True(t, slices.IsSorted(m.commitsOf(0)))
	})
}

func TestLiveRecordsAreAppliedBesideDeadOnes(t *testing.T) {
	calls := map[string]func(*member, []kloop.Record) error{
		"Mark":   func(m *member, recs []kloop.Record) error { return m.Mark(recs...) },
		"Ack":    func(m *member, recs []kloop.Record) error { return m.Ack(recs...) },
		"Commit": func(m *member, recs []kloop.Record) error { return m.Commit(m.e.Context(), recs...) },
	}
	each(t, kit.Run, calls, func(t *testing.T, e *kit.Env, call func(*member, []kloop.Record) error) {
		m, _, stays, moved := handOver(e)
		recs := m.records.all()
		err := call(m, slices.Concat(within(recs, moved), within(recs, stays)))
		require.ErrorIs(t, err, kloop.ErrNotAssigned)
		require.ErrorContains(t, err, moved.String())
		require.NoError(t, m.Close())
		require.EqualValues(t, 5, m.stored()[stays.Partition])
	})
}

func TestCallsOnAPartitionThatIsNotOwnedAreRefusedWhole(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m, _, stays, moved := handOver(e)
		ctx := e.Context()
		for _, tp := range []kloop.TopicPartition{moved, m.tp(7), {Topic: "elsewhere"}} {
			both := map[kloop.TopicPartition]kloop.Checkpoint{stays: {Offset: 3}, tp: {Offset: 3}}
			for _, err := range []error{m.CommitOffsets(ctx, both), m.Seek(ctx, tp, kloop.AtStart()), m.Pause(ctx, stays, tp)} {
				require.ErrorIs(t, err, kloop.ErrNotAssigned)
				require.ErrorContains(t, err, tp.String())
			}
		}
		e.Fill(m.topic, 1)
		m.awaitRecords(11)
		require.NoError(t, m.Close())
		require.Zero(t, m.stored()[stays.Partition])
	})
}

func TestALossEndsTheLeasesAndCommitsNothing(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		var m *member
		var inOnLost list[error]
		m = join(e, filled(e, 1, 5), setup{manual: true, opts: with(noTimedCommit()), on: kloop.Listener{
			OnLost: func(ctx context.Context, _ []kloop.TopicPartition) error {
				inOnLost.add(m.Commit(ctx, m.records.all()...))
				inOnLost.add(m.CommitOffsets(context.WithoutCancel(ctx), checkpoint(m.tp(0), 5)))
				return nil
			},
		}})
		m.read(nil)
		old := m.awaitRecords(5)
		require.NoError(t, m.Mark(old[2]))

		m.evict()
		require.Equal(t, span(0, 5), offsetsOf(m.awaitRecords(10)[5:]))
		require.ErrorIs(t, inOnLost.all()[0], kloop.ErrNotAssigned)
		require.ErrorIs(t, inOnLost.all()[1], kloop.ErrNotAssigned)
		require.ErrorIs(t, m.Mark(old[4]), kloop.ErrNotAssigned)
		require.Zero(t, m.sent(isCommit))
	})
}

// The member joins again while its reader is busy. What the reader commits then is from
// before the loss, and could undo the work of an owner in between.
func TestCommitOffsetsIsRefusedUntilOnLostHasReturnedThoughThePartitionIsBack(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, inOnLost := filled(e, 1, 5), newBarrier(e)
		m := join(e, topic, setup{manual: true, opts: with(kloop.WithAutoCommit(0)), on: kloop.Listener{
			OnLost: func(context.Context, []kloop.TopicPartition) error {
				inOnLost.hold()
				return nil
			},
		}})
		commit := func() error { return m.CommitOffsets(e.Context(), checkpoint(m.tp(0), 2)) }
		_, inBody := m.readUpTo(2)
		held := m.records.all()[2]

		m.evict()
		e.Await("the loss", func() bool { return !m.Owns(held) })
		m.awaitAssignment(1)
		require.ErrorIs(t, commit(), kloop.ErrNotAssigned, "before OnLost")
		inBody.open()
		inOnLost.await()
		require.ErrorIs(t, commit(), kloop.ErrNotAssigned, "during OnLost")
		require.Empty(t, e.Committed(e.GroupID, topic))

		inOnLost.open()
		m.awaitCall(assigned, 2)
		require.NoError(t, commit())
		require.Equal(t, offsets{0: 2}, e.Committed(e.GroupID, topic))
	})
}

func TestALossFailsTheCommitsThatWaitOnIt(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{manual: true, opts: with(noTimedCommit())})
		m.read(nil)
		recs := m.awaitRecords(5)
		loading := failPartitions(e, kmsg.OffsetCommit, kerr.CoordinatorLoadInProgress, forever)
		commits := []*task{
			start(e, func() error { return m.Commit(e.Context(), recs[2]) }),
			start(e, func() error { return m.CommitOffsets(e.Context(), checkpoint(m.tp(0), 4)) }),
		}
		require.NoError(t, loading.Wait(e.Context(), 2))

		m.evict()
		began := time.Now()
		for _, commit := range commits {
			require.ErrorIs(t, commit.wait(), kloop.ErrNotAssigned)
		}
		require.Less(t, time.Since(began), promptly)
		loading.Remove()
		m.awaitRecords(10)
		require.NoError(t, m.Close())
		require.Equal(t, offsets{0: 0}, m.stored(), "a commit for the old lease was tried again")
	})
}

func TestARecordBelongsToTheConsumerThatReadIt(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{manual: true})
		stranger := join(e, m.topic, setup{manual: true, opts: with(kloop.WithGroup(e.Name("other")))})
		ours, theirs := m.breakAt(1), stranger.breakAt(4)

		require.False(t, m.Owns(theirs))
		require.Error(t, m.Mark(theirs))
		require.Error(t, m.Mark(kloop.Record{Topic: m.topic, Offset: 4}))
		require.NoError(t, m.Mark(ours.Clone()))
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 2})
		require.Zero(t, stranger.status().Partitions[0].Done)
	})
}

func TestSeekStartsANewLeaseAndTheOldMarkStandsUntilTheFirstNewOne(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{manual: true, opts: with(noTimedCommit())})
		_, body := m.readUpTo(7)
		old := m.records.all()
		require.NoError(t, m.Mark(old[5]))

		require.NoError(t, m.Seek(e.Context(), m.tp(0), kloop.AtOffset(2)), "Seek must not wait for the body")
		require.False(t, m.Owns(old[7]))
		require.ErrorIs(t, m.Mark(old[7]), kloop.ErrSeeked)
		body.open()
		again := m.awaitRecords(16)[8:]
		require.Equal(t, span(2, 10), offsetsOf(again))
		require.Zero(t, m.sent(isCommit))

		require.NoError(t, m.Commit(e.Context()))
		require.Equal(t, offsets{0: 6}, m.stored())
		require.NoError(t, m.Commit(e.Context(), again[0]))
		require.Equal(t, offsets{0: 3}, m.stored())
	})
}

func TestSeekForwardCommitsNothingOfWhatItSkips(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{})
		m.breakAt(3)
		require.NoError(t, m.Seek(e.Context(), m.tp(0), kloop.AtEnd()))
		reader := m.read(nil)
		e.AwaitStatus(m.Consumer, "the new position", func(s kloop.Status) bool { return s.Partitions[0].Position == 10 })
		require.NoError(t, m.Close())
		require.NoError(t, reader.wait())
		m.requireLeft(offsets{0: 3})
	})
}
