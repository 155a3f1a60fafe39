package appthread

import (
	"cmp"
	"math"
	"slices"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/lease"
)

// maxParked bounds the half-read chunks that keep their decompressed batch.
const maxParked = 64

// source turns a feed's chunks into records, on the reader's goroutine. A batch
// is decompressed only when its first record is wanted.
type source struct {
	feed    *feed.Reader
	port    *events.Port
	scratch batch.Scratch
	budget  int

	chunk  *feed.Chunk     // being read
	lease  *lease.Progress // of chunk
	parked []*feed.Chunk   // left in the middle of a decompressed batch
	// redo holds the records that were put back, in order. They go first.
	redo map[*lease.Progress][]Record
	// err is a decoding error that the reader has yet to be given.
	err error
	// unheard is set when the loop has finished chunks to hear of.
	unheard bool
	// count and bytes are what has been taken from chunk since the last report.
	count, bytes int

	held held
}

func newSource(f *feed.Reader, port *events.Port, cfg Config, reuse bool) source {
	return source{
		feed: f, port: port, budget: cfg.Budget,
		scratch: batch.Scratch{MaxBatch: cfg.MaxBatch, ReadCommitted: cfg.ReadCommitted, Reuse: reuse},
	}
}

// next takes a record from any lease.
func (s *source) next(r *Record) bool {
	if s.chunk != nil && s.take(s.lease, r) {
		return true
	}
	for s.err == nil {
		ls := s.pick()
		if ls == nil {
			break
		}
		if s.take(ls, r) {
			return true
		}
	}
	return false
}

// pick returns the lease to take from, or nil if none is ready.
func (s *source) pick() *lease.Progress {
	if s.chunk != nil && s.lease.Ready() {
		return s.lease
	}
	s.park()
	for ls := range s.redo {
		if ls.Gate()&lease.Ended != 0 {
			delete(s.redo, ls)
		} else if ls.Ready() {
			return ls
		}
	}
	for ls, c := s.feed.NextChunk(); c != nil; ls, c = s.feed.NextChunk() {
		cursor := &ls.Cursor
		if !cursor.Started {
			cursor.Started, cursor.Next = true, c.From
		}
		switch {
		case len(s.redo[ls]) > 0: // resumed since the look above
		case c.From > cursor.Next:
			// It follows a chunk that could not be read. The loop fetches both again.
			s.release(c)
			continue
		default:
			s.chunk, s.lease = c, ls
			s.parked = slices.DeleteFunc(s.parked, func(p *feed.Chunk) bool { return p == c })
		}
		return ls
	}
	return nil
}

// take takes the next record of the lease that pick returned. It reports false
// when pick is due again.
func (s *source) take(ls *lease.Progress, r *Record) bool {
	c := s.chunk
	if c == nil {
		return s.replay(ls, r)
	}
	for ls.Gate() == 0 {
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
		cursor, end := &ls.Cursor, r.end()
		if r.Offset != cursor.LastEnd {
			ls.Skip(cursor.LastEnd, r.Offset)
		}
		r.Topic, r.Partition, r.Receipt = ls.Topic, ls.Partition, Receipt{lease: ls, from: cursor.LastEnd}
		cursor.Next, cursor.LastEnd = end, end
		ls.Take(end)
		s.count++
		s.bytes += len(r.Key) + len(r.Value)
		return true
	}
	return false
}

// advance opens the chunk's next batch, or finishes the chunk.
func (s *source) advance(c *feed.Chunk) bool {
	ls := s.lease
	more, err := c.Decoder.NextBatch(&s.scratch, ls.Cursor.Next)
	switch {
	case err != nil && c.Decoder.Passed() < c.End:
		// The loop hears this first, or it could take the chunk for read.
		s.port.Post(events.Unreadable{Lease: c.Lease, Err: err})
		s.finish(c, c.Decoder.Passed())
		s.err = ls.Fault(ls.Cursor.Next, err)
	case !more:
		s.finish(c, c.End)
	}
	return more
}

// finish leaves the current chunk, which has no more records before end.
func (s *source) finish(c *feed.Chunk, end int64) {
	s.report()
	s.chunk = nil
	cursor := &s.lease.Cursor
	if end > cursor.Next {
		cursor.Next = end
		s.lease.Pass(cursor.LastEnd, end)
	}
	s.release(c)
}

// release gives a chunk back. The loop is woken once for each reply at most.
func (s *source) release(c *feed.Chunk) {
	s.feed.Finish(c)
	c.Decoder.Shed()
	c.Buf.Release()
	s.port.Enqueue(events.ChunkRead{Chunk: c})
	if s.unheard = true; c.Left.Add(-1) == 0 {
		s.nudge()
	}
}

func (s *source) nudge() {
	if s.unheard {
		s.unheard = false
		s.port.WakeIfStarved()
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
		s.port.Notifier.Records(s.chunk.Lease.TopicPartition, s.count, s.bytes)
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
	*s = source{feed: s.feed, port: s.port, budget: s.budget, err: s.err, scratch: s.scratch.Empty()}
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
	touched := map[*lease.Progress]bool{}
	for _, r := range recs {
		if r.lease.Gate()&lease.Ended != 0 {
			continue
		}
		r.ackOnly = false
		if s.scratch.Reuse {
			r = r.Clone()
		}
		if s.redo == nil {
			s.redo = map[*lease.Progress][]Record{}
		}
		s.redo[r.lease] = append(s.redo[r.lease], r)
		touched[r.lease] = true
		r.lease.Unread(r.from, r.end())
	}
	for ls := range touched {
		slices.SortFunc(s.redo[ls], func(a, b Record) int { return cmp.Compare(a.Offset, b.Offset) })
	}
	if len(touched) > 0 {
		s.park()
	}
}

// replay takes the oldest record that was put back and has not been marked since.
func (s *source) replay(ls *lease.Progress, r *Record) bool {
	return ls.Gate() == 0 && s.replayBefore(ls, math.MaxInt64, r)
}

// replayBefore is replay for the records before an offset, whatever the gate.
func (s *source) replayBefore(ls *lease.Progress, offset int64, r *Record) bool {
	for queue := s.redo[ls]; len(queue) > 0 && queue[0].Offset < offset; {
		*r, queue[0] = queue[0], Record{}
		if queue = queue[1:]; len(queue) == 0 {
			delete(s.redo, ls)
		} else {
			s.redo[ls] = queue
		}
		if ls.Retake(r.end()) {
			return true
		}
	}
	return false
}
