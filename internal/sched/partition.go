package sched

import (
	"cmp"
	"iter"
	"slices"
	"time"
)

// State says which of a partition's records may start.
type State uint8

const (
	// Open lets every record start.
	Open State = iota
	// Held lets none start.
	Held
	// Draining lets only the holes start: the records before the furthest one that
	// has begun. A commit stops at a hole, so the next owner would repeat all that
	// follows it. A batch that lingers starts too.
	Draining
)

// Partition is one partition's records. It lasts across Reset, so that handlers from
// before and after a Seek keep their order.
type Partition[T any] struct {
	state  State
	queues table[T]
	ready  group[T]
	// offered is the partition's part of Scheduler.ready.
	offered           int
	running, retrying int // queues
	// begun is the offset after the furthest record that has started out of order.
	begun     int64
	claimSize int
	// batchEnds are the offsets at which the next batches must end, the nearest last.
	// They outlast Reset, since a transaction that fails rewinds its partition.
	batchEnds []int64
	// fillBy is how long the next batch waits for the reader. It is 0 after CaughtUp.
	fillBy time.Duration

	held   usage
	full   bool
	onRoom func()
}

// NewPartition returns an open partition with no records. The scheduler calls onRoom
// when it was full and has room again. It needs no closing once it is empty.
func NewPartition[T any](onRoom func()) *Partition[T] {
	p := &Partition[T]{queues: newTable[T](), claimSize: 1, onRoom: onRoom}
	p.ready.partition = p
	return p
}

// Len returns how many records the partition has, the claimed ones included.
func (p *Partition[T]) Len() int { return p.held.records }

// Running reports whether a worker holds any of the records.
func (p *Partition[T]) Running() bool { return p.running > 0 }

// Retrying reports whether any record has failed and is to be tried again.
func (p *Partition[T]) Retrying() bool { return p.retrying > 0 }

// Waiting reports whether a backoff, a delay or a limiter holds up any record.
func (p *Partition[T]) Waiting() bool { return p.held.waitingRecords > 0 }

// Idle reports whether no claim is running or ready.
func (p *Partition[T]) Idle() bool { return p.running == 0 && p.offered == 0 }

// HolesEnd returns the offset before which a record may start while Draining. With
// a record in backoff there will be a hole anyway, so none is filled.
func (p *Partition[T]) HolesEnd() int64 {
	if p.retrying > 0 {
		return 0
	}
	return p.begun
}

func (p *Partition[T]) mayStart(offset int64) bool {
	return p.state == Open || p.state == Draining && offset < p.HolesEnd()
}

// Heads yields the first record of each queue that no worker holds, in no order.
func (p *Partition[T]) Heads() iter.Seq2[*Entry[T], Attempts] {
	return func(yield func(*Entry[T], Attempts) bool) {
		for q := range p.queues.all() {
			if q.claimed == 0 && !yield(q.first(), q.Attempts) {
				return
			}
		}
	}
}

// Tasks yields the task of every record, in no order.
func (p *Partition[T]) Tasks() iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for q := range p.queues.all() {
			for i := range q.records() {
				if !yield(&q.records()[i].Task) {
					return
				}
			}
		}
	}
}

// update must follow every change to a partition.
func (s *Scheduler[T]) update(p *Partition[T]) {
	offered := 0
	if p.ready.canStart() {
		s.turns.offer(&p.ready)
		offered = 1
		if p.state == Open {
			offered = len(p.ready.queues)
		}
	}
	s.ready += offered - p.offered
	p.offered = offered
	if p.full && s.hasRoomAgain(p) {
		p.full = false
		p.onRoom()
	}
}

// SetState changes which records may start. Claims that are running go on.
func (s *Scheduler[T]) SetState(p *Partition[T], state State, now time.Duration) {
	if p.state == state {
		return
	}
	p.state = state
	for q := range p.queues.all() {
		if state == Draining && s.lingers(q) {
			p.begun = q.entries[len(q.entries)-1].Offset + 1
		}
		if q.claimed == 0 {
			s.place(q, now) // takes it out of a limiter's line, or ends its linger
		}
	}
	s.update(p)
}

// StopFillingHoles lets nothing more start while the partition is Draining.
func (s *Scheduler[T]) StopFillingHoles(p *Partition[T]) {
	p.begun = 0
	s.update(p)
}

// Reset drops a partition's records, because they will never count as done. Those
// that a worker holds are dropped at Done, and keep later ones waiting until then.
func (s *Scheduler[T]) Reset(p *Partition[T], now time.Duration) {
	p.begun = 0
	s.clear(p, now)
}

// Remove takes out the tasks of a partition that is not Running. It returns them in
// order, with memory of their own.
func (s *Scheduler[T]) Remove(p *Partition[T], now time.Duration) []T {
	entries := make([]*Entry[T], 0, p.Len())
	for q := range p.queues.all() {
		q.copyAll(s.cfg.Copy)
		for i := range q.records() {
			entries = append(entries, &q.records()[i])
		}
	}
	slices.SortFunc(entries, func(a, b *Entry[T]) int { return cmp.Compare(a.Offset, b.Offset) })
	tasks := make([]T, len(entries))
	for i, e := range entries {
		tasks[i] = e.Task
	}
	s.clear(p, now)
	return tasks
}

func (s *Scheduler[T]) clear(p *Partition[T], now time.Duration) {
	for q := range p.queues.all() {
		s.forget(q, q.records()[q.claimed:])
		q.entries = slices.Delete(q.entries, q.head+q.claimed, len(q.entries))
		q.setFailures(0, nil)
		s.setWaiting(q, false)
		q.stale = q.claimed > 0
		if !q.stale {
			s.place(q, now)
		}
	}
	s.update(p)
}

// Skip drops one record and returns its task. If a worker holds the record, the
// caller must keep it from starting, and its queue goes on at Done.
func (s *Scheduler[T]) Skip(p *Partition[T], offset int64, now time.Duration) (task T, found bool) {
	for q := range p.queues.all() {
		from := 0
		if q.stale {
			from = q.claimed
		}
		i, found := slices.BinarySearchFunc(q.records()[from:], offset, func(e Entry[T], offset int64) int {
			return cmp.Compare(e.Offset, offset)
		})
		i += from
		if !found || q.records()[i].skipped {
			continue
		}
		task = q.records()[i].Task
		if i < q.claimed {
			q.records()[i].skipped = true
			return task, true
		}
		if q.claimed == 0 && q.Failures > 0 && s.cfg.BatchSize > 0 && i < q.batchSize(s.cfg.BatchSize) {
			// It may be what the batch failed on.
			q.setFailures(0, nil)
			q.first().Due = now
		}
		s.drop(q, i, now)
		if q.claimed == 0 {
			s.place(q, now)
		}
		s.update(p)
		return task, true
	}
	return task, false
}
