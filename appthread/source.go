package appthread

import (
	"cmp"
	"math"
	"slices"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/buffer"
)

// maxParked bounds the half-read chunks that keep their decompressed batch.
const maxParked = 64

// source turns a feed's chunks into records, on the reader's goroutine. A batch
// is decompressed only when its first record is wanted.
type source struct {
	feed    *events.Feed
	scratch batch.Scratch
	budget  int

	chunk  *events.Chunk   // being read
	parked []*events.Chunk // left in the middle of a decompressed batch
	// redo holds the records that were put back, in order. They go first.
	redo map[*events.Lease][]Record
	// err is a decoding error that the reader has yet to be given.
	err error
	// unheard is set when the loop has finished chunks to hear of.
	unheard bool
	// count and bytes are what has been taken from chunk since the last report.
	count, bytes int

	held held
}

func newSource(feed *events.Feed, cfg Config, reuse bool) source {
	return source{
		feed: feed, budget: cfg.Budget,
		scratch: batch.Scratch{MaxBatch: cfg.MaxBatch, ReadCommitted: cfg.ReadCommitted, Reuse: reuse},
	}
}

// next takes a record from any lease.
func (s *source) next(r *Record) bool {
	if c := s.chunk; c != nil && s.take(c.Lease, r) {
		return true
	}
	for s.err == nil {
		lease := s.pick()
		if lease == nil {
			break
		}
		if s.take(lease, r) {
			return true
		}
	}
	return false
}

// pick returns the lease to take from, or nil if none is ready.
func (s *source) pick() *events.Lease {
	if c := s.chunk; c != nil && c.Lease.Ready() {
		return c.Lease
	}
	s.park()
	for lease := range s.redo {
		if lease.Gate()&events.Ended != 0 {
			delete(s.redo, lease)
		} else if lease.Ready() {
			return lease
		}
	}
	for c := s.feed.NextChunk(); c != nil; c = s.feed.NextChunk() {
		cursor := &c.Lease.Cursor
		if !cursor.Started {
			cursor.Started, cursor.Next = true, c.From
		}
		switch {
		case len(s.redo[c.Lease]) > 0: // resumed since the look above
		case c.From > cursor.Next:
			// It follows a chunk that could not be read. The loop fetches both again.
			s.release(c)
			continue
		default:
			s.chunk = c
			s.parked = slices.DeleteFunc(s.parked, func(p *events.Chunk) bool { return p == c })
		}
		return c.Lease
	}
	return nil
}

// take takes the next record of the lease that pick returned. It reports false
// when pick is due again.
func (s *source) take(lease *events.Lease, r *Record) bool {
	c := s.chunk
	if c == nil {
		return s.replay(lease, r)
	}
	for lease.Gate() == 0 {
		if !c.Decoder.Next(&s.scratch, &r.Record) {
			if s.advance(c) {
				continue
			}
			return false
		}
		if r.Offset >= c.End {
			s.finish(c, c.End)
			return false
		}
		cursor, end := &lease.Cursor, r.end()
		r.Topic, r.Partition, r.Receipt = lease.Topic, lease.Partition, Receipt{lease, cursor.LastEnd}
		cursor.Next, cursor.LastEnd = end, end
		lease.Take(end)
		s.count++
		s.bytes += len(r.Key) + len(r.Value)
		return true
	}
	return false
}

// advance opens the chunk's next batch, or finishes the chunk.
func (s *source) advance(c *events.Chunk) bool {
	lease := c.Lease
	more, err := c.Decoder.NextBatch(&s.scratch, lease.Cursor.Next)
	switch {
	case err != nil && c.Decoder.Passed() < c.End:
		// The loop hears this first, or it could take the chunk for read.
		s.feed.Port.Post(events.Unreadable{Lease: lease, Err: err})
		s.finish(c, c.Decoder.Passed())
		s.err = lease.Fault(lease.Cursor.Next, err)
	case !more:
		s.finish(c, c.End)
	}
	return more
}

