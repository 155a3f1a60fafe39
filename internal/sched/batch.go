package sched

import (
	"math"
	"time"
)

// fillTime is how long a batch waits for records that the reader has at hand,
// whatever its linger.
const fillTime = 10 * time.Millisecond

// CaughtUp says that the reader has no more records of a partition for now.
func (s *Scheduler[T]) CaughtUp(p *Partition[T], now time.Duration) {
	p.fillBy = 0
	s.endLinger(p, now)
	s.update(p)
}

// due returns the time before which a queue sleeps.
func (q *queue[T]) due() time.Duration {
	if q.Failures == 0 {
		return max(q.first().Due, q.partition.fillBy)
	}
	return q.first().Due
}

// lingers reports whether a queue sleeps only to let its batch fill up.
func (s *Scheduler[T]) lingers(q *queue[T]) bool {
	return s.cfg.BatchSize > 0 && q.in == &s.asleep && q.Failures == 0
}

// batchIsComplete reports whether a batch has no reason to linger.
func (s *Scheduler[T]) batchIsComplete(q *queue[T]) bool {
	if s.cfg.BatchSize == 0 || q.Failures > 0 {
		return false
	}
	p, entries := q.partition, q.records()
	hasFailed := entries[len(entries)-1].Offset+1 >= p.batchEnd(entries[0].Offset)
	return len(entries) >= s.cfg.BatchSize || hasFailed || s.noLinger || p.full || p.state == Draining
}

// batchSize returns how many records the queue's next batch has.
func (q *queue[T]) batchSize(most int) int {
	entries := q.records()
	n, end := min(len(entries), most), q.partition.batchEnd(entries[0].Offset)
	for entries[n-1].Offset >= end {
		n--
	}
	return n
}

// batchEnd returns the offset before which the batch that starts at first must
// end. It forgets the ends that have been passed.
func (p *Partition[T]) batchEnd(first int64) int64 {
	for len(p.batchEnds) > 0 {
		last := len(p.batchEnds) - 1
		if p.batchEnds[last] > first {
			return p.batchEnds[last]
		}
		p.batchEnds = p.batchEnds[:last]
	}
	return math.MaxInt64
}

// keepBatch makes a batch that has failed come again with the same records, or
// with its first half.
func (p *Partition[T]) keepBatch(entries []Entry[T], r Result) {
	endAfter := func(last *Entry[T]) {
		if last.Offset+1 < p.batchEnd(entries[0].Offset) {
			p.batchEnds = append(p.batchEnds, last.Offset+1)
		}
	}
	if r.Failures > 0 || r.Split {
		endAfter(&entries[len(entries)-1])
	}
	if r.Split {
		endAfter(&entries[(len(entries)-1)/2])
	}
}

// endLinger lets a partition's batch start if it has become complete.
func (s *Scheduler[T]) endLinger(p *Partition[T], now time.Duration) {
	if q := p.queues.get(0); q != nil && s.lingers(q) {
		s.place(q, now)
	}
}

// SetExhausted says whether the last record has been added. If so, no batch lingers.
func (s *Scheduler[T]) SetExhausted(on bool, now time.Duration) {
	if s.noLinger == on {
		return
	}
	s.noLinger = on
	var sleeping []*Partition[T]
	for _, r := range s.asleep {
		sleeping = append(sleeping, r.item.partition)
	}
	for _, p := range sleeping {
		s.endLinger(p, now)
		s.update(p)
	}
}
