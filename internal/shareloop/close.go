package shareloop

import (
	"errors"
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/share"
)

const (
	// minClose is the least time that a close gets, whatever its deadline.
	minClose = time.Second
	// A fifth of the time is kept back from the handlers, within these bounds, for
	// the last acknowledgements and the leave.
	minReserve = 750 * time.Millisecond
	maxReserve = 5 * time.Second
	// The leave has at least minLeave. Its failure only delays the group, so it is
	// waited for no longer than maxLeave.
	minLeave = 250 * time.Millisecond
	maxLeave = 5 * time.Second
)

var errStillRunning = errors.New("the handler had not returned by the deadline of Close")

// stage is a step of the close sequence.
type stage uint8

const (
	awaitingReader stage = iota
	endingSessions
	leaving
	closed
)

type closing struct {
	stage stage
	// graceEnd ends the wait for polled records, and readerBy that for handlers.
	graceEnd, readerBy, finishBy time.Time
	failed                       failures
}

func (l *loop) beginClose(now time.Time, e Close) {
	if l.closing == nil {
		l.closing = &closing{failed: l.unreported()}
		l.closing.shorten(now, l.cfg.CloseTimeout)
	}
	c := l.closing
	c.graceEnd = backoff.Earlier(c.graceEnd, now.Add(e.Grace))
	if !e.Deadline.IsZero() {
		c.shorten(now, e.Deadline.Sub(now))
	}
	l.group.coord.SetDeadline(now, c.finishBy.Add(-minLeave), c.finishBy)
}

// unreported returns the failures from before Close that it has to report. Run
// goes on after a failure, so there they count only if the partition is still failing.
func (l *loop) unreported() failures {
	partitions := l.sessions.Status()
	return slices.DeleteFunc(slices.Clone(l.flushes.failed), func(f share.Result) bool {
		failing := func(p share.PartitionStatus) bool { return p.TopicPartition == f.TopicPartition && p.Err != nil }
		return l.report.Ran && !slices.ContainsFunc(partitions, failing)
	})
}

func (c *closing) shorten(now time.Time, span time.Duration) {
	span = max(span, minClose)
	reserve := min(max(span/5, minReserve), maxReserve)
	c.readerBy = backoff.Earlier(c.readerBy, now.Add(span-reserve))
	c.finishBy = backoff.Earlier(c.finishBy, now.Add(span))
}

// advanceClose moves on to each stage whose turn has come.
func (l *loop) advanceClose(now time.Time) {
	c := l.closing
	if c == nil {
		return
	}
	l.group.refuseCalls()
	if c.stage == awaitingReader && (!l.readerBusy(now) || !now.Before(c.readerBy)) {
		running := l.reader.Abandon()
		l.collect(now) // a handler may have returned just now
		for _, span := range running {
			c.failed.add(span.Failed(share.Unfinished, errStillRunning))
		}
		l.sessions.Close(now)
		c.stage = endingSessions
	}
	if c.stage == endingSessions && !now.Before(c.finishBy.Add(-minLeave)) {
		l.sessions.Abandon()
		l.applyOutput()
	}
	if c.stage == endingSessions && l.sessions.Closed() {
		c.finishBy = backoff.Earlier(c.finishBy, now.Add(maxLeave))
		l.group.leave(now, c.finishBy)
		c.stage = leaving
	}
	if c.stage == leaving && !l.group.member.Active() {
		c.stage = closed
	}
	if c.stage == leaving && !now.Before(c.finishBy) {
		l.log.warn("the group was not told of the leave, and will wait for the session to end",
			errors.Join(errNoAnswer, l.group.coord.Err()))
		c.stage = closed
	}
}

// readerBusy reports whether the application may yet finish a record.
func (l *loop) readerBusy(now time.Time) bool {
	return l.report.Running > 0 || l.report.Polled && now.Before(l.closing.graceEnd) && l.sessions.HoldsUnfinished()
}

func (c *closing) wake(alarm *backoff.Alarm) {
	alarm.Add(c.graceEnd)
	alarm.Add(c.readerBy)
	alarm.Add(c.finishBy.Add(-minLeave))
	alarm.Add(c.finishBy)
}
