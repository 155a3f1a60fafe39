package history

import (
	"cmp"
	"maps"
	"slices"
)

// spells counts the impairments under way, and knows when the last one ended.
type spells struct {
	open  int
	ended int64
}

func (s *spells) since(at int64) bool { return s.open > 0 || s.ended > at }

// member is one Consumer.
type member struct {
	name          string
	own, everyone *spells
	killed        bool
	closed        *Event
	// joined is set between a join and a leave, and left after the leave.
	joined, left bool
	// wired says that its grants are recorded.
	wired bool
	// inferred says that no callback tells of its tenures.
	inferred bool
	// closing and unsubscribing are the first Close and the last Unsubscribe before
	// it. Either may be the one that leaves.
	closing, unsubscribing int64
	calls                  map[int64][]*call // open, by goroutine
	subs                   map[string]*subscription
	seats                  map[Partition]*seat
}

type subscription struct {
	// stopped is when a Stop first returned, and unsubscribed when an Unsubscribe
	// first began, or 0.
	stopped, unsubscribed int64
	callback              *call
	// held counts the ranges that are in a loop body or a handler.
	held map[Partition]int
}

// seat is one member's dealings with one partition, across tenures.
type seat struct {
	// tenure is the open one, and previous the last to have ended.
	tenure, previous *tenure
	granted          bool
	released         int64 // when the last grant ended
	// endedLease is that of the last inferred tenure to have ended.
	endedLease int64
	// displaced are the subscriptions that another took the partition from while
	// their reader was away, and that have yet to finish their last callback.
	displaced []string
	// sent is the last commit since the partition was granted, or -1.
	sent, sentAt int64
	// moves are the Seeks, CommitOffsets and backward gaps that may have effect.
	moves []*call
	// deadBefore lists, for marks: whatever was delivered before .from had lost its
	// lease by .to.
	deadBefore []span
	resumed    int64 // when the last Resume returned
	resuming   int
}

func (c *Checker) member(name string) *member {
	m := c.members[name]
	if m == nil {
		m = &member{
			name: name, own: &spells{}, everyone: &c.everyone,
			calls: map[int64][]*call{}, subs: map[string]*subscription{}, seats: map[Partition]*seat{},
		}
		c.members[name] = m
	}
	return m
}

func (m *member) seat(p Partition) *seat {
	if m.seats[p] == nil {
		m.seats[p] = &seat{sent: -1}
	}
	return m.seats[p]
}

func (m *member) sub(name string) *subscription {
	if m.subs[name] == nil {
		m.subs[name] = &subscription{held: map[Partition]int{}}
	}
	return m.subs[name]
}

// interrupt notes that a subscription's reader stops at once, for an error or a
// cancellation, and may leave holes in any of its partitions.
func (m *member) interrupt(sub string) {
	for _, s := range m.seats {
		if t := s.tenure; t != nil && t.sub == sub {
			t.ragged = true
		}
	}
}

// impairedSince reports whether the member was impaired at any time from at on.
func (m *member) impairedSince(at int64) bool {
	return m.killed || m.own.since(at) || m.everyone.since(at)
}

func (c *Checker) changeHealth(e *Event) {
	s := &c.everyone
	if e.Member != "" {
		s = c.member(e.Member).own
	}
	switch {
	case e.Kind == Impaired:
		s.open++
	case e.Kind == Recovered && s.open == 0:
		c.fail(WellFormed, e, "no Impaired came before")
	case e.Kind == Recovered:
		s.open, s.ended = s.open-1, e.At
	default:
		m := c.member(e.Member)
		m.killed = true
		for name, seat := range m.seats {
			if seat.tenure != nil {
				c.endTenure(name, seat, e.At, true)
			}
		}
	}
}

func (c *Checker) changeMembership(e *Event) {
	m := c.member(e.Member)
	switch e.Kind {
	case Joined:
		m.joined, m.left = true, false
	case Left:
		if m.left && !m.impairedSince(e.At) {
			c.fail(CleanEnd, e, "the member left twice")
		}
		m.joined, m.left = false, true
	default:
		if m.closed != nil {
			return
		}
		closed := *e
		m.closed = &closed
		if m.joined && !e.Remain && !m.impairedSince(cmp.Or(m.unsubscribing, m.closing)) {
			c.fail(CleanEnd, e, "Close did not leave the group")
		}
		for name, s := range m.seats {
			c.endInferred(m, name, e.At)
			s.deadBefore = append(s.deadBefore, span{e.At, e.At})
		}
	}
}

func (c *Checker) finishMember(m *member) {
	if m.killed {
		return
	}
	for _, g := range slices.Sorted(maps.Keys(m.calls)) {
		for _, open := range m.calls[g] {
			c.fail(CleanEnd, &open.Event, "the call never returned")
		}
	}
	for _, name := range sortedPartitions(m.seats) {
		if s := m.seats[name]; m.closed != nil && (s.tenure != nil || len(s.displaced) > 0) {
			c.fail(Alternation, m.closed, "%v was neither revoked nor lost", name)
		}
	}
}
