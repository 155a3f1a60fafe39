package background

import (
	"time"

	"github.com/kloop/kloop/internal/feed"
)

const (
	// brief is the least time that a revocation gets, whatever its deadline. It is
	// shared out between the reader, the commit and the leave.
	brief        = briefReaders + briefCommit + briefLeave
	briefReaders = 250 * time.Millisecond
	briefCommit  = 500 * time.Millisecond
	briefLeave   = 250 * time.Millisecond
	// maxReserve is the most that is kept back from readers for the commit and the leave.
	maxReserve = 5 * time.Second
	// maxLeave bounds the wait for a leave, whose failure only delays the group.
	maxLeave = 5 * time.Second
)

// limits are a revocation's deadlines.
type limits struct {
	// readersBy ends the wait for the reader and its callback.
	readersBy time.Time
	finishBy  time.Time
}

// within keeps a fifth of span back from the readers.
func within(now time.Time, span time.Duration) limits {
	span = max(span, brief)
	reserve := min(max(span/5, briefCommit+briefLeave), maxReserve)
	return limits{readersBy: now.Add(span - reserve), finishBy: now.Add(span)}
}

func (a *limits) shorten(b limits) {
	*a = limits{earlier(a.readersBy, b.readersBy), earlier(a.finishBy, b.finishBy)}
}

// earlier takes a zero time for never.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func later(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// effective applies the deadline of Close's context.
func (l *Loop) effective(by limits) limits {
	if l.closing != nil {
		by.shorten(l.closing.limits)
	}
	return by
}

// cutTime is when the loop stops waiting for a subscription's reader. Close's
// context shortens that wait, but not the wait for a callback that is due on the
// caller of Close, as it is when there is no reader.
func (l *Loop) cutTime(sub *subscription, by limits) time.Time {
	if l.closing == nil || !sub.Feed.HasReader() {
		return by.readersBy
	}
	at := l.effective(by).readersBy
	if patience := l.closing.patience; !patience.IsZero() && !l.isRunning(sub, feed.OnRevoked) {
		at = earlier(at, patience)
	}
	return at
}

// commitDeadline is when a partition is released even if its commit has not gone through.
func (l *Loop) commitDeadline(p *partition) time.Time {
	return later(l.effective(p.limits).finishBy.Add(-briefLeave), p.endedAt.Add(briefCommit))
}

// leaveDeadline ends the wait for a leave that became due at since. A join in
// flight is waited for as long as can be, because the leave must follow it.
func (l *Loop) leaveDeadline(by limits, since time.Time) time.Time {
	at := l.effective(by).finishBy
	if !l.coord.joining() {
		at = earlier(at, later(since, l.coord.joinedAt).Add(maxLeave))
	}
	return later(at, since.Add(briefLeave))
}
