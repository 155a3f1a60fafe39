// Command sarama is the benchmark's sarama client. Its drop-in variants run the same
// code on saramacompat.
package main

import (
	"context"
	"sync"
	"unsafe"

	"github.com/IBM/sarama"
	"github.com/rcrowley/go-metrics"

	"github.com/kloop/kloop/bench/internal/job"
	"github.com/kloop/kloop/saramacompat"
)

func main() { job.Main(read) }

func read(ctx context.Context, spec job.Spec, m *job.Meter) (err error) {
	cfg := sarama.NewConfig()
	cfg.Consumer.Offsets.Initial = sarama.OffsetOldest
	if spec.Variant == job.Tuned {
		metrics.UseNilMetrics = true
		cfg.Version, cfg.ChannelBufferSize = sarama.V4_0_0_0, job.QueueRecords
		cfg.Consumer.Fetch.Default = int32(spec.PartitionBytes)
	}
	if cfg.Net.TLS.Config, err = spec.TLS(); err != nil {
		return err
	}
	cfg.Net.TLS.Enable = cfg.Net.TLS.Config != nil
	switch spec.Variant {
	case "drop-in":
		return readGroup(ctx, spec, m, cfg, saramacompat.NewConsumerGroup)
	case "drop-in-partitions":
		return readPartitions(ctx, spec, m, cfg, saramacompat.NewConsumer)
	case "partitions":
		return readPartitions(ctx, spec, m, cfg, sarama.NewConsumer)
	}
	return readGroup(ctx, spec, m, cfg, sarama.NewConsumerGroup)
}

func readPartitions(ctx context.Context, spec job.Spec, m *job.Meter, cfg *sarama.Config,
	newConsumer func([]string, *sarama.Config) (sarama.Consumer, error),
) error {
	consumer, err := newConsumer([]string{spec.Broker}, cfg)
	if err != nil {
		return err
	}
	defer consumer.Close()
	var readers sync.WaitGroup
	defer readers.Wait()
	for partition := range spec.Counts {
		p, err := consumer.ConsumePartition(spec.Topic, int32(partition), sarama.OffsetOldest)
		if err != nil {
			return err
		}
		defer p.AsyncClose()
		readers.Go(func() {
			for msg := range p.Messages() {
				record(m, msg)
			}
		})
	}
	<-ctx.Done()
	return nil
}

func readGroup(ctx context.Context, spec job.Spec, m *job.Meter, cfg *sarama.Config,
	newGroup func([]string, string, *sarama.Config) (sarama.ConsumerGroup, error),
) error {
	group, err := newGroup([]string{spec.Broker}, spec.Group, cfg)
	if err != nil {
		return err
	}
	defer group.Close()
	return job.Unless(ctx, group.Consume(ctx, []string{spec.Topic}, handler{m}))
}

type handler struct{ meter *job.Meter }

func (handler) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (handler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (h handler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for msg := range claim.Messages() {
		record(h.meter, msg)
		session.MarkMessage(msg, "")
	}
	return nil
}

func record(m *job.Meter, msg *sarama.ConsumerMessage) {
	var headers uint64
	for _, h := range msg.Headers {
		// A conversion could copy, which is no cost of sarama's.
		headers += job.Header(unsafe.String(unsafe.SliceData(h.Key), len(h.Key)), h.Value)
	}
	m.Record(msg.Partition, msg.Offset, msg.Key, msg.Value, headers)
}
