package reading

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

// place is a position and the offset that it means in a placed partition.
type place struct {
	position kloop.Position
	means    int64
}

// placed makes an hourly topic with one partition for each kind of position.
// The first two records of each are gone, and each is committed at 6.
func (e *env) placed() (topic string, places []place) {
	const kinds = 10
	topic, now := e.hourly(kinds)
	committed := map[int32]int64{}
	for partition := range int32(kinds) {
		e.DeleteRecords(topic, partition, 2)
		committed[partition] = 6
	}
	e.SetCommitted(e.GroupID, topic, committed)
	return topic, []place{
		{kloop.AtOffset(3), 3},
		{kloop.AtOffset(10), 10},
		{kloop.AtOffsetEpoch(4, 0), 4},
		{kloop.AtStart(), 2},
		{kloop.AtEnd(), 10},
		{kloop.AtTime(now.Add(-3 * time.Hour)), 7},
		{kloop.AtTime(now.Add(-3*time.Hour + time.Millisecond)), 8},
		{kloop.AtTime(now.Add(time.Hour)), 10},
		{kloop.AtTime(time.Time{}), 2},
		{kloop.AtCommitted(), 6},
	}
}

// expectPlaces requires each partition to be read from its place on.
func (r *reader) expectPlaces(c *kloop.Consumer, topic string, places []place) {
	r.e.T.Helper()
	want := offsets{}
	for i, p := range places {
		r.e.awaitPosition(c, part(topic, int32(i)), 10)
		want[int32(i)] = span(p.means, 11)
	}
	r.e.Fill(topic, 1)
	r.expect(topic, want)
}

func TestAssignStartsAtEveryKindOfPosition(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic, places := e.placed()
		var from []kloop.Position
		for _, p := range places {
			from = append(from, p.position)
		}
		var w witness
		c := e.member()
		e.read(e.assign(c, topic, from, w.listen())).expectPlaces(c, topic, places)
		w.requireUndisturbed(t)
	})
}

func TestSeekGoesToEveryKindOfPositionAndCommitsNothing(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic, places := e.placed()
		before := e.Committed(e.GroupID, topic)
		c := e.member(kloop.WithAutoCommit(10 * time.Millisecond))
		r := e.read(e.Subscribe(c, topic, kloop.WithManualMarks()))
		r.take(topic, 4*len(places))

		for i, p := range places {
			require.NoError(t, c.Seek(e.Context(), part(topic, int32(i)), p.position))
		}
		r.expectPlaces(c, topic, places)
		require.NoError(t, c.Commit(e.Context()))
		require.NoError(t, c.Close())
		require.Equal(t, before, e.Committed(e.GroupID, topic))
	})
}

func TestSeekInOnAssignedComesBeforeAnyFetch(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic, places := e.placed()
		c := e.member()
		r := e.read(e.Subscribe(c, topic, kloop.WithListener(kloop.Listener{
			OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) (err error) {
				for _, tp := range tps {
					err = errors.Join(err, c.Seek(ctx, tp, places[tp.Partition].position))
				}
				return err
			},
		})))
		r.expectPlaces(c, topic, places)
		for i, p := range places {
			require.Equal(t, p.means, e.tap.asked(part(topic, int32(i)))[0], "partition %d", i)
		}
	})
}

func TestSeekInOnGapWinsOverTheJump(t *testing.T) {
	for name, result := range map[string]error{"returning nil": nil, "returning an error": errors.New("handled by a seek")} {
		t.Run(name, func(t *testing.T) {
			inGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 20)
				e.SetCommitted(e.GroupID, topic, map[int32]int64{0: 5})
				e.DeleteRecords(topic, 0, 10)
				var calls atomic.Int32
				c := e.member()
				r := e.readPastErrors(e.Subscribe(c, topic, kloop.WithListener(kloop.Listener{
					OnGap: func(ctx context.Context, g kloop.Gap) error {
						calls.Add(1)
						return errors.Join(c.Seek(ctx, g.TopicPartition, kloop.AtOffset(17)), result)
					},
				})))
				r.expect(topic, offsets{0: span(17, 20)})
				e.awaitFetches(2)
				require.Equal(t, int32(1), calls.Load())
				require.NotContains(t, e.tap.asked(part(topic, 0)), int64(10))
			})
		})
	}
}

