package shareapp

import (
	"slices"
	"time"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/shareloop"
)

// queue holds the records that have not started, oldest first.
type queue struct {
	chunks []chunk
	len    int
}

// chunk is what is left of one delivery. It is never empty.
type chunk struct {
	records []appthread.Record
	arrived time.Time
	// whole is the delivery's slice, or nil once the application has a part of it.
	whole []appthread.Record
}

func (q *queue) push(now time.Time, recs []appthread.Record) {
	q.chunks = append(q.chunks, chunk{records: recs, arrived: now, whole: recs})
	q.len += len(recs)
}

// take removes up to n records of the oldest delivery, of which there must be one.
// The queue never touches their memory again.
func (q *queue) take(n int) []appthread.Record {
	first := &q.chunks[0]
	n = min(n, len(first.records))
	taken := first.records[:n:n]
	first.records, first.whole = first.records[n:], nil
	q.len -= n
	if len(first.records) == 0 {
		q.chunks = slices.Delete(q.chunks, 0, 1)
	}
	return taken
}

// pop removes the oldest record, of which there must be one, and copies it to rec.
func (q *queue) pop(rec *appthread.Record) {
	first := &q.chunks[0]
	*rec, first.records = first.records[0], first.records[1:]
	q.len--
	if len(first.records) == 0 {
		shareloop.Recycle(first.whole)
		q.chunks = slices.Delete(q.chunks, 0, 1)
	}
}

// remove deletes the records that match, among those that had arrived by a time.
// The zero time stands for all.
func (q *queue) remove(by time.Time, match func(*appthread.Record) bool) {
	for i := range q.chunks {
		c := &q.chunks[i]
		if !by.IsZero() && c.arrived.After(by) {
			break
		}
		kept := c.records[:0]
		for j := range c.records {
			if !match(&c.records[j]) {
				kept = append(kept, c.records[j])
			}
		}
		q.len -= len(c.records) - len(kept)
		c.records = kept
	}
	q.chunks = slices.DeleteFunc(q.chunks, func(c chunk) bool { return len(c.records) == 0 })
}
