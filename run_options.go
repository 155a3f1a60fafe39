package kloop

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/time/rate"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/attempt"
	"github.com/kloop/kloop/internal/sched"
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
	name  string
	apply func(*appthread.RunConfig) error
}

// WithWorkers runs up to n handlers at once. The default is 1, which is Run's
// own goroutine.
func WithWorkers(n int) RunOption {
	return RunOption{"WithWorkers", func(c *appthread.RunConfig) error {
		c.Workers = n
		return atLeast("WithWorkers", n, 1)
	}}
}

// WithOrder sets which records are kept in sequence. The default is
// OrderByPartition.
//
// Under the other two, later records can finish before earlier ones. The commit
// lists them, so that the next owner repeats nothing; see [WithFinishedRanges].
// If it cannot, then before a revocation, Stop or Close, Run handles the waiting
// records that lie before the last one that has begun.
func WithOrder(order Order) RunOption {
	return RunOption{"WithOrder", func(c *appthread.RunConfig) error {
		if order < OrderByPartition || order > Unordered {
			return fmt.Errorf("WithOrder: %d is not OrderByPartition, OrderByKey or Unordered", order)
		}
		c.Order = sched.Order(order)
		return nil
	}}
}

// WithMaxInFlight bounds the records of one partition that wait for a handler
// or are in one. At the bound that partition alone is held back. The default is
// 1,024, or 16 for each worker if that is more, and leaves out the keys and records
// that wait for a retry, a delay or a limiter. A bound that you set counts them too.
// There is a second bound, in bytes: all partitions share 3/8 of [WithBufferBytes].
func WithMaxInFlight(n int) RunOption {
	return RunOption{"WithMaxInFlight", func(c *appthread.RunConfig) error {
		c.MaxInFlight = n
		return atLeast("WithMaxInFlight", n, 1)
	}}
}

// WithRetry calls the handler up to attempts times in all for a record. The wait
// starts at backoff and doubles up to maxBackoff. Meanwhile the records that
// must follow it wait, and the others flow, up to the bounds of [WithMaxInFlight].
// A revocation, Stop or Close cuts the wait short and leaves the record not done.
// A panic is never retried. See also [Permanent] and [RetryAfter].
func WithRetry(attempts int, backoff, maxBackoff time.Duration) RunOption {
	return RunOption{"WithRetry", func(c *appthread.RunConfig) error {
		c.Retry.Attempts, c.Retry.Backoff, c.Retry.MaxBackoff = attempts, backoff, maxBackoff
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
	return RunOption{"WithOnFailure", func(c *appthread.RunConfig) error {
		if decide == nil {
			return errors.New("WithOnFailure: the function is nil")
		}
		c.OnFailure = func(ctx context.Context, r *appthread.Record, err error) error {
			return decide(ctx, *exportRecord(r), err)
		}
		return checkDeadLetter(decide)
	}}
}

// WithNotBefore holds each record back until the time that due returns for it. The
// records that must follow it wait too. No worker is held meanwhile, and a
// revocation, Stop or Close ends the wait and leaves the record not done.
//
// due is called on Run's goroutine when a record is read, and must not block.
func WithNotBefore(due func(Record) time.Time) RunOption {
	return RunOption{"WithNotBefore", func(c *appthread.RunConfig) error {
		if due == nil {
			return errors.New("WithNotBefore: the function is nil")
		}
		c.NotBefore = func(r *appthread.Record) time.Time { return due(*exportRecord(r)) }
		return nil
	}}
}

// WithLimiter makes each attempt take a token from the limiter that is returned for
// its record: one for all records, or one for each tenant. Nil is no limit. A record
// waits for its token as under [WithNotBefore], and holds up no record of another
// limiter unless the order says so. A limit or burst of 0 holds records until it is raised.
//
// limiter is called on Run's goroutine when a record is read, and must not block.
func WithLimiter(limiter func(Record) *rate.Limiter) RunOption {
	return RunOption{"WithLimiter", func(c *appthread.RunConfig) error {
		if limiter == nil {
			return errors.New("WithLimiter: the function is nil")
		}
		c.Limiter = func(r *appthread.Record) *rate.Limiter { return limiter(*exportRecord(r)) }
		return nil
	}}
}

// WithHandlerTimeout ends the context of each attempt after d, or when the handler
// returns. The error that the handler then returns counts like any other. Run still
// waits for a handler that ignores its context.
func WithHandlerTimeout(d time.Duration) RunOption {
	return RunOption{"WithHandlerTimeout", func(c *appthread.RunConfig) error {
		c.Retry.Timeout = d
		return atLeast("WithHandlerTimeout", d, time.Nanosecond)
	}}
}

// WithoutSkip makes [Consumer.Skip] an error. It is for a handler that keeps its
// offsets outside Kafka, where a skip would leave no trace.
func WithoutSkip() RunOption {
	return RunOption{"WithoutSkip", func(c *appthread.RunConfig) error {
		c.RefuseSkip = errors.New("this reader keeps its offsets outside Kafka, so Skip does not apply; change the stored offset")
		return nil
	}}
}

func configureRun(opts []RunOption) (appthread.RunConfig, error) {
	cfg := appthread.RunConfig{Workers: 1, Retry: attempt.Policy{Attempts: 1}}
	for _, opt := range opts {
		if opt.apply == nil {
			continue
		}
		if err := opt.apply(&cfg); err != nil {
			return cfg, fmt.Errorf("kloop: %w", err)
		}
	}
	return cfg, nil
}

func configureBatches(size int, linger time.Duration, opts []RunOption) (appthread.RunConfig, error) {
	cfg, err := configureRun(opts)
	cfg.BatchSize, cfg.Linger = size, linger
	switch {
	case size < 1:
		return cfg, fmt.Errorf("kloop: size is %d; pass at least 1", size)
	case linger < 0:
		return cfg, fmt.Errorf("kloop: linger is %v; pass 0 to start a batch without waiting", linger)
	}
	for _, opt := range opts {
		switch opt.name {
		case "WithOrder", "WithMaxInFlight", "WithNotBefore", "WithLimiter":
			return cfg, fmt.Errorf("kloop: %s does not apply to RunBatches; use Run", opt.name)
		}
	}
	return cfg, err
}
