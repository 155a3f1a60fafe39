package history

import (
	"slices"
	"time"
)

// tenure is one member's hold on a partition, from the start of OnAssigned to
// the end of OnRevoked or OnLost.
type tenure struct {
	member *member
	sub    string
	// The times are 0 until they come. ending is the start of the last callback.
	began, paused, ending, ended int64
	endedOn                      int64 // the goroutine of the last callback
	announced                    bool
	// delayed says that OnRevoked has returned, and the release has yet to come.
	delayed bool
	// forced says that it was lost, or released at its deadline.
	forced bool
	// rewound says that what is done may have gone back.
	rewound bool
	// ragged says that a record was left unfinished, so that there may be holes.
	ragged bool
	// pauses are those that no Resume has undone for certain, and resumed is when the
	// last Resume returned.
	pauses  []*call
	resumed int64
	// deleted says that the topic was deleted meanwhile.
	deleted bool
	// floor is the offset below which it must not read, unless it is moved.
	floor int64
	lease *lease
	// gaps are the ranges that OnGap has reported.
	gaps spans
	inheritance
}

// mayBePaused reports whether a reader that ends at a time may have found the
// partition paused. Nothing is delivered after Pause, so Run then leaves its holes.
func (t *tenure) mayBePaused(at int64) bool {
	return len(t.pauses) > 0 || t.resumed != 0 && time.Duration(at-t.resumed) < time.Millisecond
}

// overlap is two tenures of one partition at once. How they end decides whether
// the rules allow it.
type overlap struct {
	event      Event
	partition  Partition
	older, new *tenure
}

func (c *Checker) beginTenure(m *member, name Partition, e *Event) {
	p, s := c.partition(name), m.seat(name)
	if old := s.tenure; old != nil && old.delayed && m.impairedSince(old.began) {
		c.endTenure(name, s, e.At, true) // a loss has cut the delay short
	}
	if s.tenure != nil {
		// Another subscription may start on a partition whose last reader has yet to
		// come back for its OnLost.
		if old := s.tenure; old.sub == e.Sub || !m.impairedSince(old.began) {
			c.fail(Alternation, e, "%v is already assigned", name)
		} else {
			s.displaced = append(s.displaced, old.sub)
			old.ending = e.At
		}
		c.endTenure(name, s, e.At, true)
	}
	if old := s.previous; old != nil {
		s.deadBefore = append(s.deadBefore, span{old.ended, e.At})
		if !old.forced {
			over := old.ending
			if m.inferred {
				over = old.began // a later move may have begun the new lease
			}
			s.moves = slices.DeleteFunc(s.moves, func(k *call) bool { return k.returned != 0 && k.returned < over })
		}
	}
	// After a loss, or a last commit that failed, the member starts from what the
	// broker stored, not from what it sent.
	if old := s.previous; !m.wired || old != nil && (old.forced || s.sent != p.stored && m.impairedSince(old.ending)) {
		s.sent = -1
	}
	t := &tenure{member: m, sub: e.Sub, began: e.At, rewound: len(s.moves) > 0}
	t.ranges = e.Ranges
	c.inherit(p, t, e)
	for _, other := range p.holders {
		if !m.impairedSince(e.At) && !other.member.impairedSince(e.At) {
			c.overlaps = append(c.overlaps, overlap{*e, name, other, t})
		}
	}
	c.raiseFloor(p)
	if !m.impairedSince(e.At) {
		t.floor = p.floor
	}
	s.tenure, p.last, p.holders = t, t, append(p.holders, t)
}

// raiseFloor works out, at a change of owner, what must not be read again.
func (c *Checker) raiseFloor(p *partition) {
	switch old := p.last; {
	case old == nil:
	case old.rewound:
		p.floor = 0
	case c.endedGracefully(old) && old.lease != nil && old.lease.era == p.era:
		p.floor = max(p.floor, old.lease.committable(p, old.ragged || old.ranges))
	}
	if p.trusted && len(p.holders) == 0 {
		p.floor = max(p.floor, p.stored)
	}
}

