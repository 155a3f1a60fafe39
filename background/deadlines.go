package background

import (
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/coordinator"
	"github.com/kloop/kloop/internal/feed"
)

const (
	// minRevocation is the least time that a revocation gets, whatever its deadline.
	// The reader, the commit and the leave each get a part of it.
	minRevocation = minReaderWait + minCommitWait + minLeaveWait
	minReaderWait = 250 * time.Millisecond
	minCommitWait = 500 * time.Millisecond
	minLeaveWait  = 250 * time.Millisecond
	// maxReserve is the most that is kept back from readers for the commit and the leave.
	maxReserve = 5 * time.Second
	// maxLeaveWait bounds the wait for a leave, whose failure only delays the group.
	maxLeaveWait = 5 * time.Second
	// requestTimeout is how long a call that needs a broker is retried.
	requestTimeout = time.Minute
)

// deadlines bound a revocation. A zero time stands for never.
type deadlines struct {
	// readersBy ends the wait for the reader and its callback.
	readersBy time.Time
	finishBy  time.Time
}

// within returns the deadlines for a span of time. About a fifth of it is kept
// for the commit and the leave.
func within(now time.Time, span time.Duration) deadlines {
	span = max(span, minRevocation)
	reserve := min(max(span/5, minCommitWait+minLeaveWait), maxReserve)
	return deadlines{readersBy: now.Add(span - reserve), finishBy: now.Add(span)}
}

// capped returns the earlier of each pair of times.
func (d deadlines) capped(limit deadlines) deadlines {
	return deadlines{backoff.Earlier(d.readersBy, limit.readersBy), backoff.Earlier(d.finishBy, limit.finishBy)}
}

// readerDeadline is when the loop stops waiting for a subscription's reader. Close's
// context shortens that wait. It does not shorten the wait for a callback that runs
// on the caller of Close, as callbacks do when there is no reader.
func (c *closing) readerDeadline(sub *subscription, by deadlines) time.Time {
	if !sub.Feed.HasReader() {
		return by.readersBy
	}
	at := by.capped(c.deadlines).readersBy
	if !c.readerCutoff.IsZero() && !sub.isRunning(feed.OnRevoked) {
		at = backoff.Earlier(at, c.readerCutoff)
	}
	return at
}

// txnDeadline ends the wait for a partition's open transaction.
func (c *closing) txnDeadline(r *revocation) time.Time {
	return backoff.Earlier(r.capped(c.deadlines).readersBy, c.readerCutoff)
}

// commitDeadline is when a partition is released even if its commit has not gone through.
func (c *closing) commitDeadline(r *revocation) time.Time {
	return backoff.Later(r.capped(c.deadlines).finishBy.Add(-minLeaveWait), r.leaseEndedAt.Add(minCommitWait))
}

// leaveDeadline ends the wait for a leave that became due at since. A join in
// flight is waited for as long as possible, because the leave must follow it.
func (c *closing) leaveDeadline(coord *coordinator.Client, by deadlines, since time.Time) time.Time {
	at := by.capped(c.deadlines).finishBy
	if !coord.Joining() {
		at = backoff.Earlier(at, backoff.Later(since, coord.JoinedAt()).Add(maxLeaveWait))
	}
	return backoff.Later(at, since.Add(minLeaveWait))
}
