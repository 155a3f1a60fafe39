package notify

import (
	"sync"

	"github.com/kloop/kloop/internal/kafka"
)

// count is what has happened in one partition since its hooks were last called.
type count struct {
	records, bytes, refused int
	outcomes                [Lost + 1]int
}

// Outcome is how a delivery in a share group has ended.
type Outcome uint8

// The outcomes.
const (
	Accepted Outcome = iota
	Released
	Rejected
	Lost
)

func (o Outcome) String() string { return [...]string{"accepted", "released", "rejected", "lost"}[o] }

// counts adds up what waits for the counting hooks. However slow they are, it
// drops nothing, and holds one entry for each partition.
type counts struct {
	mu      sync.Mutex
	waiting map[kafka.TopicPartition]count
}

// add reports whether nothing was waiting for the partition.
func (c *counts) add(tp kafka.TopicPartition, more count) (first bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	sum, found := c.waiting[tp]
	sum.records += more.records
	sum.bytes += more.bytes
	sum.refused += more.refused
	for outcome, records := range more.outcomes {
		sum.outcomes[outcome] += records
	}
	c.waiting[tp] = sum
	return !found
}

func (c *counts) take(tp kafka.TopicPartition) count {
	c.mu.Lock()
	defer c.mu.Unlock()
	sum := c.waiting[tp]
	delete(c.waiting, tp)
	return sum
}
