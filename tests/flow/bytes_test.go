package flow

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/cluster/slowlink"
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

// Only some partitions fit into the budget at a time, so others always wait for room.
func TestNothingIsFetchedTwiceWhenBatchesOutnumberTheBudget(t *testing.T) {
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		valueBytes := scaled(80_000)
		b := newBacklog(t, c, 100, 0, 2*100*10*valueBytes, valueBytes)
		for _, workers := range []int{1, 16} {
			const handler = 50 * time.Millisecond
			client := b.connect(near)
			took := b.readN(client, run(kloop.WithWorkers(workers)), b.records, func(kloop.Record) { time.Sleep(handler) })
			client.close()
			require.Less(t, client.network.Received(), b.records*valueBytes*11/10, "%d workers", workers)
			require.Less(t, took, time.Duration(b.records/workers)*handler*10/9, "%d workers", workers)
		}
	})
}

func TestStalledPartitionsGiveTheirRoomToOthersOnce(t *testing.T) {
	const partitions, stalled = 100, 90
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		valueBytes := scaled(80_000)
		b := newBacklog(t, c, partitions, 0, 3*partitions*10*valueBytes, valueBytes)
		client, anHourOn := b.connect(near), time.Now().Add(time.Hour)
		delayed := kloop.WithNotBefore(func(rec kloop.Record) time.Time {
			if rec.Partition < stalled {
				return anHourOn
			}
			return time.Time{}
		})
		var handled atomic.Int64
		b.start(client, run(kloop.WithWorkers(4), delayed), func(kloop.Record) { handled.Add(1) })
		time.Sleep(time.Minute)
		require.EqualValues(t, (partitions-stalled)*b.each.Records(), handled.Load())

		before := client.network.Received()
		time.Sleep(time.Minute)
		require.Less(t, client.network.Received()-before, 20*valueBytes, "more than offsets and empty replies")
	})
}

// kfake sends whole batches only.
func TestKafkaCutsLittleOffAtTheEndOfAFetch(t *testing.T) {
	const partitions, valueBytes = 4, 10_000
	c := cluster.Real(t)
	b := &backlog{Cluster: c, t: t, topic: c.Topic(partitions), partitions: partitions}
	producer, random := c.Producer(func(cfg *sarama.Config) { cfg.Producer.Flush.Frequency = 20 * time.Millisecond }), rand.New(rand.NewPCG(1, 2))
	for range 60 {
		var recs []cluster.Record
		for partition := range int32(partitions) {
			recs = append(recs, slices.Repeat([]cluster.Record{{Partition: partition, Value: make([]byte, valueBytes)}}, 5+random.IntN(30))...)
		}
		producer.Produce(b.topic, recs...)
		b.records += len(recs)
	}
	for _, handler := range []time.Duration{0, 500 * time.Microsecond} {
		client := b.connect(slowlink.Shape{}, kloop.WithBufferBytes(defaultBudget))
		b.readN(client, records, b.records, func(kloop.Record) { time.Sleep(handler) })
		fetched := float64(client.network.Received()) / float64(b.records*valueBytes)
		t.Logf("handler %v: fetched %.3f", handler, fetched)
		require.Less(t, fetched, 1.1)
		client.close()
	}
}
