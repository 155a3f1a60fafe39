package parallel_test

import (
	"context"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func subscribeToEnd(b *testing.B, c *cluster.Cluster, topic string, opts ...kloop.SubscribeOption) (*kloop.Consumer, *kloop.Subscription) {
	b.Helper()
	consumer, err := kloop.NewConsumer(c.Brokers(), kloop.WithGroup(c.Name("group")), kloop.WithBufferBytes(1<<20))
	require.NoError(b, err)
	b.Cleanup(func() { _ = consumer.Close() })
	sub, err := consumer.Subscribe(c.Context(), []string{topic}, append(opts, toEnd)...)
	require.NoError(b, err)
	return consumer, sub
}

// BenchmarkWorkersByKey compares 64 workers with one, on one partition with
// 1,000 keys and a handler that takes 10 ms. Each is timed from its first
// handler to the end of Run.
func BenchmarkWorkersByKey(b *testing.B) {
	c := cluster.New(b, cluster.Patience(time.Hour))
	rate := func(workers, records int) float64 {
		topic := c.Topic(1)
		c.Produce(topic, spread(1, records, 1000)...)
		consumer, sub := subscribeToEnd(b, c, topic)
		began := sync.OnceValue(time.Now)
		require.NoError(b, sub.Run(c.Context(), func(context.Context, kloop.Record) error {
			began()
			time.Sleep(10 * time.Millisecond)
			return nil
		}, kloop.WithWorkers(workers), byKey))
		took := time.Since(began())
		s, err := consumer.Status(c.Context())
		require.NoError(b, err)
		require.EqualValues(b, records, s.Partitions[0].Done)
		return float64(records) / took.Seconds()
	}
	var one, many float64
	for b.Loop() {
		one += rate(1, 1000)
		many += rate(64, 20000)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(one/float64(b.N), "records/s@1")
	b.ReportMetric(many/float64(b.N), "records/s@64")
	b.ReportMetric(many/one, "speedup")
}

// BenchmarkAcksBehindAnUnfinishedRecord reports the heap that each acked record
// keeps while an earlier one is not done.
func BenchmarkAcksBehindAnUnfinishedRecord(b *testing.B) {
	const records = 500_000
	c := cluster.New(b, cluster.Patience(time.Hour))
	topic := c.Topic(1)
	c.Fill(topic, records)
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // empties the pools
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc)
	}
	var grown float64
	for b.Loop() {
		consumer, sub := subscribeToEnd(b, c, topic, manual)
		before := heap()
		for rec, err := range sub.Records(c.Context()) {
			if err == nil && rec.Offset > 0 {
				err = consumer.Ack(rec)
			}
			if err != nil {
				b.Fatal(err)
			}
		}
		grown += heap() - before
		require.NoError(b, consumer.Close())
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(grown/float64(b.N)/records, "B/ack")
}
