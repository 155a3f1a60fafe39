package appthread

import (
	"context"
	"errors"
	"hash/maphash"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/kloop/kloop/internal/attempt"
	"github.com/kloop/kloop/internal/sched"
)

// RunConfig is what the arguments and options of Run and RunBatches set.
type RunConfig struct {
	// Handle is set for Run, and HandleBatch for RunBatches.
	Handle      func(context.Context, *Record) error
	HandleBatch func(context.Context, []Record) error
	BatchSize   int
	Linger      time.Duration

	Workers     int
	Order       sched.Order
	MaxInFlight int // 0 for the default
	Retry       attempt.Policy
	OnFailure   func(context.Context, *Record, error) error
	NotBefore   func(*Record) time.Time
	Limiter     func(*Record) *rate.Limiter
	// RefuseSkip, unless nil, is the error with which Skip fails.
	RefuseSkip error
}

// dispatcher is Run's own goroutine. It decodes records into the pool and runs
// the callbacks. With one worker it runs the handlers too.
type dispatcher struct {
	*reader
	run     *RunConfig
	pool    *pool
	inline  *worker // nil with several workers
	seed    maphash.Seed
	entries []entry // taken from the source, but not yet in the pool
}

// Run hands records to cfg's handler until the stream ends or something fails.
func (s *Subscription) Run(ctx context.Context, cfg RunConfig) (err error) {
	r, err := s.enter(ctx)
	if err != nil {
		return err
	}
	defer r.exit()
	s.source.abandonPoll(s.cfg.ManualMarks)

	d := &dispatcher{reader: r, run: &cfg, pool: newPool(r, &cfg), seed: maphash.MakeSeed()}
	if cfg.Workers == 1 {
		d.inline = d.pool.addWorker()
	}
	r.free, r.busy = d.freeForCallback, d.pool.deferProbe
	s.pool.Store(d.pool)
	defer func() { err = d.stop(err) }()
	return d.dispatch()
}

func (d *dispatcher) dispatch() error {
	for !d.pool.halted.Load() {
		next := stepRead
		if d.interrupted() {
			// Asked first, so that handleControl sees every callback that the last handler has freed.
			wasIdle := d.pool.idle()
			var err error
			next, err = d.handleControl()
			if err != nil {
				return err
			}
			d.addHoles()
			if next == stepEnd && wasIdle && d.pool.idle() {
				return nil
			}
		}
		paused, wanted := d.pool.review()
		d.putBack(paused)
		// A partition that was idle is let in even if the workers have enough to do.
		if next == stepRead && (wanted || d.source.hasWoken()) && d.fill() {
			continue
		}
		exhausted := d.feed.Exhausted()
		if d.cfg.ToEnd {
			d.pool.setExhausted(exhausted && d.source.empty())
		}
		if d.inline != nil && d.pool.runInline(d.inline) {
			continue
		}
		if next == stepRead && d.source.err != nil || exhausted && d.pool.empty() && d.stopAtEnd() {
			continue
		}
		d.sleep(nil, d.pool.signal)
		if next != stepRead && d.ctx.Err() != nil {
			return d.ctx.Err()
		}
	}
	return nil
}

// fill moves some records of one partition from the source to the pool. It reports
// whether there may be more.
func (d *dispatcher) fill() bool {
	ls := d.source.pick()
	if ls == nil {
		return false
	}
	p, records, bytes := d.pool.room(ls)
	for records = min(records, sched.MaxClaim); records > 0 && bytes > 0; records-- {
		e := d.newEntry()
		if !d.source.take(ls, &e.Task.Record) {
			d.dropEntry()
			break
		}
		e.Task.buf = d.source.backing()
		e.Task.buf.Retain()
		d.describe(e, p)
		bytes -= e.Bytes
	}
	d.addEntries(p)
	if d.run.HandleBatch != nil && d.feed.Head(ls) == nil && len(d.source.redo[ls]) == 0 {
		d.pool.caughtUp(p)
	}
	return true
}

// newEntry appends an empty entry. Those beyond the length have been cleared already.
func (d *dispatcher) newEntry() *entry {
	d.entries = slices.Grow(d.entries, 1)[:len(d.entries)+1]
	return &d.entries[len(d.entries)-1]
}

func (d *dispatcher) dropEntry() {
	last := len(d.entries) - 1
	d.entries[last] = entry{}
	d.entries = d.entries[:last]
}

// describe fills in what the scheduler needs to know about an entry's record.
func (d *dispatcher) describe(e *entry, p *partition) {
	rec := &e.Task.Record
	e.Task.partition, e.Offset, e.Bytes = p, rec.Offset, rec.size()+taskBytes
	rec.ackOnly = d.run.HandleBatch == nil
	if d.run.Order == sched.ByKey {
		e.Key = maphash.Bytes(d.seed, rec.Key)
	}
	if d.run.NotBefore != nil {
		wait := time.Until(d.run.NotBefore(rec))
		e.Due = sched.After(d.pool.now(), wait)
	}
	if d.run.Limiter != nil {
		e.Limiter = d.run.Limiter(rec)
	}
}

func (d *dispatcher) addEntries(p *partition) {
	if len(d.entries) == 0 {
		return
	}
	if d.pool.add(p, d.entries) {
		d.source.scratch.Rotate()
	}
	clear(d.entries)
	d.entries = d.entries[:0]
}

// stop waits for the handlers, and leaves every unfinished record to the next
// reader. It returns Run's result, or raises a worker's panic.
func (d *dispatcher) stop(err error) error {
	failure := d.pool.stop()
	d.Subscription.pool.Store(nil)
	d.free, d.busy = nil, nil
	tasks := d.pool.takeAll()
	for i := range d.entries { // left by a panic in NotBefore or Limiter
		tasks = append(tasks, d.entries[i].Task)
	}
	d.putBack(tasks)

	cancelled := d.ctx.Err()
	if cancelled != nil && errors.Is(failure, cancelled) {
		failure = nil // the handler only passed the news on
		if !errors.Is(err, cancelled) {
			err = join(err, cancelled)
		}
	}
	err = join(failure, err)
	if err != nil {
		d.pool.cancelHandlers()
	}
	if d.pool.panicked != nil {
		panic(d.pool.panicked)
	}
	return err
}
