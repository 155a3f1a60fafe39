package sim

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/history"
)

// subscription is one subscription and the goroutine that reads it.
type subscription struct {
	m               *member
	name, selection string
	manual, toEnd   bool
	ranges          bool
	dice            *dice
	sub             atomic.Pointer[kloop.Subscription]
	// ending is set before Stop or Unsubscribe.
	ending atomic.Bool
	// ended is set once Unsubscribe has done its work.
	ended  atomic.Bool
	began  time.Time                          // when Subscribe returned
	cancel atomic.Pointer[context.CancelFunc] // of the latest read
	// polled is the batch that the reader holds between reads.
	polled []delivery
}

func (s *subscription) isPattern() bool { return strings.HasPrefix(s.selection, "[") }

var errBreak = errors.New("break")

// readUntilEnd reads in one way after another, until the stream ends.
func (s *subscription) readUntilEnd() {
	m, d := s.m, s.dice
	kind := ""
	for ended := false; !ended; {
		if kind == "" || d.chance(0.3) {
			kind = pick(d, "Records", "Records", "Batches", "Poll", "Poll", "Run by partition", "Run by key", "Run unordered")
			if m.w.plan.Theme == transactions && strings.HasPrefix(kind, "Run") {
				kind = "Run by partition"
			}
			if m.w.plan.RunOptions && d.chance(0.6) {
				kind = pick(d, "RunBatches", "Run by partition", "Run by key", "Run unordered")
				if m.w.plan.Theme == transactions {
					kind = pick(d, "RunBatches", "Run by partition")
				}
			}
		}
		err := s.read(kind)
		ended = err == nil && kind != "Poll" || errors.Is(err, kloop.ErrStopped) || errors.Is(err, kloop.ErrClosed)
		if ended && !m.closing.Load() && !s.ending.Swap(true) {
			if m.w.reach("reader left at the end"); !s.toEnd {
				m.surprise("%s ended with %v, though nothing had stopped it", kind, err)
			}
		}
		back := m.away()
		if err != nil && !ended {
			s.leftBy(err)
			time.Sleep(time.Millisecond + d.upTo(300*time.Millisecond))
		}
		if ended && !m.closing.Load() {
			time.Sleep(d.upTo(stallLimit - 100*time.Millisecond))
		}
		s.dawdle(newScope(between, s))
		if ended {
			for errors.Is(s.unsubscribe(context.Background()), errPanicked) {
			}
			if !m.closing.Load() {
				s.noteEnd()
			}
		}
		back()
	}
	if m.closing.Load() {
		m.close(newScope(between, s))
	}
}

func (s *subscription) leftBy(err error) {
	switch w := s.m.w; {
	case errors.Is(err, errBreak):
		w.reach("reader left by break")
	case errors.Is(err, errPanicked):
		w.reach("reader left by panic")
	case errors.Is(err, errPlanned):
		w.reach("reader left by error")
	case errors.Is(err, context.Canceled):
		w.reach("reader left by cancellation")
	default:
		s.m.surprise("the reader was given an error that needs no decision: %v", err)
		time.Sleep(2 * time.Second)
	}
}

func (s *subscription) cancelRead() {
	if cancel := s.cancel.Load(); cancel != nil {
		s.m.record(history.Event{Kind: history.Cancelled, Sub: s.name})
		(*cancel)()
	}
}

func (s *subscription) read(kind string) error {
	s.m.w.reach("reader " + kind)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	s.cancel.Store(&cancel)
	op := history.Read
	if kind == "Poll" {
		op = history.Poll
	}
	ctx, own := enclose(ctx, op)
	s.letGo(kind == "Poll", s.polled...)
	s.polled = nil
	err := s.m.call(history.Event{Op: op, Sub: s.name, Text: kind}, func() error {
		switch kind {
		case "Records":
			return s.records(ctx, own)
		case "Batches":
			return s.batches(ctx, own)
		case "Poll":
			return s.poll(ctx)
		default:
			return s.run(ctx, own, kind)
		}
	})
	if own.closed.Load() {
		s.m.closed() // the read has seen it through
	}
	if s.m.w.plan.Theme == transactions && len(s.polled) > 0 {
		s.transactPolled(s.polled)
		s.polled = nil
	}
	return err
}

func (s *subscription) poll(ctx context.Context) error {
	recs, err := s.sub.Load().Poll(ctx)
	if (len(recs) == 0) == (err == nil) {
		s.m.surprise("Poll returned %d records and %v", len(recs), err)
	}
	s.polled = s.deliver(history.Event{Polled: true, G: goroutine()}, false, recs...)
	if s.manual && s.m.w.plan.Theme != transactions {
		s.letGo(true, s.polled...)
		s.polled = nil
	}
	return err
}

