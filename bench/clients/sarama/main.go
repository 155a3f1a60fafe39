// Command sarama is the benchmark's sarama client.
package main

import (
	"context"
	"unsafe"

	"github.com/IBM/sarama"
	"github.com/rcrowley/go-metrics"

	"github.com/kloop/kloop/bench/internal/job"
)

func main() {
	metrics.UseNilMetrics = true
	job.Main(read)
}

func read(ctx context.Context, spec job.Spec, m *job.Meter) (err error) {
	cfg := sarama.NewConfig()
	cfg.Version = sarama.V4_0_0_0
	cfg.ChannelBufferSize = 4096
	cfg.Consumer.Fetch.Default, cfg.Consumer.Fetch.MaxBytes = job.PartitionBytes, job.FetchBytes
	cfg.Consumer.MaxWaitTime = job.FetchWait
	cfg.Consumer.Offsets.Initial = sarama.OffsetOldest
	cfg.Consumer.Offsets.AutoCommit.Interval = job.CommitInterval
	if cfg.Net.TLS.Config, err = spec.TLS(); err != nil {
		return err
	}
	cfg.Net.TLS.Enable = cfg.Net.TLS.Config != nil
	group, err := sarama.NewConsumerGroup([]string{spec.Broker}, spec.Group, cfg)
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
		var headers uint64
		for _, h := range msg.Headers {
			// A conversion could copy, which is no cost of sarama's.
			headers += job.Header(unsafe.String(unsafe.SliceData(h.Key), len(h.Key)), h.Value)
		}
		h.meter.Record(msg.Partition, msg.Offset, msg.Key, msg.Value, headers)
		session.MarkMessage(msg, "")
	}
	return nil
}
