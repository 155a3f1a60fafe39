package appthread

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

var errShuffled = errors.New("kloop: Transact needs a partition's records in order, or its offset would pass unfinished ones; use Run with OrderByPartition")

// TxnProducer mirrors the root package's type of that name.
type TxnProducer interface {
	BeginTxn() error
	CommitTxn() error
	AbortTxn() error
	AddOffsetsToTxnWithGroupMetadata(map[string][]*sarama.PartitionOffsetMetadata, *sarama.ConsumerGroupMetadata) error
}

// Transact commits what produce writes together with the offsets after recs.
func (c *Client) Transact(ctx context.Context, producer TxnProducer, recs []Record, produce func(context.Context) error) (err error) {
	spans, err := c.spans(recs)
	if err != nil {
		return err
	}
	if _, err := tell(c, func(r none) events.Event { return events.BeginTxn{Reply: r, Spans: spans} }); err != nil {
		return err
	}
	defer c.enterTxn(ctx, spans)()
	outcome := events.TxnAborted
	defer func() {
		// This fails only after Close, when there is nothing left to rewind.
		_, _ = tell(c, func(r none) events.Event { return events.EndTxn{Reply: r, Spans: spans, Outcome: outcome} })
	}()
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := c.lookUpStored(ctx, spans); err != nil {
		return err
	}
	if err := producer.BeginTxn(); err != nil {
		return fmt.Errorf("kloop: begin the transaction: %w", err)
	}
	defer func() {
		if outcome == events.TxnCommitted {
			return
		}
		if abortErr := producer.AbortTxn(); abortErr != nil {
			err = join(err, fmt.Errorf("kloop: abort the transaction: %w", abortErr))
		}
	}()
	if err := produce(ctx); err != nil {
		return err
	}
	if err := c.addOffsets(ctx, producer, spans); err != nil {
		return err
	}
	outcome = events.TxnInDoubt
	if err := producer.CommitTxn(); err != nil {
		return fmt.Errorf("kloop: commit the transaction: %w", err)
	}
	outcome = events.TxnCommitted
	return nil
}

func (c *Client) spans(recs []Record) ([]events.TxnSpan, error) {
	var spans []events.TxnSpan
	index := map[*lease.Progress]int{}
	for i := range recs {
		r := &recs[i]
		if err := c.checkRecord(r); err != nil {
			return nil, err
		}
		if r.ackOnly && r.lease.Shuffled.Load() {
			return nil, errShuffled
		}
		at, known := index[r.lease]
		if !known {
			at, index[r.lease] = len(spans), len(spans)
			spans = append(spans, events.TxnSpan{Lease: &r.lease.Lease, First: r.Offset})
		}
		span := &spans[at]
		span.First = min(span.First, r.Offset)
		if r.end() > span.End.Offset {
			span.End = kafka.Checkpoint{Offset: r.end(), Epoch: r.LeaderEpoch}
		}
	}
	return spans, nil
}

func leasesOf(spans []events.TxnSpan) []*lease.Lease {
	leases := make([]*lease.Lease, len(spans))
	for i, span := range spans {
		leases[i] = span.Lease
	}
	return leases
}

// enterTxn gives the transaction a frame in each of its subscriptions, because a
// Close or Unsubscribe inside it cannot wait for it. leave does that waiting.
func (c *Client) enterTxn(ctx context.Context, spans []events.TxnSpan) (leave func()) {
	id := goroutine.Current()
	var frames []*frame
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.subs {
		if slices.ContainsFunc(spans, func(span events.TxnSpan) bool { return span.Lease.Owner == s.feed.Owner }) {
			frames = append(frames, &frame{sub: s, transaction: leasesOf(spans)})
			c.push(id, frames[len(frames)-1])
		}
	}
	return func() {
		c.mu.Lock()
		for _, f := range frames {
			c.pop(id, f)
		}
		c.mu.Unlock()
		for _, f := range frames {
			c.finishDeferredClose(ctx, f)
		}
	}
}

// lookUpStored asks the group for the offsets that the loop does not know.
func (c *Client) lookUpStored(ctx context.Context, spans []events.TxnSpan) error {
	var unknown []kafka.TopicPartition
	for _, span := range spans {
		if span.Stored < 0 {
			unknown = append(unknown, span.Lease.TopicPartition)
		}
	}
	if len(unknown) == 0 {
		return nil
	}
	stored, err := c.Committed(ctx, unknown)
	for i, span := range spans {
		if point, found := stored[span.Lease.TopicPartition]; found {
			spans[i].Stored = point.Offset
		}
	}
	return err
}

// addOffsets takes the group metadata as late as it can, and only while the
// leases are live: a member that has lost them and joined again must not pass.
func (c *Client) addOffsets(ctx context.Context, producer TxnProducer, spans []events.TxnSpan) error {
	if len(spans) == 0 {
		return nil
	}
	offsets := map[string][]*sarama.PartitionOffsetMetadata{}
	for _, span := range spans {
		offsets[span.Lease.Topic] = append(offsets[span.Lease.Topic],
			&sarama.PartitionOffsetMetadata{Partition: span.Lease.Partition, Offset: span.End.Offset, LeaderEpoch: span.End.Epoch})
	}
	group, err := c.groupMetadata(ctx, leasesOf(spans))
	if err != nil {
		return err
	}
	if err := producer.AddOffsetsToTxnWithGroupMetadata(offsets, group); err != nil {
		return fmt.Errorf("kloop: add the offsets to the transaction: %w", err)
	}
	return nil
}
