package kloop

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/kloop/kloop/appthread"
)

// Subscription is a stream of records from some of a consumer's topics. It has
// one reader at a time: a Records or Batches loop, a Run, or a Poll call. A
// second gets [ErrBusy]. Give each subscription a goroutine of its own.
type Subscription struct {
	sub *appthread.Subscription
}

// Records yields records, in order within each partition, until Stop,
// Unsubscribe or Close, which end the loop without error. Partitions with a
// backlog take turns, and a record of a quiet partition goes ahead of them.
//
// A record is done when the body finishes with it and goes on. After a break,
// return or panic it is not, and the next reader gets it again unless it was
// marked. The loop may continue past an error, which never skips a record. An
// error that nothing can cure, or the end of ctx, is yielded once and ends it.
//
// Under [iter.Pull2] the loop holds its record between calls of next. Call stop
// before Close, or Close waits for the record until its deadline.
func (s *Subscription) Records(ctx context.Context) iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) { s.records(ctx, yield) }
}

func (s *Subscription) records(ctx context.Context, yield func(Record, error) bool) {
	fail := func(err error) bool { return yield(Record{}, export(err)) }
	if err := s.check(ctx); err != nil {
		fail(err)
		return
	}
	var rec Record
	loop, err := s.sub.Records(ctx, importRecord(&rec), fail)
	if err != nil {
		fail(err)
		return
	}
	defer loop.Exit()
	for loop.Next() {
		if !yield(rec, nil) {
			return
		}
	}
}

// Batches is Records for up to size records at a time, from any of the
// subscription's partitions. A batch is yielded when it is full or when linger
// has passed since its first record; sooner if a callback is waiting, the
// stream is ending, or it takes a quarter of [WithBufferBytes].
func (s *Subscription) Batches(ctx context.Context, size int, linger time.Duration) iter.Seq2[[]Record, error] {
	return func(yield func([]Record, error) bool) {
		switch err := s.check(ctx); {
		case err != nil:
			yield(nil, err)
		case size < 1:
			yield(nil, fmt.Errorf("kloop: size is %d; pass at least 1", size))
		case linger < 0:
			yield(nil, fmt.Errorf("kloop: linger is %v; pass 0 to yield without waiting", linger))
		default:
			s.sub.Batches(ctx, size, linger,
				func(recs []appthread.Record) bool { return yield(exportRecords(recs), nil) },
				func(err error) bool { return yield(nil, export(err)) })
		}
	}
}

// Poll waits for records and returns up to [WithMaxPollRecords] of them, or an
// error, never both. It returns fewer if they take a quarter of [WithBufferBytes].
// Calling it again makes the last batch done. It returns [ErrStopped] after Stop
// or Unsubscribe, and [ErrClosed] after Close.
func (s *Subscription) Poll(ctx context.Context) ([]Record, error) {
	if err := s.check(ctx); err != nil {
		return nil, err
	}
	recs, err := s.sub.Poll(ctx)
	return exportRecords(recs), export(err)
}

// Run calls handle for each record until Stop, Unsubscribe or Close, and then
// returns nil. A record is done when handle returns nil. Listener callbacks run
// on Run's goroutine, and wait only for the handlers of their own partitions.
//
// When a handler fails for good, a read fails or ctx ends, Run starts no more
// handlers, waits for those that run, and returns the error; a handler's comes
// in a [*PartitionError]. A handler's panic is raised again on Run's goroutine.
// Nothing at or past an unfinished record is committed, and the next reader
// gets every unfinished record.
//
// A handler's context ends with ctx, or when its partition is taken away. Stop
// and Close do not end it, so they are the way to shut down gracefully. Once a
// partition has been taken away, an error of its handlers is only logged.
func (s *Subscription) Run(ctx context.Context, handle func(context.Context, Record) error, opts ...RunOption) error {
	if err := s.check(ctx); err != nil {
		return err
	}
	if handle == nil {
		return errors.New("kloop: handle is nil")
	}
	cfg, err := configureRun(opts)
	if err != nil {
		return err
	}
	cfg.Handle = func(ctx context.Context, r *appthread.Record) error { return handle(ctx, *exportRecord(r)) }
	return export(s.sub.Run(ctx, cfg))
}

// RunBatches is Run for up to size records of one partition at a time, in order.
// With [WithWorkers], partitions are handled in parallel. A batch starts when it is
// full or when linger has passed since its first record was read; sooner if its
// partition is going, the stream is ending, or the buffer is full. All of its records
// are done when handle returns nil. The slice is the handler's to keep.
//
// [WithRetry] and [WithHandlerTimeout] apply to a whole batch. If one fails for good
// and [WithOnFailure] is set, it is split in halves, each with attempts of its own,
// until that function gets only the records that fail alone. So handle may see a
// record several times, and should leave no effects when it fails. Return
// [Permanent] errors to find a bad record quickly.
//
// WithOrder, WithMaxInFlight, WithNotBefore and WithLimiter are refused.
func (s *Subscription) RunBatches(ctx context.Context, size int, linger time.Duration, handle func(context.Context, []Record) error, opts ...RunOption) error {
	if err := s.check(ctx); err != nil {
		return err
	}
	if handle == nil {
		return errors.New("kloop: handle is nil")
	}
	cfg, err := configureBatches(size, linger, opts)
	if err != nil {
		return err
	}
	cfg.HandleBatch = func(ctx context.Context, recs []appthread.Record) error { return handle(ctx, exportRecords(recs)) }
	return export(s.sub.Run(ctx, cfg))
}

// Stop ends the stream after what its reader holds, without waiting for that.
// Nothing more is fetched. The partitions stay owned, so marks and commits work
// until Unsubscribe or Close, and a rebalance waits for the close timeout at
// most. Stop may be repeated, and takes effect even if ctx has ended.
func (s *Subscription) Stop(ctx context.Context) error {
	if err := s.check(ctx); err != nil {
		return err
	}
	return export(s.sub.Stop())
}

// Unsubscribe ends the stream as Stop does, runs OnRevoked, commits what is
// done and gives the topics up; after the last subscription the consumer leaves
// its group. It is bounded by the close timeout. If ctx ends first it returns
// that error and the work goes on. Callbacks run as [Consumer.CloseContext] says.
func (s *Subscription) Unsubscribe(ctx context.Context) error {
	if err := s.check(ctx); err != nil {
		return err
	}
	return export(s.sub.Unsubscribe(ctx))
}
