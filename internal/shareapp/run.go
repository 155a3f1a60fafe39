package shareapp

import (
	"context"
	"errors"
	"log/slog"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/attempt"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/shareloop"
)

var errGoexit = errors.New("kloop: a handler ended its goroutine")

// run is one call of Run. Its own goroutine is the first worker, and the others
// start as they are needed. The inbox's mutex guards the fields after ctx.
type run struct {
	inbox *inbox
	cfg   appthread.RunConfig
	start time.Time
	ctx   context.Context

	workers []*worker
	// running workers have a record. Sleeping ones wait on work, and have not been woken.
	running, sleeping int
	work              sync.Cond
	others            sync.WaitGroup
	waiting           *waitingRoom

	// stopping is closed once no more records may start.
	stopping chan struct{}
	stopped  bool
	err      error
	panicked any
}

// Run handles records until Close, the end of ctx, a read error or a panic.
func (c *Client) Run(ctx context.Context, cfg appthread.RunConfig) error {
	if err := c.admit(ctx); err != nil {
		return err
	}
	b, start := c.inbox, time.Now()
	r := &run{
		inbox: b, cfg: cfg, start: start, ctx: attempt.NewContext(ctx, c.cfg.Group),
		waiting: newWaitingRoom(start), stopping: make(chan struct{}),
	}
	r.work.L = &b.mu
	first := &worker{run: r}
	if err := r.begin(first); err != nil {
		return err
	}
	func() {
		defer r.end() // also if a handler on this goroutine panics
		defer context.AfterFunc(ctx, func() {
			b.mu.Lock()
			defer b.mu.Unlock()
			r.stop(ctx.Err())
		})()
		first.work()
	}()
	if r.panicked != nil {
		panic(r.panicked)
	}
	return r.err
}

func (r *run) begin(first *worker) error {
	b := r.inbox
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.run != nil || b.poll.waiting {
		return fault.ErrBusy
	}
	b.run, b.ran, b.poll.holder = r, true, 0
	r.workers = append(r.workers, first)
	r.stateChanged()
	b.wakeLoop()
	return nil
}

// end waits for the other workers. It also sees a close through, since a Close
// inside a handler could not.
func (r *run) end() {
	b := r.inbox
	r.others.Wait()
	b.mu.Lock()
	b.run = nil
	closed := b.closed
	b.mu.Unlock()
	b.wakeLoop()
	if closed {
		<-b.port.Result.Done()
	}
}

// stop lets no more records start, and releases those that wait. The first call
// sets Run's result.
func (r *run) stop(err error) {
	if r.stopped {
		return
	}
	b := r.inbox
	r.stopped, r.err = true, err
	close(r.stopping)
	b.releaseQueued(time.Time{}, everyRecord)
	r.waiting.remove(r.now(), func(rec *appthread.Record) bool {
		b.news.acknowledge(shareloop.SpanOf(rec), share.Release)
		return true
	})
	r.sleeping = 0
	r.work.Broadcast()
	b.wakeLoop()
}

func (r *run) now() time.Duration { return time.Since(r.start) }

// stateChanged acts on a change to the inbox.
func (r *run) stateChanged() {
	b := r.inbox
	if r.stopped {
		return
	}
	if b.closed {
		r.stop(nil)
	} else if err := b.readErr(); err != nil {
		r.stop(err)
	} else if b.queue.len > 0 {
		r.callWorker()
	}
}

// callWorker sets one more worker going, unless one is on its way. That worker
// calls the next if it leaves work behind.
func (r *run) callWorker() {
	switch {
	case r.stopped || r.running+r.sleeping < len(r.workers):
	case r.sleeping > 0:
		r.sleeping--
		r.work.Signal()
	case len(r.workers) < r.cfg.Workers:
		w := &worker{run: r}
		r.workers = append(r.workers, w)
		r.others.Go(func() {
			defer r.keepPanic()
			w.work()
		})
	}
}

// keepPanic saves a handler's panic for Run's own goroutine.
func (r *run) keepPanic() {
	value := recover()
	if value == nil {
		return
	}
	// The panic is raised again with another stack, so this one would be lost.
	r.inbox.port.Notifier.Warn("a handler panicked", slog.Any("panic", value), slog.String("stack", string(debug.Stack())))
	r.inbox.mu.Lock()
	defer r.inbox.mu.Unlock()
	if r.panicked == nil {
		r.panicked = value
	}
}

func (r *run) isWorker(id goroutine.ID) bool {
	return slices.ContainsFunc(r.workers, func(w *worker) bool { return w.id == id })
}

// withdraw forgets the records that match. A cause ends their handlers' contexts.
func (r *run) withdraw(match func(*appthread.Record) bool, cause error) {
	r.waiting.remove(r.now(), match)
	for _, w := range r.workers {
		if w.task.rec != nil && !w.withdrawn.Load() && match(w.task.rec) {
			w.withdrawn.Store(true)
			if cause != nil {
				w.cancel(cause)
			}
		}
	}
}

// describe fills in the run's part of a report. The loop's timer stands in for
// one of the run's own, so this is also where a wait ends.
func (r *run) describe(now time.Time, report *shareloop.Report) {
	report.Running = r.running
	if r.stopped {
		return
	}
	ready, due := r.waiting.tick(now.Sub(r.start))
	if ready > 0 {
		r.callWorker()
	}
	report.Due = backoff.Earlier(report.Due, due)
	report.Load = share.Load{
		Workers: r.cfg.Workers, Idle: r.cfg.Workers - r.running,
		Ready: r.inbox.queue.len + ready, Waiting: r.waiting.len() - ready,
		Limited: r.cfg.Limiter != nil, MaxInFlight: r.cfg.MaxInFlight,
	}
}
