package history

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
)

// ShareRecord names a record of a share group's one topic.
type ShareRecord struct {
	Partition int32
	Offset    int64
}

// Ack is the type of an acknowledgement, with the protocol's number.
type Ack int8

// The types that take a record out of the queue.
const (
	AckGap    Ack = 0
	AckAccept Ack = 1
	AckReject Ack = 3
)

// ShareChecker checks the history of a share group against these rules:
//
//   - A member accepts or rejects only what its application has finished in that way.
//   - No offset that holds a record is acknowledged as a gap.
//   - What is delivered was produced, and is not delivered past the group's limit.
//   - What Flush or Close has confirmed is never acquired again. An earlier delivery may
//     still start, in a member that has not heard that its lock is lost.
//   - In the end each record is accepted, rejected or at its delivery limit.
//
// The zero value needs a Limit. Its methods are safe from any goroutine.
type ShareChecker struct {
	// Limit is the group's delivery limit.
	Limit int

	mu         sync.Mutex
	records    map[ShareRecord]*shareState
	violations []string
}

type shareState struct {
	produced bool
	// written is the value that was produced, and read the one that was delivered.
	written, read string
	deliveries    int // the highest count seen
	handled       int
	finished      map[finish]time.Time // the first time
	confirmedAt   int                  // the count of the delivery that was confirmed, or 0
	settled, gap  bool
}

type finish struct {
	member string
	ack    Ack
}

func (c *ShareChecker) update(r ShareRecord, change func(*shareState)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.records == nil {
		c.records = map[ShareRecord]*shareState{}
	}
	if c.records[r] == nil {
		c.records[r] = &shareState{finished: map[finish]time.Time{}}
	}
	change(c.records[r])
}

func (c *ShareChecker) violate(r ShareRecord, format string, args ...any) {
	c.violations = append(c.violations, fmt.Sprintf("%d@%d: ", r.Partition, r.Offset)+fmt.Sprintf(format, args...))
}

// Produced notes a record that the broker has taken. It may follow the delivery.
func (c *ShareChecker) Produced(r ShareRecord, value string) {
	c.update(r, func(s *shareState) { s.produced, s.written = true, value })
}

// Delivered notes that a member's application has been given a record.
func (c *ShareChecker) Delivered(member string, r ShareRecord, value string, deliveries int) {
	c.update(r, func(s *shareState) {
		if s.confirmedAt > 0 && deliveries >= s.confirmedAt {
			c.violate(r, "delivered to %s after its acknowledgement was confirmed", member)
		}
		if deliveries < 1 || deliveries > c.Limit {
			c.violate(r, "delivered to %s with a count of %d", member, deliveries)
		}
		s.read, s.deliveries = value, max(s.deliveries, deliveries)
		s.handled++
	})
}

// Finished notes, before kloop can hear of it, that an application wants a record
// accepted or rejected.
func (c *ShareChecker) Finished(at time.Time, member string, r ShareRecord, ack Ack) {
	c.update(r, func(s *shareState) {
		if _, before := s.finished[finish{member, ack}]; !before {
			s.finished[finish{member, ack}] = at
		}
	})
}

// Confirmed notes that Flush or Close has returned nil after a record was accepted or rejected.
func (c *ShareChecker) Confirmed(r ShareRecord, deliveries int) {
	c.update(r, func(s *shareState) { s.confirmedAt = deliveries })
}

// Sent notes an acknowledgement on the wire. It may be called long after the time at.
func (c *ShareChecker) Sent(at time.Time, member string, r ShareRecord, ack Ack) {
	c.update(r, func(s *shareState) {
		switch ack {
		case AckGap:
			s.gap = true
		case AckAccept, AckReject:
			s.settled = true
			if finished, ok := s.finished[finish{member, ack}]; !ok || finished.After(at) {
				c.violate(r, "%s sent an acknowledgement of type %d for unfinished work", member, ack)
			}
		}
	})
}

// ShareTally counts what became of the records.
type ShareTally struct {
	Records int
	// Repeated records reached an application more than once.
	Repeated int
	// AtLimit records were seen on their last delivery and not finished. Those that
	// are LostAtLimit used up their last deliveries without reaching an application.
	AtLimit, LostAtLimit int
}

// Finish ends a history in which the broker has nothing left to deliver, and returns
// the violations. Only if there were faults may a record use up its last delivery
// unseen: a lost reply or connection costs one.
func (c *ShareChecker) Finish(faults bool) (tally ShareTally, violations []string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	order := func(a, b ShareRecord) int {
		return cmp.Or(cmp.Compare(a.Partition, b.Partition), cmp.Compare(a.Offset, b.Offset))
	}
	for _, r := range slices.SortedFunc(maps.Keys(c.records), order) {
		s := c.records[r]
		switch {
		case s.handled > 0 && (!s.produced || s.read != s.written):
			c.violate(r, "delivered as %q, which was not produced there", s.read)
		case !s.produced:
			continue
		case s.gap:
			c.violate(r, "acknowledged as a gap")
		case s.settled:
		case s.deliveries == c.Limit:
			tally.AtLimit++
		case faults:
			tally.LostAtLimit++
		default:
			c.violate(r, "dropped unfinished, and last seen on delivery %d", s.deliveries)
		}
		tally.Records++
		if s.handled > 1 {
			tally.Repeated++
		}
	}
	return tally, c.violations
}
