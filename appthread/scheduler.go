package appthread

import (
	"context"
	"hash/maphash"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

// turnLength is how many of a partition's records a worker takes at once.
const turnLength = 128

// scheduler holds Run's records between the dispatcher and the workers. A lane
// is in one place at a time: ready, with a worker, asleep, or parked.
type scheduler struct {
	ctx    context.Context
	cfg    RunConfig
	feed   *feed.Reader
	port   *events.Port
	budget int
	seed   maphash.Seed
	signal chan struct{} // wakes the dispatcher
	halted atomic.Bool

	mu      sync.Mutex
	work    sync.Cond
	flows   map[kafka.TopicPartition]*flow
	active  int // flows that have records
	ready   laneHeap
	asleep  []*lane
	parked  []*flow
	spare   sync.Pool // of empty lanes, so that the room for a backlog is given back
	seq     uint64
	idle    int
	full    bool // the dispatcher waits for the ready lanes to run low
	failure error
}

// outcome is how a turn ended.
type outcome uint8

const (
	outcomeDone outcome = iota
	outcomeRetry
	outcomeFailed
)

// turn is a worker's hold on a lane.
type turn struct {
	lane  *lane
	flow  *flow
	ctx   context.Context
	tasks []task
	tries int

	finished int // tasks; outcome and err concern the next
	outcome  outcome
	err      error
}

func newScheduler(ctx context.Context, cfg RunConfig, f *feed.Reader, port *events.Port, budget int) *scheduler {
	s := &scheduler{
		ctx: ctx, cfg: cfg, feed: f, port: port, budget: budget, seed: maphash.MakeSeed(),
		signal: make(chan struct{}, 1), flows: map[kafka.TopicPartition]*flow{},
	}
	s.work.L = &s.mu
	return s
}

func (s *scheduler) wake() {
	select {
	case s.signal <- struct{}{}:
	default:
	}
}

// sated reports whether every worker has enough to go on with.
func (s *scheduler) sated() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.full = len(s.ready)/2 >= s.cfg.Workers
	return s.full
}

// room returns how many more records and bytes the lease's partition may have in
// flight. With none, the lease is clogged until finish makes room.
func (s *scheduler) room(ls *lease.Progress) (count, bytes int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f := s.flowOf(ls)
	count, bytes = s.cfg.Window-f.count, s.share()-f.bytes
	if count <= 0 || bytes <= 0 {
		ls.SetBackPressured(true)
		return 0, 0
	}
	return count, bytes
}

func (s *scheduler) share() int { return max(s.budget/max(s.active, 1), 1) }

func (s *scheduler) flowOf(ls *lease.Progress) *flow {
	f := s.flows[ls.TopicPartition]
	if f == nil {
		f = &flow{lanes: map[uint64]*lane{}}
		s.flows[ls.TopicPartition] = f
	}
	if f.lease == nil || f.lease.AssignmentCtx != ls.AssignmentCtx {
		ctx, cancel := context.WithCancelCause(s.ctx)
		detach := context.AfterFunc(ls.AssignmentCtx, func() { cancel(fault.ErrNotAssigned) })
		f.ctx, f.cancel = ctx, func() { detach(); cancel(nil) }
	}
	if f.lease != ls {
		if p := f.postponed.Load(); p != nil && (p.lease != f.lease || p.lease.AssignmentCtx != ls.AssignmentCtx) {
			f.postponed.CompareAndSwap(p, nil)
		}
		f.lease, f.begun = ls, 0
		ls.Shuffled.Store(s.cfg.ByKey || s.cfg.Unordered)
	}
	return f
}

// begun returns the offset before which a lease's waiting records are holes.
func (s *scheduler) begun(ls *lease.Progress) int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if f := s.flows[ls.TopicPartition]; f != nil && f.lease == ls {
		return f.begun
	}
	return 0
}

// admit queues tasks of the lease that room was last asked about.
func (s *scheduler) admit(ls *lease.Progress, tasks []task) {
	if len(tasks) == 0 {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	f := s.flows[ls.TopicPartition]
	if f.count == 0 {
		s.active++
	}
	f.count += len(tasks)
	var l *lane
	for i := range tasks {
		t := &tasks[i]
		s.seq++
		t.seq, t.bytes = s.seq, t.size()
		f.bytes += t.bytes
		if key := s.keyOf(t); l == nil || l.key != key {
			l = s.laneOf(f, key)
		}
		if l.tasks = append(l.tasks, *t); len(l.waiting()) == 1 {
			s.ready.push(l)
		}
	}
}

// keyOf names a task's lane. Keys whose hashes collide share one, which costs
// parallelism but never order.
func (s *scheduler) keyOf(t *task) uint64 {
	switch {
	case s.cfg.Unordered:
		return t.seq
	case s.cfg.ByKey:
		return maphash.Bytes(s.seed, t.Key)
	}
	return 0
}

func (s *scheduler) laneOf(f *flow, key uint64) *lane {
	l := f.lanes[key]
	if l == nil {
		if l, _ = s.spare.Get().(*lane); l == nil {
			l = &lane{}
		}
		l.flow, l.key, f.lanes[key] = f, key, l
	}
	return l
}

// rouse wakes idle workers, and returns how many ready lanes that leaves over.
func (s *scheduler) rouse() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	for range min(s.idle, len(s.ready)) {
		s.work.Signal()
	}
	return len(s.ready) - s.idle
}

