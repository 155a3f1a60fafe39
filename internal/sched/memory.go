package sched

import (
	"math"
	"time"
)

const (
	// slowHandler is the time for each record above which fairness matters more
	// than the cost of copying a record or of a cold cache.
	slowHandler = 500 * time.Microsecond
	// largeRecord is the size above which a record is copied only if it is held up.
	largeRecord = 64 << 10
	// fewPartitions is how many may fill their batches without copying.
	fewPartitions = 16
)

// usage counts records and their bytes. The waiting ones are part of the total.
type usage struct {
	records, bytes               int
	waitingRecords, waitingBytes int
}

func (u *usage) add(records, bytes int, waiting bool) {
	u.records += records
	u.bytes += bytes
	if waiting {
		u.waitingRecords += records
		u.waitingBytes += bytes
	}
}

// charge counts records that join a queue, or with negative numbers leave it.
func (s *Scheduler[T]) charge(q *queue[T], records, bytes int) {
	p := q.partition
	s.active += min(p.held.records+records, 1) - min(p.held.records, 1)
	q.bytes += bytes
	p.held.add(records, bytes, q.waiting)
	s.held.add(records, bytes, q.waiting)
}

func (s *Scheduler[T]) setWaiting(q *queue[T], waiting bool) {
	if q.waiting != waiting {
		records, bytes := len(q.records()), q.bytes
		s.charge(q, -records, -bytes)
		q.waiting = waiting
		s.charge(q, records, bytes)
	}
}

// startWaiting marks a queue that a backoff, a delay or a limiter holds up.
func (s *Scheduler[T]) startWaiting(q *queue[T]) {
	s.setWaiting(q, true)
	q.copyAll(s.cfg.Copy)
}

// copyIfHeldUp is called when n records have joined a queue. A record points into
// a whole fetch reply or decompressed batch, which may be a thousand times its size.
// So one that will not be handled soon is copied, and then costs only its own bytes.
func (s *Scheduler[T]) copyIfHeldUp(q *queue[T], n int) {
	overtaken := s.finished-q.movedAt > s.cfg.Budget/4
	switch {
	case q.waiting || overtaken:
		q.copyAll(s.cfg.Copy)
	case s.readsAhead() || s.cfg.BatchSize > 0 && s.active > fewPartitions:
		for i := len(q.entries) - n; i < len(q.entries); i++ {
			if q.entries[i].Bytes <= largeRecord {
				q.copy(&q.entries[i], s.cfg.Copy)
			}
		}
	}
}

// copyAll copies the records of a queue that no worker holds.
func (q *queue[T]) copyAll(copyTask func(*T)) {
	// The newest are the least likely to have been copied.
	left := q.uncopied
	for i := range q.claimed {
		if !q.records()[i].copied {
			left--
		}
	}
	for i := len(q.entries) - 1; left > 0; i-- {
		if !q.entries[i].copied {
			q.copy(&q.entries[i], copyTask)
			left--
		}
	}
}

func (q *queue[T]) copy(e *Entry[T], copyTask func(*T)) {
	if !e.copied {
		copyTask(&e.Task)
		e.copied = true
		q.uncopied--
	}
}

// readsAhead reports whether every partition should have records here, so that all
// of them get their turns. With a fast handler and no record waiting, what is here
// is gone within milliseconds, and it is cheaper to take little at a time.
func (s *Scheduler[T]) readsAhead() bool {
	return s.perRecord > slowHandler || s.held.waitingRecords > 0
}

// WantsRecords reports whether the reader should add more.
func (s *Scheduler[T]) WantsRecords() bool { return (s.ready+1)/2 < s.cfg.Workers || s.keepsFull() }

// RunsLow reports whether a reader that has stopped adding should start again.
func (s *Scheduler[T]) RunsLow() bool { return s.ready < s.cfg.Workers || s.keepsFull() }

// keepsFull reports whether records are wanted however much work is ready. A batch
// that is due may be short, and should not start while more of its records are at hand.
func (s *Scheduler[T]) keepsFull() bool { return s.cfg.BatchSize > 0 || s.readsAhead() }

// Room returns how many more records and bytes a partition may add. The last record
// may exceed the bytes. With no room the partition is full, until its OnRoom is called.
func (s *Scheduler[T]) Room(p *Partition[T], now time.Duration) (records, bytes int) {
	records, bytes = s.room(p)
	if records > 0 && bytes > 0 {
		return records, bytes
	}
	p.full = true
	s.endLinger(p, now)
	s.update(p)
	return 0, 0
}

func (s *Scheduler[T]) room(p *Partition[T]) (records, bytes int) {
	budget := s.cfg.Budget
	share := budget / max(s.active, 1)
	bytes = min(share-p.held.bytes+p.held.waitingBytes, budget-s.held.bytes, roomToWait(budget, s.held, p.held))
	// However much the others hold, each partition can go on with a little.
	least := max(min(share/8, budget/512), 1)
	return s.cfg.MaxInFlight - s.inFlight(p), max(bytes, least-p.held.bytes)
}

// roomToWait bounds the waiting records. They leave a quarter of the budget to the
// others, and no partition takes more than four fifths of what it finds free.
func roomToWait(budget int, all, own usage) int {
	if own.waitingRecords == 0 {
		return math.MaxInt
	}
	free := budget/4*3 - all.waitingBytes
	return free - own.waitingBytes/4
}

// inFlight counts a partition's records against MaxInFlight. Under ByPartition the
// waiting ones always count, since no later record could pass them.
func (s *Scheduler[T]) inFlight(p *Partition[T]) int {
	if s.cfg.CountWaiting || s.cfg.Order == ByPartition {
		return p.held.records
	}
	return p.held.records - p.held.waitingRecords
}

// hasRoomAgain reports whether a full partition is down to half its bounds, or has
// any room while a batch is short or a worker would otherwise stand idle.
func (s *Scheduler[T]) hasRoomAgain(p *Partition[T]) bool {
	records, bytes := s.room(p)
	if records <= 0 || bytes <= 0 {
		return false
	}
	halfEmpty := records >= s.inFlight(p) && bytes >= p.held.bytes-p.held.waitingBytes
	return halfEmpty || p.held.records/2 < s.cfg.BatchSize || s.ready == 0 && s.cfg.Order != ByPartition
}

// LookForRoom gives a full partition that has nothing ready whatever room there is, and
// reports whether it is still full. The scheduler looks by itself only when a partition
// changes, and one whose records all wait may not change for hours.
func (s *Scheduler[T]) LookForRoom(p *Partition[T]) (full bool) {
	if !p.full || p.offered > 0 {
		return p.full
	}
	if records, bytes := s.room(p); records > 0 && bytes > 0 {
		p.full = false
		p.onRoom()
	}
	return p.full
}
