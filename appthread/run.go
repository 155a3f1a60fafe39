package appthread

import (
	"context"
	"errors"
	"log/slog"
	"runtime/debug"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

// admitAtOnce is how many records are decoded between takings of the lock.
const admitAtOnce = 128

// RunConfig is what Run's options set.
type RunConfig struct {
	Handle           func(context.Context, *Record) error
	OnFailure        func(context.Context, *Record, error) error
	Workers, Window  int
	ByKey, Unordered bool

	Attempts            int
	Backoff, MaxBackoff time.Duration
}

// dispatcher is Run's own goroutine. It decodes records into the scheduler and
// runs the callbacks; with one worker it runs the handlers too.
type dispatcher struct {
	*reader
	run     RunConfig
	sched   *scheduler
	workers errgroup.Group
	spawned int
	inline  *turn // nil with several workers
	tasks   []task
	timer   *time.Timer
	headers rotation
}

// Run hands records to cfg.Handle until the stream ends or something fails.
func (s *Subscription) Run(ctx context.Context, cfg RunConfig) (err error) {
	r, err := s.enter(ctx)
	if err != nil {
		return err
	}
	defer r.exit()
	s.source.abandonPoll(s.cfg.ManualMarks)

	d := &dispatcher{reader: r, run: cfg, sched: newScheduler(ctx, cfg, s.feed, s.client.port, s.client.cfg.Budget/2), timer: time.NewTimer(0)}
	if cfg.Workers == 1 {
		d.inline = &turn{}
	}
	r.free = d.vacate
	defer func() { err = d.stop(err) }()
	return d.dispatch()
}

func (d *dispatcher) dispatch() error {
	for !d.sched.halted.Load() {
		next := stepRead
		if d.interrupted() {
			// Looked at first, so that attend sees every callback that they free.
			quiet := d.sched.quiet()
			var err error
			if next, err = d.attend(); err != nil {
				return err
			}
			if d.refill(); next == stepEnd && quiet && d.sched.quiet() {
				return nil
			}
		}
		wakeAt := d.sched.review(time.Now)
		d.putBack(d.sched.shelvePaused())
		fed := next == stepRead && d.fill()
		switch {
		case d.inline == nil:
			d.staff()
		case d.sched.claim(d.inline, false):
			d.perform(d.inline)
			continue
		}
		if fed || d.source.err != nil || d.feed.Exhausted() && d.sched.empty() && d.stopAtEnd() {
			continue
		}
		if !d.pause(next, wakeAt) {
			return d.ctx.Err()
		}
	}
	return nil
}

// pause sleeps until there is work. It reports false once ctx has ended.
func (d *dispatcher) pause(next step, wakeAt time.Time) bool {
	var timer <-chan time.Time
	if !wakeAt.IsZero() {
		d.timer.Reset(time.Until(wakeAt))
		timer = d.timer.C
	}
	d.sleep(timer, d.sched.signal)
	return next == stepRead || d.ctx.Err() == nil
}

// fill admits one run of records. It reports whether there may be more.
func (d *dispatcher) fill() bool {
	src := &d.source
	if d.sched.sated() {
		return false
	}
	ls := src.pick()
	if ls == nil {
		return false
	}
	count, bytes := d.sched.room(ls)
	for range min(count, admitAtOnce) {
		d.tasks = append(d.tasks, task{})
		t := &d.tasks[len(d.tasks)-1]
		if !src.take(ls, &t.Record) {
			d.tasks = d.tasks[:len(d.tasks)-1]
			break
		}
		t.ackOnly, t.buf = true, src.backing()
		t.buf.Retain()
		if bytes -= t.size(); bytes <= 0 {
			break
		}
	}
	d.sched.admit(ls, d.tasks)
	clear(d.tasks)
	d.tasks = d.tasks[:0]
	if d.cfg.Reuse && d.headers.due(d.sched) {
		src.scratch.Rotate()
	}
	return true
}

// refill admits the holes that were put back during a pause, for leases that
// have been resumed and then halted.
func (d *dispatcher) refill() {
	for ls := range d.source.redo {
		if ls.Gate() != lease.Halted {
			continue
		}
		var holes []task
		for t, begun := (task{}), d.sched.begun(ls); d.source.replayBefore(ls, begun, &t.Record); {
			t.ackOnly = true
			holes = append(holes, t)
		}
		d.sched.admit(ls, holes)
	}
}

// staff wakes idle workers, and starts more while lanes are waiting.
func (d *dispatcher) staff() {
	for n := min(d.sched.rouse(), d.run.Workers-d.spawned); n > 0; n-- {
		d.spawned++
		d.workers.Go(d.work)
	}
}

// handlerPanic carries a panic from a worker to Run's goroutine.
type handlerPanic struct{ value any }

func (*handlerPanic) Error() string { return "kloop: a handler panicked" }

func (d *dispatcher) work() (err error) {
	c, id := d.client, goroutine.Current()
	c.mu.Lock()
	c.push(id, &d.frame)
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		c.pop(id, &d.frame)
		c.mu.Unlock()
		if p := recover(); p != nil {
			// The second panic has another stack, so this one would be lost.
			c.port.Notifier.Warn("a handler panicked", slog.Any("panic", p), slog.String("stack", string(debug.Stack())))
			err = &handlerPanic{p}
		}
	}()
	var t turn
	for d.sched.claim(&t, true) {
		d.perform(&t)
	}
	return nil
}

// vacate reports whether no handler holds a record of the partitions or has one
// to finish. If so, their waiting records are put back.
func (d *dispatcher) vacate(tps []kafka.TopicPartition) bool {
	d.refill()
	tasks, free := d.sched.vacate(tps)
	d.putBack(tasks)
	if free && d.inline != nil {
		d.putBack(d.sched.shelveOpen())
	}
	return free
}

func (d *dispatcher) putBack(tasks []task) {
	if len(tasks) == 0 {
		return
	}
	recs := make([]Record, len(tasks))
	for i := range tasks {
		recs[i] = tasks[i].Record
	}
	d.source.unread(recs...)
	for i := range tasks {
		tasks[i].buf.Release()
	}
}

// stop waits for the handlers, and leaves every unfinished record to the next
// reader. It returns Run's result, or raises a worker's panic.
func (d *dispatcher) stop(err error) error {
	d.sched.halt(nil)
	crash := d.workers.Wait()
	d.timer.Stop()
	d.putBack(d.sched.evacuate())
	d.free = nil
	failure := d.sched.failure
	if cancelled := d.ctx.Err(); cancelled != nil && errors.Is(failure, cancelled) {
		failure = nil // the handler only passed the news on
		if !errors.Is(err, cancelled) {
			err = join(err, cancelled)
		}
	}
	if err = join(failure, err); err != nil {
		d.sched.cancelHandlers()
	}
	if p, ok := errors.AsType[*handlerPanic](crash); ok {
		panic(p.value)
	}
	return err
}
