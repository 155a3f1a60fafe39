package share

import (
	"cmp"
	"slices"
	"time"
)

const (
	// A fetch waits for half as long as no records have come, within these bounds
	// and the application's. Nothing can pass it on its connection, Close included.
	minWait = 10 * time.Millisecond
	maxWait = time.Second
	// heldWait bounds the wait while the broker may be owed an acknowledgement.
	heldWait = 50 * time.Millisecond

	// worthFetching is how many records are worth a request, however many are spare.
	worthFetching = 500
	// bulkLinger is how long a fetch in bulk waits for the records of the last one to
	// be finished. Their acknowledgements make room under the broker's limit on locks.
	bulkLinger = 2 * time.Millisecond
)

// Next returns the requests that are due.
func (ss *Sessions) Next(now time.Time, want Want) []*Request {
	var reqs []*Request
	for _, s := range ss.sessions {
		switch {
		case !s.free(now):
		case s.anyLock(func(l *lock) bool { return l.renewable() && !now.Before(l.renewAt) }):
			// Renewals that fail take many requests, so acknowledgements get every other one.
			if s.renewed && ss.acksDue(now, s) {
				reqs = append(reqs, ss.acknowledge(now, s))
			} else {
				reqs = append(reqs, ss.renew(now, s))
			}
		case ss.acksDue(now, s) && !s.acksCanRide(now):
			reqs = append(reqs, ss.acknowledge(now, s))
		}
	}
	if !ss.closing {
		reqs = append(reqs, ss.planFetches(now, want)...)
	}
	for _, s := range ss.sessions {
		switch {
		case !s.free(now):
		case ss.acksDue(now, s):
			reqs = append(reqs, ss.acknowledge(now, s))
		case s.epoch != epochOpen && (len(s.partitions) == 0 || ss.closing && !s.hasLocks()):
			reqs = append(reqs, ss.end(now, s))
		}
	}
	return reqs
}

func (ss *Sessions) acksDue(now time.Time, s *session) bool {
	if s.ackAt.IsZero() || now.Before(s.ackAt) && !ss.closing {
		return false
	}
	return s.anyLock((*lock).awaitsSending)
}

func (ss *Sessions) lingers(now time.Time, want Want) bool {
	return want.Spare >= bulkFrom && now.Before(ss.activeAt.Add(bulkLinger))
}

// planFetches shares the wanted records out among the brokers. Any fetch may
// bring all that it asks for, so together they never ask for more than is wanted.
func (ss *Sessions) planFetches(now time.Time, want Want) []*Request {
	records, brokers, someHaveRecords := want.Records, 0, false
	for _, s := range ss.sessions {
		if s.responsive(now) && s.canFetch(now) {
			brokers++
			someHaveRecords = someHaveRecords || s.hasRecords
		}
		if s.flight != nil && s.responsive(now) {
			records -= s.flight.asked
		}
	}
	if records <= 0 || records < min(want.Spare/2, worthFetching) {
		return nil
	}

	next := slices.DeleteFunc(slices.Clone(ss.sessions), func(s *session) bool { return !s.free(now) || !s.canFetch(now) })
	takeTurns := records < len(next)
	next = slices.DeleteFunc(next, func(s *session) bool { return s.tooSoon(now, someHaveRecords) })
	if ss.lingers(now, want) {
		next = slices.DeleteFunc(next, func(s *session) bool { return s.anyLock((*lock).unfinished) })
	}
	slices.SortStableFunc(next, func(a, b *session) int { return cmp.Compare(a.lastFetch, b.lastFetch) })

	wait := min(max(now.Sub(ss.activeAt)/2, minWait), maxWait, ss.lockTime/4, ss.cfg.MaxWait)
	switch {
	case brokers > 1 && someHaveRecords:
		wait = 0 // a broker without records must not sit on what another could fill
	case takeTurns:
		wait /= time.Duration(brokers) // a round is one wait long
	}
	next = next[:min(len(next), records)]
	reqs := make([]*Request, len(next))
	for i, s := range next {
		share := (records + len(next) - i - 1) / (len(next) - i)
		records -= share
		reqs[i] = ss.fetch(now, s, share, wait, want.Spare >= bulkFrom)
	}
	return reqs
}
