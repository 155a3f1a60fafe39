package flow

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// eachLayout runs a test with one quiet partition, the last, behind backlogs that
// exceed the budget.
func eachLayout(t *testing.T, test func(*testing.T, *backlog)) {
	for _, layout := range []struct{ behind, brokers int }{{1, 1}, {1, 3}, {24, 1}, {24, 3}} {
		t.Run(fmt.Sprintf("%d backlogs on %d brokers", layout.behind, layout.brokers), func(t *testing.T) {
			cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
				test(t, newBacklog(t, c, int32(layout.behind), 1, scaled(96<<20), 1000))
			}, cluster.Nodes(layout.brokers))
		})
	}
}

// trickle writes to the quiet partition now and then, and returns the longest wait
// for a signal that the record has been seen.
func (b *backlog) trickle(seen <-chan struct{}) (longest time.Duration) {
	for _, pause := range []time.Duration{300, 0, 7, 130, 510} {
		time.Sleep(pause * time.Millisecond)
		b.Append(b.topic, b.partitions-1, cluster.Backlog{Batches: 1, BatchRecords: 1, ValueBytes: 1})
		written := time.Now()
		receive(b, seen)
		longest = max(longest, time.Since(written))
	}
	return longest
}

// isNew reports whether a record is one that trickle writes from now on.
func (b *backlog) isNew() func(kloop.Record) bool {
	quiet := b.partitions - 1
	end := b.EndOffsets(b.topic)[quiet]
	return func(rec kloop.Record) bool { return rec.Partition == quiet && rec.Offset >= end }
}

func TestAQuietPartitionDoesNotWaitBehindBacklogs(t *testing.T) {
	eachLayout(t, func(t *testing.T, b *backlog) {
		for name, read := range map[string]reader{"Records": records, "Run": run(), "Run with 4 workers": run(kloop.WithWorkers(4))} {
			c, isNew, seen := b.connect(near), b.isNew(), make(chan struct{}, 1)
			var handled atomic.Int64
			stop := b.start(c, read, func(rec kloop.Record) {
				if isNew(rec) {
					seen <- struct{}{}
				}
				handled.Add(1)
				time.Sleep(time.Millisecond)
			})
			longest := b.trickle(seen)
			t.Logf("%s: %v", name, longest)
			require.Less(t, longest, 100*time.Millisecond, name)
			require.Less(t, int(handled.Load()), b.records/2, "%s: the backlogs ran out", name)
			stop()
			c.close()
		}
	})
}

func TestAQuietPartitionsRecordIsInTheNextBatch(t *testing.T) {
	readers := map[string]func(context.Context, *kloop.Subscription) iter.Seq2[[]kloop.Record, error]{
		"Poll": func(ctx context.Context, sub *kloop.Subscription) iter.Seq2[[]kloop.Record, error] {
			return func(yield func([]kloop.Record, error) bool) {
				for yield(sub.Poll(ctx)) {
				}
			}
		},
		"Batches": func(ctx context.Context, sub *kloop.Subscription) iter.Seq2[[]kloop.Record, error] {
			return sub.Batches(ctx, 500, time.Second)
		},
	}
	eachLayout(t, func(t *testing.T, b *backlog) {
		for name, batches := range readers {
			c, isNew, count := b.connect(near), b.isNew(), 0
			for batch, err := range batches(b.Context(), c.sub) {
				require.NoError(t, err, name)
				require.Equal(t, count > 0, slices.ContainsFunc(batch, isNew), "%s, batch %d", name, count)
				count++
				if count == 5 {
					break
				}
				isNew = b.isNew()
				b.Append(b.topic, b.partitions-1, cluster.Backlog{Batches: 1, BatchRecords: 1, ValueBytes: 1})
				time.Sleep(100 * time.Millisecond) // the work on this batch
			}
			c.close()
		}
	})
}

func TestBusyPartitionsShareTheReaderEvenly(t *testing.T) {
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		const partitions = 24
		b := newBacklog(t, c, partitions, 0, scaled(192<<20), 1000)
		for name, read := range map[string]reader{"Records": records, "Run": run()} {
			var counts [partitions]int
			client := b.connect(near)
			b.readN(client, read, b.records/2, func(rec kloop.Record) {
				counts[rec.Partition]++
				time.Sleep(time.Millisecond)
			})
			client.close()
			for _, count := range counts {
				require.InEpsilon(t, b.records/2/partitions, count, 0.25, "%s: %v", name, counts)
			}
		}
	})
}

func TestABacklogIsReadWhileASlowPartitionHoldsMostOfTheBudget(t *testing.T) {
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		b := newBacklog(t, c, 1, 1, scaled(96<<20), 1000)
		// The fetches of partition 0 are as large as they get by the time that its handler turns slow.
		slowFrom, done := int64(scaled(36<<20)/1000), make(chan struct{})
		b.start(b.connect(far), run(kloop.WithWorkers(2)), func(rec kloop.Record) {
			switch {
			case rec.Partition == 0 && rec.Offset >= slowFrom:
				time.Sleep(50 * time.Millisecond)
			case rec.Partition == 1 && rec.Offset == int64(b.records-1):
				close(done)
			}
		})
		time.Sleep(5 * time.Second)
		b.Append(b.topic, 1, b.each)
		written := time.Now()
		receive(b, done)
		t.Logf("took %v", time.Since(written))
		require.Less(t, time.Since(written), 10*time.Second)
	}, cluster.Nodes(1), cluster.Patience(time.Hour))
}
