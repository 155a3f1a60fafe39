package main

import (
	"context"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/bench/internal/job"
	"github.com/kloop/kloop/tests/cluster/slowlink"
)

// source is a topic to read from its start.
type source struct {
	brokers    []string
	dial       slowlink.DialFunc
	topic      string
	partitions int
}

// A reader calls handle for each record, one at a time, until ctx ends.
type reader func(ctx context.Context, from source, handle func(partition int32, offset int64)) error

var readers = map[string]reader{
	"kloop":       readKloop(records),
	"kloop-run":   readKloop(run),
	"franz":       readFranz(),
	"franz-tuned": readFranz(kgo.FetchMaxPartitionBytes(job.FarPartitionBytes), kgo.FetchMaxWait(job.FetchWait)),
}

func readKloop(read func(context.Context, *kloop.Subscription, func(int32, int64)) error) reader {
	return func(ctx context.Context, from source, handle func(int32, int64)) error {
		consumer, err := kloop.NewConsumer(from.brokers, kloop.WithDialer(from.dial))
		if err != nil {
			return err
		}
		defer consumer.Close()
		positions := map[kloop.TopicPartition]kloop.Position{}
		for partition := range int32(from.partitions) {
			positions[kloop.TopicPartition{Topic: from.topic, Partition: partition}] = kloop.AtStart()
		}
		sub, err := consumer.Assign(ctx, positions)
		if err != nil {
			return err
		}
		return read(ctx, sub, handle)
	}
}

func records(ctx context.Context, sub *kloop.Subscription, handle func(int32, int64)) error {
	for rec, err := range sub.Records(ctx) {
		if err != nil {
			return err
		}
		handle(rec.Partition, rec.Offset)
	}
	return nil
}

func run(ctx context.Context, sub *kloop.Subscription, handle func(int32, int64)) error {
	turn := make(chan struct{}, 1) // a mutex would stop virtual time
	return sub.Run(ctx, func(_ context.Context, rec kloop.Record) error {
		turn <- struct{}{}
		handle(rec.Partition, rec.Offset)
		<-turn
		return nil
	}, kloop.WithWorkers(job.Workers))
}

func readFranz(opts ...kgo.Opt) reader {
	return func(ctx context.Context, from source, handle func(int32, int64)) error {
		base := []kgo.Opt{kgo.SeedBrokers(from.brokers...), kgo.Dialer(from.dial), kgo.ConsumeTopics(from.topic)}
		client, err := kgo.NewClient(append(base, opts...)...)
		if err != nil {
			return err
		}
		defer client.Close()
		for {
			fetches := client.PollFetches(ctx)
			if err := fetches.Err(); err != nil {
				return err
			}
			for rec := range fetches.RecordsAll() {
				if ctx.Err() != nil {
					return nil
				}
				handle(rec.Partition, rec.Offset)
			}
		}
	}
}
