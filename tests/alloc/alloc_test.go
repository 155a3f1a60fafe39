// Package alloc_test counts allocations through the public API. The count is the
// whole process's, so these tests do not run in parallel.
package alloc_test

import (
	"bytes"
	"context"
	"fmt"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	// records is enough that a queue of Run's, if it grows to its full size late, stays under fewBytes.
	records   = 40_000
	valueSize = 100
	// fewAllocs, for each record, leaves room for what a batch, a Poll or a
	// worker's start allocates.
	fewAllocs = 0.05
	// fewBytes, for each record, is too little for a copy of its value.
	fewBytes = valueSize / 2
)

// reader gives each record to see, until the subscription is stopped.
type reader func(ctx context.Context, sub *kloop.Subscription, see func(kloop.Record)) error

func loop(ctx context.Context, sub *kloop.Subscription, see func(kloop.Record)) error {
	for rec, err := range sub.Records(ctx) {
		if err != nil {
			return err
		}
		see(rec)
	}
	return nil
}

func batches(ctx context.Context, sub *kloop.Subscription, see func(kloop.Record)) error {
	for recs, err := range sub.Batches(ctx, 500, 0) {
		if err != nil {
			return err
		}
		for _, rec := range recs {
			see(rec)
		}
	}
	return nil
}

func poll(ctx context.Context, sub *kloop.Subscription, see func(kloop.Record)) error {
	for {
		recs, err := sub.Poll(ctx)
		if err != nil {
			return err
		}
		for _, rec := range recs {
			see(rec)
		}
	}
}

func run(opts ...kloop.RunOption) reader {
	return func(ctx context.Context, sub *kloop.Subscription, see func(kloop.Record)) error {
		return sub.Run(ctx, func(_ context.Context, rec kloop.Record) error {
			see(rec)
			return nil
		}, opts...)
	}
}

// fill returns a topic of records that have a key and three headers.
func fill(c *cluster.Cluster, opts ...cluster.ProducerOption) string {
	all := make([]cluster.Record, records)
	for i := range all {
		all[i] = cluster.Record{
			Key: fmt.Appendf(nil, "key-%d", i%50), Value: fmt.Appendf(nil, "%0*d", valueSize, i),
			Headers: []cluster.Header{{Key: "trace", Value: []byte("abc")}, {Key: "type", Value: []byte("json")}, {Key: "null"}},
		}
	}
	topic := c.Topic(1)
	c.Producer(opts...).Produce(topic, all...)
	return topic
}

func subscribe(t *testing.T, c *cluster.Cluster, topic string, opts ...kloop.SubscribeOption) *kloop.Subscription {
	t.Helper()
	consumer, err := kloop.NewConsumer(c.Brokers(),
		kloop.WithGroup(c.Name("group")), kloop.WithDialer(c.Dial), kloop.WithFetchBytes(8<<20, 8<<20))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, consumer.Close()) })
	sub, err := consumer.Subscribe(c.Context(), []string{topic}, opts...)
	require.NoError(t, err)
	return sub
}

// cost is what is allocated for each record.
type cost struct{ allocs, bytes float64 }

// measure reads a topic that comes in one fetch, and counts over its second half,
// when queues have grown to size and the broker is at rest.
func measure(t *testing.T, c *cluster.Cluster, topic string, read reader, opts ...kloop.SubscribeOption) cost {
	t.Helper()
	sub := subscribe(t, c, topic, opts...)
	var before, after runtime.MemStats
	var seen, whole atomic.Int64
	err := read(c.Context(), sub, func(rec kloop.Record) {
		if len(rec.Value) == valueSize && len(rec.Headers) == 3 {
			whole.Add(1)
		}
		switch seen.Add(1) {
		case records / 2:
			runtime.ReadMemStats(&before)
		case records:
			runtime.ReadMemStats(&after)
			assert.NoError(t, sub.Stop(c.Context()))
		}
	})
	if err != nil {
		require.ErrorIs(t, err, kloop.ErrStopped)
	}
	require.EqualValues(t, records, whole.Load())
	got := cost{float64(after.Mallocs-before.Mallocs) / (records / 2), float64(after.TotalAlloc-before.TotalAlloc) / (records / 2)}
	t.Logf("%.4f allocations and %.1f bytes for each record", got.allocs, got.bytes)
	return got
}

func TestNoReaderAllocatesForEachRecord(t *testing.T) {
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		topic := fill(c)
		for name, read := range map[string]reader{
			"Records": loop, "Batches": batches, "Poll": poll, "Run": run(), "Run with workers": run(kloop.WithWorkers(8)),
		} {
			t.Log(name)
			assert.Less(t, measure(t, c, topic, read).allocs, fewAllocs, name)
			reused := measure(t, c, topic, read, kloop.WithBufferReuse())
			assert.Less(t, reused.allocs, fewAllocs, "%s with reuse", name)
			if poolsKeep {
				assert.Less(t, reused.bytes, float64(fewBytes), "%s with reuse", name)
			}
		}
	})
}

func TestNoCodecAllocatesForEachRecord(t *testing.T) {
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		for _, codec := range cluster.Codecs {
			t.Log(codec)
			topic := fill(c, cluster.Codec(codec), func(cfg *sarama.Config) { cfg.Producer.Flush.MaxMessages = 500 })
			assert.Less(t, measure(t, c, topic, loop).allocs, fewAllocs, codec)
			assert.Less(t, measure(t, c, topic, loop, kloop.WithBufferReuse()).allocs, fewAllocs, "%v with reuse", codec)
		}
	})
}

func TestCloneAllocatesOnceForBytesAndOnceForHeaders(t *testing.T) {
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		cloning := func(ctx context.Context, sub *kloop.Subscription, see func(kloop.Record)) error {
			return loop(ctx, sub, func(rec kloop.Record) { see(rec.Clone()) })
		}
		got := measure(t, c, fill(c), cloning, kloop.WithBufferReuse())
		assert.InDelta(t, 2, got.allocs, fewAllocs)
		assert.Greater(t, got.bytes, float64(valueSize))
	})
}

// Memory for headers is used again while other records are still being handled.
func TestRunWithReuseLeavesAHeldRecordsHeadersAlone(t *testing.T) {
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		all := make([]cluster.Record, records)
		for i := range all {
			value := fmt.Append(nil, i)
			all[i] = cluster.Record{Partition: int32(i % 2), Value: value, Headers: []cluster.Header{{Key: "copy", Value: value}}}
		}
		topic := c.Topic(2)
		c.Produce(topic, all...)
		sub := subscribe(t, c, topic, kloop.WithBufferReuse())

		var seen, wrong atomic.Int64
		var held atomic.Int32
		otherDone := make(chan struct{})
		require.NoError(t, sub.Run(c.Context(), func(ctx context.Context, rec kloop.Record) error {
			// The first record of all waits for the whole of the other partition.
			if rec.Offset == 0 && held.CompareAndSwap(0, rec.Partition+1) {
				<-otherDone
			}
			if !bytes.Equal(rec.Headers[0].Value, rec.Value) {
				wrong.Add(1)
			}
			if rec.Partition+1 != held.Load() && rec.Offset == records/2-1 {
				close(otherDone)
			}
			if seen.Add(1) == records {
				return sub.Stop(ctx)
			}
			return nil
		}, kloop.WithWorkers(2), kloop.WithMaxInFlight(100)))
		assert.EqualValues(t, records, seen.Load())
		assert.Zero(t, wrong.Load())
	})
}
