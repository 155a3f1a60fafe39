package history

import "slices"

// call is a Call event, and what has become of it.
type call struct {
	Event
	// returned is the time of its Return, or 0.
	returned int64
	// closes is set if Close was called within it, so that it sees the close through.
	closes bool
	// spent is set once it has excused a commit that went back.
	spent bool
}

func (c *Checker) call(e *Event) {
	m := c.member(e.Member)
	k := &call{Event: *e}
	if e.Op.isCallback() {
		c.checkPlace(m, k)
	}
	m.calls[e.G] = append(m.calls[e.G], k)
	switch e.Op {
	case OnAssigned:
		for _, name := range e.Partitions {
			c.beginTenure(m, name, e)
		}
	case OnRevoked, OnLost:
		for _, name := range e.Partitions {
			c.beginEnding(m, name, e)
		}
	case OnGap:
		c.gap(m, k)
	case Seek, CommitOffsets:
		c.move(m, k)
	case Skip:
		// A commit may pass the record before the call returns. It may be the first after a Seek.
		p := c.partition(e.Partition)
		p.passOver(e.span())
		p.excuse(span{0, m.seat(e.Partition).soughtTo(e.Offset)})
	case Pause:
		for _, name := range e.Partitions {
			if t := m.seat(name).tenure; t != nil {
				t.pauses = append(t.pauses, k)
			}
		}
	case Resume:
		for _, name := range e.Partitions {
			s := m.seat(name)
			s.resuming++
			if s.tenure != nil {
				s.tenure.paused = 0
			}
		}
	case Unsubscribe:
		if m.closing == 0 && m.sub(e.Sub).unsubscribed == 0 {
			m.unsubscribing, m.sub(e.Sub).unsubscribed = e.At, e.At
		}
	case Close:
		if m.closing == 0 {
			m.closing = e.At
		}
		// A handler's Close is seen through by its Run, on another goroutine.
		for g, stack := range m.calls {
			for _, open := range stack {
				open.closes = open.closes || g == e.G || open.Op == Read && open.Sub == e.Sub
			}
		}
	default:
	}
}

func (c *Checker) checkPlace(m *member, k *call) {
	sub := m.sub(k.Sub)
	if sub.callback != nil {
		c.fail(CallbackPlace, &k.Event, "%s is still running", sub.callback.Op)
	}
	sub.callback = k
	if stack := m.calls[k.G]; len(stack) == 0 {
		c.fail(CallbackPlace, &k.Event, "its goroutine is in no call")
	} else if in := stack[len(stack)-1]; !in.serves(k.Sub) {
		c.fail(CallbackPlace, &k.Event, "its goroutine is in %s of %q", in.Op, in.Sub)
	}
	names := k.Partitions
	if k.Op == OnGap {
		names = []Partition{k.Partition}
	}
	for _, name := range names {
		if sub.held[name] > 0 {
			c.fail(CallbackPlace, &k.Event, "a record of %v is held", name)
		}
	}
}

// serves reports whether a subscription's callbacks may run within the call.
func (k *call) serves(sub string) bool {
	return k.closes || k.Sub == sub && (k.Op == Read || k.Op == Poll || k.Op == Unsubscribe)
}

func (c *Checker) finishCall(e *Event) {
	m := c.member(e.Member)
	stack := m.calls[e.G]
	if len(stack) == 0 {
		c.fail(WellFormed, e, "no call is open on the goroutine")
		return
	}
	k := stack[len(stack)-1]
	k.returned = e.At
	if m.calls[e.G] = stack[:len(stack)-1]; len(stack) == 1 {
		delete(m.calls, e.G)
	}
	if k.Op.isCallback() {
		m.sub(k.Sub).callback = nil
	}
	for _, name := range k.Partitions {
		c.finishFor(m.seat(name), name, k, e)
	}
	if k.Op.isCallback() && e.Err != "" {
		m.interrupt(k.Sub)
	}
	switch k.Op {
	case Stop:
		if sub := m.sub(k.Sub); e.Err == "" && sub.stopped == 0 {
			sub.stopped = e.At
		}
	case Read:
		for _, s := range m.seats {
			if t := s.tenure; t != nil && t.sub == k.Sub && (e.Err != "" || t.mayBePaused(e.At)) {
				t.ragged = true
			}
		}
	case Skip:
		t := m.seat(k.Partition).tenure
		if e.Err == "" && t != nil && t.lease != nil && t.began < k.At && t.ending == 0 {
			// The records before it may not have begun.
			t.lease.done.add(k.span())
			t.ragged = true
		}
	case Seek, CommitOffsets:
		s := m.seat(k.Partition)
		if e.Refused {
			s.moves = slices.DeleteFunc(s.moves, func(move *call) bool { return move == k })
		} else if k.Op == Seek && e.Err == "" {
			s.deadBefore = append(s.deadBefore, span{k.At, e.At})
		}
	default:
	}
}

// finishFor applies a call's end to one of the partitions that it names.
func (c *Checker) finishFor(s *seat, name Partition, k *call, e *Event) {
	if k.Op == Resume {
		s.resuming, s.resumed = s.resuming-1, e.At
	}
	t := s.tenure
	switch {
	case k.Op.isCallback() && slices.Contains(s.displaced, k.Sub):
		if k.Op != OnAssigned || e.Err != "" {
			s.displaced = slices.DeleteFunc(s.displaced, func(sub string) bool { return sub == k.Sub })
		}
	case t == nil:
	case k.Op == OnAssigned && e.Err == "":
		t.announced = true
	case k.Op == OnAssigned:
		c.abandonTenure(name, s)
	case k.Op == OnRevoked && e.Delayed:
		t.delayed = true
	case k.Op == OnRevoked:
		c.endTenure(name, s, e.At, e.Overdue)
	case k.Op == OnLost:
		c.endTenure(name, s, e.At, true)
	case k.Op == Pause && e.Err == "" && k.At > t.began && s.resuming == 0 && s.resumed < k.At:
		t.paused = e.At
	case k.Op == Resume && e.Err == "":
		t.pauses = slices.DeleteFunc(t.pauses, func(pause *call) bool { return pause.returned != 0 && pause.returned < k.At })
		t.resumed = e.At
	}
}
