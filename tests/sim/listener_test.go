package sim

import (
	"context"
	"errors"
	"slices"
	"strings"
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
	l := kloop.Listener{
		OnAssigned: on(history.OnAssigned), OnRevoked: on(history.OnRevoked), OnLost: on(history.OnLost),
		OnGap: func(ctx context.Context, gap kloop.Gap) error {
			p := partitions(gap.TopicPartition)[0]
			s.checkGap(p, gap)
			return s.callback(ctx, history.Event{Op: history.OnGap, Partition: p, Offset: gap.From, End: gap.To, Text: gap.Cause.Error()}, nil)
		},
	}
	if s.m.noListener {
		s.leaveOutCallbacks(&l)
	}
	return l
}

// leaveOutCallbacks sets some callbacks to nil, and often all.
func (s *subscription) leaveOutCallbacks(l *kloop.Listener) {
	s.m.w.reach("state nil callbacks")
	kept := s.dice.n(6)
	for i, f := range []*func(context.Context, []kloop.TopicPartition) error{&l.OnAssigned, &l.OnRevoked, &l.OnLost} {
		if i != kept {
			*f = nil
		}
	}
	if s.m.w.plan.silentRetention() && s.dice.chance(0.7) {
		l.OnGap = nil
	}
}

// checkNotNamed refuses a pattern the topics of a named subscription, stalled or not.
func (s *subscription) checkNotNamed(tps []kloop.TopicPartition) {
	for _, named := range s.m.running() {
		taken := func(tp kloop.TopicPartition) bool { return strings.Contains(named.selection, tp.Topic) }
		if !named.isPattern() && !named.toEnd && time.Since(named.began) > 0 && slices.ContainsFunc(tps, taken) {
			s.m.surprise("the pattern is given %v, though %s names %s", tps, named.name, named.selection)
		}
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
	if m.noListener {
		e.Partitions, e.Ranges = nil, s.ranges
	}
	if e.Op == history.OnAssigned && s.isPattern() {
		s.checkNotNamed(tps)
	}
	m.mu.Lock()
	e.At = m.recordLocked(e)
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
	var release func()
	if e.Op == history.OnRevoked && w.plan.DelayRelease && !w.calm.Load() && s.dice.chance(0.5) {
		release = kloop.DelayRelease(ctx)
	}
	back, began := m.away(), time.Now()
	defer func() {
		back()
		within.inCallbacks.Add(int64(time.Since(began)))
		s.finishCallback(e, err, ctx.Err() != nil, release != nil)
		if release != nil {
			w.spawn(func() { s.releaseLater(ctx, e, tps, release) })
		}
	}()

	s.dawdle(scope{inCallback, s, within})
	if e.Op == history.OnRevoked && release == nil {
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

// releaseLater is the flush of an OnRevoked that has called DelayRelease and returned.
func (s *subscription) releaseLater(ctx context.Context, call history.Event, tps []kloop.TopicPartition, release func()) {
	defer s.m.away()()
	s.m.w.reach("call DelayRelease")
	limit := 800 * time.Millisecond
	if s.m.w.plan.Stalls && s.dice.chance(0.2) {
		limit = 2 * maxPoll
	}
	if sleep(ctx, s.dice.upTo(limit)) {
		s.flush(ctx, tps)
	}
	s.m.record(history.Event{Kind: history.DelayOver, Partitions: call.Partitions, Began: call.At, Overdue: ctx.Err() != nil})
	release()
}

func (s *subscription) finishCallback(call history.Event, err error, overdue, delayed bool) {
	end := history.Event{Kind: history.Return, Op: call.Op, G: call.G, Overdue: overdue, Delayed: delayed}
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