// claim fills t with the oldest work that may start. It reports false if there
// is none and wait is not set, or once Run is ending.
func (s *scheduler) claim(t *turn, wait bool) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for !s.halted.Load() && s.ctx.Err() == nil {
		if s.full && len(s.ready) <= s.cfg.Workers {
			s.full = false
			s.wake()
		}
		if len(s.ready) == 0 {
			if !wait {
				break
			}
			s.idle++
			s.work.Wait()
			s.idle--
			continue
		}
		l := s.ready.pop()
		f := l.flow
		if !f.mayStart(l) {
			s.park(l)
			continue
		}
		tasks := l.waiting()
		if tasks = tasks[:min(len(tasks), turnLength)]; s.cfg.ByKey || s.cfg.Unordered {
			tasks = tasks[:1] // so that begun is exact
			if tasks[0].lease == f.lease {
				f.begun = max(f.begun, tasks[0].end())
			}
		}
		f.running++
		*t = turn{lane: l, flow: f, ctx: f.ctx, tasks: append(t.tasks[:0], tasks...), tries: l.tries}
		return true
	}
	return false
}

func (s *scheduler) park(l *lane) {
	f := l.flow
	if f.parked = append(f.parked, l); len(f.parked) == 1 {
		s.parked = append(s.parked, f)
		s.wake() // the gate may have opened again already
	}
}

// finish takes a lane back from a worker.
func (s *scheduler) finish(t *turn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	l, f := t.lane, t.flow
	f.running--
	f.count -= t.finished
	for i := range t.finished {
		f.bytes -= t.tasks[i].bytes
	}
	if f.count == 0 {
		s.active--
	}
	l.advance(t.finished)
	if t.finished > 0 && l.tries > 0 {
		l.tries = 0
		f.retrying--
		s.wake() // holes may be filled again
	}
	switch {
	case t.outcome == outcomeFailed:
		failed := &t.tasks[t.finished]
		s.haltLocked(failed.lease.Fault(failed.Offset, t.err))
	case t.outcome == outcomeRetry:
		s.sleep(l, t.tries+1)
	case len(l.waiting()) > 0:
		s.ready.push(l)
	default:
		delete(f.lanes, l.key)
		s.spare.Put(l)
	}
	clear(t.tasks)
	s.unclog(f)
	if s.feed.HasControlEvent() || s.feed.Exhausted() || len(f.parked) > 0 {
		s.wake()
	}
}

func (s *scheduler) sleep(l *lane, tries int) {
	if l.tries == 0 {
		l.flow.retrying++
	}
	l.tries = tries
	delay := s.cfg.Backoff
	for i := 1; i < l.tries && delay > 0 && delay < s.cfg.MaxBackoff; i++ {
		delay += min(delay, s.cfg.MaxBackoff-delay)
	}
	l.retryAt = time.Now().Add(delay)
	s.asleep = append(s.asleep, l)
	s.wake()
}

// unclog lets a partition's records in again at half its bounds, or as soon as
// there is room if workers would otherwise stand idle.
func (s *scheduler) unclog(f *flow) {
	if !f.lease.BackPressured() {
		return
	}
	window, share := s.cfg.Window, s.share()
	starving := len(s.ready) == 0 && (s.cfg.ByKey || s.cfg.Unordered)
	if f.count <= window/2 && f.bytes <= share/2 || starving && f.count < window && f.bytes < share {
		s.endBackPressure(f.lease)
	}
}

// endBackPressure lets the lease's records in again, and tells the loop.
func (s *scheduler) endBackPressure(ls *lease.Progress) {
	if ls.SetBackPressured(false) {
		s.port.Enqueue(events.CapacityAvailable{Lease: &ls.Lease})
		s.port.WakeIfStarved()
	}
}

// review readies the lanes whose backoff is over or whose gate has opened. It
// returns when the next backoff ends, or zero.
func (s *scheduler) review(clock func() time.Time) (next time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.parked = slices.DeleteFunc(s.parked, func(f *flow) bool {
		if gate := f.lease.Gate(); gate&lease.Paused == 0 || gate&lease.Ended != 0 {
			f.parked = slices.DeleteFunc(f.parked, func(l *lane) bool {
				may := f.mayStart(l)
				if may {
					s.ready.push(l)
				}
				return may
			})
		}
		return len(f.parked) == 0
	})
	if len(s.asleep) == 0 {
		return next
	}
	now := clock()
	s.asleep = slices.DeleteFunc(s.asleep, func(l *lane) bool {
		if !now.Before(l.retryAt) || l.tasks[l.head].lease.Gate()&lease.Ended != 0 {
			s.ready.push(l)
			return true
		}
		if next.IsZero() || l.retryAt.Before(next) {
			next = l.retryAt
		}
		return false
	})
	return next
}

// quiet reports whether no handler is running or due.
func (s *scheduler) quiet() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range s.flows {
		if !f.quiet() {
			return false
		}
	}
	return true
}

// empty reports whether no record is in flight.
func (s *scheduler) empty() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.active == 0
}

// halt starts no more handlers. The first failure is Run's result.
func (s *scheduler) halt(failure error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.haltLocked(failure)
}

func (s *scheduler) haltLocked(failure error) {
	if s.failure == nil {
		s.failure = failure
	}
	s.halted.Store(true)
	s.work.Broadcast()
	s.wake()
}

// cancelHandlers ends the handlers' contexts. No worker may be running.
func (s *scheduler) cancelHandlers() {
	for _, f := range s.flows {
		f.cancel()
	}
}
