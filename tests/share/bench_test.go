//go:build unix

package share_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// BenchmarkSideBySide drains one topic with each client in turn, in a new group
// each time and with default settings. It measures from the first record until the
// broker has confirmed the last acknowledgement.
//
//	tests/with-kafka go test ./tests/share -run '^$' -bench . -benchtime 5x
func BenchmarkSideBySide(b *testing.B) {
	for _, w := range []workload{
		{partitions: 1, records: 200_000, size: 100, batch: 150},
		{partitions: 6, records: 200_000, size: 100, batch: 150},
		{partitions: 6, records: 60_000, size: 1000, batch: 500, codec: sarama.CompressionLZ4},
	} {
		b.Run(fmt.Sprintf("%dp-%dB-%v", w.partitions, w.size, w.codec), func(b *testing.B) {
			c := cluster.Real(b, cluster.Patience(10*time.Minute))
			topic := w.fill(c)
			for _, client := range clients {
				b.Run(client.name, func(b *testing.B) {
					var wall, cpu time.Duration
					for b.Loop() {
						m := &meter{want: int64(w.records)}
						client.drain(b, c, c.ShareGroup(), topic, m)
						wall, cpu = wall+m.wall, cpu+m.cpu
					}
					records := float64(b.N * w.records)
					b.ReportMetric(records/wall.Seconds(), "records/s")
					b.ReportMetric(float64(cpu)/records, "cpu-ns/record")
					b.ReportMetric(0, "ns/op")
				})
			}
		})
	}
}

type workload struct {
	partitions           int32
	records, size, batch int
	codec                sarama.CompressionCodec
}

func (w workload) fill(c *cluster.Cluster) string {
	topic, random := c.Topic(w.partitions), rand.New(rand.NewPCG(1, 1))
	p := c.Producer(cluster.Codec(w.codec), func(cfg *sarama.Config) { cfg.Producer.Flush.Frequency = time.Millisecond })
	defer p.Close()
	for done := 0; done < w.records; done += w.batch {
		batch := make([]cluster.Record, min(w.batch, w.records-done))
		for i := range batch {
			var value []byte
			for len(value) < w.size {
				value = fmt.Appendf(value, `"field%d":%d,`, random.IntN(10), random.IntN(1000))
			}
			batch[i] = cluster.Record{Partition: int32(done/w.batch) % w.partitions, Value: value[:w.size]}
		}
		p.Produce(topic, batch...)
	}
	return topic
}

// meter takes the time and the process's CPU time.
type meter struct {
	want      int64
	seen      atomic.Int64
	begun     time.Time
	wall, cpu time.Duration
}

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // it fails only on bad arguments
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// count notes records, and reports whether they were the last.
func (m *meter) count(records int) bool {
	seen := m.seen.Add(int64(records))
	if seen == int64(records) {
		m.begun, m.cpu = time.Now(), -cpuTime()
	}
	return seen == m.want
}

func (m *meter) stop() { m.wall, m.cpu = time.Since(m.begun), m.cpu+cpuTime() }

var clients = []struct {
	name  string
	drain func(b *testing.B, c *cluster.Cluster, group, topic string, m *meter)
}{
	{"franz", drainFranz},
	{"poll", drainPoll},
	{"run1", drainRun(1)},
	{"run8", drainRun(8)},
}

func drainFranz(b *testing.B, c *cluster.Cluster, group, topic string, m *meter) {
	client, err := kgo.NewClient(kgo.SeedBrokers(c.Brokers()...), kgo.ShareGroup(group), kgo.ConsumeTopics(topic))
	require.NoError(b, err)
	defer client.Close()
	for last := false; !last; {
		fetches := client.PollFetches(c.Context()) // which accepts the previous records
		require.NoError(b, fetches.Err())
		last = m.count(fetches.NumRecords())
	}
	client.MarkAcks(kgo.AckAccept)
	require.NoError(b, client.FlushAcks(c.Context()))
	m.stop()
}

func subscribed(b *testing.B, c *cluster.Cluster, group, topic string) *kloop.ShareConsumer {
	consumer, err := kloop.NewShareConsumer(c.Brokers(), kloop.WithGroup(group))
	require.NoError(b, err)
	require.NoError(b, consumer.Subscribe(c.Context(), []string{topic}))
	return consumer
}

func drainPoll(b *testing.B, c *cluster.Cluster, group, topic string, m *meter) {
	consumer := subscribed(b, c, group, topic)
	defer consumer.Close()
	for last := false; !last; {
		recs, err := consumer.Poll(c.Context())
		require.NoError(b, err)
		last = m.count(len(recs))
		require.NoError(b, consumer.Accept(recs...))
	}
	require.NoError(b, consumer.Flush(c.Context()))
	m.stop()
}

func drainRun(workers int) func(*testing.B, *cluster.Cluster, string, string, *meter) {
	return func(b *testing.B, c *cluster.Cluster, group, topic string, m *meter) {
		consumer := subscribed(b, c, group, topic)
		require.NoError(b, consumer.Run(c.Context(), func(context.Context, kloop.Record) error {
			if m.count(1) {
				return consumer.Close()
			}
			return nil
		}, kloop.WithWorkers(workers)))
		m.stop()
		require.NoError(b, consumer.Close())
	}
}
