package flow

import (
	"fmt"
	"log/slog"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestEachByteIsFetchedOnceWhileTheWorkersStayBusy(t *testing.T) {
	const partitions, valueBytes = 24, 2000
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		b := newBacklog(t, c, partitions, 0, scaled(120<<20), valueBytes)
		for _, tc := range []struct {
			workers int
			handler time.Duration
			order   kloop.Order
		}{
			{1, 0, kloop.OrderByPartition},
			{1, 50 * time.Millisecond, kloop.OrderByPartition},
			{8, 20 * time.Millisecond, kloop.OrderByPartition},
			{32, 5 * time.Millisecond, kloop.OrderByPartition},
			{32, time.Millisecond, kloop.Unordered},
			{200, 50 * time.Millisecond, kloop.Unordered},
		} {
			name, client := fmt.Sprintf("%+v", tc), b.connect(near)
			read := run(kloop.WithWorkers(tc.workers), kloop.WithOrder(tc.order))
			took := b.readN(client, read, b.records, func(kloop.Record) { time.Sleep(tc.handler) })
			client.close()

			fetched := float64(client.network.Received()) / float64(b.records*valueBytes)
			usable := tc.workers
			if tc.order == kloop.OrderByPartition {
				usable = min(usable, partitions)
			}
			busy := tc.handler.Seconds() * float64(b.records) / float64(usable) / took.Seconds()
			t.Logf("%s: fetched %.2f, busy %.2f", name, fetched, busy)
			require.Less(t, fetched, 1.1, name)
			if tc.handler > 0 {
				require.Greater(t, busy, 0.9, name)
			}
		}
	}, cluster.Patience(2*time.Hour))
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // empties the pools
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// The heap is measured against what is left after Close, since kfake and the harness share it.
func TestTheHeapStaysNearTheBudgetBehindAStalledReader(t *testing.T) {
	budget := scaled(defaultBudget)
	for _, partitions := range []int{1, 24, scaled(10_000)} {
		t.Run(fmt.Sprintf("%d partitions", partitions), func(t *testing.T) {
			cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
				b := newBacklog(t, c, int32(partitions), 0, 3*budget, 1000)
				held := func() int {
					client := b.connect(far, kloop.WithLogger(slog.New(slog.DiscardHandler)))
					defer client.close()
					// Fast reading first makes the fetches as large as they get.
					b.readN(client, records, b.records/2, func(kloop.Record) {})
					time.Sleep(time.Minute)
					status, err := client.Status(b.Context())
					require.NoError(t, err)
					require.LessOrEqual(t, status.BufferedBytes, budget)
					require.True(t, status.Ready, status.Reason)
					client.network.Close() // kfake keeps a buffer for each connection
					synctest.Wait()
					return liveHeap()
				}()
				held -= liveHeap()
				t.Logf("%.2f of the budget", float64(held)/float64(budget))
				require.Less(t, held, budget*3/2)
			})
		})
	}
}
