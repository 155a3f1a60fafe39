package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/kloop/kloop"
)

// batchSize is the most records that go into one write.
const batchSize = 1000

var errClosedPipe = errors.New("standard output is closed")

// job is a checked "kloop consume".
type job struct {
	std        streams
	brokers    []string
	options    []kloop.Option
	topics     []string
	partitions []int32 // all, if empty
	group      string
	start      start
	placing    placing
	count      int64 // no limit, if 0
	toEnd      bool
	quiet      bool
	encode     encoder
}

func (j *job) inform(format string, args ...any) {
	if !j.quiet {
		j.std.note(format, args...)
	}
}

// run reads until the job is done or ctx ends, and closes the consumer.
func (j *job) run(ctx context.Context) error {
	consumer, err := kloop.NewConsumer(j.brokers, j.options...)
	if err != nil {
		return err
	}
	sub, err := j.subscribe(ctx, consumer)
	if err != nil {
		if ctx.Err() != nil {
			err = nil
		}
		return cmp.Or(err, consumer.Close())
	}
	// Close, not ctx, ends the reader, so that it finishes the write in hand. One
	// that is stuck in a write is left behind at the close timeout.
	ended := make(chan error, 1)
	go func() { ended <- j.copy(context.WithoutCancel(ctx), consumer, sub) }()
	select {
	case err = <-ended:
	case <-ctx.Done():
	}
	closeErr := consumer.Close()
	if errors.Is(err, errClosedPipe) && closeErr != nil {
		return closeErr
	}
	return errors.Join(err, closeErr)
}

func (j *job) subscribe(ctx context.Context, consumer *kloop.Consumer) (*kloop.Subscription, error) {
	// Also for a group, which would wait for a mistyped topic to appear.
	tps, err := j.choose(ctx, consumer)
	if err != nil {
		return nil, err
	}
	opts := []kloop.SubscribeOption{kloop.WithBufferReuse()}
	if j.toEnd {
		opts = append(opts, kloop.WithReadToEnd())
	}
	if j.group != "" && len(j.partitions) == 0 {
		return consumer.Subscribe(ctx, j.topics, append(opts, kloop.WithListener(j.listener(consumer)))...)
	}
	from, err := j.start.positions(ctx, consumer, tps)
	if err != nil {
		return nil, err
	}
	return consumer.Assign(ctx, from, opts...)
}

// choose returns the partitions to read, all of which exist.
func (j *job) choose(ctx context.Context, consumer *kloop.Consumer) ([]kloop.TopicPartition, error) {
	var chosen []kloop.TopicPartition
	for _, topic := range j.topics {
		all, err := consumer.Partitions(ctx, topic)
		if err != nil {
			return nil, err
		}
		if len(j.partitions) == 0 {
			chosen = append(chosen, all...)
		}
		for _, partition := range j.partitions {
			tp := kloop.TopicPartition{Topic: topic, Partition: partition}
			if !slices.Contains(all, tp) {
				return nil, fmt.Errorf("topic %s has no partition %d; it has 0 to %d", topic, partition, len(all)-1)
			}
			chosen = append(chosen, tp)
		}
	}
	return chosen, nil
}

// listener reports rebalances, and applies -o.
func (j *job) listener(consumer *kloop.Consumer) kloop.Listener {
	report := func(what string) func(context.Context, []kloop.TopicPartition) error {
		return func(_ context.Context, tps []kloop.TopicPartition) error {
			j.inform("%s %v", what, tps)
			return nil
		}
	}
	return kloop.Listener{
		OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) error {
			j.inform("assigned %v", tps)
			if j.start.stored {
				return nil
			}
			return j.placing.apply(ctx, consumer, j.start, tps)
		},
		OnRevoked: report("revoked"),
		OnLost:    report("lost"),
	}
}

// copy writes records to standard output. A batch is done when the loop goes on;
// of one that it leaves, only the records that were written whole are marked.
func (j *job) copy(ctx context.Context, consumer *kloop.Consumer, sub *kloop.Subscription) error {
	var (
		text  []byte
		ends  []int // where each record ends in text
		total int64
	)
	for recs, err := range sub.Batches(ctx, batchSize, 0) {
		if err != nil {
			return err
		}
		if j.count > 0 {
			recs = recs[:min(int64(len(recs)), j.count-total)]
		}
		text, ends = text[:0], ends[:0]
		for i := range recs {
			text = j.encode(text, &recs[i])
			ends = append(ends, len(text))
		}
		j.placing.reached(recs)
		n, err := j.std.out.Write(text)
		if total += int64(len(recs)); err == nil && total != j.count {
			continue
		}
		whole, _ := slices.BinarySearch(ends, n+1)
		if err := consumer.Mark(recs[:whole]...); err != nil {
			j.inform("the last records will be read again: %v", err)
		}
		switch {
		case errors.Is(err, syscall.EPIPE):
			return errClosedPipe
		case err != nil:
			return fmt.Errorf("cannot write records: %w", err)
		}
		break
	}
	return nil
}
