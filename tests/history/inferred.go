package history

import "time"

// The tenures of a member that has no listener are inferred. One begins with the first
// record or gap of a lease, and ends with the next lease or when the partition is released.

// inferTenure follows a delivery or gap. It reports false if no tenure covers it.
func (c *Checker) inferTenure(m *member, e *Event) bool {
	s := m.seat(e.Partition)
	t := s.tenure
	switch {
	case m.killed || e.Lease == EndedLease:
		return false
	case !s.granted || e.Kind == Deliver && e.Lease <= s.endedLease:
		if !e.Polled && !m.impairedSince(s.released) {
			c.fail(Alternation, e, "the partition was released, or never granted")
		}
		return false
	case t == nil:
	case t.sub == e.Sub && (e.Kind != Deliver || t.lease == nil || t.lease.id == e.Lease || s.moved()):
		return true
	default:
		c.endInferred(m, e.Partition, e.At)
	}
	c.beginTenure(m, e.Partition, e)
	// A Pause or a leader's answer may have come before the tenure was known.
	s.tenure.announced, s.tenure.ragged, s.tenure.voided = true, true, true
	if s.tenure.rewound {
		s.tenure.floor = 0 // its own CommitOffsets may have raised it
	}
	for _, k := range s.moves {
		if k.Op == CommitOffsets {
			s.tenure.gaps.add(span{0, k.Offset})
		}
	}
	return true
}

func (c *Checker) endInferred(m *member, name Partition, at int64) {
	s := m.seat(name)
	t := s.tenure
	if !m.inferred || t == nil {
		return
	}
	if t.lease != nil {
		s.endedLease = t.lease.id
	}
	t.ending = at
	c.endTenure(name, s, at, m.impairedSince(t.began))
}

// fetchInferred is the fetch gate for such a member, of which only the grant is known.
func (c *Checker) fetchInferred(m *member, e *Event) {
	s := m.seat(e.Partition)
	if !s.granted && time.Duration(e.At-s.released) > c.cfg.FetchSlack && !m.impairedSince(s.released) {
		c.fail(FetchGate, e, "the partition was released, or never granted")
	}
}

// idleOwners counts such members that have a partition and have yet to get a record of it.
// An assignment that arrives after its member has left does not count.
func (c *Checker) idleOwners(name Partition) (n int) {
	for _, m := range c.members {
		if s := m.seats[name]; m.inferred && !m.killed && !m.left && m.closed == nil && s != nil && s.granted && s.tenure == nil {
			n++
		}
	}
	return n
}

// mayHaveEnded reports whether such a member's leases may have ended with no sign, while
// a subscription's reader held a polled batch.
func (m *member) mayHaveEnded(name string) bool {
	sub := m.sub(name)
	return m.inferred && (m.closing != 0 || sub.unsubscribed != 0 || sub.stopped != 0)
}
