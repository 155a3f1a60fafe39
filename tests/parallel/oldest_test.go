package parallel_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// withMarkers returns a topic with a record at each of n even offsets, and a
// transaction marker after each.
func withMarkers(e *kit.Env, n int) string {
	topic := e.Topic(1)
	p := e.Producer(cluster.Transactional(e.Name("producer")))
	for range n {
		p.Begin()
		p.Produce(topic, keyed("a")...)
		p.Commit()
	}
	return topic
}

func TestSeekPastOldestSkipsTheRecordThatHoldsThePartitionUp(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := withMarkers(e, 3), e.Consumer()
		stuck, last := newStall(e, at(0, 2)), newSignal(e)
		run(e, e.Subscribe(c, topic), func(ctx context.Context, rec kloop.Record) error {
			if rec.Offset == 4 {
				last.fire()
			}
			return stuck.handle(ctx, rec)
		})
		e.Await("the second record", func() bool { return len(stuck.begun.offsets(0)) == 2 })
		p := awaitPartition(e, c, part(topic, 0), "the first record to be done", func(p kloop.PartitionStatus) bool { return p.Done > 0 })
		require.EqualValues(t, 2, p.Oldest)

		require.NoError(t, c.Seek(e.Context(), p.TopicPartition, kloop.AtOffset(p.Oldest+1)))
		stuck.release.fire()
		last.await("the last record")
		require.NoError(t, c.Close())
		require.Equal(t, []int64{0, 2, 4}, stuck.begun.offsets(0))
	})
}

func TestOldestNamesARecordWhateverTheOrderOfAcks(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := withMarkers(e, 4), e.Consumer()
		recs := e.Poll(e.Subscribe(c, topic, manual), 4)
		for _, step := range []struct{ ack, oldest int64 }{{4, 0}, {0, 2}, {2, 6}, {6, -1}} {
			require.NoError(t, c.Ack(recs[step.ack/2]))
			require.Equal(t, step.oldest, status(e, c).Partitions[0].Oldest, "after offset %d", step.ack)
		}
	})
}

func TestPositionNamesTheRecordThatWasPutBack(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := withMarkers(e, 2), e.Consumer()
		for rec, err := range e.Subscribe(c, topic).Records(e.Context()) {
			require.NoError(t, err)
			if rec.Offset == 2 {
				break
			}
		}
		require.EqualValues(t, 2, status(e, c).Partitions[0].Position)
	})
}
