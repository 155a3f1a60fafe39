// Package notify calls the application's logger and hooks on goroutines of their
// own, so that neither can stall the loop or a reader.
package notify

import (
	"context"
	"log/slog"
	"time"

	"github.com/kloop/kloop/internal/kafka"
)

// flushWait is how long Close waits for the hooks, and then for the logger.
const flushWait = 250 * time.Millisecond

// Hooks mirrors the root package's type of that name.
type Hooks struct {
	Records      func(tp kafka.TopicPartition, records, bytes int)
	Commit       func(took time.Duration, err error)
	Rebalance    func(Rebalance)
	RefusedMark  func(tp kafka.TopicPartition, records int)
	Gap          func(kafka.Gap)
	Request      func(Request)
	ShareOutcome func(tp kafka.TopicPartition, outcome Outcome, records int)
}

// Rebalance mirrors the root package's type of that name.
type Rebalance struct {
	Assigned, Revoked, Lost int
	Took                    time.Duration
}

// Notifier is safe from any goroutine, and never blocks before Close.
type Notifier struct {
	handler     slog.Handler
	hooks       []Hooks
	logs, calls queue
	counts      counts
}

// New returns a notifier. It starts no goroutine.
func New(logger *slog.Logger, hooks []Hooks) *Notifier {
	n := &Notifier{handler: logger.Handler(), hooks: hooks, counts: counts{waiting: map[kafka.TopicPartition]count{}}}
	n.logs.onDrop = func(count int) { logger.Warn("kloop: the logger is too slow; lines were dropped", "count", count) }
	n.calls.onDrop = func(count int) { n.Warn("a hook is too slow; calls were dropped", slog.Int("count", count)) }
	return n
}

// Debug logs the normal course of things.
func (n *Notifier) Debug(msg string, attrs ...slog.Attr) { n.log(slog.LevelDebug, msg, attrs) }

// Warn logs what went wrong.
func (n *Notifier) Warn(msg string, attrs ...slog.Attr) { n.log(slog.LevelWarn, msg, attrs) }

func (n *Notifier) log(level slog.Level, msg string, attrs []slog.Attr) {
	record := slog.NewRecord(time.Now(), level, "kloop: "+msg, 0)
	record.AddAttrs(attrs...)
	n.logs.add(func() {
		if n.handler.Enabled(context.Background(), level) {
			_ = n.handler.Handle(context.Background(), record) // a failed logger has nobody to tell
		}
	})
}

// Err is the attribute for an error.
func Err(err error) slog.Attr { return slog.Any("error", err) }

// hook queues a call of one of the application's hooks.
func (n *Notifier) hook(call func()) { n.calls.add(func() { n.guard(call) }) }

// guard logs a hook's panic, which has no caller to go to.
func (n *Notifier) guard(call func()) {
	defer func() {
		if p := recover(); p != nil {
			n.Warn("a hook panicked", slog.Any("panic", p))
		}
	}()
	call()
}

// Records reports records that a reader took.
func (n *Notifier) Records(tp kafka.TopicPartition, records, bytes int) {
	n.count(tp, count{records: records, bytes: bytes})
}

// RefusedMark reports marks on an ended lease.
func (n *Notifier) RefusedMark(tp kafka.TopicPartition, records int) {
	n.count(tp, count{refused: records})
}

// ShareOutcome reports what became of records in a share group.
func (n *Notifier) ShareOutcome(tp kafka.TopicPartition, outcome Outcome, records int) {
	var more count
	more.outcomes[outcome] = records
	n.count(tp, more)
}

func (n *Notifier) count(tp kafka.TopicPartition, more count) {
	if len(n.hooks) == 0 || !n.counts.add(tp, more) {
		return
	}
	n.calls.addAlways(func() {
		sum := n.counts.take(tp)
		for _, h := range n.hooks {
			if h.Records != nil && sum.records > 0 {
				n.guard(func() { h.Records(tp, sum.records, sum.bytes) })
			}
			if h.RefusedMark != nil && sum.refused > 0 {
				n.guard(func() { h.RefusedMark(tp, sum.refused) })
			}
			for outcome, records := range sum.outcomes {
				if h.ShareOutcome != nil && records > 0 {
					n.guard(func() { h.ShareOutcome(tp, Outcome(outcome), records) })
				}
			}
		}
	})
}

// Commit reports a commit request.
func (n *Notifier) Commit(took time.Duration, err error) {
	for _, h := range n.hooks {
		if f := h.Commit; f != nil {
			n.hook(func() { f(took, err) })
		}
	}
}

// Rebalance reports a completed change of the assignment.
func (n *Notifier) Rebalance(r Rebalance) {
	for _, h := range n.hooks {
		if f := h.Rebalance; f != nil {
			n.hook(func() { f(r) })
		}
	}
}

// Gap reports and logs a jump of a position.
func (n *Notifier) Gap(g kafka.Gap) {
	n.Warn("the position jumps", slog.String("partition", g.String()),
		slog.Int64("from", g.From), slog.Int64("to", g.To), Err(g.Cause))
	for _, h := range n.hooks {
		if f := h.Gap; f != nil {
			n.hook(func() { f(g) })
		}
	}
}

// Close gives what is queued a short time to run. Later calls are dropped.
func (n *Notifier) Close() {
	n.calls.close(time.After(flushWait))
	n.logs.close(time.After(flushWait))
}
