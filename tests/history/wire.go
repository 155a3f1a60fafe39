package history

import "time"

func (c *Checker) changeGrant(e *Event) {
	m := c.member(e.Member)
	m.wired = true
	s := m.seat(e.Partition)
	if !s.granted {
		s.sent = -1
	}
	s.granted = e.Kind == Granted
	if !s.granted {
		s.released = e.At
		c.endInferred(m, e.Partition, e.At)
	}
}

// request checks what holds for every request, and returns its sender.
func (c *Checker) request(e *Event) *member {
	m := c.member(e.Member)
	if m.closed != nil {
		c.fail(CleanEnd, e, "a request was sent after Close had returned")
	}
	return m
}

func (c *Checker) commit(e *Event) {
	m, p := c.request(e), c.partition(e.Partition)
	s := m.seat(e.Partition)
	switch {
	case m.wired && !s.granted:
		c.fail(OwnedCommits, e, "the partition was released, or never granted")
	case m.wired || s.tenure != nil || m.impairedSince(e.At):
	case s.previous != nil && s.previous == p.last && s.previous.forced:
		c.fail(OwnedCommits, e, "the partition was lost")
	case len(p.holders) > 0 && !p.holders[len(p.holders)-1].member.impairedSince(e.At):
		c.fail(OwnedCommits, e, "%s owns the partition", p.holders[len(p.holders)-1].member.name)
	}
	if e.Era < p.era {
		return
	}
	c.pass(p, e)
	before := s.sent
	if before < 0 && p.trusted && !m.impairedSince(e.At) {
		before = p.stored
	}
	// One that repeats what is stored goes nowhere. After a failed commit, a refresh does.
	if e.Offset < before && (e.Offset != p.stored || !m.impairedSince(s.sentAt)) && !s.spendMove() {
		c.fail(ForwardCommits, e, "%d was committed before", before)
	}
	s.sent, s.sentAt = e.Offset, e.At
}

// spendMove finds a move to account for one commit that goes back.
func (s *seat) spendMove() bool {
	for _, k := range s.moves {
		if !k.spent {
			k.spent = true
			return true
		}
	}
	return false
}

func (c *Checker) fetch(e *Event) {
	m := c.request(e)
	s := m.seat(e.Partition)
	// shut reports whether a gate has been shut for too long to excuse the fetch.
	shut := func(at int64) bool {
		return at != 0 && time.Duration(e.At-at) > c.cfg.FetchSlack && !m.impairedSince(at)
	}
	t := s.tenure
	switch {
	case e.Offset < 0:
		c.fail(FetchGate, e, "there is no position")
	case m.inferred:
		c.fetchInferred(m, e)
	case s.previous != nil && s.previous.ending != 0 && !shut(s.previous.ending) && (t == nil || !t.announced):
	case t == nil || !t.announced:
		if !m.killed {
			c.fail(FetchGate, e, "the partition is not announced")
		}
	case shut(t.ending):
		c.fail(FetchGate, e, "the partition is being given up")
	case shut(t.paused):
		c.fail(FetchGate, e, "the partition is paused")
	case shut(m.sub(t.sub).stopped):
		c.fail(FetchGate, e, "the subscription is stopped")
	case e.Offset < t.floor && !t.rewound && (s.previous == nil || shut(s.previous.ending)):
		c.fail(FetchGate, e, "the position cannot be below %d", t.floor)
	}
}
