package appthread

import (
	"context"
	"errors"
	"log/slog"

	"github.com/kloop/kloop/internal/attempt"
	"github.com/kloop/kloop/internal/await"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/sched"
)

var errGoexit = errors.New("kloop: a handler ended its goroutine")

// outcome is how a claim has ended.
type outcome struct {
	sched.Result
	// fatal ends Run. It concerns the first entry that is not finished.
	fatal error
	// unwound is set if the handler panicked or ended its goroutine.
	unwound bool
}

// perform handles a worker's claim, without the pool's mutex.
func (w *worker) perform() {
	w.outcome = outcome{fatal: errGoexit, unwound: true}
	var fatal error
	entries := w.claim.Entries
	if w.cfg.HandleBatch == nil {
		fatal = w.handleEach(entries)
	} else if !hasEnded(entries[0].Task.lease) {
		fatal = w.handle(entries, w.claim.Failures+1)
	}
	w.outcome.fatal, w.outcome.unwound = fatal, false
}

// handleEach handles entries one by one, until one fails or the worker is needed elsewhere.
func (w *worker) handleEach(entries []entry) (fatal error) {
	ls, r, number := entries[0].Task.lease, w.reader, w.claim.Failures+1
	if ls.Gate()&lease.Ended != 0 {
		return nil
	}
	for i := int32(1); ; i++ {
		fatal = w.handle(entries[i-1:i], number)
		if w.outcome.Finished < int(i) || int(i) == len(entries) {
			return fatal
		}
		callbackWaits := w.cfg.Workers == 1 && r.feed.HasControlEvent()
		if ls.Gate() != 0 || callbackWaits || await.IsClosed(r.done) || !w.position.CompareAndSwap(i-1, i) {
			return nil
		}
		number = 1
	}
}

// handle makes one attempt at a record or a batch, and adds the result to the
// worker's outcome. It returns an error that ends Run.
func (w *worker) handle(entries []entry, number int) (fatal error) {
	first := &entries[0].Task.Record
	if failed := w.partition.takePostponed(first); failed != nil {
		return w.failed(entries, failed.failure)
	}
	var err error
	if number == 1 && w.cfg.Retry.Timeout == 0 && w.cfg.Handle != nil {
		err = w.cfg.Handle(w.ctx.ctx, first) // the common case, with nothing to wrap
	} else {
		err = w.cfg.Retry.Call(w.ctx.ctx, number, func(ctx context.Context) error { return w.call(ctx, entries) })
	}
	if err != nil {
		return w.failed(entries, failure{err, number, len(entries)})
	}
	if !first.lease.Manual {
		// This is refused if the lease has ended, and then the next owner repeats the records.
		first.lease.Ack(first.from, entries[len(entries)-1].Offset+1)
	}
	w.outcome.Finished += len(entries)
	return nil
}

func (w *worker) call(ctx context.Context, entries []entry) error {
	if w.cfg.Handle != nil {
		return w.cfg.Handle(ctx, &entries[0].Task.Record)
	}
	recs := make([]Record, len(entries)) // the handler may keep or reorder them
	for i := range entries {
		recs[i] = entries[i].Task.Record
	}
	return w.cfg.HandleBatch(ctx, recs)
}

// failure is a failed attempt at so many records.
type failure struct {
	err             error
	number, records int
}

// failed decides what follows a failed attempt.
func (w *worker) failed(entries []entry, f failure) (fatal error) {
	rec, out := &entries[0].Task.Record, &w.outcome
	wait, again := w.cfg.Retry.Wait(f.number, f.err)
	switch {
	case w.irrelevant(rec, f.err):
		return nil
	case await.IsClosed(w.reader.done): // the record is not at fault, so it is no dead letter
		return f.err
	case !again && w.cfg.OnFailure == nil:
		return f.err
	case rec.lease.Err() != nil:
		w.partition.postponed.Store(&postponed{f, rec.lease, rec.Offset})
		out.Failures, out.Err = f.number, f.err
		return nil
	case again:
		out.Failures, out.Err, out.Wait = f.number, f.err, wait
		return nil
	case f.records > 1 || len(entries) > 1:
		out.Split = true
		return nil
	}
	err := w.cfg.OnFailure(attempt.WithNumber(w.ctx.ctx, f.number), rec, f.err)
	if err == nil {
		rec.lease.Ack(rec.from, rec.end())
		out.Finished++
	} else if !w.irrelevant(rec, err) {
		return err
	}
	return nil
}

// irrelevant reports whether an error needs no decision, because the record has been
// skipped or is no longer this consumer's to finish.
func (w *worker) irrelevant(rec *Record, err error) bool {
	switch {
	case errors.Is(context.Cause(w.ctx.ctx), errSkipped):
		return true
	case rec.lease.Err() != nil && fault.Is(err, fault.ErrNotAssigned, fault.ErrSeeked):
		return true
	case rec.lease.AssignmentCtx.Err() == nil:
		return false
	}
	// Many libraries report the end of a context with an error of their own.
	if !errors.Is(err, context.Canceled) {
		w.reader.client.port.Notifier.Warn("a handler failed after its partition was taken away; the next owner gets the record",
			slog.String("partition", rec.lease.String()), slog.Int64("offset", rec.Offset), notify.Err(err))
	}
	return true
}

// postponed is a failed attempt during which the partition was rewound, as by an
// aborted transaction. It counts when the record comes again on the next lease.
// Otherwise its attempts would start over for ever.
type postponed struct {
	failure
	lease  *lease.Progress
	offset int64
}

// takePostponed returns the postponed attempt at a record, or nil.
func (part *partition) takePostponed(rec *Record) *postponed {
	p := part.postponed.Load()
	if p == nil || p.offset != rec.Offset || p.lease == rec.lease || p.lease.AssignmentCtx != rec.lease.AssignmentCtx {
		return nil
	}
	part.postponed.CompareAndSwap(p, nil)
	return p
}
