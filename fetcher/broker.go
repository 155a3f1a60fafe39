package fetcher

import (
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/flow"
)

const (
	// briefWait caps a long poll while a partition is about to join it.
	briefWait = 50 * time.Millisecond
	// drainWait is the shortest long poll while a partition waits for the reader.
	drainWait = 25 * time.Millisecond
	// overdueAfter is how long after the end of its wait a fetch is overdue.
	overdueAfter = 2 * time.Second
)

// broker is the fetch state of one node. Its main connection has the fetch session,
// and long-polls the partitions that are at the end of their logs. Those that are
// behind use extra connections, or the main one if it has nothing to poll or no
// extra one is open.
type broker struct {
	node    int32
	link    *flow.Link
	session session
	main    *connection
	extras  []*connection
	// dialAt puts the next extra connection off after one has failed.
	dialAt time.Time

	partitions int
	needs      [needs]int // how many partitions have each need
	// retryAt is the first end of a partition's backoff. heldAt is the last time at
	// which records came for a partition that then had to wait.
	retryAt, heldAt time.Time
	recordsAt       time.Time // of the last reply with records
}

func newBroker(node int32) *broker {
	b := &broker{node: node, link: flow.NewLink()}
	b.main = b.newConnection(0)
	b.main.open = true
	return b
}

func (b *broker) throttled(now time.Time) bool { return now.Before(b.link.ThrottledUntil) }

// answers reports whether the main connection has neither failed nor fallen silent.
func (b *broker) answers(now time.Time) bool {
	poll := b.main.fetch
	return !b.main.failed && (poll == nil || now.Sub(poll.sent) < poll.Wait+overdueAfter)
}

// adopt makes a partition that proves to be behind wait for the long poll that is
// asking for its records, or they would be fetched twice. It reports whether it did.
func (b *broker) adopt(p *Partition) bool {
	poll := b.main.fetch
	if poll == nil || p.need != needPoll || !p.cursor.lag(p.End).IsBehind() || !b.session.covers(p) {
		return false
	}
	p.fetch = poll
	poll.named = append(poll.named, entry{partition: p})
	return true
}

func (b *broker) setNeed(now time.Time, p *Partition, need need) {
	b.needs[p.need]--
	b.needs[need]++
	p.need = need
	b.session.note(p)
	if need == needRetry {
		first := backoff.Alarm{Now: now}
		first.Add(b.retryAt)
		first.Add(p.Failing.retry.At())
		b.retryAt = first.At
	}
	if need != needPoll && p.window.FilledAt().After(b.heldAt) {
		b.heldAt = p.window.FilledAt()
	}
}

func (b *broker) leave(p *Partition) {
	b.partitions--
	b.needs[p.need]--
	p.need = needNothing
	b.session.note(p)
}

func (b *broker) openExtras() (n int) {
	for _, c := range b.extras {
		if c.open {
			n++
		}
	}
	return n
}

// mainCatchesUp reports whether the main connection serves partitions that are behind.
func (b *broker) mainCatchesUp() bool { return b.needs[needPoll] == 0 || b.openExtras() == 0 }

// freeExtra returns the first extra connection that can take a fetch, or nil.
func (b *broker) freeExtra(now time.Time) *connection {
	if i := slices.IndexFunc(b.extras, func(c *connection) bool { return c.free(now) }); i >= 0 {
		return b.extras[i]
	}
	return nil
}

// freeForGrant returns the connection on which a grant would go out now, or nil.
func (b *broker) freeForGrant(now time.Time) *connection {
	switch {
	case b.throttled(now):
		return nil
	case b.mainCatchesUp() && b.main.free(now):
		return b.main
	}
	return b.freeExtra(now)
}

// pollWait is how long the main connection's fetch may wait. A partition that it
// leaves out cannot join until it returns.
func (b *broker) pollWait(now time.Time, maxWait time.Duration) time.Duration {
	wait := maxWait
	if b.needs[needPosition] > 0 || b.session.hasPending() {
		wait = min(wait, briefWait)
	}
	if b.retryAt.After(now) {
		wait = min(wait, max(b.retryAt.Sub(now), briefWait))
	}
	// Partitions that have been held for some time should last as long again. A pause
	// just after records came is back-pressure, and is likely to end soon too.
	if b.openExtras() == 0 && b.needs[needReader]+b.needs[needResume]+b.needs[needCatchUp] > 0 {
		wait = min(wait, max(now.Sub(b.heldAt), drainWait))
	}
	return wait
}

// leftOut returns the partitions that should be polled but missed the main
// connection's fetch, if that will not return soon.
func (b *broker) leftOut(now time.Time) []*Partition {
	poll := b.main.fetch
	if poll == nil || poll.sent.Add(poll.Wait).Sub(now) <= briefWait {
		return nil
	}
	return slices.DeleteFunc(b.session.toPoll(), b.session.covers)
}
