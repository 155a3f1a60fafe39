package alloc_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

var errDown = errors.New("the endpoint is down")

// heapAtRest returns by how much the heap has grown once a Run can get no further.
func heapAtRest(t *testing.T, sub reading, handle func(context.Context, kloop.Record) error, opts ...kloop.RunOption) int {
	t.Helper()
	before := memStats().HeapAlloc
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error)
	go func() { ended <- sub.Run(ctx, handle, opts...) }()
	time.Sleep(time.Minute)
	grown := sub.heap() - int(before)
	cancel()
	assert.ErrorIs(t, <-ended, context.Canceled)
	return grown
}

// Each batch has one small record of a key that gets nowhere, and a large one that passes it.
func TestRecordsOfAStuckKeyPinNoBatches(t *testing.T) {
	const budget, batches = 2 << 20, 60
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		topic, p := c.Topic(1), c.Producer()
		for range batches {
			p.Produce(topic, cluster.Record{Key: []byte("stuck")}, cluster.Record{Key: []byte("other"), Value: make([]byte, 200<<10)})
		}
		for name, stuck := range map[string]func(context.Context) error{
			"failing": func(context.Context) error { return errDown },
			"hung":    func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() },
		} {
			for _, opts := range [][]kloop.SubscribeOption{nil, {kloop.WithBufferReuse()}} {
				var passed atomic.Int64
				grown := heapAtRest(t, readAll(t, c, topic, 0, budget, opts...), func(ctx context.Context, rec kloop.Record) error {
					if string(rec.Key) == "stuck" {
						return stuck(ctx)
					}
					passed.Add(1)
					return nil
				}, kloop.WithWorkers(2), kloop.WithOrder(kloop.OrderByKey), kloop.WithRetry(2, time.Hour, time.Hour))
				require.EqualValues(t, batches, passed.Load(), name)
				require.Less(t, grown, budget*3/2, name)
			}
		}
	})
}

func TestTinyRecordsThatWaitStayWithinTheBudget(t *testing.T) {
	const budget, partitions, each = 4 << 20, 50, 1000
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		topic := c.Topic(partitions)
		var recs []cluster.Record
		for i := range partitions * each {
			recs = append(recs, cluster.Record{Partition: int32(i / each), Key: fmt.Append(nil, i)})
		}
		c.Produce(topic, recs...)
		for _, order := range []kloop.Order{kloop.OrderByPartition, kloop.OrderByKey} {
			for name, wait := range map[string]kloop.RunOption{
				"backoff": kloop.WithRetry(2, time.Hour, time.Hour),
				"delay":   kloop.WithNotBefore(func(rec kloop.Record) time.Time { return rec.Timestamp.Add(time.Hour) }),
			} {
				grown := heapAtRest(t, readAll(t, c, topic, 0, budget), func(context.Context, kloop.Record) error { return errDown },
					kloop.WithWorkers(4), kloop.WithOrder(order), wait)
				t.Log(order, name, grown)
				require.Less(t, grown, budget*3/2, "%s under order %d", name, order)
			}
		}
	})
}
