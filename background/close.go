package background

import (
	"errors"
	"slices"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/offsets"
	"github.com/kloop/kloop/membership"
)

// closing is the close sequence: end every subscription, leave, exit.
type closing struct {
	mode   kafka.LeaveMode
	limits limits
	// patience is set once a caller's context has ended. Readers that have not
	// begun their OnRevoked by then are cut off.
	patience time.Time
	leftAt   time.Time // when the leave became due
	finished bool
}

func (l *Loop) onLeaveOnClose(e events.LeaveOnClose) {
	timeout := within(l.now, l.cfg.CloseTimeout)
	if l.closing == nil {
		l.closing = &closing{mode: e.Leave, limits: timeout}
	}
	c := l.closing
	if !e.Deadline.IsZero() {
		c.limits.shorten(within(l.now, e.Deadline.Sub(l.now)))
	}
	for _, q := range slices.Clone(l.queries) {
		if q.feed != nil {
			l.answer(q, fault.ErrClosed)
		}
	}
	for _, sub := range l.subs {
		l.end(sub, timeout)
	}
	l.coord.press(l.now, c.limits)
	e.Send(c.limits.readersBy, nil)
}

func (l *Loop) onHurry() {
	if c := l.closing; c != nil {
		c.patience = earlier(c.patience, l.now.Add(briefReaders))
		c.limits.finishBy = earlier(c.limits.finishBy, l.now.Add(brief))
		l.coord.press(l.now, c.limits)
		l.commits.Hurry()
	}
}

func (l *Loop) advanceClose() {
	c := l.closing
	if c == nil || slices.ContainsFunc(l.subs, func(sub *subscription) bool { return !l.released(sub) }) {
		return
	}
	if c.leftAt.IsZero() {
		c.leftAt, l.again = l.now, true
		if l.member != nil {
			l.member.Close(c.mode)
			l.coord.stuck.spare = true
		}
	}
	switch {
	case l.member == nil || l.member.Status().State == membership.StateClosed:
		c.finished = true
	case !l.now.Before(l.leaveDeadline(c.limits, c.leftAt)):
		c.finished = true
		l.warn("leave", "the group was not told of the leave, and will wait for the session to end",
			errors.Join(offsets.ErrNoAnswer, l.coord.err))
	}
}

func (l *Loop) wakeClose(alarm *backoff.Alarm) {
	if c := l.closing; c != nil && !c.leftAt.IsZero() {
		alarm.Add(l.leaveDeadline(c.limits, c.leftAt))
	}
}

// Finished reports whether the close sequence is over. The driver then closes
// the connections and calls Exit.
func (l *Loop) Finished() bool { return l.closing != nil && l.closing.finished }

// Exit publishes the results. Every call that still waits returns ErrClosed.
func (l *Loop) Exit() {
	l.port.Shut()
	l.log.Close()
	for len(l.subs) > 0 {
		l.finish(l.subs[0])
	}
	l.port.Result.Set(nil)
}
