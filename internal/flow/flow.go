// Package flow decides how much to fetch, and for which partition first. It is a
// state machine with no goroutine, lock, clock or socket; testdata has its scripts.
//
// A partition at the end of its log is polled: it waits in its broker's long poll,
// for which a part of the budget is always kept. A partition that is behind
// catches up: it queues for a [Grant], whose size follows how fast the partition
// is read and how long a fetch takes.
package flow

import (
	"cmp"
	"math"
	"slices"
)

const (
	// startBytes is what a partition asks for until something is known of it.
	startBytes = 1 << 20
	// maxPollBytes is the most that a long poll asks for in all.
	maxPollBytes = 8 << 20
	// maxFetchBytes keeps a fetch under a broker's default fetch.max.bytes.
	maxFetchBytes = 50 << 20
)

// Config is fixed for the life of a controller.
type Config struct {
	// Budget bounds the bytes that are buffered or on their way.
	Budget int
	// PartitionBytes and FetchBytes are the user's caps on one fetch. Zero is none.
	PartitionBytes, FetchBytes int
}

func (c Config) partitionCap() int { return cmp.Or(c.PartitionBytes, math.MaxInt32) }

func (c Config) fetchCap() int { return cmp.Or(c.FetchBytes, maxFetchBytes) }

// Controller shares one consumer's budget among its partitions.
type Controller struct {
	cfg    Config
	quotas []*Quota
	links  []*Link // those with partitions
	used   int
	// serial numbers chunks and places in queues. None is used twice.
	serial uint64
}

// New returns a controller with no quota.
func New(cfg Config) *Controller { return &Controller{cfg: cfg} }

// Used is the memory that buffered chunks hold.
func (c *Controller) Used() int { return c.used }

// AddQuota makes room for one more subscription.
func (c *Controller) AddQuota() *Quota {
	q := &Quota{controller: c}
	c.quotas = append(c.quotas, q)
	return q
}

// RemoveQuota gives a quota's part of the budget to the others.
func (c *Controller) RemoveQuota(q *Quota) {
	c.quotas = slices.DeleteFunc(c.quotas, func(other *Quota) bool { return other == q })
}

// Review notes which quotas are exhausted. If it reports a change, every window
// must be opened again.
func (c *Controller) Review() (changed bool) {
	for _, q := range c.quotas {
		exhausted := q.used > c.quotaBytes()-c.quotaBytes()/64
		changed = changed || exhausted != q.exhausted
		q.exhausted = exhausted
	}
	return changed
}

// FetchBytes is the limit on a whole fetch that has a grant, or polls, or both.
func (c *Controller) FetchBytes(l *Link, g *Grant, polls bool) int {
	size := c.pollBytes(l)
	switch {
	case g == nil:
	case polls:
		size += g.Bytes
	default:
		// The parts bound the reply. A tight total would only cut the last one short.
		size += 2 * g.Bytes
	}
	return max(min(size, c.cfg.fetchCap(), c.cfg.Budget), 1)
}

// pollBytes is the size of a long poll. The polls of all brokers together take an
// eighth of a quota, and less when one is nearly exhausted. If each quota has one
// partition, whose own limit then protects it, their eighths add up.
func (c *Controller) pollBytes(l *Link) int {
	total, single := c.quotaBytes()/8, 0
	for _, q := range c.quotas {
		if !q.exhausted {
			free := c.quotaBytes() - q.used - q.reserved
			total = min(total, max(free/2, c.quotaBytes()/64))
		}
		if q.open <= 1 {
			single++
		}
	}
	if single == len(c.quotas) {
		total *= single
	}
	return min(total/max(len(c.links), 1), maxPollBytes, l.fetchBytes())
}

// quotaBytes is each quota's part of the budget.
func (c *Controller) quotaBytes() int { return c.cfg.Budget / max(len(c.quotas), 1) }

func (c *Controller) nextSerial() uint64 {
	c.serial++
	return c.serial
}

// Quota is one subscription's equal part of the budget, so that a subscription
// that is not being read starves no other.
type Quota struct {
	controller *Controller
	used       int // by chunks
	reserved   int // by grants whose replies have not come
	exhausted  bool
	// readsQuickly is set if the last chunk that was read of a backlog had not stayed long.
	readsQuickly bool

	// These count its open windows: all, those behind, and those that wait for
	// room with nothing buffered.
	open, behind, starved int
	// unserved counts the windows that may need a grant soon, and have had no records.
	unserved int
	// outOfRoom is set when the last search for a grant stopped for lack of room,
	// and starvedInQueue if the partition that was next has nothing buffered.
	outOfRoom, starvedInQueue bool
}

// Starved reports whether a partition with nothing buffered waits for room.
func (q *Quota) Starved() bool { return q.starved > 0 || q.starvedInQueue }

// OutOfRoom reports whether partitions that are behind wait for the reader.
func (q *Quota) OutOfRoom() bool { return q.outOfRoom }

// Overdrawn reports whether the quota uses more than its part, as it may when
// another has just been added.
func (q *Quota) Overdrawn() bool { return q.used > q.controller.quotaBytes() }

// limit is how far partitions of a priority may fill the quota. What lies above
// is kept for the more urgent ones, and for long polls.
func (q *Quota) limit(p priority) int {
	sixteenths := [priorities]int{wasQuiet: 15, firstTurn: 14, ranEmpty: 14, prefetch: 12}
	return q.controller.quotaBytes() / 16 * sixteenths[p]
}
