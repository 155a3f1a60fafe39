package history

import "slices"

// lease is one unbroken spell of reading, within a tenure.
type lease struct {
	id  int64
	era int
	// out was delivered and not left undone. marked is covered by a mark, and done
	// is what the consumer has certainly taken as done.
	out, marked, done spans
	// start is the lowest offset delivered, and next the offset below which order
	// has been checked.
	start, next int64
	// ordered says that start is where the lease began.
	ordered bool
	// keys follows each key under ByKey.
	keys map[string]keyState
}

type keyState struct {
	last int64
	held bool
}

// committable returns the offset that a graceful end must commit at least.
func (l *lease) committable(p *partition, ragged bool) int64 {
	end := l.done.end()
	if !ragged {
		return end
	}
	if !l.ordered {
		return 0 // a hole may lie before the first delivery
	}
	if hole, found := p.produced.firstOutside(span{l.start, end}, l.done); found {
		return l.done.within(span{0, hole}).end()
	}
	return end
}

func (c *Checker) deliver(e *Event) {
	m, p := c.member(e.Member), c.partition(e.Partition)
	s, r := m.seat(e.Partition), e.span()
	if !e.Polled {
		m.sub(e.Sub).held[e.Partition]++
	}
	if e.Era >= p.era {
		p.seen.add(r)
	}
	if m.inferred && !c.inferTenure(m, e) {
		return
	}
	t := s.tenure
	if t == nil || !t.announced || t.ending != 0 || t.sub != e.Sub {
		if !m.killed && !s.overtook(m, e) {
			c.fail(Alternation, e, "the partition is not assigned")
		}
		return
	}
	if e.Lease == EndedLease || e.Era < p.era {
		return
	}
	t.ragged = t.ragged || e.Waits
	if l := t.lease; l == nil || l.id != e.Lease || l.era != e.Era {
		c.beginLease(p, s, e)
	}
	if !s.moved() && e.Offset < t.floor {
		c.fail(DoneOnce, e, "all before %d was done when the partition changed hands", t.floor)
	}
	c.checkNotRedone(t, e)
	c.checkOrder(p, t, e)
}

// overtook reports whether a closer began the last callback between the end of a
// Poll's work and the recording of its records.
func (s *seat) overtook(m *member, e *Event) bool {
	t, stack := s.tenure, m.calls[e.G]
	if t == nil {
		t = s.previous
	}
	return e.Polled && t != nil && len(stack) > 0 && stack[len(stack)-1].At < t.ending && t.endedOn != e.G
}

func (c *Checker) beginLease(p *partition, s *seat, e *Event) {
	t := s.tenure
	if t.lease != nil && !s.moved() && !t.deleted {
		c.fail(InOrder, e, "a new lease began with no Seek or gap")
	}
	t.leases++
	t.lease = &lease{id: e.Lease, era: e.Era, start: e.Offset, next: e.Offset, ordered: e.Order == ByPartition}
	p.excuse(span{0, s.soughtTo(e.Offset)})
	if first, found := p.unfinished(e.Offset); found && e.Order == ByPartition {
		c.fail(NothingLost, e, "the lease begins past record %d, which is not done", first)
	}
}

// soughtTo returns the highest place of a Seek that explains a lease's first record, or 0.
func (s *seat) soughtTo(offset int64) int64 {
	from := int64(0)
	for _, k := range s.moves {
		switch {
		case k.Op == Seek && k.Offset < 0:
			from = offset
		case k.Op == Seek && k.Offset <= offset:
			from = max(from, k.Offset)
		}
	}
	return from
}

func (c *Checker) checkOrder(p *partition, t *tenure, e *Event) {
	l, r := t.lease, e.span()
	if again, found := l.out.first(r); found {
		c.fail(InOrder, e, "record %d was already delivered, and not left undone", again)
	} else if l.ordered && r.from < l.start {
		c.fail(InOrder, e, "the lease began at %d", l.start)
	}
	l.start = min(l.start, r.from)
	l.out.add(r)
	switch e.Order {
	case ByPartition:
		if skipped, found := l.skipped(p, t, r.from); found {
			rule := InOrder
			if _, done := p.finished.first(span{skipped, skipped + 1}); t.ranges && !done {
				rule = NothingLost
			}
			c.fail(rule, e, "record %d was skipped", skipped)
		}
		l.next = r.to
	case ByKey:
		if key, known := l.keys[e.Key]; known && (key.held || key.last > r.from) {
			c.fail(InOrder, e, "record %d has the same key, and is later or still held", key.last)
		}
		if l.keys == nil {
			l.keys = map[string]keyState{}
		}
		l.keys[e.Key] = keyState{r.from, true}
	case Unordered:
	}
}

// skipped returns the first record before offset that the lease has yet to deliver.
func (l *lease) skipped(p *partition, t *tenure, offset int64) (int64, bool) {
	for r := (span{l.next, offset}); ; {
		first, found := p.produced.firstOutside(r, l.out)
		if !found {
			return 0, false
		}
		one := span{first, first + 1}
		_, marked := l.marked.first(one)
		_, passed := p.passedOver.first(one)
		if _, jumped := t.gaps.first(one); !marked && !passed && !jumped && !t.maySkip(first) {
			return first, true
		}
		r.from = one.to
	}
}

// leaseOf returns the open lease under which an event's records were delivered.
func (s *seat) leaseOf(e *Event) *lease {
	if t := s.tenure; t != nil && t.lease != nil && t.lease.id == e.Lease && t.lease.era == e.Era {
		return t.lease
	}
	return nil
}

func (c *Checker) letGo(e *Event) {
	p, s, r := c.partition(e.Partition), c.member(e.Member).seat(e.Partition), e.span()
	if held := c.member(e.Member).sub(e.Sub).held; !e.Polled {
		if held[e.Partition]--; held[e.Partition] < 0 {
			held[e.Partition] = 0
			c.fail(WellFormed, e, "no Deliver came before")
		}
	}
	if e.Kind == Done && e.Era >= p.era {
		p.finished.add(r)
	}
	if e.Kind == Undone {
		c.member(e.Member).interrupt(e.Sub)
	} else if e.Kind == Kept && s.tenure != nil {
		s.tenure.ragged = true
	}
	l := s.leaseOf(e)
	if l == nil {
		return
	}
	if key, known := l.keys[e.Key]; known && key.last == r.from {
		l.keys[e.Key] = keyState{last: r.from}
	}
	switch {
	case e.Kind == Undone:
		l.out.remove(r)
		l.next = min(l.next, r.from)
	case e.Polled && c.member(e.Member).mayHaveEnded(e.Sub):
	case e.Kind == Done && s.tenure.ending == 0:
		l.done.add(r)
	}
}

func (c *Checker) mark(e *Event) {
	p := c.partition(e.Partition)
	if e.Era < p.era {
		return
	}
	for _, r := range p.seen.within(e.span()) {
		p.finished.add(r)
	}
	if l := c.member(e.Member).seat(e.Partition).leaseOf(e); l != nil {
		l.marked.add(e.span())
	}
}

func (c *Checker) marked(e *Event) {
	s := c.member(e.Member).seat(e.Partition)
	ended := slices.ContainsFunc(s.deadBefore, func(d span) bool { return e.Delivered < d.from && d.to < e.Began })
	if ended || e.Lease == EndedLease {
		c.fail(LiveMarks, e, "the record's lease had ended")
	} else if l := s.leaseOf(e); l != nil && e.Delivered > s.tenure.began {
		l.done.add(e.span())
	}
}
