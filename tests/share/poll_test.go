package share_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestPollAcceptsOnlyWhatTheApplicationAccepts(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 6)
		var seen outcomes
		c := e.member(seen.option(), kloop.WithMaxPollRecords(3))
		recs := e.poll(c, 6) // the second Poll accepts nothing
		require.Equal(t, map[int64]int{0: 1, 1: 1, 2: 1, 3: 1, 4: 1, 5: 1}, deliveries(recs))
		require.Equal(t, cluster.Value(0, 2), recs[2].Value)
		require.Equal(t, 6, e.status(c).Held)

		require.NoError(t, c.Accept(recs[4].Clone(), recs[0]))
		require.NoError(t, c.Reject(recs[1]))
		require.NoError(t, c.Release(recs[2]))
		require.NoError(t, c.Flush(e.Context()))
		status := e.status(c)
		require.Equal(t, [2]int{2, 0}, [2]int{status.Held, status.Pending})
		require.NoError(t, c.Close())

		require.Equal(t, map[kloop.ShareOutcome]int{kloop.ShareAccepted: 2, kloop.ShareRejected: 1, kloop.ShareReleased: 3}, seen.counts)
		require.Equal(t, map[int64]int{2: 2, 3: 2, 5: 2}, e.remaining())
	})
}

func TestPollAcquiresNothingAhead(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 4)
		c := e.member(kloop.WithMaxPollRecords(2))
		require.NoError(t, c.Accept(e.poll(c, 2)...))
		require.NoError(t, c.Flush(e.Context()))
		require.NoError(t, c.Close())
		require.Equal(t, map[int64]int{2: 1, 3: 1}, e.remaining())
	})
}

func TestACancelledPollLosesNothing(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		c := e.member()
		ctx, cancel := context.WithTimeout(e.Context(), 200*time.Millisecond)
		defer cancel()
		_, err := c.Poll(ctx)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		e.Fill(e.topic, 2)
		require.Equal(t, map[int64]int{0: 1, 1: 1}, deliveries(e.poll(c, 2)))
	})
}

func TestARecordIsAcknowledgedOnceAndOnlyByItsConsumer(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		first := e.member()
		old := e.poll(first, 1)[0]
		require.NoError(t, first.Release(old))
		require.ErrorIs(t, first.Accept(old), kloop.ErrLockLost)

		// Nor does the old copy stand for the same record when it comes again.
		require.Equal(t, 2, e.poll(first, 1)[0].Deliveries())
		require.ErrorIs(t, first.Accept(old), kloop.ErrLockLost)
		require.NoError(t, first.Close())
		require.ErrorIs(t, first.Accept(old), kloop.ErrClosed)

		second := e.member()
		require.Equal(t, 3, e.poll(second, 1)[0].Deliveries())
		require.ErrorIs(t, second.Accept(old), kloop.ErrLockLost)
		require.ErrorContains(t, second.Accept(kloop.Record{Topic: e.topic}), "not read from a share group")
		require.Equal(t, 1, e.status(second).Held)
	})
}

func TestRecordsOfAConsumerAndOfAShareConsumerDoNotMix(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		plain, err := kloop.NewConsumer(e.Brokers(), kloop.WithDialer(e.Dial))
		require.NoError(t, err)
		defer plain.Close()
		sub, err := plain.Assign(e.Context(), map[kloop.TopicPartition]kloop.Position{{Topic: e.topic}: kloop.AtOffset(1)})
		require.NoError(t, err)
		recs, err := sub.Poll(e.Context())
		require.NoError(t, err)
		require.Zero(t, recs[0].Deliveries())

		c := e.member()
		require.Error(t, plain.Mark(e.poll(c, 2)[1]))
		require.ErrorContains(t, c.Accept(recs[0]), "not read from a share group")
	})
}

// The broker acquires the offsets of markers too. Left unacknowledged, they would
// stall the partition.
func TestTransactionMarkersAreAcknowledgedAndAbortedRecordsLeftOut(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		p := e.Producer(cluster.Transactional(e.Name("txn")))
		for _, end := range []func(){p.Commit, p.Abort, p.Commit} {
			p.Begin()
			p.Produce(e.topic, cluster.Record{Value: []byte("v")})
			end()
		}
		e.Produce(e.topic, cluster.Record{Value: []byte("v")})
		c := e.member(kloop.WithMaxPollRecords(1))
		recs := e.poll(c, 3)
		require.Equal(t, map[int64]int{0: 1, 4: 1, 6: 1}, deliveries(recs))
		require.NoError(t, c.Accept(recs...))
		require.NoError(t, c.Flush(e.Context()))
		require.Zero(t, e.status(c).Held)
	}, "share.isolation.level", "read_committed")
}

func TestEveryCodecIsRead(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		for _, codec := range cluster.Codecs {
			e.Fill(e.topic, 5, cluster.Codec(codec))
		}
		// Three at a time start and end inside batches.
		for i, r := range e.poll(e.member(kloop.WithMaxPollRecords(3)), 25) {
			require.Equal(t, cluster.Value(0, int64(i)), r.Value)
		}
	})
}

func TestABatchThatCannotBeReadIsReportedAndNeverAcknowledged(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Producer(cluster.Codec(cluster.Codecs[1])).Produce(e.topic, cluster.Record{Value: make([]byte, 100_000)})
		c := e.member(kloop.WithMaxBatchBytes(1000))
		_, err := c.Poll(e.Context())
		require.ErrorIs(t, err, kloop.ErrBatchTooLarge)
		var where *kloop.PartitionError
		require.ErrorAs(t, err, &where)
		require.Zero(t, where.Offset)
		require.NoError(t, c.Close())
		require.Equal(t, map[int64]int{0: 2}, e.remaining())
	})
}

func TestAnAcknowledgementDoesNotWaitLongBehindAnIdleFetch(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		c := e.member(kloop.WithFetchWait(10*time.Second, 1))
		rec := e.poll(c, 1)[0]
		e.start(c, func(context.Context, kloop.Record) error { return nil })
		time.Sleep(7777 * time.Millisecond)
		begun := time.Now()
		require.NoError(t, c.Accept(rec))
		require.NoError(t, c.Flush(e.Context()))
		require.LessOrEqual(t, time.Since(begun), 100*time.Millisecond)
	})
}

func TestAFastPollLoopIsServedAheadUntilItSlowsDown(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 5000)
		c, polled := e.member(), 0
		for polled < 2000 {
			recs := e.poll(c, 1)
			require.NoError(t, c.Accept(recs...))
			polled += len(recs)
		}
		e.Await("records to be acquired ahead", func() bool { return e.status(c).Held > 500 })
		time.Sleep(3 * time.Second)
		require.LessOrEqual(t, e.status(c).Held, 500)
		require.NoError(t, c.Close())
		require.Len(t, e.remaining(), 5000-polled)
	})
}
