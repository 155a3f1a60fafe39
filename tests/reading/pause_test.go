package reading

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestNothingBufferedIsDeliveredAfterPauseReturns(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 50)
		c := e.member()
		sub := e.Subscribe(c, topic)
		var paused kloop.TopicPartition
		var got []kloop.Record
		for rec, err := range sub.Records(e.Context()) {
			require.NoError(t, err)
			if got = append(got, rec); len(got) == 1 {
				paused = part(topic, rec.Partition)
				require.NoError(t, c.Pause(e.Context(), paused))
			}
			if len(got) == 51 {
				require.NoError(t, c.Mark(rec))
				break
			}
		}
		requireFilled(t, offsets{paused.Partition: {0}, 1 - paused.Partition: span(0, 50)}, got)
		require.Equal(t, int64(1), e.awaitGate(c, paused, kloop.GatePaused).Position)

		require.NoError(t, c.Resume(e.Context(), paused))
		e.read(sub).expect(topic, offsets{paused.Partition: span(1, 50)})
	})
}

func TestPauseHoldsForPollAndAcrossASeek(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 50)
		c, tp := e.loner(kloop.WithMaxPollRecords(10)), part(topic, 0)
		sub := e.assignAll(c, topic)
		requireFilled(t, offsets{0: span(0, 10)}, e.Poll(sub, 1))

		require.NoError(t, c.Pause(e.Context(), tp))
		require.NoError(t, c.Pause(e.Context(), tp), "Pause does not count")
		recs, err := sub.Poll(e.within(5 * time.Second))
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.Empty(t, recs)
		require.NoError(t, c.Seek(e.Context(), tp, kloop.AtOffset(45)))
		_, err = sub.Poll(e.within(5 * time.Second))
		require.ErrorIs(t, err, context.DeadlineExceeded)

		require.NoError(t, c.Resume(e.Context(), tp))
		requireFilled(t, offsets{0: span(45, 50)}, e.Poll(sub, 5))
	})
}

func TestPauseInOnAssignedComesBeforeAnyFetch(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 5)
		c := e.member()
		r := e.read(e.Subscribe(c, topic, kloop.WithListener(kloop.Listener{
			OnAssigned: func(ctx context.Context, _ []kloop.TopicPartition) error { return c.Pause(ctx, part(topic, 0)) },
		})))
		r.expect(topic, offsets{1: span(0, 5)})
		e.awaitFetches(2)
		require.Empty(t, e.tap.asked(part(topic, 0)))

		require.NoError(t, c.Resume(e.Context(), part(topic, 0)))
		r.expect(topic, offsets{0: span(0, 5)})
	}, cluster.Nodes(1))
}

func TestAPauseEndsWithTheAssignment(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 3)
		var w witness
		c := e.member(cooperative())
		r := e.read(e.Subscribe(c, topic, w.listen()))
		r.expect(topic, offsets{0: span(0, 3), 1: span(0, 3)})
		require.NoError(t, c.Pause(e.Context(), part(topic, 0), part(topic, 1)))

		other := e.Consumer(cooperative())
		e.read(e.Subscribe(other, topic))
		moved := e.AwaitStatus(other, "a partition to move", func(s kloop.Status) bool { return len(s.Partitions) == 1 }).Partitions[0]
		require.NoError(t, other.Close())
		e.Await("the partition to come back", func() bool { return len(w.assigned.all()) == 3 })

		e.Fill(topic, 3)
		r.expect(topic, offsets{moved.Partition: span(3, 6)})
		e.awaitGate(c, part(topic, 1-moved.Partition), kloop.GatePaused)
	})
}
