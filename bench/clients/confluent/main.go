// Command confluent is the benchmark's confluent-kafka-go client. It needs cgo.
package main

import (
	"context"

	"github.com/confluentinc/confluent-kafka-go/v2/kafka"

	"github.com/kloop/kloop/bench/internal/job"
)

func main() { job.Main(read) }

func read(ctx context.Context, spec job.Spec, m *job.Meter) error {
	cfg := kafka.ConfigMap{"bootstrap.servers": spec.Broker, "group.id": spec.Group, "auto.offset.reset": "earliest"}
	if spec.Variant == job.Tuned {
		cfg["max.partition.fetch.bytes"], cfg["socket.nagle.disable"] = spec.PartitionBytes, true
		cfg["fetch.queue.backoff.ms"] = 5 // by default a full queue stops fetching for a second
	}
	if spec.CAFile != "" {
		cfg["security.protocol"], cfg["ssl.ca.location"] = "ssl", spec.CAFile
	}
	c, err := kafka.NewConsumer(&cfg)
	if err != nil {
		return err
	}
	defer c.Close()
	if err := c.Subscribe(spec.Topic, nil); err != nil {
		return err
	}
	for ctx.Err() == nil {
		switch event := c.Poll(100).(type) {
		case *kafka.Message:
			at := event.TopicPartition
			if at.Error != nil {
				return at.Error
			}
			var headers uint64
			for _, h := range event.Headers {
				headers += job.Header(h.Key, h.Value)
			}
			m.Record(at.Partition, int64(at.Offset), event.Key, event.Value, headers)
		case kafka.Error:
			if event.IsFatal() {
				return event
			}
		}
	}
	return nil
}
