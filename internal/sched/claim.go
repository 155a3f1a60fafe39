package sched

import "time"

const (
	// MaxClaim is the most records that a worker takes at once, batches apart.
	MaxClaim = 128
	// claimTime is how long a claim of several records should take. Other
	// partitions may be waiting for the worker.
	claimTime = time.Millisecond
)

// Claim is a worker's hold on the first records of a queue.
type Claim[T any] struct {
	// Entries may be read without the caller's lock until Done. They are handled
	// in order, and the worker may stop after any of them.
	Entries []Entry[T]
	Attempts
	Started time.Duration

	queue *queue[T]
}

// Result is how a claim ended.
type Result struct {
	// Finished is how many entries need no further attempt.
	Finished int
	// Failures, unless 0, is how often the next entry has now failed, lastly with
	// Err. It is tried again after Wait.
	Failures int
	Err      error
	Wait     time.Duration
	// Split asks for a batch to come again as two halves, each with a clean history.
	Split bool
}

// Next fills c with the work whose turn it is. It reports false if nothing may start.
func (s *Scheduler[T]) Next(c *Claim[T], now time.Duration) bool {
	s.Tick(now)
	q := s.limits.next(now)
	for q == nil {
		q = s.turns.take()
		if q == nil {
			return false
		}
		if !s.limits.takeToken(q, now) {
			s.startWaiting(q)
			s.update(q.partition)
			q = nil
		}
	}
	p := q.partition
	q.claimed = s.claimSize(q, now)
	switch {
	case s.cfg.Order != ByPartition:
		p.begun = max(p.begun, q.first().Offset+1)
	case s.cfg.BatchSize > 0:
		for i := range q.claimed {
			q.records()[i].Due = now // a batch that is interrupted does not linger again
		}
	}
	p.running++
	s.running++
	*c = Claim[T]{Entries: q.records()[:q.claimed], Attempts: q.Attempts, Started: now, queue: q}
	s.update(p)
	return true
}

// claimSize returns how many of a ready queue's records may start together.
func (s *Scheduler[T]) claimSize(q *queue[T], now time.Duration) int {
	switch {
	case s.cfg.BatchSize > 0:
		return q.batchSize(s.cfg.BatchSize)
	case s.cfg.Order != ByPartition:
		return 1 // so that Partition.begun is exact
	}
	entries := q.records()
	n, most := 1, min(len(entries), q.partition.claimSize)
	for n < most && entries[n].Due <= now && entries[n].Limiter == nil {
		n++
	}
	return n
}

// Done ends a claim.
func (s *Scheduler[T]) Done(c *Claim[T], r Result, now time.Duration) {
	q, p := c.queue, c.queue.partition
	p.running--
	s.running--
	s.measure(p, max(r.Finished, 1), now-c.Started)
	if s.cfg.BatchSize > 0 {
		p.keepBatch(c.Entries, r)
	}
	if q.stale {
		r = Result{Finished: q.claimed}
	}
	unfinished := q.claimed - r.Finished
	*c, q.claimed, q.stale = Claim[T]{}, 0, false

	if r.Finished > 0 {
		s.advance(q, r.Finished, now)
	}
	switch {
	case r.Split:
		q.setFailures(0, nil)
	case r.Failures > 0:
		q.setFailures(r.Failures, r.Err)
		q.first().Due = After(now, r.Wait)
		s.startWaiting(q)
	}
	for i := unfinished - 1; i >= 0; i-- {
		if q.records()[i].skipped {
			s.drop(q, i, now)
		}
	}
	if p.fillBy > 0 && unfinished == 0 {
		p.fillBy = now + fillTime
		s.update(p) // if that makes room, the next batch can still grow
	}
	s.place(q, now)
	s.update(p)
}

// measure learns how fast the handler is. A partition's claims start at one record
// and double, as long as they stay within claimTime.
func (s *Scheduler[T]) measure(p *Partition[T], records int, took time.Duration) {
	each := took
	if records > 1 {
		each /= time.Duration(records)
	}
	// The cap keeps one pause of the process from passing for a slow handler.
	s.perRecord += (min(each, 4*slowHandler) - s.perRecord) / 8
	p.claimSize = min(2*p.claimSize, MaxClaim)
	if each*time.Duration(p.claimSize) > claimTime {
		p.claimSize = max(int(claimTime/each), 1)
	}
}
