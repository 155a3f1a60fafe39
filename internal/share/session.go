package share

import (
	"math"
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
)

const (
	epochOpen  = 0
	epochClose = -1

	// probeEvery is how often a broker without records is asked while another has some.
	probeEvery = 50 * time.Millisecond
	// overdueAfter is how long past its wait a fetch keeps other brokers from
	// being asked for its records.
	overdueAfter = 2 * time.Second
	// reopenAfter is how long a session without locks may go unused. It is less than the
	// time after which package wire replaces the connection. A broker that has yet to see
	// the old one close would give the old session records, and then end it.
	reopenAfter = 2 * time.Minute
)

// session is the state of one broker's share session. Fetches and
// acknowledgements draw on its one counter, so one request is in flight at a time.
type session struct {
	addr       string
	partitions []*partition

	epoch int32
	// members are the partitions that the broker has in the session.
	members map[PartitionID]bool
	flight  *Request
	// usedAt is when the latest request was sent.
	usedAt  time.Time
	retry   backoff.Timer
	failure Failure

	// ackAt is when the queued acknowledgements go without a fetch; zero if there are none.
	ackAt time.Time
	// renewed is set if the latest request is a renewal.
	renewed bool
	// hasRecords is set if the last fetch brought some.
	hasRecords bool
	// lastFetch is that fetch's number among all sessions, and fetchedAt when it was sent.
	lastFetch uint64
	fetchedAt time.Time
	// restUntil keeps a broker that answers without waiting from being asked in a tight loop.
	restUntil time.Time
}

func (s *session) closed() bool { return s.epoch == epochOpen && s.flight == nil }

func (s *session) free(now time.Time) bool { return s.flight == nil && s.retry.Due(now) }

func (s *session) advance() {
	if s.epoch == math.MaxInt32 {
		s.epoch = epochOpen
	}
	s.epoch++
}

func (s *session) probeAt() time.Time { return s.fetchedAt.Add(probeEvery) }

// tooSoon reports whether a broker that had no records should be left alone for now.
func (s *session) tooSoon(now time.Time, othersHaveRecords bool) bool {
	return !s.hasRecords && (now.Before(s.restUntil) || othersHaveRecords && now.Before(s.probeAt()))
}

func (s *session) overdueAt() time.Time {
	if s.flight == nil {
		return time.Time{}
	}
	return s.flight.Sent.Add(s.flight.Wait + overdueAfter)
}

// responsive reports whether the broker can be counted on for records.
func (s *session) responsive(now time.Time) bool {
	if s.flight != nil {
		return now.Before(s.overdueAt())
	}
	return s.retry.Due(now)
}

func (s *session) anyLock(match func(*lock) bool) bool {
	return slices.ContainsFunc(s.partitions, func(p *partition) bool { return p.locks.any(match) })
}

func (s *session) hasLocks() bool { return s.anyLock(func(*lock) bool { return true }) }

func (s *session) canFetch(now time.Time) bool {
	return slices.ContainsFunc(s.partitions, func(p *partition) bool { return p.fetchable(now) })
}

func (p *partition) fetchable(now time.Time) bool { return p.assigned && p.retry.Due(now) }

// acksCanRide reports whether a fetch may carry all the queued acknowledgements.
// Naming a partition in a fetch adds it to the session.
func (s *session) acksCanRide(now time.Time) bool {
	return !slices.ContainsFunc(s.partitions, func(p *partition) bool {
		return (!p.fetchable(now) || p.limit > 0) && p.locks.any((*lock).awaitsSending)
	})
}
