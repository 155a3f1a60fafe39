package background

import (
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/await"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/feed"
)

// markCheckInterval is how often marks are looked at while they alone keep a
// subscription from having caught up. A mark wakes nobody.
const markCheckInterval = 25 * time.Millisecond

// catchUp closes a subscription's CaughtUp channel once each of its partitions is
// done up to the first end that was seen. Until the application asks, it sets no
// timer, and makes requests only for AssignTopic.
type catchUp struct {
	*state
	wakeAt time.Time
}

// backlog is what keeps a subscription from having caught up. The greater comes first.
type backlog uint8

const (
	backlogNone    backlog = iota
	backlogMarks           // all is fetched, but not all is done
	backlogFetches         // a partition has not been fetched to its first end
)

func (c *catchUp) onWatch(e events.WatchCatchUp) {
	if sub := c.subs.ofFeed(e.Feed); sub != nil {
		sub.catchUpWatched = true
		c.tick()
	}
}

func (c *catchUp) tick() {
	c.wakeAt = time.Time{}
	// AssignTopic is made for this, so its ends are those at the call.
	wanted := func(sub *subscription) bool { return sub.mayCatchUp() && (sub.catchUpWatched || sub.WholeTopic != nil) }
	if !c.subs.has(wanted) {
		return
	}
	for _, p := range c.parts.all() {
		if wanted(p.sub) {
			p.fetch.FindFirstEnd()
		}
	}
	c.check(wanted)
}

// checkBeforeEnd gives the answer to those who will ask after a subscription has ended.
// It leaves out those for which the group would have to be asked whether it has settled.
func (c *catchUp) checkBeforeEnd() {
	inGroup := c.assignment.rules().inGroup
	c.check(func(sub *subscription) bool { return sub.mayCatchUp() && (!inGroup || sub.catchUpWatched || sub.ToEnd) })
}

func (c *catchUp) check(wanted func(*subscription) bool) {
	backlogs := map[*subscription]backlog{}
	for _, p := range c.parts.all() {
		if wanted(p.sub) && backlogs[p.sub] != backlogFetches {
			backlogs[p.sub] = max(backlogs[p.sub], backlogOf(p))
		}
	}
	for _, sub := range c.subs.list {
		switch {
		case !wanted(sub) || backlogs[sub] == backlogFetches || sub.reader.stalled || c.reassign:
		case backlogs[sub] == backlogMarks:
			c.wakeFor(sub, c.now.Add(markCheckInterval))
		case c.assignment.isComplete(sub):
			close(sub.CaughtUp)
		default:
			c.wakeFor(sub, c.changedAt.Add(settleTime))
		}
	}
}

func backlogOf(p *partition) backlog {
	end, fetched := p.fetch.FirstEnd()
	if !fetched {
		return backlogFetches
	}
	if progress := p.lease.Snapshot(end); progress.Next < end || progress.Unfinished > 0 {
		return backlogMarks
	}
	return backlogNone
}

func (c *catchUp) wakeFor(sub *subscription, at time.Time) {
	if sub.catchUpWatched && at.After(c.now) {
		c.wakeAt = backoff.Earlier(c.wakeAt, at)
	}
}

func (c *catchUp) wake(alarm *backoff.Alarm) { alarm.Add(c.wakeAt) }

func (s *subscription) mayCatchUp() bool {
	return s.phase < feed.PhaseEnding && !await.IsClosed(s.CaughtUp)
}
