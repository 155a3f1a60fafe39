package sim

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/history"
)

// delivery is a record, and the event that told of it.
type delivery struct {
	rec   kloop.Record
	event history.Event
	// solo says that a Mark covers it alone.
	solo bool
}

// deliver records a delivery, which like holds the reader's fields for.
func (s *subscription) deliver(like history.Event, solo bool, recs ...kloop.Record) []delivery {
	m, all := s.m, make([]delivery, len(recs))
	m.mu.Lock()
	defer m.mu.Unlock()
	for i, rec := range recs {
		e := like
		e.Kind, e.Sub, e.Offset, e.Era = history.Deliver, s.name, rec.Offset, int(rec.Value[0])
		e.Partition = history.Partition{Topic: rec.Topic, Index: rec.Partition}
		if e.Order == history.ByKey {
			e.Key = string(rec.Key)
		}
		e.Ranges = s.ranges && m.noListener
		e.Lease = m.leaseOf(rec, e.Partition)
		e.At = m.recordLocked(e)
		all[i] = delivery{rec, e, solo}
		if e.Lease != history.EndedLease {
			m.leases[e.Partition] = all[i]
		}
	}
	return all
}

// leaseOf numbers leases through the public API: a partition has one live lease,
// so two of its records share a lease if both are owned at once.
func (m *member) leaseOf(rec kloop.Record, p history.Partition) int64 {
	last := m.leases[p]
	switch same := m.c.Owns(last.rec); {
	case !m.c.Owns(rec):
		return history.EndedLease
	case same:
		return last.event.Lease
	}
	m.leaseID++
	return m.leaseID
}

// letGo ends the hold on records. Under manual marks, finished ones are marked
// later, from another goroutine and in any order.
func (s *subscription) letGo(finished bool, held ...delivery) {
	m, kind := s.m, history.Undone
	for _, d := range held {
		if !d.event.Polled { // a Close may have freed a polled batch
			m.checkValue(d.rec.Offset, d.rec.Value)
		}
	}
	switch {
	case finished && s.manual && m.w.plan.Theme != transactions:
		kind = history.Kept
	case finished:
		kind = history.Done
	}
	m.mu.Lock()
	for _, d := range held {
		d.event.At, d.event.Kind = 0, kind
		m.recordLocked(d.event)
	}
	if finished && len(held) > 0 {
		m.finished = append(m.finished, held[len(held)-1])
	}
	m.mu.Unlock()
	if kind != history.Kept || len(held) == 0 {
		return
	}
	m.w.later(s.dice.upTo(pick(s.dice, time.Second, time.Second, 4*time.Second)), func() {
		for left := slices.Clone(held); len(left) > 0; {
			i := s.dice.n(len(left))
			m.mark(left[i], pick(s.dice, "Ack", "Ack", "Ack", "Ack", "Mark", "Mark", "Mark", "Commit"))
			left = slices.Delete(left, i, i+1)
		}
	})
}

// markAgain marks a record that may be from a lease long gone.
func (m *member) markAgain() {
	m.mu.Lock()
	finished := m.finished
	m.mu.Unlock()
	for range min(len(finished), 3) {
		m.mark(pick(m.dice, finished...), "Mark")
	}
}

func (m *member) mark(d delivery, how string) {
	e := history.Event{Kind: history.Mark, Partition: d.event.Partition, End: d.rec.Offset + 1, Era: d.event.Era, Lease: d.event.Lease, Text: how}
	if d.solo || how == "Ack" {
		e.Offset = d.rec.Offset
	}
	began := m.record(e)
	m.w.reach("call " + how)
	var err error
	switch how {
	case "Ack":
		err = m.c.Ack(d.rec)
	case "Mark":
		err = m.c.Mark(d.rec)
	default:
		err = m.call(history.Event{Op: "Commit"}, func() error { return m.c.Commit(context.Background(), d.rec) })
	}
	switch {
	case err == nil:
		e.Kind, e.Began, e.Delivered = history.Marked, began, d.event.At
		m.record(e)
	case errors.Is(err, kloop.ErrSeeked):
		m.w.reach("mark refused after Seek")
	case errors.Is(err, kloop.ErrNotAssigned):
		m.w.reach("mark refused after revocation")
	case how != "Commit":
		m.surprise("%s returned %v", how, err)
	}
}
