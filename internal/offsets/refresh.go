package offsets

import (
	"slices"
	"time"

	"github.com/kloop/kloop/internal/kafka"
)

// maxRefreshDelay is how long after its lookup an offset may still be committed again.
const maxRefreshDelay = 10 * time.Second

// Refresher commits stored offsets again, because Kafka can delete one that has not
// been committed for a while. It must never move an offset, which someone else may
// have written. So it looks each one up first, sends only what it found, and never
// repeats a request.
type Refresher struct {
	// Allowed reports whether an entry's offset may still be refreshed.
	Allowed func(*Entry) bool

	due      []*Entry
	ready    []item
	lookedUp time.Time
}

// RefreshLookup is the entries whose offsets are being looked up.
type RefreshLookup struct {
	items []item
	sent  time.Time
}

// Want asks for an entry's offset to be refreshed.
func (r *Refresher) Want(e *Entry) {
	if !e.refresh.due {
		e.refresh.due = true
		r.due = append(r.due, e)
	}
}

// WantIfIdle is Want for an entry that has had no commit since the last call.
func (r *Refresher) WantIfIdle(e *Entry) {
	if e.refresh.asked == e.asked {
		r.Want(e)
	}
	e.refresh.asked = e.asked
}

// refreshState is what a Refresher knows of an entry.
type refreshState struct {
	due   bool
	asked uint64
	// found is the result of the last lookup, if there has been one.
	found *kafka.Checkpoint
}

// stands reports whether nothing has happened to an entry since its lookup was sent.
func (r *Refresher) stands(it item) bool {
	e := it.entry
	return e.asked == it.ask && !e.Pending() && !e.Held && r.Allowed(e)
}

// TakeDue returns the partitions to look up. Their results go to Found.
func (r *Refresher) TakeDue(now time.Time) (lookup RefreshLookup, tps []kafka.TopicPartition) {
	lookup.sent = now
	for _, e := range r.due {
		e.refresh.due = false
		if it := (item{entry: e, ask: e.asked}); r.stands(it) {
			lookup.items, tps = append(lookup.items, it), append(tps, e.TopicPartition)
		}
	}
	r.due = nil
	return lookup, tps
}

// Found takes the results of a lookup.
func (r *Refresher) Found(lookup RefreshLookup, found map[kafka.TopicPartition]Found) {
	if len(r.ready) == 0 {
		r.lookedUp = lookup.sent
	}
	for _, it := range lookup.items {
		e, f := it.entry, found[it.entry.TopicPartition]
		if f.Err != nil {
			continue
		}
		// An offset that someone else has just written is fresh, and may be written again.
		writtenByOthers := e.refresh.found != nil && *e.refresh.found != f.Checkpoint && e.Committed.Offset != f.Offset
		e.refresh.found, it.point = &f.Checkpoint, f.Checkpoint
		if f.Offset >= 0 && !writtenByOthers {
			r.ready = append(r.ready, it)
		}
	}
}

// Next returns the request that is due, or nil. Its reply goes to Queue.Handle.
func (r *Refresher) Next(now time.Time, stamp Stamp) *Commit {
	items := slices.DeleteFunc(r.ready, func(it item) bool { return !r.stands(it) })
	r.ready = nil
	if len(items) == 0 || now.Sub(r.lookedUp) > maxRefreshDelay {
		return nil
	}
	commit := newCommit(now, stamp, items)
	commit.Refresh = true
	return commit
}
