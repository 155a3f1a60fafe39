package main

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/kloop/kloop"
)

// batchSize is the most records that go into one write.
const batchSize = 1000

// job is a checked "kloop consume".
type job struct {
	std        streams
	connection *connection
	options    []kloop.Option
	topics     []string
	partitions []int32 // all, if empty
	group      string
	start      start
	seeks      groupSeeks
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
	consumer, err := kloop.NewConsumer(j.connection.brokers, j.options...)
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
	return copyUntil(ctx, consumer.Close, func(ctx context.Context) error { return j.copy(ctx, consumer, sub) })
}

// copyUntil runs a reader until it or ctx ends, and closes its consumer. Close ends
// the reader, not ctx, so that it finishes its current write. A reader that is stuck
// in a write is abandoned at the close timeout.
func copyUntil(ctx context.Context, closeConsumer func() error, read func(context.Context) error) (err error) {
	ended := make(chan error, 1)
	go func() { ended <- read(context.WithoutCancel(ctx)) }()
	select {
	case err = <-ended:
	case <-ctx.Done():
	}
	closeErr := closeConsumer()
	if errors.Is(err, errClosedPipe) && closeErr != nil {
		return closeErr
	}
	return errors.Join(err, closeErr)
}

func (j *job) subscribe(ctx context.Context, consumer *kloop.Consumer) (*kloop.Subscription, error) {
	// Check the topics for a group too, or it would wait for a mistyped one to appear.
	tps, err := j.choose(ctx, consumer)
	if err != nil {
		return nil, err
	}
	opts := []kloop.SubscribeOption{kloop.WithBufferReuse()}
	if j.toEnd {
		opts = append(opts, kloop.WithReadToEnd())
	}
	if j.group != "" && len(j.partitions) == 0 {
		j.warnOfOtherMembers(ctx)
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
		selected, err := selectPartitions(topic, all, j.partitions)
		if err != nil {
			return nil, err
		}
		chosen = append(chosen, selected...)
	}
	return chosen, nil
}

// warnOfOtherMembers says nothing if it cannot describe the group: joining it
// will then fail with a better error, or work all the same.
func (j *job) warnOfOtherMembers(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, retryTimeout)
	defer cancel()
	a, err := newAdmin(ctx, j.connection)
	if err != nil {
		return
	}
	defer a.client.Close()
	g, err := a.describe(ctx, j.group)
	if err == nil && len(g.members) > 0 {
		j.std.note("warning: group %s has %s (%s); joining it will take and commit some of their records. "+
			"To only look, leave out -G", j.group, count(len(g.members), "member"), nameMembers(g.members))
	}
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
			if j.start.kind == atStored {
				return nil
			}
			return j.seeks.apply(ctx, consumer, j.start, tps)
		},
		OnRevoked: report("revoked"),
		OnLost:    report("lost"),
	}
}

// copy writes records to standard output. A batch counts as done when the loop
// continues. When the loop stops early, it marks only the records that were written whole.
func (j *job) copy(ctx context.Context, consumer *kloop.Consumer, sub *kloop.Subscription) error {
	var out recordWriter
	for recs, err := range sub.Batches(ctx, batchSize, 0) {
		if err != nil {
			return err
		}
		written, last, err := out.write(j, recs)
		j.seeks.forget(recs[:written])
		if !last {
			continue
		}
		if err := consumer.Mark(recs[:written]...); err != nil {
			j.inform("the last records will be read again: %v", err)
		}
		return err
	}
	return nil
}

// recordWriter writes a job's records, one batch at a time.
type recordWriter struct {
	text  []byte
	ends  []int // where each record ends in text
	total int64
}

// write returns how many of the records it has written whole. last is set once the
// job's count is reached or the write has failed.
func (w *recordWriter) write(j *job, recs []kloop.Record) (written int, last bool, err error) {
	if j.count > 0 {
		recs = recs[:min(int64(len(recs)), j.count-w.total)]
	}
	w.text, w.ends = w.text[:0], w.ends[:0]
	for i := range recs {
		w.text = j.encode(w.text, &recs[i])
		w.ends = append(w.ends, len(w.text))
	}
	n, err := j.std.out.Write(w.text)
	w.total += int64(len(recs))
	written, _ = slices.BinarySearch(w.ends, n+1)
	return written, err != nil || w.total == j.count, writeError(err)
}
