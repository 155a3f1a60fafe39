package appthread

import (
	"cmp"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kloop/kloop/internal/attempt"
	"github.com/kloop/kloop/internal/await"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/sched"
)

// pool is what the dispatcher shares with the workers, with Status and with Skip:
// the scheduler, and a mutex around it.
type pool struct {
	reader *reader
	cfg    *RunConfig
	start  time.Time
	signal chan struct{} // wakes the dispatcher
	halted atomic.Bool   // no more handlers start

	mu         sync.Mutex
	sched      *sched.Scheduler[task]
	partitions partitions
	workers    workers
	watch      watch
	retries    retryLog
	slabs      headerSlabs
	// sated is set while the dispatcher waits for the workers to run low.
	sated bool
	// failure and panicked are the first error and the first panic that end Run.
	failure  error
	panicked any
}

func newPool(r *reader, cfg *RunConfig) *pool {
	p := &pool{reader: r, cfg: cfg, start: time.Now(), signal: make(chan struct{}, 1)}
	p.partitions = newPartitions(attempt.NewContext(r.ctx, r.client.cfg.Group))
	p.workers.wake.L = &p.mu
	// The default keeps the workers busy, and lets a batch fill while the last one is handled.
	// A partition is topped up when it is down to half, which must leave a whole batch.
	maxInFlight := max(1024, 16*min(cfg.Workers, 1<<20), 4*min(cfg.BatchSize, 1<<28))
	schedCfg := sched.Config[task]{
		Start: p.start, Order: cfg.Order, Workers: cfg.Workers, BatchSize: cfg.BatchSize,
		MaxInFlight: cmp.Or(cfg.MaxInFlight, maxInFlight), CountWaiting: cfg.MaxInFlight > 0,
		Budget: r.client.cfg.Budget / 8 * 3, QueueBytes: queueBytes, Copy: (*task).detach,
	}
	if r.cfg.Reuse {
		schedCfg.Release = (*task).release
	}
	p.sched = sched.New(schedCfg)
	return p
}

func (p *pool) now() time.Duration { return time.Since(p.start) }

func (p *pool) wakeDispatcher() { await.Wake(p.signal) }

// review brings the scheduler up to date for the dispatcher. It returns the tasks
// of paused partitions, which go back to the source, and whether more are wanted.
func (p *pool) review() (paused []task, wanted bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.followGates()
	paused = p.takePaused()
	p.sated = !p.sched.WantsRecords()
	return paused, !p.sated
}

// room returns how many more records and bytes the lease's partition may add. With
// none, the source passes the lease over until the scheduler has room again.
func (p *pool) room(ls *lease.Progress) (part *partition, records, bytes int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.now()
	part = p.partitionFor(ls, now)
	records, bytes = p.sched.Room(part.work, now)
	if records == 0 {
		ls.SetBackPressured(true)
		if p.cfg.Order != sched.ByPartition {
			p.lookBy(now+watchEvery, now)
		}
		p.resume(now) // a batch that was lingering is complete
	}
	return part, records, bytes
}

// add queues entries. It reports whether the memory of older headers is free again.
func (p *pool) add(part *partition, entries []entry) (rotated bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.now()
	if p.cfg.HandleBatch != nil {
		for i := range entries {
			entries[i].Due = sched.After(now, p.cfg.Linger)
		}
	}
	if p.reader.cfg.Reuse {
		p.slabs.add(entries)
	}
	p.sched.Add(part.work, entries, now)
	part.dropped = false
	p.followGate(part, now) // it may have shut while the entries were decoded
	p.resume(now)
	return p.slabs.rotate()
}

// resume must follow a change that may let work start, now or later.
func (p *pool) resume(now time.Duration) {
	if at, ok := p.sched.Deadline(now); ok {
		p.wakeAt(at, now)
	}
	p.wakeWorkers(p.sched.Ready(now))
}

// caughtUp says that the source has no more records for a partition's batch.
func (p *pool) caughtUp(part *partition) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.now()
	p.sched.CaughtUp(part.work, now)
	p.resume(now)
}

// setExhausted ends the linger of batches once there is nothing more to read.
func (p *pool) setExhausted(on bool) {
	if p.cfg.HandleBatch == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.now()
	p.sched.SetExhausted(on, now)
	p.resume(now)
}

// idle reports whether no handler is running or about to.
func (p *pool) idle() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.followGates()
	return p.sched.Idle()
}

// empty reports whether no record is in flight.
func (p *pool) empty() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sched.Empty()
}

// halt starts no more handlers. The first failure is Run's result.
func (p *pool) halt(failure error) {
	if p.failure == nil {
		p.failure = failure
	}
	if p.halted.Swap(true) {
		return
	}
	for _, w := range p.workers.all {
		w.interrupt()
	}
	p.workers.wake.Broadcast()
	p.wakeDispatcher()
}

// stop waits for the handlers, and returns the first failure.
func (p *pool) stop() error {
	p.mu.Lock()
	p.halt(nil)
	p.mu.Unlock()
	p.workers.running.Wait()

	p.mu.Lock()
	defer p.mu.Unlock()
	p.watch.stop()
	return p.failure
}

// cancelHandlers ends the contexts that handlers were given.
func (p *pool) cancelHandlers() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, part := range p.partitions.byName {
		part.contexts.cancel()
	}
}
