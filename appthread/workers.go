package appthread

import (
	"cmp"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kloop/kloop/internal/await"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/sched"
)

// workers are started when there is work for them, and stay until Run ends.
type workers struct {
	all     []*worker
	running sync.WaitGroup
	wake    sync.Cond
	// asleep counts those that wait for wake, waking those that are on their way to
	// a claim, and busy those that have one.
	asleep, waking, busy int
}

// interrupted is a bit of worker.position.
const interrupted = 1 << 30

// worker runs handlers. The pool's mutex guards its fields, but while it has a claim
// it may read those that only it changes.
type worker struct {
	cfg    *RunConfig
	reader *reader

	claim     sched.Claim[task]
	partition *partition // nil without a claim
	ctx       *handlerContext
	// position is the index of the claim's entry that is in the handler.
	position atomic.Int32
	// since is when the handler was called, or for later entries a moment after.
	since time.Duration
	// skipped is set by Skip, and warned once the handler is known to hang.
	skipped, warned bool

	// outcome belongs to the worker alone.
	outcome outcome
}

// interrupt ends the claim after the entry that is in the handler, and returns its index.
func (w *worker) interrupt() int { return int(w.position.Or(interrupted) &^ interrupted) }

// current returns the entry that is in the handler.
func (w *worker) current() *entry { return &w.claim.Entries[w.position.Load()&^interrupted] }

// startedBefore reports whether w's handler has run for longer than other's, which may be nil.
func (w *worker) startedBefore(other *worker) bool {
	return other == nil || cmp.Or(cmp.Compare(w.since, other.since), cmp.Compare(w.current().Offset, other.current().Offset)) < 0
}

func (p *pool) addWorker() *worker {
	w := &worker{cfg: p.cfg, reader: p.reader}
	p.workers.all = append(p.workers.all, w)
	return w
}

// wakeWorkers has n workers look for a claim, if so many are free.
func (p *pool) wakeWorkers(n int) {
	ws := &p.workers
	if p.cfg.Workers == 1 || p.halted.Load() {
		return
	}
	for ; ws.waking < n; ws.waking++ {
		switch {
		case ws.asleep > 0:
			ws.asleep--
			ws.wake.Signal()
		case len(ws.all) < p.cfg.Workers:
			w := p.addWorker()
			ws.running.Go(func() { p.work(w) })
		default:
			return
		}
	}
}

// work is a worker's goroutine.
func (p *pool) work(w *worker) {
	c, frame, id := p.reader.client, &p.reader.frame, goroutine.Current()
	c.mu.Lock()
	c.push(id, frame)
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		c.pop(id, frame)
		c.mu.Unlock()
		p.unwind(w, recover())
	}()
	for p.next(w) {
		w.perform()
	}
}

// unwind ends the claim of a worker whose handler has panicked or ended its goroutine.
func (p *pool) unwind(w *worker, panicked any) {
	if panicked != nil {
		// The panic is raised again with another stack, so this one would be lost.
		p.reader.client.port.Notifier.Warn("a handler panicked", slog.Any("panic", panicked), slog.String("stack", string(debug.Stack())))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.panicked == nil {
		p.panicked = panicked
	}
	if w.partition != nil {
		p.finish(w, p.now())
	}
}

// next ends the worker's claim and waits for another. It reports false once Run is ending.
func (p *pool) next(w *worker) bool {
	returned := p.now()
	now := returned
	if !p.mu.TryLock() {
		p.mu.Lock()
		now = p.now() // the wait for the mutex must not count as a handler's time
	}
	defer p.mu.Unlock()
	if w.partition != nil {
		p.finish(w, returned)
	} else {
		p.workers.waking--
	}
	for !p.claim(w, now) {
		if p.ending() {
			return false
		}
		p.workers.asleep++
		p.workers.wake.Wait()
		p.workers.waking--
		now = p.now()
	}
	return true
}

// runInline has the dispatcher handle claims, until it has other work. It reports
// false if nothing was ready.
func (p *pool) runInline(w *worker) bool {
	now := p.now()
	p.mu.Lock()
	wasReady := p.sched.Ready(now) > 0 && !p.ending() // what is ready may yet have to wait for a token
	claimed := p.claim(w, now)
	p.mu.Unlock()
	if !claimed {
		return wasReady
	}
	defer p.unwind(w, nil) // a panic goes on, with its own stack
	for more := true; more; more = p.nextInline(w) {
		w.perform()
	}
	return true
}

// nextInline is next for the dispatcher, which does not wait.
func (p *pool) nextInline(w *worker) bool {
	now := p.now()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.finish(w, now)
	needed := p.sched.WantsRecords() || p.reader.interrupted() || p.reader.feed.HasArrivals() || len(p.partitions.paused) > 0
	return !needed && p.claim(w, now)
}

func (p *pool) ending() bool { return p.halted.Load() || await.IsClosed(p.reader.done) }

// claim gives a worker the work whose turn it is, if there is any.
func (p *pool) claim(w *worker, now time.Duration) bool {
	if p.ending() {
		return false
	}
	p.followGates()
	claimed := p.sched.Next(&w.claim, now)
	if claimed {
		p.workers.busy++
		w.partition = w.claim.Entries[0].Task.partition
		w.ctx, w.since, w.skipped, w.warned = w.partition.contexts.get(), now, false, false
		w.position.Store(0)
		p.watchClaim(w, now)
	}
	p.resume(now)
	p.notifyDispatcher()
	return claimed
}

// finish takes a claim back from a worker.
func (p *pool) finish(w *worker, now time.Duration) {
	part, out := w.partition, &w.outcome
	if w.skipped && !out.unwound {
		out.Result, out.fatal = sched.Result{Finished: out.Finished}, nil
	}
	if out.fatal != nil {
		rec := &w.claim.Entries[out.Finished].Task
		p.halt(rec.lease.Fault(rec.Offset, out.fatal))
	}
	if out.Failures > 0 {
		p.retries.add(p.reader.client.port.Notifier, &w.claim.Entries[out.Finished].Task.Record, out.Result, now)
	}
	incomplete := out.Finished < len(w.claim.Entries)
	p.sched.Done(&w.claim, out.Result, now)
	if incomplete || part.lease.Gate() != 0 {
		p.followGate(part, now)
		p.partitions.forgetIfGone(part)
	}
	if !w.skipped {
		w.ctx.release()
	}
	w.partition, w.ctx = nil, nil
	p.workers.busy--
	p.answerProbe()
	if part.awaited && part.work.Idle() {
		part.awaited = false
		p.wakeDispatcher()
	}
}

// notifyDispatcher wakes the dispatcher if the workers run low, or if it may be
// waiting for all of them to finish.
func (p *pool) notifyDispatcher() {
	if p.cfg.Workers == 1 {
		return
	}
	feed := p.reader.feed
	// A partition also becomes idle when its last ready record has to wait for a token.
	mayBeIdle := p.sched.Idle() || p.cfg.Limiter != nil
	if p.sated && p.sched.RunsLow() || mayBeIdle && (feed.HasControlEvent() || feed.Exhausted()) {
		p.sated = false
		p.wakeDispatcher()
	}
}
