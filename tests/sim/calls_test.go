package sim

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/history"
)

// site is where the application makes a call.
type site string

const (
	outside    site = "another goroutine"
	between    site = "between reads"
	inBody     site = "a loop body"
	inHandler  site = "a handler"
	inCallback site = "a callback"
	// inTransaction is one that no read encloses.
	inTransaction site = "a transaction"
)

// scope is a site, and what encloses it.
type scope struct {
	site site
	sub  *subscription // nil outside
	// within is the read, Close or Unsubscribe that runs the site, or nil.
	within *enclosure
}

func newScope(at site, s *subscription) scope { return scope{site: at, sub: s} }

// enclosure is a call that runs the application's code. Callbacks find it in their
// context, which must keep the caller's values.
type enclosure struct {
	op history.Op
	// closed is set by a Close within it.
	closed atomic.Bool
	// inCallbacks is the time that it has spent in callbacks.
	inCallbacks atomic.Int64
}

type enclosureKey struct{}

func enclose(ctx context.Context, op history.Op) (context.Context, *enclosure) {
	e := &enclosure{op: op}
	return context.WithValue(ctx, enclosureKey{}, e), e
}

// act makes one call, chosen by the seed.
func (m *member) act(in scope) {
	d, plan := m.dice, m.w.plan
	if m.w.calm.Load() {
		return
	}
	if m.dropIn != nil {
		m.dropIn.act(in.site)
		return
	}
	s := in.sub
	if running := m.running(); len(running) > 0 && (s == nil || d.chance(0.2)) {
		s = pick(d, running...)
	}
	from := func(call string, do func()) func() {
		return func() {
			m.w.reach(call + " from " + string(in.site))
			do()
		}
	}
	d.choose(
		option{3, from("Close", func() { m.close(in) })},
		option{when(s != nil, 2), from("Unsubscribe", func() { _ = s.unsubscribe(m.patience()) })},
		option{when(s != nil, 2), from("Stop", func() { s.stop() })},
		option{when(s != nil, 3), from("cancel", func() { s.cancelRead() })},
		option{when(plan.Seeks, 8), from("Seek", m.seek)},
		option{when(plan.Seeks, 2), m.commitOffsets},
		option{4, from("Pause", m.pause)},
		option{2, m.resume},
		option{5, from("Commit", m.commit)},
		option{5, m.markAgain},
		option{2, m.inspect},
		option{when(plan.RunOptions && plan.Theme != transactions, 6), m.skip},
		option{when(in.site == outside, 4), func() { m.subscribe(pick(d, "a", "b", "a,b", "[ab]")) }},
		option{when(in.site == inBody || in.site == inHandler, 1), func() { in.sub.readAgain() }},
	)
}

// patience returns a context that may have ended, or be about to.
func (m *member) patience() context.Context {
	if m.w.calm.Load() || m.dice.chance(0.75) {
		return context.Background()
	}
	ctx, cancel := context.WithTimeout(context.Background(), m.dice.upTo(50*time.Millisecond))
	context.AfterFunc(ctx, cancel)
	return ctx
}

func (m *member) close(in scope) {
	if m.dropIn != nil {
		m.dropIn.close(in.site)
		return
	}
	first := !m.closing.Swap(true)
	ctx := context.Background()
	if m.w.plan.Weather == harsh {
		ctx = m.patience()
	}
	if ctx.Done() != nil {
		m.w.reach("call Close in a hurry")
		m.w.impair(m.name, time.Second)
	}
	var opts []kloop.CloseOption
	if first && m.dice.chance(0.15) {
		opts = append(opts, kloop.LeaveGroup())
	} else if first && m.dice.chance(0.1) {
		opts = append(opts, kloop.RemainInGroup())
		m.mu.Lock()
		m.remains = true
		m.mu.Unlock()
	}
	ctx, own := enclose(ctx, history.Close)
	began := time.Now()
	err := m.call(history.Event{Op: history.Close, Sub: in.sub.nameOrNone()}, func() error { return m.c.CloseContext(ctx, opts...) })
	switch {
	case in.within != nil:
		in.within.closed.Store(true)
		if err != nil || time.Since(began) > 0 {
			m.surprise("Close in %s returned %v after %v, not nil at once", in.site, err, time.Since(began))
		}
	case errors.Is(err, errPanicked):
		m.close(in)
	default:
		m.checkBound(own, began)
		m.closed()
		m.checkVerdict(fmt.Sprint(err))
	}
}

// checkBound holds a Close or Unsubscribe to the close timeout.
func (m *member) checkBound(e *enclosure, began time.Time) {
	if took := time.Since(began) - time.Duration(e.inCallbacks.Load()); took > closeTimeout+1500*time.Millisecond && !e.closed.Load() {
		m.surprise("%s waited for %v", e.op, took)
	}
}

func (m *member) checkVerdict(verdict string) {
	m.mu.Lock()
	if m.verdict == nil {
		m.verdict = &verdict
	}
	first := *m.verdict
	m.mu.Unlock()
	if verdict != first {
		m.surprise("one Close returned %s, and another %s", first, verdict)
	}
}

// closed follows a call that has waited for the end of Close.
func (m *member) closed() {
	var evicted bool
	m.link.change(func() { evicted = m.link.tap.evicted })
	m.mu.Lock()
	m.recordLocked(history.Event{Kind: history.Closed, Remain: m.remains || evicted})
	m.mu.Unlock()
	m.gone.Store(true)
	if n := len(m.link.open()); n > 0 {
		m.surprise("%d connections are open after Close", n)
	}
	if m.dropIn != nil {
		return
	}
	if _, err := m.c.Assignment(context.Background()); !errors.Is(err, kloop.ErrClosed) {
		m.surprise("Assignment returned %v after Close", err)
	}
}

