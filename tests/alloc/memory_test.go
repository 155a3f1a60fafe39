package alloc_test

import (
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"
	"unsafe"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// reading is a subscription, and its way to the cluster.
type reading struct {
	*kloop.Subscription
	link *cluster.Link
}

// heap cuts the connections for good first, since kfake keeps a buffer for each.
func (r reading) heap() int {
	r.link.Refuse()
	synctest.Wait()
	return int(memStats().HeapAlloc)
}

// readAll assigns every partition of a topic from an offset.
func readAll(t *testing.T, c *cluster.Cluster, topic string, offset int64, budget int, opts ...kloop.SubscribeOption) reading {
	t.Helper()
	link := c.Link()
	consumer, err := kloop.NewConsumer(c.Brokers(), kloop.WithDialer(link.Dial), kloop.WithBufferBytes(budget))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, consumer.Close()) })
	from := map[kloop.TopicPartition]kloop.Position{}
	for partition := range c.Partitions(topic) {
		from[kloop.TopicPartition{Topic: topic, Partition: partition}] = kloop.AtOffset(offset)
	}
	sub, err := consumer.Assign(c.Context(), from, opts...)
	require.NoError(t, err)
	return reading{sub, link}
}

func memStats() (stats runtime.MemStats) {
	runtime.GC()
	runtime.GC() // empties the pools
	runtime.ReadMemStats(&stats)
	return stats
}

func TestAPollCountsHeadersAgainstTheBudget(t *testing.T) {
	const budget, headers = 4 << 20, 2000
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		topic := c.Topic(1)
		c.Produce(topic, slices.Repeat([]cluster.Record{{Headers: make([]cluster.Header, headers)}}, 60)...)
		recs, err := readAll(t, c, topic, 0, budget).Poll(c.Context())
		require.NoError(t, err)
		require.Less(t, (len(recs)-1)*headers*int(unsafe.Sizeof(kloop.Header{})), budget/4)
	})
}

// Each partition is read from the small record at the end of a large batch.
func TestALingeringBatchDoesNotPinTheRepliesOfItsRecords(t *testing.T) {
	const budget, n = 2 << 20, 60
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		topic, p := c.Topic(n), c.Producer()
		for partition := range int32(n) {
			p.Produce(topic, cluster.Record{Partition: partition, Value: make([]byte, 200<<10)},
				cluster.Record{Partition: partition, Value: cluster.Value(partition, 1)})
		}
		for _, opts := range [][]kloop.SubscribeOption{nil, {kloop.WithBufferReuse()}} {
			before := memStats().HeapAlloc
			sub := readAll(t, c, topic, 1, budget, opts...)
			for recs, err := range sub.Batches(c.Context(), n, time.Hour) {
				require.NoError(t, err)
				require.Less(t, sub.heap()-int(before), budget*3/2)
				require.Len(t, recs, n)
				for _, rec := range recs {
					require.Equal(t, cluster.Value(rec.Partition, 1), rec.Value)
				}
				break
			}
		}
	})
}

// The batches are too large for all to be set aside half-read, and a quiet
// partition keeps interrupting them. Decompressing one again would allocate it again.
func TestTakingTurnsDecompressesEachBatchOnce(t *testing.T) {
	const busy, n, size = 8, 500, 1000
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		topic, zipping, plain := c.Topic(busy+1), c.Producer(cluster.Codec(sarama.CompressionGZIP)), c.Producer()
		for partition := range int32(2 * busy) {
			zipping.Produce(topic, slices.Repeat([]cluster.Record{{Partition: partition % busy, Value: make([]byte, size)}}, n)...)
		}
		sub := readAll(t, c, topic, 0, 8<<20)
		before, seen := memStats().TotalAlloc, 0
		for rec, err := range sub.Records(c.Context()) {
			require.NoError(t, err)
			if rec.Partition == busy {
				continue
			}
			seen++
			if seen%300 == 0 {
				plain.Produce(topic, cluster.Record{Partition: busy})
				time.Sleep(time.Millisecond)
			}
			if seen == 2*busy*n {
				break
			}
		}
		require.Equal(t, 2*busy*n, seen)
		require.Less(t, float64(memStats().TotalAlloc-before)/float64(seen*size), 1.25)
	})
}
