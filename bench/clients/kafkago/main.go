// Command kafkago is the benchmark's kafka-go client.
package main

import (
	"context"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/kloop/kloop/bench/internal/job"
)

func main() { job.Main(read) }

func read(ctx context.Context, spec job.Spec, m *job.Meter) error {
	tls, err := spec.TLS()
	if err != nil {
		return err
	}
	cfg := kafka.ReaderConfig{
		Brokers: []string{spec.Broker}, GroupID: spec.Group, Topic: spec.Topic,
		Dialer: &kafka.Dialer{Timeout: 30 * time.Second, TLS: tls},
		// By default ReadMessage waits for a commit of each record.
		CommitInterval: job.CommitInterval,
	}
	if spec.Variant == job.Tuned {
		cfg.MinBytes, cfg.MaxBytes, cfg.MaxWait, cfg.QueueCapacity = 1, spec.PartitionBytes, job.FetchWait, job.QueueRecords
	}
	r := kafka.NewReader(cfg)
	defer r.Close()
	for {
		msg, err := r.ReadMessage(ctx)
		if err != nil {
			return job.Unless(ctx, err)
		}
		var headers uint64
		for _, h := range msg.Headers {
			headers += job.Header(h.Key, h.Value)
		}
		m.Record(int32(msg.Partition), msg.Offset, msg.Key, msg.Value, headers)
	}
}