func (s *subscription) nameOrNone() string {
	if s == nil {
		return ""
	}
	return s.name
}

func (s *subscription) unsubscribe(ctx context.Context) error {
	s.ending.Store(true)
	ctx, own := enclose(ctx, history.Unsubscribe)
	defer s.m.checkBound(own, time.Now())
	return s.m.call(history.Event{Op: history.Unsubscribe, Sub: s.name}, func() error { return s.sub.Load().Unsubscribe(ctx) })
}

func (s *subscription) stop() {
	s.ending.Store(true)
	s.m.expect(s.m.call(history.Event{Op: history.Stop, Sub: s.name}, func() error { return s.sub.Load().Stop(s.m.patience()) }))
}

// expect allows the errors that any call may meet, and no other.
func (m *member) expect(err error, also ...error) {
	allowed := append(also, context.DeadlineExceeded, kloop.ErrNotAssigned)
	if m.closing.Load() {
		allowed = append(allowed, kloop.ErrClosed)
	}
	if err != nil && !slices.ContainsFunc(allowed, func(e error) bool { return errors.Is(err, e) }) {
		m.surprise("unexpected error: %v", err)
	}
}

// anyPartition returns a partition, most often one that the member holds.
func (m *member) anyPartition() (history.Partition, kloop.TopicPartition) {
	all := m.w.topics.all()
	p := pick(m.dice, all...)
	if mine := slices.DeleteFunc(all, func(p history.Partition) bool { return m.owns(p) == 0 }); len(mine) > 0 && m.dice.chance(0.85) {
		p = pick(m.dice, mine...)
	}
	return p, kloop.TopicPartition{Topic: p.Topic, Partition: p.Index}
}

func (m *member) seek() {
	p, tp := m.anyPartition()
	m.w.mu.Lock()
	m.w.sought[p] = true
	m.w.mu.Unlock()
	e := history.Event{Op: history.Seek, Partition: p, Offset: max(0, m.w.topics.bounds(p).end+2-int64(m.dice.n(12)))}
	to := kloop.AtOffset(e.Offset)
	if m.dice.chance(0.3) {
		e.Offset, e.Text = -1, pick(m.dice, "start", "end", "committed", "time")
		to = map[string]kloop.Position{
			"start": kloop.AtStart(), "end": kloop.AtEnd(), "committed": kloop.AtCommitted(),
			"time": kloop.AtTime(time.Now().Add(-5 * time.Second)),
		}[e.Text]
	}
	m.expect(m.call(e, func() error { return m.c.Seek(m.patience(), tp, to) }))
}

func (m *member) commitOffsets() {
	m.w.reach("call CommitOffsets")
	p, tp := m.anyPartition()
	offset := max(0, m.w.topics.bounds(p).end-int64(m.dice.n(8)))
	_ = m.call(history.Event{Op: history.CommitOffsets, Partition: p, Offset: offset}, func() error {
		return m.c.CommitOffsets(m.patience(), map[kloop.TopicPartition]kloop.Checkpoint{tp: {Offset: offset}})
	})
}

func (m *member) pause() {
	p, tp := m.anyPartition()
	err := m.call(history.Event{Op: history.Pause, Partitions: []history.Partition{p}}, func() error { return m.c.Pause(m.patience(), tp) })
	if m.expect(err); err == nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.paused = append(m.paused, tp)
	}
}

func (m *member) resume() {
	m.mu.Lock()
	paused := m.paused
	m.paused = nil
	m.mu.Unlock()
	for _, tp := range paused {
		m.w.reach("call Resume")
		m.expect(m.call(history.Event{Op: history.Resume, Partitions: partitions(tp)}, func() error { return m.c.Resume(context.Background(), tp) }))
	}
}

func (m *member) commit() {
	if m.w.plan.Theme == transactions {
		return // they alone commit
	}
	_ = m.call(history.Event{Op: "Commit"}, func() error { return m.c.Commit(m.patience()) })
}

// tidy undoes what would keep the lag from reaching zero.
func (m *member) tidy() {
	// Its id is wanted for a member that reads; see awaitsRestart.
	if m.instance != "" && m.w.plan.Protocol == "consumer" && m.subscribing.Load() == 0 && len(m.running()) == 0 {
		m.close(newScope(outside, nil))
		return
	}
	m.resume()
	if m.w.plan.NoAutoCommit {
		m.commit()
	}
}

func (m *member) status(ctx context.Context) {
	m.w.reach("call Status")
	m.expect(m.call(history.Event{Op: "Status"}, func() error {
		status, err := m.c.Status(ctx)
		if err == nil {
			m.w.reach("state " + string(status.State))
		}
		return err
	}))
}

func (m *member) inspect() {
	m.status(m.patience())
	if m.dice.chance(0.5) {
		m.w.reach("call Committed")
		_, tp := m.anyPartition()
		_ = m.call(history.Event{Op: "Committed"}, func() error {
			_, err := m.c.Committed(m.patience(), tp)
			return err
		})
	}
}

func partitions(tps ...kloop.TopicPartition) []history.Partition {
	all := make([]history.Partition, len(tps))
	for i, tp := range tps {
		all[i] = history.Partition{Topic: tp.Topic, Index: tp.Partition}
	}
	return all
}
