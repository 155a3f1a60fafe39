package parallel_test

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

// journal lists records in the order in which they were handled.
type journal struct {
	e    *kit.Env
	mu   sync.Mutex
	recs []kloop.Record
}

func newJournal(e *kit.Env) *journal { return &journal{e: e} }

func (j *journal) add(recs ...kloop.Record) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.recs = append(j.recs, recs...)
}

func (j *journal) handle(_ context.Context, rec kloop.Record) error {
	j.add(rec)
	return nil
}

func (j *journal) all() []kloop.Record {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.recs)
}

func (j *journal) len() int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return len(j.recs)
}

// await waits for at least n records, and returns all.
func (j *journal) await(n int) []kloop.Record {
	j.e.T.Helper()
	j.e.Await(fmt.Sprintf("%d records", n), func() bool { return j.len() >= n })
	return j.all()
}

func (j *journal) offsets(partition int32) []int64 { return offsetsIn(j.all(), partition) }

func (j *journal) sorted(partition int32) []int64 {
	offsets := j.offsets(partition)
	slices.Sort(offsets)
	return offsets
}

// firstMissing returns the lowest offset that the journal lacks. If the journal
// lists what is done, a commit stops there, whatever is done beyond it.
func (j *journal) firstMissing(partition int32) int64 {
	offsets, first := j.offsets(partition), int64(0)
	for slices.Contains(offsets, first) {
		first++
	}
	return first
}

func offsetsIn(recs []kloop.Record, partition int32) []int64 {
	offsets := []int64{}
	for _, rec := range recs {
		if rec.Partition == partition {
			offsets = append(offsets, rec.Offset)
		}
	}
	return offsets
}

// calls lists what a listener has heard.
type calls struct {
	mu    sync.Mutex
	heard map[string][]kloop.TopicPartition
}

func (c *calls) listener() kloop.SubscribeOption {
	c.heard = map[string][]kloop.TopicPartition{}
	note := func(kind string) callback {
		return func(_ context.Context, tps []kloop.TopicPartition) error {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.heard[kind] = append(c.heard[kind], tps...)
			return nil
		}
	}
	return kloop.WithListener(kloop.Listener{OnAssigned: note("assigned"), OnRevoked: note("revoked"), OnLost: note("lost")})
}

func (c *calls) of(kind string) []kloop.TopicPartition {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.heard[kind])
}

func (c *calls) forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	clear(c.heard)
}
