package flow

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/cluster/slowlink"
)

// largest returns the most that any of the requests asked for from one partition, and in all.
func largest(requests []cluster.Request) (partition, total int32) {
	for _, req := range cluster.Sent[*kmsg.FetchRequest](requests) {
		total = max(total, req.MaxBytes)
		for _, topic := range req.Topics {
			for _, p := range topic.Partitions {
				partition = max(partition, p.PartitionMaxBytes)
			}
		}
	}
	return partition, total
}

func TestFetchesGrowUnlessTheUserGaveTheirSize(t *testing.T) {
	const partitionCap, totalCap = 300_000, 500_000
	given := sarama.NewConfig()
	given.Consumer.Fetch.Default, given.Consumer.Fetch.MaxBytes = partitionCap, totalCap
	file, err := kloop.ReadProperties(strings.NewReader("max.partition.fetch.bytes=300000\nfetch.max.bytes=500000"))
	require.NoError(t, err)

	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		b := newBacklog(t, c, 2, 0, 12<<20, 10_000)
		for name, tc := range map[string]struct {
			opts  []kloop.Option
			grows bool
		}{
			"no option":         {nil, true},
			"sarama's defaults": {[]kloop.Option{kloop.WithSarama(sarama.NewConfig())}, true},
			"WithFetchBytes":    {[]kloop.Option{kloop.WithFetchBytes(partitionCap, totalCap)}, false},
			"a sarama config":   {[]kloop.Option{kloop.WithSarama(given)}, false},
			"a properties file": {file.Options, false},
		} {
			before := len(c.Requests())
			client := b.connect(far, tc.opts...)
			b.readN(client, records, b.records, func(kloop.Record) {})
			client.close()
			partition, total := largest(c.Requests()[before:])
			if tc.grows {
				require.Greater(t, partition, int32(1<<20), name)
			} else {
				require.LessOrEqual(t, partition, int32(partitionCap), name)
				require.LessOrEqual(t, total, int32(totalCap), name)
			}
		}
	}, cluster.Nodes(1))
}

func TestFetchesShrinkOnASlowLinkAndStillFillIt(t *testing.T) {
	const rate = 64_000
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		b := newBacklog(t, c, 2, 1, 4<<20, 1000)
		client := b.connect(slowlink.Shape{RoundTrip: 60 * time.Millisecond, Rate: rate})
		start, isNew, seen := time.Now(), b.isNew(), make(chan struct{}, 1)
		b.start(client, records, func(rec kloop.Record) {
			if isNew(rec) {
				seen <- struct{}{}
			}
		})
		time.Sleep(40 * time.Second) // the first fetch has the usual size
		require.Less(t, b.trickle(seen), 3*time.Second)
		require.InEpsilon(t, rate, float64(client.network.Received())/time.Since(start).Seconds(), 0.1)
		requests := cluster.Sent[*kmsg.FetchRequest](c.Requests())
		for _, req := range requests[len(requests)-3:] {
			require.Less(t, req.MaxBytes, int32(8*rate))
		}
	}, cluster.Nodes(1))
}

func TestMoreConnectionsAreOpenOnlyWhileBehind(t *testing.T) {
	const control, fetchAtMost = 1, 4
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		b := newBacklog(t, c, 12, 0, scaled(128<<20), 10_000)
		client, most := b.connect(far), 0
		b.readN(client, records, b.records, func(kloop.Record) { most = max(most, client.network.Conns()) })
		require.Equal(t, control+fetchAtMost, most)
		b.start(client, records, func(kloop.Record) {})
		time.Sleep(10 * time.Second)
		require.Equal(t, control+1, client.network.Conns())
	}, cluster.Nodes(1))
}

func TestOrderPauseAndSeekHoldWithSeveralFetchesInFlight(t *testing.T) {
	const partitions = 9
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		b := newBacklog(t, c, partitions, 0, 18<<20, 2000)
		client := b.connect(far, kloop.WithBufferBytes(2<<20))
		client.network.Reshape(slowlink.Shape{RoundTrip: 200 * time.Millisecond, Rate: 50 * slowlink.Mbit}, c.Brokers()[1])
		random, end := rand.New(rand.NewPCG(1, 2)), int64(b.each.Records())
		var next, finished [partitions]int64
		for i := range finished {
			finished[i] = end
		}
		paused, delivered := kloop.TopicPartition{Topic: b.topic, Partition: -1}, 0
		for rec, err := range client.sub.Records(b.Context()) {
			require.NoError(t, err)
			require.Equal(t, next[rec.Partition], rec.Offset, "partition %d", rec.Partition)
			require.NotEqual(t, paused.Partition, rec.Partition)
			next[rec.Partition]++
			delivered++
			tp := kloop.TopicPartition{Topic: b.topic, Partition: random.Int32N(partitions)}
			switch {
			case delivered > b.records/2 && paused.Partition < 0 || delivered%50 != 0:
			case paused.Partition >= 0:
				require.NoError(t, client.Resume(b.Context(), paused))
				paused.Partition = -1
			case random.IntN(2) == 0:
				require.NoError(t, client.Pause(b.Context(), tp))
				paused = tp
			default:
				next[tp.Partition] = random.Int64N(end / 2)
				require.NoError(t, client.Seek(b.Context(), tp, kloop.AtOffset(next[tp.Partition])))
			}
			if next == finished {
				break
			}
		}
	})
}
