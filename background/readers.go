package background

import (
	"log/slog"
	"slices"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/feed"
)

// settleTime is how long after a change a subscription that reads to the end
// waits before it believes that no more partitions will come.
const settleTime = time.Second

// watchReaders enforces the max poll interval. The loop probes each reader now
// and then, which costs a record nothing; a reader that is waiting in a read
// answers at once.
func (l *Loop) watchReaders() {
	for _, sub := range l.subs {
		if at := l.watchAt(sub); at.IsZero() || l.now.Before(at) {
			continue
		}
		if sub.probedAt.IsZero() {
			sub.probedAt = l.now
			sub.Feed.Probe()
		} else {
			l.withdraw(sub)
		}
	}
}

// watchAt is when the reader is next probed or given up on, or zero.
func (l *Loop) watchAt(sub *subscription) time.Time {
	switch {
	case sub.phase != feed.PhaseRunning || sub.withdrawn || l.assigns || l.fatal != nil:
		return time.Time{}
	case sub.probedAt.IsZero():
		return sub.probeAt
	}
	return sub.probedAt.Add(l.cfg.MaxPollInterval)
}

// withdraw gives the partitions of an absent reader to the group.
func (l *Loop) withdraw(sub *subscription) {
	l.log.Warn("the reader has been away for longer than the max poll interval; its partitions go to the group",
		slog.Any("topics", sub.Topics), slog.Duration("interval", l.cfg.MaxPollInterval))
	sub.withdrawn = true
	parts := l.partitionsOf(sub)
	for _, p := range parts {
		l.revoke(p, within(l.now, l.cfg.CloseTimeout))
	}
	l.cut(parts)
	l.subscriptionsChanged()
}

func (l *Loop) onPresent(e events.ReaderAlive) {
	sub := l.subscription(e.Feed)
	if sub == nil {
		return
	}
	sub.probedAt, sub.probeAt = time.Time{}, l.now.Add(min(l.cfg.MaxPollInterval/20, 5*time.Second))
	if sub.withdrawn {
		sub.withdrawn = false
		l.subscriptionsChanged()
	}
}

// findEnds tells each subscription that reads to the end whether it is there.
func (l *Loop) findEnds() {
	for _, sub := range l.subs {
		if sub.ToEnd && sub.phase == feed.PhaseRunning {
			sub.Feed.SetExhausted(l.exhausted(sub))
		}
	}
}

func (l *Loop) exhausted(sub *subscription) bool {
	unread := func(p *partition) bool { return p.sub == sub && !p.fetch.AtEnd() }
	if sub.withdrawn || l.reassign || slices.ContainsFunc(l.partitions(), unread) {
		return false
	}
	if l.assigns {
		return sub.owned == len(sub.From)
	}
	total := 0
	for _, name := range l.topicsOf(sub) {
		t := l.cluster.Topic(name)
		if !t.Exists() {
			return false
		}
		if l.owner(name) == sub {
			total += len(t.Leaders)
		}
	}
	return sub.owned >= total || !l.unresolved && !l.now.Before(l.changedAt.Add(settleTime)) && l.member.Settled(l.now)
}

// starved reports whether the loop waits for a reader to finish a chunk.
func (l *Loop) starved() bool {
	return l.fetcher.Starved() || slices.ContainsFunc(l.subs, func(s *subscription) bool { return s.ToEnd })
}