func (s *subscription) records(ctx context.Context, own *enclosure) (last error) {
	for rec, err := range s.sub.Load().Records(ctx) {
		if last = s.body(own, err, rec); last != nil && !s.goesOn(last) {
			return last
		}
	}
	return cancellation(last)
}

func (s *subscription) batches(ctx context.Context, own *enclosure) (last error) {
	for recs, err := range s.sub.Load().Batches(ctx, 1+s.dice.n(8), s.dice.upTo(800*time.Millisecond)) {
		if last = s.body(own, err, recs...); last != nil && !s.goesOn(last) {
			return last
		}
	}
	return cancellation(last)
}

// goesOn reports whether a loop continues past an error. After a cancellation it
// may, since the loop must end by itself.
func (s *subscription) goesOn(err error) bool {
	return (errors.Is(err, errPlanned) || errors.Is(err, context.Canceled)) && s.dice.chance(0.5)
}

func cancellation(err error) error {
	if errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}

func (s *subscription) body(own *enclosure, err error, recs ...kloop.Record) error {
	if err != nil {
		return err
	}
	return s.handle(scope{inBody, s, own}, errBreak, s.deliver(history.Event{}, false, recs...))
}

func (s *subscription) run(ctx context.Context, own *enclosure, kind string) error {
	if s.m.w.plan.RunOptions {
		return s.runJob(ctx, own, kind)
	}
	d := s.dice
	order, promised := orderOf(kind)
	like := history.Event{Order: promised}
	opts := []kloop.RunOption{kloop.WithWorkers(1 + d.n(4)), kloop.WithOrder(order), kloop.WithMaxInFlight(1 + d.n(8))}
	if d.chance(0.3) {
		opts = append(opts, kloop.WithRetry(3, 20*time.Millisecond, time.Second))
	}
	return s.sub.Load().Run(ctx, func(_ context.Context, rec kloop.Record) error {
		return s.handle(scope{inHandler, s, own}, errPlanned, s.deliver(like, true, rec))
	}, opts...)
}

func orderOf(kind string) (kloop.Order, history.Order) {
	switch kind {
	case "Run by key":
		return kloop.OrderByKey, history.ByKey
	case "Run unordered":
		return kloop.Unordered, history.Unordered
	default:
		return kloop.OrderByPartition, history.ByPartition
	}
}

// handle is a loop body or handler. It may return failure, or panic.
func (s *subscription) handle(in scope, failure error, held []delivery) error {
	defer s.m.away()()
	if s.m.w.plan.Theme == transactions {
		// After an abort the reader may go on, or fail.
		if s.transact(context.Background(), in, held) != nil && s.fails(0.5) {
			return failure
		}
		return nil
	}
	s.dawdle(in)
	if !s.manual && s.dice.chance(0.05) {
		s.m.mark(pick(s.dice, held...), pick(s.dice, "Mark", "Commit"))
	}
	if !s.fails(0.05) {
		s.letGo(true, held...)
		return nil
	}
	s.letGo(false, held...)
	if s.dice.chance(0.2) {
		panic(errPanicked)
	}
	return failure
}

func (s *subscription) fails(chance float64) bool {
	return s.m.w.plan.Failures && !s.m.w.calm.Load() && s.dice.chance(chance)
}

// dawdle is the application's own work: it takes time, and may make a call.
func (s *subscription) dawdle(in scope) {
	w, d := s.m.w, s.dice
	if w.calm.Load() {
		return
	}
	whim := w.plan.Whim
	if in.site == inCallback || in.site == between {
		whim *= 2
	}
	if d.chance(whim) {
		s.m.act(in)
	}
	if w.plan.LongStalls && !s.isPattern() && slices.ContainsFunc(s.m.running(), (*subscription).isPattern) && d.chance(0.05) {
		w.reach("state stalled beside a pattern")
		time.Sleep(maxPoll + 2*heartbeat)
	}
	w.takeTime(d)
}

// takeTime lets a piece of work last.
func (w *world) takeTime(d *dice) {
	switch {
	case w.plan.Backlog && d.chance(0.8): // only a reader that waits for the link gets more connections
	case w.plan.Stalls && d.chance(0.015):
		time.Sleep(stallLimit + d.upTo(2*maxPoll))
	case d.chance(0.4):
		time.Sleep(d.upTo(400 * time.Millisecond))
	}
}

// readAgain is a second reader, inside the first.
func (s *subscription) readAgain() {
	s.m.w.reach("call second reader")
	if _, err := s.sub.Load().Poll(context.Background()); !errors.Is(err, kloop.ErrBusy) {
		s.m.surprise("a second reader got %v", err)
	}
}