// finish leaves the current chunk, which has no more records before end.
func (s *source) finish(c *events.Chunk, end int64) {
	s.report()
	s.chunk = nil
	cursor := &c.Lease.Cursor
	if end > cursor.Next {
		cursor.Next = end
		c.Lease.Pass(cursor.LastEnd, end)
	}
	s.release(c)
}

// release gives a chunk back. The loop is woken once for each reply at most.
func (s *source) release(c *events.Chunk) {
	s.feed.Finish(c)
	c.Decoder.Shed()
	c.Buf.Release()
	s.feed.Port.PostLazy(c)
	if s.unheard = true; c.Left.Add(-1) == 0 {
		s.nudge()
	}
}

func (s *source) nudge() {
	if s.unheard {
		s.unheard = false
		s.feed.Port.Nudge()
	}
}

// park leaves the current chunk for later. Chunks that are left keep their
// decompressed batches within an eighth of the budget; the rest decompress again.
func (s *source) park() {
	s.report()
	if c := s.chunk; c != nil && c.Decoder.Inflated() > 0 {
		s.parked = append(s.parked, c)
	}
	s.chunk = nil
	room, kept := s.budget/8, 0
	for i, c := range slices.Backward(s.parked) {
		// The latest is kept whatever its size, or a large batch would be
		// decompressed once for each of Run's windows.
		if room -= c.Decoder.Inflated(); c.Dropped() || kept == maxParked || room < 0 && kept > 0 {
			c.Decoder.Shed()
			s.parked = slices.Delete(s.parked, i, i+1)
		} else {
			kept++
		}
	}
}

// report passes the counts to the hooks.
func (s *source) report() {
	if s.count > 0 {
		s.feed.Port.Notifier.Records(s.chunk.Lease.TopicPartition, s.count, s.bytes)
		s.count, s.bytes = 0, 0
	}
}

// rest is called before the reader sleeps or leaves.
func (s *source) rest() {
	s.report()
	s.nudge()
}

// clear lets go of all memory, once nothing more will be delivered.
func (s *source) clear() {
	s.chunk, s.parked, s.redo, s.held = nil, nil, nil, held{}
}

func (s *source) empty() bool { return len(s.redo) == 0 }

func (s *source) takeErr() error {
	err := s.err
	s.err = nil
	return err
}

// backing returns the pooled buffer that the last record taken points into, or
// nil if it needs no reference to stay valid.
func (s *source) backing() *buffer.Buf {
	if !s.scratch.Reuse || s.chunk == nil {
		return nil
	}
	return s.chunk.Decoder.Backing()
}

// unread puts records back, so that they are delivered before any others of
// their partitions.
func (s *source) unread(recs ...Record) {
	touched := map[*events.Lease]bool{}
	for _, r := range recs {
		if r.lease.Gate()&events.Ended != 0 {
			continue
		}
		if r.from = r.begin(); s.scratch.Reuse {
			r = r.Clone()
		}
		if s.redo == nil {
			s.redo = map[*events.Lease][]Record{}
		}
		s.redo[r.lease] = append(s.redo[r.lease], r)
		touched[r.lease] = true
		r.lease.Unread(r.from, r.end())
	}
	for lease := range touched {
		slices.SortFunc(s.redo[lease], func(a, b Record) int { return cmp.Compare(a.Offset, b.Offset) })
	}
	if len(touched) > 0 {
		s.park()
	}
}

// replay takes the oldest record that was put back and has not been marked since.
func (s *source) replay(lease *events.Lease, r *Record) bool {
	return lease.Gate() == 0 && s.replayBefore(lease, math.MaxInt64, r)
}

// replayBefore is replay for the records before an offset, whatever the gate.
func (s *source) replayBefore(lease *events.Lease, offset int64, r *Record) bool {
	for queue := s.redo[lease]; len(queue) > 0 && queue[0].Offset < offset; {
		*r, queue[0] = queue[0], Record{}
		if queue = queue[1:]; len(queue) == 0 {
			delete(s.redo, lease)
		} else {
			s.redo[lease] = queue
		}
		if lease.Retake(r.end()) {
			return true
		}
	}
	return false
}
