// Command kloop is the benchmark's kloop client, with default settings. Its variants
// are "reuse" and "run".
package main

import (
	"cmp"
	"context"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/bench/internal/job"
)

func main() { job.Main(read) }

func read(ctx context.Context, spec job.Spec, m *job.Meter) error {
	opts := []kloop.Option{kloop.WithGroup(spec.Group)}
	switch spec.Protocol {
	case job.KIP848:
		opts = append(opts, kloop.WithProtocol(kloop.ProtocolConsumer))
	case job.Cooperative:
		opts = append(opts, kloop.WithProtocol(kloop.ProtocolClassic), kloop.WithHeartbeatInterval(spec.Heartbeat))
	}
	tls, err := spec.TLS()
	if err != nil {
		return err
	}
	if tls != nil {
		opts = append(opts, kloop.WithTLS(tls))
	}
	c, err := kloop.NewConsumer([]string{spec.Broker}, opts...)
	if err != nil {
		return err
	}
	return cmp.Or(job.Unless(ctx, consume(ctx, c, spec, m)), c.Close())
}

func consume(ctx context.Context, c *kloop.Consumer, spec job.Spec, m *job.Meter) error {
	opts := []kloop.SubscribeOption{kloop.WithListener(kloop.Listener{
		OnAssigned: func(context.Context, []kloop.TopicPartition) error {
			m.Begin()
			return nil
		},
	})}
	if spec.Variant == "reuse" {
		opts = append(opts, kloop.WithBufferReuse())
	}
	sub, err := c.Subscribe(ctx, []string{spec.Topic}, opts...)
	if err != nil {
		return err
	}
	if spec.Variant == "run" {
		return sub.Run(ctx, func(_ context.Context, rec kloop.Record) error {
			var headers uint64
			for _, h := range rec.Headers {
				headers += job.Header(h.Key, h.Value)
			}
			m.Record(rec.Partition, rec.Offset, rec.Key, rec.Value, headers)
			return nil
		}, kloop.WithWorkers(job.Workers))
	}
	for rec, err := range sub.Records(ctx) {
		if err != nil {
			return err
		}
		var headers uint64
		for _, h := range rec.Headers {
			headers += job.Header(h.Key, h.Value)
		}
		m.Record(rec.Partition, rec.Offset, rec.Key, rec.Value, headers)
	}
	return nil
}
