package kloop

import (
	"context"
	"errors"
	"fmt"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/kafka"
)

// Listener hears of a subscription's partitions. A nil field acts as one that
// returns nil.
//
// Callbacks run on the subscription's reader between records, one at a time,
// and never while a loop body or handler holds a record of a partition that
// they name. With no reader, they run on the caller of Unsubscribe or Close.
// For each partition they alternate: assigned, then either revoked or lost.
//
// A callback's context has the values of its goroutine's context, but ends only
// at the revocation's deadline or when the partitions are lost. Its error is
// returned by the call that ran it, and its panic unwinds that call.
type Listener struct {
	// OnAssigned runs before the partitions are fetched, and may Seek or Pause
	// them. Its error goes to the reader, and ends a Run. If reading goes on, or Run
	// is called again, it is tried again with backoff.
	OnAssigned func(ctx context.Context, tps []TopicPartition) error
	// OnRevoked runs while the partitions are still owned: marks and commits
	// work. They are released afterwards, even if it fails.
	OnRevoked func(ctx context.Context, tps []TopicPartition) error
	// OnLost runs when the partitions went without OnRevoked. Another member may
	// have them already, so nothing can be committed.
	OnLost func(ctx context.Context, tps []TopicPartition) error
	// OnGap runs before a position jumps. If it fails, the partition stays where
	// it is, and OnGap is tried again as OnAssigned is, unless it has called Seek.
	OnGap func(ctx context.Context, gap Gap) error
}

// Gap is a jump that a partition's position must make.
type Gap struct {
	TopicPartition
	From, To int64
	// Cause is ErrRetention, ErrTruncated, ErrPastEnd or ErrTopicRecreated.
	Cause error
}

// String describes the jump.
func (g Gap) String() string {
	return fmt.Sprintf("%v jumps from %d to %d: %v", g.TopicPartition, g.From, g.To, g.Cause)
}

func exportGap(g kafka.Gap) Gap {
	return Gap{TopicPartition(g.TopicPartition), g.From, g.To, g.Cause}
}

// SubscribeOption configures a subscription.
type SubscribeOption struct {
	apply func(*appthread.SubscriptionConfig)
}

// WithListener sets the subscription's callbacks.
func WithListener(l Listener) SubscribeOption {
	adapt := func(f func(context.Context, []TopicPartition) error) appthread.PartitionsFunc {
		if f == nil {
			return nil
		}
		return func(ctx context.Context, tps []kafka.TopicPartition) error { return f(ctx, exportPartitions(tps)) }
	}
	listener := appthread.Listener{OnAssigned: adapt(l.OnAssigned), OnRevoked: adapt(l.OnRevoked), OnLost: adapt(l.OnLost)}
	if l.OnGap != nil {
		listener.OnGap = func(ctx context.Context, g kafka.Gap) error { return l.OnGap(ctx, exportGap(g)) }
	}
	return SubscribeOption{func(c *appthread.SubscriptionConfig) { c.Listener = listener }}
}

// WithManualMarks makes a record done only by Mark, Ack or Commit. It is for
// code that buffers records or hands them to other goroutines.
func WithManualMarks() SubscribeOption {
	return SubscribeOption{func(c *appthread.SubscriptionConfig) { c.ManualMarks = true }}
}

// WithBufferReuse recycles the memory that records point into. A record's Key,
// Value and Headers, and the slice from Poll or Batches, are then valid only
// until the body or handler returns, or until the next Poll; Clone what must
// last. Builds with -race overwrite released memory, so that a mistake shows.
// It cannot be combined with WithManualMarks.
func WithBufferReuse() SubscribeOption {
	return SubscribeOption{func(c *appthread.SubscriptionConfig) { c.Reuse = true }}
}

// WithReadToEnd stops the subscription, as Stop does, once every partition has
// been read to the end offset that it had when it was assigned.
func WithReadToEnd() SubscribeOption {
	return SubscribeOption{func(c *appthread.SubscriptionConfig) { c.ToEnd = true }}
}

func configureSubscription(opts []SubscribeOption) (appthread.SubscriptionConfig, error) {
	var cfg appthread.SubscriptionConfig
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(&cfg)
		}
	}
	if cfg.Reuse && cfg.ManualMarks {
		return cfg, errors.New("kloop: WithBufferReuse cannot be combined with WithManualMarks, whose records outlive the read; drop one")
	}
	return cfg, nil
}
