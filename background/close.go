package background

import (
	"errors"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/offsets"
	"github.com/kloop/kloop/membership"
)

var errAborted = errors.New("the consumer was closed with Abort")

// closeStage is how far Close has come.
type closeStage uint8

const (
	closeNotCalled closeStage = iota
	closeRevoking             // the subscriptions are giving their partitions up
	closeLeaving              // the member is leaving its group
	closeFinished
)

// closing is the state of Close. Its times are zero until Close is called.
type closing struct {
	stage     closeStage
	mode      kafka.LeaveMode
	deadlines deadlines
	// readerCutoff is set once a caller's context has ended. Readers that have not
	// begun their OnRevoked by then are not waited for.
	readerCutoff time.Time
	leaveDueAt   time.Time
}

func (c *closing) called() bool { return c.stage != closeNotCalled }

// onLeaveOnClose starts Close, or brings its deadlines forward. It returns the
// time until which readers are waited for.
func (l *Loop) onLeaveOnClose(e events.LeaveOnClose) time.Time {
	c, timeout := &l.closing, within(l.now, l.cfg.CloseTimeout)
	if !c.called() {
		*c = closing{stage: closeRevoking, mode: e.Leave, deadlines: timeout}
	}
	if !e.Deadline.IsZero() {
		c.deadlines = c.deadlines.capped(within(l.now, e.Deadline.Sub(l.now)))
	}
	l.lookups.failSubscribes(nil, fault.ErrClosed)
	if e.Leave == kafka.LeaveAbort {
		l.lifecycle.loseAll(errAborted)
		c.stage = closeFinished
	}
	for _, sub := range l.subs.list {
		l.subscriber.end(sub, timeout)
	}
	l.commits.setDeadline(c.deadlines)
	return c.deadlines.readersBy
}

func (l *Loop) onHurry() {
	if c := &l.closing; c.called() {
		c.readerCutoff = backoff.Earlier(c.readerCutoff, l.now.Add(minReaderWait))
		c.deadlines.finishBy = backoff.Earlier(c.deadlines.finishBy, l.now.Add(minRevocation))
		l.commits.setDeadline(c.deadlines)
	}
}

// advanceClose leaves the group once every partition is released, and finishes
// once the group has been left.
func (l *Loop) advanceClose() {
	c := &l.closing
	if c.stage == closeRevoking && l.subscriber.allReleased() {
		c.stage, c.leaveDueAt, l.again = closeLeaving, l.now, true
		l.assignment.Close(c.mode)
		l.fetching.closeSessions()
		l.group.coord.AllowReplacement()
	}
	switch {
	case c.stage != closeLeaving:
	case l.assignment.Status().State == membership.StateClosed:
		if l.fetching.sessionsClosed() || l.reached(l.closeDeadline()) {
			c.stage = closeFinished
		}
	case l.reached(l.closeDeadline()):
		c.stage = closeFinished
		l.report.warn("the group was not told of the leave, and will wait for the session to end",
			errors.Join(offsets.ErrNoAnswer, l.group.coord.Err()))
	}
}

func (l *Loop) closeDeadline() time.Time {
	return l.closing.leaveDeadline(l.group.coord, l.closing.deadlines, l.closing.leaveDueAt)
}

// Finished reports whether Close has nothing more to send. The driver then closes
// the connections and calls Exit.
func (l *Loop) Finished() bool { return l.closing.stage == closeFinished }

// Exit publishes the results. Every call that still waits returns ErrClosed.
func (l *Loop) Exit() {
	l.port.Shut()
	l.port.Notifier.Close()
	for _, sub := range l.subs.list {
		l.subscriber.finish(sub)
	}
	l.port.Result.Set(nil)
}
