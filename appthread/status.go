package appthread

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/sched"
)

// Status returns the loop's snapshot, with what each Run knows about its handlers.
func (c *Client) Status(ctx context.Context) (events.Status, error) {
	status, err := tellUnless(ctx, c, func(r events.Reply[events.Status]) events.Event { return events.GetStatus{Reply: r} })
	if err != nil {
		return status, err
	}
	for _, p := range c.pools() {
		p.describe(&status)
	}
	return status, nil
}

// pools returns the pools of the Runs that are under way.
func (c *Client) pools() (pools []*pool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.subs {
		if p := s.pool.Load(); p != nil {
			pools = append(pools, p)
		}
	}
	return pools
}

// head is the first record of a queue, whether it waits or is in a handler.
type head struct {
	rec *Record
	sched.Attempts
	running bool
}

// oldestHeads are a partition's oldest record, and its oldest that has failed.
type oldestHeads struct{ any, failing head }

func (o *oldestHeads) consider(h head) {
	if o.any.rec == nil || h.rec.Offset < o.any.rec.Offset {
		o.any = h
	}
	if h.Err != nil && (o.failing.rec == nil || h.rec.Offset < o.failing.rec.Offset) {
		o.failing = h
	}
}

// describe adds blockers, retries and a hung handler to a status.
func (p *pool) describe(status *events.Status) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.followGates()
	if reason := p.workers.hungReason(p.now()); reason != "" {
		status.Reason = strings.TrimSuffix(reason+"; "+status.Reason, "; ")
	}
	running := p.workers.heads()
	for i := range status.Partitions {
		s := &status.Partitions[i]
		part := p.partitions.byName[s.TopicPartition]
		if part == nil || part.work.Len() == 0 {
			continue
		}
		oldest := running[part]
		for e, attempts := range part.work.Heads() {
			oldest.consider(head{rec: &e.Task.Record, Attempts: attempts})
		}
		if h := oldest.failing; h.rec != nil && s.Err == nil {
			s.Err = h.rec.lease.Fault(h.rec.Offset, h.Err)
		}
		s.Blocker = oldest.any.blocker(p.start)
		if s.Blocker != nil && !s.Blocker.Timestamp.IsZero() {
			s.Behind = max(time.Since(s.Blocker.Timestamp), 0)
		}
	}
}

// heads returns the oldest records that are in a handler, by partition.
func (ws *workers) heads() map[*partition]oldestHeads {
	heads := map[*partition]oldestHeads{}
	for _, w := range ws.all {
		if w.partition == nil || w.skipped {
			continue
		}
		e := w.current()
		if hasEnded(e.Task.lease) {
			continue
		}
		h := head{rec: &e.Task.Record, Attempts: w.claim.Attempts, running: true}
		if e != &w.claim.Entries[0] {
			h.Attempts = sched.Attempts{Since: w.since}
		}
		oldest := heads[w.partition]
		oldest.consider(h)
		heads[w.partition] = oldest
	}
	return heads
}

// blocker describes a record if it is its partition's oldest that is not done. Under
// manual marks an older one may have left its handler.
func (h head) blocker(start time.Time) *events.Blocker {
	if h.rec == nil {
		return nil
	}
	oldest := h.rec.lease.Snapshot(math.MaxInt64).Oldest
	if oldest < h.rec.from || oldest > h.rec.Offset {
		return nil
	}
	b := &events.Blocker{
		Offset: h.rec.Offset, Key: bytes.Clone(h.rec.Key), Timestamp: h.rec.Timestamp,
		Since: start.Add(h.Since), Attempts: h.Failures, Err: h.Err,
	}
	if h.running {
		b.Attempts++
	}
	return b
}

// hungReason names the handler that has hung for longest, or returns "".
func (ws *workers) hungReason(now time.Duration) string {
	var longest *worker
	for _, w := range ws.all {
		if w.partition != nil && w.hangs(now) && w.startedBefore(longest) {
			longest = w
		}
	}
	// Stop suspends the max poll interval.
	if longest == nil || longest.reader.feed.State().Phase != feed.PhaseRunning {
		return ""
	}
	rec := &longest.current().Task
	return fmt.Sprintf("the handler of partition %v at offset %d has run for %v, which is longer than the max poll interval",
		rec.lease.TopicPartition, rec.Offset, (now - longest.since).Round(time.Millisecond))
}
