package kloop

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kloop/kloop/appthread"
)

// Order says which records Run keeps in sequence.
type Order int

const (
	// OrderByPartition handles a partition's records one at a time, in order.
	OrderByPartition Order = iota
	// OrderByKey does so for each key of a partition. Records with a null or
	// empty key count as one key.
	OrderByKey
	// Unordered handles any records at once.
	Unordered
)

// RunOption configures a Run.
type RunOption struct {
	apply func(*appthread.RunConfig) error
}

// WithWorkers runs up to n handlers at once. The default is 1, which is Run's
// own goroutine.
func WithWorkers(n int) RunOption {
	return RunOption{func(c *appthread.RunConfig) error {
		c.Workers = n
		return atLeast("WithWorkers", n, 1)
	}}
}

// WithOrder sets which records are kept in sequence. The default is
// OrderByPartition.
//
// Under the other two, later records can finish before earlier ones. Before a
// revocation, Stop or Close, Run fills those holes, so that the next owner
// repeats nothing; it starts no record beyond the last one that has begun.
func WithOrder(order Order) RunOption {
	return RunOption{func(c *appthread.RunConfig) error {
		if order < OrderByPartition || order > Unordered {
			return fmt.Errorf("WithOrder: %d is not OrderByPartition, OrderByKey or Unordered", order)
		}
		c.ByKey, c.Unordered = order == OrderByKey, order == Unordered
		return nil
	}}
}

// WithMaxInFlight bounds the records of one partition that wait for a handler
// or are in one. At the bound that partition alone is held back. The default is
// 1,024, or 16 for each worker if that is more. Large records reach a second
// bound first: the partitions in flight share half of [WithBufferBytes].
func WithMaxInFlight(n int) RunOption {
	return RunOption{func(c *appthread.RunConfig) error {
		c.Window = n
		return atLeast("WithMaxInFlight", n, 1)
	}}
}

// WithRetry calls the handler up to attempts times in all for a record. The wait
// starts at backoff and doubles up to maxBackoff. Meanwhile the records that
// must follow it wait, and all others flow. A revocation, Stop or Close cuts the
// wait short and leaves the record not done. A panic is never retried.
func WithRetry(attempts int, backoff, maxBackoff time.Duration) RunOption {
	return RunOption{func(c *appthread.RunConfig) error {
		c.Attempts, c.Backoff, c.MaxBackoff = attempts, backoff, maxBackoff
		return errors.Join(
			atLeast("WithRetry: attempts", attempts, 1),
			atLeast("WithRetry: backoff", backoff, 0),
			atLeast("WithRetry: maxBackoff", maxBackoff, backoff))
	}}
}

// WithOnFailure decides about a record whose last attempt has failed with err.
// It runs in the handler's place. If it returns nil the record is done: it was
// skipped, or written to a dead-letter topic. If it returns an error, Run ends
// with that error and the record is not done.
func WithOnFailure(decide func(ctx context.Context, rec Record, err error) error) RunOption {
	return RunOption{func(c *appthread.RunConfig) error {
		if decide == nil {
			return errors.New("WithOnFailure: the function is nil")
		}
		c.OnFailure = func(ctx context.Context, r *appthread.Record, err error) error {
			return decide(ctx, *exportRecord(r), err)
		}
		return nil
	}}
}

func configureRun(opts []RunOption) (appthread.RunConfig, error) {
	cfg := appthread.RunConfig{Workers: 1, Attempts: 1}
	for _, opt := range opts {
		if opt.apply == nil {
			continue
		}
		if err := opt.apply(&cfg); err != nil {
			return cfg, fmt.Errorf("kloop: %w", err)
		}
	}
	if cfg.Window == 0 {
		cfg.Window = 16 * min(max(cfg.Workers, 64), 1<<20)
	}
	return cfg, nil
}
