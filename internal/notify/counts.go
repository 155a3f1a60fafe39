package notify

import (
	"sync"

	"github.com/kloop/kloop/internal/kafka"
)

// count is what has happened in one partition since its hooks were last called.
type count struct{ records, bytes, refused int }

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
	c.waiting[tp] = count{sum.records + more.records, sum.bytes + more.bytes, sum.refused + more.refused}
	return !found
}

func (c *counts) take(tp kafka.TopicPartition) count {
	c.mu.Lock()
	defer c.mu.Unlock()
	sum := c.waiting[tp]
	delete(c.waiting, tp)
	return sum
}
