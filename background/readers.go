package background

import (
	"log/slog"
	"slices"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/feed"
)

// readerWatch enforces the max poll interval, and tells readers when they have
// reached the end. It probes each reader now and then, which costs a record
// nothing. A reader that is waiting in a read answers at once.
type readerWatch struct {
	*state
	report    *reporter
	lifecycle *lifecycle
}

// readerState is what is known of one subscription's reader.
type readerState struct {
	probeAt time.Time
	// probedAt is the time of the probe that has no answer yet, or zero.
	probedAt time.Time
	// stalled is set from the end of the max poll interval until the reader is back.
	stalled bool
}

func (w *readerWatch) tick() {
	for _, sub := range w.subs.list {
		switch {
		case !w.reached(w.nextCheck(sub)):
		case sub.reader.probedAt.IsZero():
			sub.reader.probedAt = w.now
			sub.Feed.Probe()
		default:
			w.suspendStalled(sub)
		}
	}
}

// nextCheck is when the reader is next probed or given up on, or zero.
func (w *readerWatch) nextCheck(sub *subscription) time.Time {
	switch {
	case sub.phase != feed.PhaseRunning || sub.reader.stalled || !w.assignment.rules().inGroup || w.fatal != nil:
		return time.Time{}
	case sub.reader.probedAt.IsZero():
		return sub.reader.probeAt
	}
	return sub.reader.probedAt.Add(w.cfg.MaxPollInterval)
}

// suspendStalled gives the partitions of an absent reader to the group.
func (w *readerWatch) suspendStalled(sub *subscription) {
	w.report.log.Warn("the reader has been away for longer than the max poll interval; its partitions go to the group",
		slog.Any("topics", sub.Topics), slog.Duration("interval", w.cfg.MaxPollInterval))
	sub.reader.stalled = true
	parts := w.parts.of(sub)
	for _, p := range parts {
		w.lifecycle.revoke(p, within(w.now, w.cfg.CloseTimeout))
	}
	w.lifecycle.forceRelease(parts)
	w.subscriptionsChanged()
}

func (w *readerWatch) onReaderAlive(e events.ReaderAlive) {
	sub := w.subs.ofFeed(e.Feed)
	if sub == nil {
		return
	}
	if sub.reader.stalled {
		w.subscriptionsChanged()
	}
	sub.reader = readerState{probeAt: w.now.Add(min(w.cfg.MaxPollInterval/20, 5*time.Second))}
}

// findEnds tells each subscription that reads to the end whether it is there.
func (w *readerWatch) findEnds() {
	for _, sub := range w.subs.list {
		if sub.ToEnd && sub.phase == feed.PhaseRunning {
			sub.Feed.SetExhausted(w.isAtEnd(sub))
		}
	}
}

func (w *readerWatch) isAtEnd(sub *subscription) bool {
	unread := func(p *partition) bool { return p.sub == sub && !p.fetch.AtEnd() }
	return !sub.reader.stalled && !w.reassign && !slices.ContainsFunc(w.parts.all(), unread) && w.assignment.isComplete(sub)
}

func (w *readerWatch) wake(alarm *backoff.Alarm) {
	for _, sub := range w.subs.list {
		alarm.Add(w.nextCheck(sub))
		if sub.ToEnd && sub.phase == feed.PhaseRunning {
			alarm.Add(w.changedAt.Add(settleTime))
		}
	}
}
