// Command franz is the benchmark's franz-go client.
package main

import (
	"context"
	"sync"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kloop/kloop/bench/internal/job"
)

func main() { job.Main(read) }

// pools outlives a pass, as it would in a service.
var pools pool

func read(ctx context.Context, spec job.Spec, m *job.Meter) error {
	opts := []kgo.Opt{
		kgo.SeedBrokers(spec.Broker), kgo.ConsumerGroup(spec.Group), kgo.ConsumeTopics(spec.Topic),
		kgo.OnPartitionsAssigned(func(context.Context, *kgo.Client, map[string][]int32) { m.Begin() }),
	}
	tuned := spec.Variant == job.Tuned
	if tuned {
		opts = append(opts, kgo.WithPools(&pools), kgo.FetchMaxPartitionBytes(int32(spec.PartitionBytes)), kgo.FetchMaxWait(job.FetchWait))
	}
	if spec.Protocol == job.KIP848 {
		opts = append(opts, kgo.ServerSideBalancer())
	}
	tls, err := spec.TLS()
	if err != nil {
		return err
	}
	if tls != nil {
		opts = append(opts, kgo.DialTLSConfig(tls))
	}
	c, err := kgo.NewClient(opts...)
	if err != nil {
		return err
	}
	defer c.Close()
	for {
		fetches := c.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return job.Unless(ctx, err)
		}
		fetches.EachPartition(func(p kgo.FetchTopicPartition) {
			for _, rec := range p.Records {
				var headers uint64
				for _, h := range rec.Headers {
					headers += job.Header(h.Key, h.Value)
				}
				m.Record(rec.Partition, rec.Offset, rec.Key, rec.Value, headers)
				if tuned {
					rec.Recycle()
				}
			}
		})
	}
}

// pool implements both of the pools that franz-go uses for fetches.
type pool struct {
	records freeList[kgo.Record]
	bytes   freeList[byte]
}

func (p *pool) GetRecords(n int) []kgo.Record { return p.records.get(n) }
func (p *pool) PutRecords(recs []kgo.Record)  { p.records.put(recs) }
func (p *pool) PutDecompressBytes(b []byte)   { p.bytes.put(b) }

// GetDecompressBytes guesses low: franz-go grows a slice that is too small and
// gives that one back, and it clears the whole capacity of each.
func (p *pool) GetDecompressBytes(compressed []byte, _ kgo.CompressionCodecType) []byte {
	return p.bytes.get(len(compressed))
}

// freeList keeps slices with no allocation of its own, and through collections.
type freeList[T any] struct {
	mu   sync.Mutex
	free [][]T
}

func (l *freeList[T]) get(n int) (s []T) {
	l.mu.Lock()
	if last := len(l.free) - 1; last >= 0 {
		s, l.free = l.free[last], l.free[:last]
	}
	l.mu.Unlock()
	if cap(s) < n {
		return make([]T, 0, n)
	}
	return s[:0]
}

func (l *freeList[T]) put(s []T) {
	l.mu.Lock()
	l.free = append(l.free, s)
	l.mu.Unlock()
}
