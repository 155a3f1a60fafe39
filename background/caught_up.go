package background

import (
	"slices"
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
// done up to the first end that was seen. Until the application asks, it makes no
// request and sets no timer.
type catchUp struct{ *state }

func (c catchUp) onWatch(e events.WatchCatchUp) {
	if sub := c.subs.ofFeed(e.Feed); sub != nil {
		sub.catchUpWatched = true
		c.check(sub)
	}
}

func (c catchUp) tick() {
	for _, sub := range c.subs.list {
		// AssignTopic is made for this, so its ends are those at the call.
		if !c.isPending(sub) || !sub.catchUpWatched && sub.WholeTopic == nil {
			continue
		}
		for _, p := range c.parts.all() {
			if p.sub == sub {
				p.fetch.FindFirstEnd()
			}
		}
		c.check(sub)
	}
}

// checkAll gives the answer to those who will ask after a subscription has ended.
func (c catchUp) checkAll() {
	for _, sub := range c.subs.list {
		c.check(sub)
	}
}

func (c catchUp) check(sub *subscription) {
	unfinished := func(p *partition) bool {
		end, _ := p.fetch.FirstEnd()
		progress := p.lease.Snapshot(end)
		return progress.Next < end || progress.Unfinished > 0
	}
	if c.isPending(sub) && c.isFetched(sub) && !slices.ContainsFunc(c.parts.of(sub), unfinished) {
		close(sub.CaughtUp)
	}
}

func (catchUp) isPending(sub *subscription) bool {
	return sub.phase < feed.PhaseEnding && !await.IsClosed(sub.CaughtUp)
}

// isFetched reports whether a subscription has all its partitions, and has fetched
// each up to its first end.
func (c catchUp) isFetched(sub *subscription) bool {
	behind := func(p *partition) bool {
		_, fetched := p.fetch.FirstEnd()
		return p.sub == sub && !fetched
	}
	return !sub.reader.stalled && !c.reassign && !slices.ContainsFunc(c.parts.all(), behind) && c.assignment.isComplete(sub)
}

func (c catchUp) wake(alarm *backoff.Alarm) {
	for _, sub := range c.subs.list {
		if !sub.catchUpWatched || !c.isPending(sub) {
			continue
		}
		alarm.Add(c.changedAt.Add(settleTime))
		if c.isFetched(sub) {
			alarm.Add(c.now.Add(markCheckInterval))
		}
	}
}