func TestTheOldMarkStandsAfterASeekUntilANewOneReplacesIt(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 10)
		c := e.member()
		r := e.read(e.Subscribe(c, topic, kloop.WithManualMarks()))
		old := r.expect(topic, offsets{0: span(0, 10)})
		require.NoError(t, c.Mark(old[7]))

		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(2)))
		require.ErrorIs(t, c.Mark(old[9]), kloop.ErrSeeked)
		require.False(t, c.Owns(old[9]))
		again := r.expect(topic, offsets{0: span(2, 10)})
		require.NoError(t, c.Commit(e.Context()))
		require.Equal(t, map[int32]int64{0: 8}, e.Committed(e.GroupID, topic))

		require.NoError(t, c.Commit(e.Context(), again[1]))
		require.Equal(t, map[int32]int64{0: 4}, e.Committed(e.GroupID, topic))
	})
}

func TestSeekInTheLoopBodyTakesEffectWithTheNextRecord(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 10)
		c := e.loner()
		jumps := map[int64]int64{2: 6, 7: 4}
		var got []int64
		for rec, err := range e.assignAll(c, topic).Records(e.Context()) {
			require.NoError(t, err)
			if got = append(got, rec.Offset); rec.Offset == 9 {
				break
			}
			if to, ok := jumps[rec.Offset]; ok {
				delete(jumps, rec.Offset)
				require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(to)))
			}
		}
		require.Equal(t, []int64{0, 1, 2, 6, 7, 4, 5, 6, 7, 8, 9}, got)
	})
}

func TestALateReplyDoesNotUndoASeek(t *testing.T) {
	for _, key := range []kmsg.Key{kmsg.OffsetFetch, kmsg.ListOffsets, kmsg.Fetch} {
		t.Run(key.Name(), func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 10)
				late := e.link.HoldReply(key)
				c := e.member()
				r := e.read(e.assign(c, topic, at(kloop.AtCommitted())))
				late.Wait()
				require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(7)))
				late.Release()
				r.expect(topic, offsets{0: span(7, 10)})
				e.Fill(topic, 1)
				r.expect(topic, offsets{0: {10}})
			})
		})
	}
}

func TestALateOutOfRangeReplyDoesNotUndoASeek(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 10)
		late := e.link.HoldReply(kmsg.Fetch)
		var w witness
		c := e.loner()
		r := e.read(e.assign(c, topic, at(kloop.AtOffset(500)), w.listen()))
		late.Wait()
		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(7)))
		late.Release()
		r.expect(topic, offsets{0: span(7, 10)})
		w.requireGaps(t)
	})
}

func TestSeekAndPauseRefuseAPartitionThatIsNotOwned(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		c, ctx := e.member(), e.Context()
		require.ErrorIs(t, c.Seek(ctx, part(topic, 0), kloop.AtStart()), kloop.ErrNotAssigned)
		r := e.read(e.Subscribe(c, topic))
		r.expect(topic, offsets{0: {0}})

		other := part(topic, 1)
		requirePartitionError(t, c.Seek(ctx, other, kloop.AtStart()), other, kloop.ErrNotAssigned)
		requirePartitionError(t, c.Resume(ctx, other), other, kloop.ErrNotAssigned)
		requirePartitionError(t, c.Pause(ctx, part(topic, 0), other), other, kloop.ErrNotAssigned)
		e.Fill(topic, 1)
		r.expect(topic, offsets{0: {1}})
	})
}

func TestSeekToTheCommittedOffsetKeepsWhatAnotherHasCommitted(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 10), e.member()
		e.SetCommitted(e.GroupID, topic, map[int32]int64{0: 3})
		r := e.read(e.assign(c, topic, at(kloop.AtCommitted()), kloop.WithManualMarks()))
		r.expect(topic, offsets{0: span(3, 10)})
		time.Sleep(time.Second)

		e.SetCommitted(e.GroupID, topic, map[int32]int64{0: 8}) // as a producer's transaction would
		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtCommitted()))
		r.expect(topic, offsets{0: span(8, 10)})
		require.NoError(t, c.Close())
		require.Equal(t, map[int32]int64{0: 8}, e.Committed(e.GroupID, topic))
	})
}