// endedGracefully reports whether a tenure must have committed all that it did.
func (c *Checker) endedGracefully(t *tenure) bool {
	return t.ended != 0 && !t.forced && !c.cfg.ManualCommits && !t.member.impairedSince(t.ending)
}

func (c *Checker) beginEnding(m *member, name Partition, e *Event) {
	s := m.seat(name)
	t := s.tenure
	if e.Op == OnLost && slices.Contains(s.displaced, e.Sub) {
		return
	}
	if t == nil || !t.announced || t.sub != e.Sub {
		c.fail(Alternation, e, "%v is not assigned", name)
		return
	}
	t.ending, t.endedOn = e.At, e.G
	t.ragged = t.ragged || t.mayBePaused(e.At)
	if e.Op == OnLost {
		s.deadBefore = append(s.deadBefore, span{e.At, e.At})
		if !m.impairedSince(t.began) && !t.deleted {
			c.fail(LossHasCause, e, "nothing was wrong with the owner of %v", name)
		}
	}
}

func (c *Checker) endDelay(e *Event) {
	for _, name := range e.Partitions {
		if s := c.member(e.Member).seat(name); s.tenure != nil && s.tenure.ending == e.Began {
			c.endTenure(name, s, e.At, e.Overdue)
		}
	}
}

func (c *Checker) endTenure(name Partition, s *seat, at int64, forced bool) {
	t := s.tenure
	t.ended, t.forced = at, forced
	s.previous = t
	c.abandonTenure(name, s)
}

// abandonTenure forgets the open tenure, as after an OnAssigned that failed.
func (c *Checker) abandonTenure(name Partition, s *seat) {
	p := c.partition(name)
	p.holders = slices.DeleteFunc(p.holders, func(t *tenure) bool { return t == s.tenure })
	s.tenure = nil
}

func (c *Checker) judgeOverlaps() {
	for _, o := range c.overlaps {
		excused := func(t *tenure) bool {
			// An OnAssigned that fails gets no OnLost to show that it was overtaken.
			return t.forced || t.deleted || !t.announced && t.member.impairedSince(t.began)
		}
		if !excused(o.older) && !excused(o.new) {
			c.fail(OneOwner, &o.event, "%s still holds %v, and did not lose it", o.older.member.name, o.partition)
		}
	}
}

// move notes a Seek, a CommitOffsets or a backward gap.
func (c *Checker) move(m *member, k *call) {
	p, s := c.partition(k.Partition), m.seat(k.Partition)
	s.moves = append(s.moves, k)
	if k.Op == CommitOffsets {
		p.excuse(span{0, k.Offset})
	}
	for _, t := range []*tenure{s.tenure, p.last} {
		if t != nil {
			t.rewound = true
		}
	}
	if t := s.tenure; t != nil && k.Op == CommitOffsets {
		t.gaps.add(span{0, k.Offset})
	}
	p.floor = 0
}

func (c *Checker) gap(m *member, k *call) {
	p, s := c.partition(k.Partition), m.seat(k.Partition)
	if m.inferred && !c.inferTenure(m, &k.Event) {
		p.excuse(span{k.Offset, k.End})
		return
	}
	t := s.tenure
	if t == nil {
		c.fail(Alternation, &k.Event, "%v is not assigned", k.Partition)
		return
	}
	if s.sought() {
		p.excuse(span{0, min(k.Offset, k.End)}) // where the Seek had put the position
	}
	p.excuse(span{k.Offset, k.End})
	t.gaps.add(span{k.Offset, k.End})
	if k.End <= k.Offset {
		c.move(m, k)
		if t.lease != nil && t.lease.id == 0 {
			t.lease = nil
		}
	}
}

// sought reports whether a Seek may have moved the position.
func (s *seat) sought() bool {
	return slices.ContainsFunc(s.moves, func(k *call) bool { return k.Op == Seek })
}

// moved reports whether a Seek or a backward gap may have moved the position.
func (s *seat) moved() bool {
	return slices.ContainsFunc(s.moves, func(k *call) bool { return k.Op != CommitOffsets })
}
