package shareapp

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/attempt"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/shareloop"
)

const (
	// firstHold is how long a record that has failed on its first delivery is held
	// before it is released. It doubles for each earlier delivery.
	firstHold = time.Second
	// maxDoublings is reached only beyond the highest delivery limit that Kafka allows.
	maxDoublings = 10
)

// worker handles one record at a time. The inbox's mutex guards its fields, and
// only its own goroutine writes them, apart from withdrawn.
type worker struct {
	run *run
	id  goroutine.ID

	// task has a nil record while the worker has none.
	task task
	// record is where a task that comes from the queue has its record.
	record  appthread.Record
	started time.Duration
	// withdrawn is set once the task's record is no longer the worker's to acknowledge.
	withdrawn atomic.Bool
	// ctx serves one record after another, until the loss of a lock ends it.
	ctx    context.Context
	cancel context.CancelCauseFunc
}

// outcome is what is to become of a task: an acknowledgement or, with
// Unfinished, another turn after a wait.
type outcome struct {
	ack  share.AckType
	task task
	wait time.Duration
}

func (w *worker) work() {
	id, r, mu := goroutine.Current(), w.run, &w.run.inbox.mu
	mu.Lock()
	w.id = id
	w.ctx, w.cancel = context.WithCancelCause(r.ctx)
	defer w.exit()
	for now := r.now(); w.next(now); {
		mu.Unlock()
		out := w.perform()
		now = r.now()
		mu.Lock()
		w.finish(now, out)
	}
	mu.Unlock()
}

// exit ends the worker. If it still has a record, the handler has panicked or
// ended its goroutine.
func (w *worker) exit() {
	r := w.run
	r.inbox.mu.Lock()
	defer r.inbox.mu.Unlock()
	if w.task.rec != nil {
		r.stop(errGoexit)
		w.finish(r.now(), outcome{ack: share.Release})
	}
	w.cancel(nil)
}

// next waits for a task. It returns false once the run has stopped.
func (w *worker) next(now time.Duration) bool {
	r := w.run
	for !w.take(now) {
		if r.stopped {
			return false
		}
		w.record = appthread.Record{} // which would keep its batch in memory
		r.inbox.wakeLoop()
		r.sleeping++
		r.work.Wait()
		now = r.now()
	}
	if w.withdrawn.Load() {
		w.withdrawn.Store(false)
		w.cancel(nil)
		w.ctx, w.cancel = context.WithCancelCause(r.ctx)
	}
	w.started = now
	r.running++
	if r.inbox.queue.len > 0 || r.waiting.len() > 0 && r.waiting.ready(now) > 0 {
		r.callWorker()
	}
	return true
}

// take gives the worker a task whose wait is over, or else the oldest new record.
func (w *worker) take(now time.Duration) bool {
	r, b := w.run, w.run.inbox
	if err := r.ctx.Err(); err != nil {
		r.stop(err)
	}
	if r.stopped {
		return false
	}
	if r.waiting.len() > 0 {
		t, found := r.waiting.next(now)
		if r.waiting.hasNewDeadline(now) {
			b.wakeLoop()
		}
		if found {
			w.task = t
			w.noteStart(true)
			return true
		}
	}
	if b.queue.len == 0 {
		return false
	}
	late := now-b.queue.chunks[0].arrived.Sub(r.start) > lateStart
	b.queue.pop(&w.record)
	w.task = task{rec: &w.record}
	if r.cfg.Limiter == nil {
		w.noteStart(late)
	}
	if b.queue.len == b.wakeAt {
		b.wakeLoop()
	}
	return true
}

// noteStart counts a record whose first attempt is about to begin.
func (w *worker) noteStart(late bool) {
	if w.task.failures > 0 {
		return
	}
	n := &w.run.inbox.news
	n.progress.Started++
	if late {
		n.started = appendSpan(n.started, shareloop.SpanOf(w.task.rec))
	}
}

func (w *worker) finish(now time.Duration, out outcome) {
	r, b := w.run, w.run.inbox
	rec := w.task.rec
	w.task = task{}
	r.running--
	b.news.progress.Busy += now - w.started
	switch {
	case w.withdrawn.Load():
		b.news.progress.Finished++
		if out.ack.Final() && errors.Is(context.Cause(w.ctx), fault.ErrLockLost) {
			b.news.tooLate = append(b.news.tooLate, shareloop.Ack{Span: shareloop.SpanOf(rec), Type: out.ack})
		}
	case out.ack != share.Unfinished:
		b.news.progress.Finished++
		b.news.acknowledge(shareloop.SpanOf(rec), out.ack)
	case r.stopped:
		b.news.acknowledge(shareloop.SpanOf(rec), share.Release)
	default:
		out.task.rec = new(*rec)
		r.waiting.add(now, out.task, out.wait)
	}
	if b.news.collectAt.IsZero() || r.stopped {
		b.news.collectAt = r.start.Add(now)
		b.wakeLoop()
	}
}

// perform makes one attempt at the worker's task, without the mutex.
func (w *worker) perform() outcome {
	t, cfg := w.task, &w.run.cfg
	if cfg.Limiter != nil && !t.limited {
		t.limited, t.limiter = true, cfg.Limiter(t.rec)
		return outcome{ack: share.Unfinished, task: t}
	}
	number := t.failures + 1
	err := cfg.Retry.Call(w.ctx, number, func(ctx context.Context) error { return cfg.Handle(ctx, t.rec) })
	if err == nil {
		return outcome{ack: share.Accept}
	}
	if w.interrupted() {
		return outcome{ack: share.Release}
	}
	if wait, again := cfg.Retry.Wait(number, err); again {
		t.failures = number
		return outcome{ack: share.Unfinished, task: t, wait: wait}
	}
	return outcome{ack: w.giveUp(number, err)}
}

// interrupted reports whether a failure may be none of the record's fault.
func (w *worker) interrupted() bool { return w.ctx.Err() != nil || w.withdrawn.Load() }

// giveUp decides about a record whose last attempt has failed.
func (w *worker) giveUp(number int, err error) share.AckType {
	rec, onFailure := w.task.rec, w.run.cfg.OnFailure
	switch {
	case onFailure != nil:
		err = onFailure(attempt.WithNumber(w.ctx, number), rec, err)
		if err == nil {
			return share.Accept
		}
	case attempt.IsPermanent(err):
		w.warn("a handler failed for good; the record is rejected", notify.Err(err))
		return share.Reject
	}
	if w.interrupted() {
		return share.Release
	}

	// A released record comes again at once, and a few deliveries use it up. Without
	// this pause a short outage would run through the whole queue.
	hold := firstHold << min(rec.Deliveries()-1, maxDoublings)
	w.warn("a handler failed; the record is released after a pause", slog.Duration("pause", hold), notify.Err(err))
	timer := time.NewTimer(hold)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-w.ctx.Done():
	case <-w.run.stopping:
	}
	return share.Release
}

func (w *worker) warn(msg string, attrs ...slog.Attr) {
	rec := w.task.rec
	w.run.inbox.port.Notifier.Warn(msg, append([]slog.Attr{
		slog.String("partition", shareloop.SpanOf(rec).String()), slog.Int64("offset", rec.Offset),
		slog.Int("deliveries", rec.Deliveries()),
	}, attrs...)...)
}
