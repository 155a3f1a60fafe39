package sched

import (
	"slices"
	"sync"
	"time"
)

// queue is records that are handled one after another.
type queue[T any] struct {
	partition    *Partition[T]
	key          uint64
	nextInBucket *queue[T]

	entries  []Entry[T] // from head on
	head     int
	bytes    int
	uncopied int

	// claimed is how many entries a worker holds. They are stale if Reset has come since.
	claimed int
	stale   bool
	// waiting is set for a queue that is held up by a backoff, a delay or a limiter.
	waiting bool
	Attempts
	// movedAt is Scheduler.finished as of the last time that a record left the queue.
	movedAt int

	in    *heap[*queue[T]] // nil while it is claimed
	index int
}

// Attempts is the history of the first record of a queue.
type Attempts struct {
	Since    time.Duration // when it became the first
	Failures int
	Err      error // of the last failure
}

func (q *queue[T]) records() []Entry[T] { return q.entries[q.head:] }
func (q *queue[T]) first() *Entry[T]    { return &q.entries[q.head] }

func (q *queue[T]) enter(h *heap[*queue[T]], rank int64) {
	q.in = h
	h.push(q, rank, &q.index)
}

func (q *queue[T]) leave() {
	if q.in != nil {
		q.in.remove(q.index)
		q.in = nil
	}
}

func (s *Scheduler[T]) queueOf(p *Partition[T], key uint64, now time.Duration) *queue[T] {
	q := p.queues.get(key)
	if q != nil {
		return q
	}
	q = s.spare.get()
	q.partition, q.key, q.Since, q.movedAt = p, key, now, s.finished
	p.queues.add(q)
	return q
}

// extend appends entries to a queue.
func (s *Scheduler[T]) extend(q *queue[T], entries []Entry[T], now time.Duration) {
	isNew, bytes := len(q.records()) == 0, 0
	if isNew {
		bytes = s.cfg.QueueBytes
	}
	for i := range entries {
		bytes += entries[i].Bytes
	}
	q.entries = append(q.entries, entries...)
	q.uncopied += len(entries)
	s.charge(q, len(entries), bytes)
	if isNew || s.lingers(q) {
		s.place(q, now)
	}
	s.copyIfHeldUp(q, len(entries))
}

// place puts a queue that no worker holds where it belongs.
func (s *Scheduler[T]) place(q *queue[T], now time.Duration) {
	q.leave()
	p := q.partition
	switch {
	case len(q.records()) == 0:
		s.charge(q, 0, -q.bytes)
		p.queues.remove(q)
		s.spare.put(q)
	case q.due() <= now || s.batchIsComplete(q):
		q.enter(&p.ready.queues, q.first().Offset)
	default:
		q.enter(&s.asleep, int64(q.due()))
		if !s.lingers(q) {
			s.startWaiting(q)
		} else if p.fillBy == 0 {
			q.copyAll(s.cfg.Copy)
		}
	}
}

// forget takes entries off the books. The caller removes them from the queue.
func (s *Scheduler[T]) forget(q *queue[T], entries []Entry[T]) {
	bytes := 0
	for i := range entries {
		e := &entries[i]
		bytes += e.Bytes
		if !e.copied {
			q.uncopied--
		}
		if s.cfg.Release != nil {
			s.cfg.Release(&e.Task)
		}
	}
	s.charge(q, -len(entries), -bytes)
	s.finished += bytes
}

// advance removes the first n entries, and gives the next a clean history.
func (s *Scheduler[T]) advance(q *queue[T], n int, now time.Duration) {
	s.forget(q, q.records()[:n])
	q.head += n
	if q.head*2 >= len(q.entries) {
		q.entries, q.head = slices.Delete(q.entries, 0, q.head), 0
	} else {
		clear(q.entries[q.head-n : q.head])
	}
	q.setFailures(0, nil)
	q.Since, q.movedAt = now, s.finished
	// A key stays marked until it has caught up, or its backlog would fill the
	// partition's allowance as soon as one attempt succeeds.
	if s.cfg.Order == ByPartition {
		s.setWaiting(q, false)
	}
}

// drop removes the i-th entry.
func (s *Scheduler[T]) drop(q *queue[T], i int, now time.Duration) {
	if i == 0 {
		s.advance(q, 1, now)
		return
	}
	s.forget(q, q.records()[i:i+1])
	q.entries = slices.Delete(q.entries, q.head+i, q.head+i+1)
}

func (q *queue[T]) setFailures(failures int, err error) {
	q.partition.retrying += min(failures, 1) - min(q.Failures, 1)
	q.Failures, q.Err = failures, err
}

// maxKeptEntries bounds the one spare queue that the collector cannot take.
const maxKeptEntries = 4096

// spares keeps empty queues for use again. The collector takes those in the pool that
// are not used, so the memory of a backlog is given back.
type spares[T any] struct {
	// next is kept out of the pool, which hides a queue from the other processors. A queue
	// that a worker had emptied would often have to be grown anew.
	next *queue[T]
	pool sync.Pool
}

func (s *spares[T]) get() *queue[T] {
	if q := s.next; q != nil {
		s.next = nil
		return q
	}
	if q, ok := s.pool.Get().(*queue[T]); ok {
		return q
	}
	return &queue[T]{}
}

func (s *spares[T]) put(q *queue[T]) {
	*q = queue[T]{entries: q.entries[:0]}
	if s.next == nil && cap(q.entries) <= maxKeptEntries {
		s.next = q
		return
	}
	s.pool.Put(q)
}
