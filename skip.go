package kloop

import (
	"context"

	"github.com/kloop/kloop/internal/kafka"
)

// Skip makes one record done that is in a handler, or waits for one, under Run or
// RunBatches. It is the way past a record that will never succeed: [Blocker] names it.
//
// The record gets no further attempt and does not go to [WithOnFailure]. If it is in
// a handler, that handler's context ends and its result is ignored; the records that
// must follow start once it has returned. The rest of a batch that this interrupts is
// handled again. Unlike Seek, Skip repeats no finished record. It is logged.
//
// Any other offset is an error, and so is a partition that is in a transaction.
func (c *Consumer) Skip(ctx context.Context, tp TopicPartition, offset int64) error {
	if err := c.check(ctx, tp); err != nil {
		return err
	}
	return export(c.client.Skip(ctx, kafka.TopicPartition(tp), offset))
}
