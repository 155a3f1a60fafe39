package kloop

import (
	"context"
	"fmt"

	"github.com/kloop/kloop/internal/kafka"
)

// Mark says that each record, and all before it in its partition, is done. For
// a record from Run it covers that record alone. It does not block or commit.
//
// Nil means recorded on a live lease, also for an older or repeated mark. A
// record whose lease has ended gives [ErrNotAssigned] or [ErrSeeked], even if
// its partition has come back; the live records of the call are still marked.
func (c *Consumer) Mark(recs ...Record) error {
	if !c.made() {
		return errZeroConsumer
	}
	return export(c.client.Mark(importRecords(recs)))
}

// Ack says that each record alone is done, in any order. Commits stop at the
// first record that is not. It needs [WithManualMarks]; errors are as for Mark.
func (c *Consumer) Ack(recs ...Record) error {
	if !c.made() {
		return errZeroConsumer
	}
	return export(c.client.Ack(importRecords(recs)))
}

// Owns reports whether the record's lease is live. If it is not, the record
// will be delivered again and the application may drop it.
func (c *Consumer) Owns(rec Record) bool {
	return c.made() && c.client.Owns(importRecord(&rec))
}

// Drain waits until every record that the partitions have delivered so far is
// done; with none named, it waits for all that are owned. Call it in OnRevoked
// when records are handed to other goroutines. In a callback of a Run with one
// worker, it leaves out the records that wait for that worker, as for a retry.
func (c *Consumer) Drain(ctx context.Context, tps ...TopicPartition) error {
	if err := c.check(ctx, tps...); err != nil {
		return err
	}
	return export(c.client.Drain(ctx, importPartitions(tps)))
}

// Commit marks recs, commits all that is done in every partition, and waits for
// the broker's answer. It retries for up to a minute. If ctx ends first, the
// commit may still go through.
func (c *Consumer) Commit(ctx context.Context, recs ...Record) error {
	if err := c.check(ctx); err != nil {
		return err
	}
	return export(c.client.Commit(ctx, importRecords(recs)))
}

// CommitOffsets replaces what is done in owned partitions, backwards too, and
// commits it. It does not move the position. If a partition is not owned,
// nothing is committed. A lost partition that has come back counts as not owned
// until the reader has heard of the loss, and OnLost has returned.
func (c *Consumer) CommitOffsets(ctx context.Context, offsets map[TopicPartition]Checkpoint) error {
	if err := c.check(ctx); err != nil {
		return err
	}
	points := make(map[kafka.TopicPartition]kafka.Checkpoint, len(offsets))
	for tp, cp := range offsets {
		if err := tp.check(); err != nil {
			return err
		}
		if cp.Offset < 0 {
			return fmt.Errorf("kloop: offsets: %v has the negative offset %d", tp, cp.Offset)
		}
		if len(cp.Metadata) > maxStringLength {
			return fmt.Errorf("kloop: offsets: the metadata for %v is longer than %d bytes", tp, maxStringLength)
		}
		points[kafka.TopicPartition(tp)] = kafka.Checkpoint{Offset: cp.Offset, Epoch: -1, Metadata: cp.Metadata}
	}
	return export(c.client.CommitOffsets(ctx, points))
}

// Committed asks the group for the committed offsets of the given partitions,
// or of all that are owned if none is given. A partition with nothing committed
// is left out of the result.
func (c *Consumer) Committed(ctx context.Context, tps ...TopicPartition) (map[TopicPartition]Checkpoint, error) {
	if err := c.check(ctx, tps...); err != nil {
		return nil, err
	}
	found, err := c.client.Committed(ctx, importPartitions(tps))
	if err != nil {
		return nil, export(err)
	}
	points := make(map[TopicPartition]Checkpoint, len(found))
	for tp, cp := range found {
		points[TopicPartition(tp)] = Checkpoint{Offset: cp.Offset, Metadata: cp.Metadata}
	}
	return points, nil
}
