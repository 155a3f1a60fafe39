package sim

import (
	"context"
	"errors"
	"time"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/history"
)

func (s *subscription) listener() kloop.Listener {
	on := func(op history.Op) func(context.Context, []kloop.TopicPartition) error {
		return func(ctx context.Context, tps []kloop.TopicPartition) error {
			return s.callback(ctx, history.Event{Op: op, Partitions: partitions(tps...), Ranges: s.ranges}, tps)
		}
	}
	return kloop.Listener{
		OnAssigned: on(history.OnAssigned), OnRevoked: on(history.OnRevoked), OnLost: on(history.OnLost),
		OnGap: func(ctx context.Context, gap kloop.Gap) error {
			p := partitions(gap.TopicPartition)[0]
			s.checkGap(p, gap)
			return s.callback(ctx, history.Event{Op: history.OnGap, Partition: p, Offset: gap.From, End: gap.To, Text: gap.Cause.Error()}, nil)
		},
	}
}

// checkGap refuses a gap that nothing explains, since a gap excuses its records.
func (s *subscription) checkGap(p history.Partition, gap kloop.Gap) {
	w := s.m.w
	if gap.To > gap.From {
		w.reach("gap forward")
	} else {
		w.reach("gap back")
	}
	switch {
	case w.plan.Deletes:
	case errors.Is(gap.Cause, kloop.ErrTruncated) && gap.To < gap.From && w.plan.Theme == truncations:
	case gap.To > w.topics.bounds(p).start:
		s.m.surprise("the gap %+v ends past the start of the log", gap)
	case errors.Is(gap.Cause, kloop.ErrRetention) && gap.To > gap.From:
	case errors.Is(gap.Cause, kloop.ErrPastEnd) && w.wasSought(p):
	default:
		s.m.surprise("nothing caused the gap %+v", gap)
	}
}

func (s *subscription) callback(ctx context.Context, e history.Event, tps []kloop.TopicPartition) (err error) {
	m, w := s.m, s.m.w
	e.Kind, e.Sub, e.G = history.Call, s.name, goroutine()
	m.mu.Lock()
	m.recordLocked(e)
	for _, p := range e.Partitions {
		if e.Op == history.OnAssigned {
			m.owners[p] = s
		}
	}
	m.mu.Unlock()
	w.reach("callback " + string(e.Op))
	within, ok := ctx.Value(enclosureKey{}).(*enclosure)
	if !ok {
		m.surprise("the context of %s lacks its caller's values", e.Op)
		within = &enclosure{}
	}
	if within.op == history.Close || within.op == history.Unsubscribe {
		w.reach("callback on a closer")
	}
	back, began := m.away(), time.Now()
	defer func() {
		back()
		within.inCallbacks.Add(int64(time.Since(began)))
		s.finishCallback(e, err, ctx.Err() != nil)
	}()

	s.dawdle(scope{inCallback, s, within})
	if e.Op == history.OnRevoked {
		s.flush(ctx, tps)
	}
	if !s.fails(0.07) {
		return nil
	}
	if s.dice.chance(0.7) {
		w.reach("callback failed")
		return errPlanned
	}
	w.reach("callback panicked")
	err = errPanicked
	panic(err)
}

func (s *subscription) finishCallback(call history.Event, err error, overdue bool) {
	end := history.Event{Kind: history.Return, Op: call.Op, G: call.G, Overdue: overdue}
	if err != nil {
		end.Err = err.Error()
	}
	s.m.mu.Lock()
	defer s.m.mu.Unlock()
	s.m.recordLocked(end)
	for _, p := range call.Partitions {
		if s.m.owners[p] == s && (call.Op != history.OnAssigned || err != nil) {
			delete(s.m.owners, p)
		}
	}
}

// flush is what a careful application does before it gives partitions up.
func (s *subscription) flush(ctx context.Context, tps []kloop.TopicPartition) {
	m := s.m
	if s.manual && s.dice.chance(0.6) {
		m.w.reach("call Drain")
		ctx, cancel := context.WithTimeout(ctx, 1500*time.Millisecond)
		defer cancel()
		m.expect(m.call(history.Event{Op: "Drain"}, func() error { return m.c.Drain(ctx, tps...) }), context.Canceled, kloop.ErrSeeked)
	}
	if m.w.plan.Theme != transactions && (m.w.plan.NoAutoCommit || s.dice.chance(0.15)) {
		_ = m.call(history.Event{Op: "Commit"}, func() error { return m.c.Commit(ctx) })
	}
}
