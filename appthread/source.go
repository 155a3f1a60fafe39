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

// source turns a feed's chunks into records, on the reader's goroutine. A batch
// is decompressed only in the turn that delivers its first record.
type source struct {
	feed    *feed.Reader
	port    *events.Port
	scratch batch.Scratch
	budget  int

	picker picker
	turn   readTurn
	chunk  *feed.Chunk // being read in this turn
	parked parked
	// redo holds the records that were put back, in order. They go first.
	redo map[*lease.Progress][]Record
	// err is a decoding error that the reader has yet to be given.
	err error
	// count and bytes are what has been taken from chunk since the last report.
	count, bytes int

	held held
}

func newSource(f *feed.Reader, port *events.Port, cfg Config, reuse bool) source {
	return source{
		feed: f, port: port, budget: cfg.Budget, parked: parked{limit: cfg.Budget / 8},
		scratch: batch.Scratch{MaxBatch: cfg.MaxBatch, ReadCommitted: cfg.ReadCommitted, Reuse: reuse},
	}
}

// next takes a record from any lease.
func (s *source) next(r *Record) bool {
	if s.chunk != nil && s.take(s.turn.lease, r) {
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

// take takes the next record of the lease that pick returned. It reports false
// when pick is due again.
func (s *source) take(ls *lease.Progress, r *Record) bool {
	c := s.chunk
	if c == nil {
		return ls.Gate() == 0 && s.replayBefore(ls, math.MaxInt64, r)
	}
	for ls.Gate() == 0 && s.turn.left > 0 && !s.feed.HasArrivals() {
		if !c.Decoder.Next(&s.scratch, &r.Record) {
			if s.advance(c) {
				continue
			}
			return false
		}
		if r.Offset >= c.LookAgainAt {
			if r.Offset >= c.End {
				s.finish(c, c.End)
				return false
			}
			if s.skipFinished(c, r.Offset) {
				continue
			}
		}
		cursor, end := &ls.Cursor, r.end()
		if r.Offset != cursor.LastEnd {
			ls.Skip(cursor.LastEnd, r.Offset)
		}
		r.Topic, r.Partition, r.Receipt = ls.Topic, ls.Partition, Receipt{lease: ls, from: cursor.LastEnd}
		cursor.Next, cursor.LastEnd = end, end
		ls.Saw(r.Offset, r.Timestamp)
		ls.Take(end)
		s.turn.left--
		s.count++
		s.bytes += len(r.Key) + len(r.Value)
		return true
	}
	return false
}

// skipFinished passes the range that has offset, if an earlier owner has finished it.
func (s *source) skipFinished(c *feed.Chunk, offset int64) bool {
	ls := s.turn.lease
	skipped, nextFrom := ls.SkipInherited(offset, c.End)
	c.LookAgainAt = min(nextFrom, c.End)
	if skipped {
		c.Decoder.SkipTo(ls.Cursor.Next)
	}
	return skipped
}

// advance opens the chunk's next batch, or finishes the chunk.
func (s *source) advance(c *feed.Chunk) bool {
	ls := s.turn.lease
	more, err := c.Decoder.NextBatch(&s.scratch, ls.Cursor.Next)
	switch {
	case err != nil && c.Decoder.Passed() < c.End:
		// The loop hears this first, or it could take the chunk for read.
		s.port.Post(events.Unreadable{Lease: c.Lease, Err: err})
		s.finish(c, c.Decoder.Passed())
		s.err = ls.Fault(ls.Cursor.Next, err)
	case !more:
		s.finish(c, c.End)
	default:
		// Only this turn's batches are decompressed, so that none has to wait for the next.
		c.Decoder.InflateAhead(&s.scratch, min(c.End, ls.Cursor.Next+int64(s.turn.left)), s.parked.limit-s.parked.bytes)
	}
	return more
}

// finish leaves the current chunk, which has no more records before end.
func (s *source) finish(c *feed.Chunk, end int64) {
	s.report()
	s.chunk = nil
	cursor := &s.turn.lease.Cursor
	if end > cursor.Next {
		cursor.Next = end
		s.turn.lease.Pass(cursor.LastEnd, end)
	}
	s.release(c)
}

// release gives a chunk back to the loop, which may be waiting for its room.
func (s *source) release(c *feed.Chunk) {
	s.feed.Finish(c)
	c.Decoder.ReleaseBatch()
	c.Buf.Release()
	s.port.Enqueue(events.ChunkRead{Chunk: c})
	s.port.WakeIfStarved()
}

// report passes the counts to the hooks.
func (s *source) report() {
	if s.count > 0 {
		s.port.Notifier.Records(s.chunk.Lease.TopicPartition, s.count, s.bytes)
		s.count, s.bytes = 0, 0
	}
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
// their partitions. They may wait for long, so they get bytes of their own.
func (s *source) unread(recs ...Record) {
	var touched []*lease.Progress
	seen := map[*lease.Progress]bool{}
	for _, r := range recs {
		if r.lease.Gate()&lease.Ended != 0 {
			continue
		}
		if s.redo == nil {
			s.redo = map[*lease.Progress][]Record{}
		}
		if !seen[r.lease] {
			seen[r.lease], touched = true, append(touched, r.lease)
		}
		r.ackOnly = false
		s.redo[r.lease] = append(s.redo[r.lease], r.Clone())
		r.lease.Unread(r.from, r.end())
	}
	if len(touched) == 0 {
		return
	}
	s.endTurn()
	for _, ls := range touched {
		slices.SortFunc(s.redo[ls], func(a, b Record) int { return cmp.Compare(a.Offset, b.Offset) })
		s.enqueue(ls, false)
	}
}

// replayBefore takes the oldest record that was put back and has not been marked
// since, if it lies before offset. It ignores the gate.
func (s *source) replayBefore(ls *lease.Progress, offset int64, r *Record) bool {
	for queue := s.redo[ls]; len(queue) > 0 && queue[0].Offset < offset; {
		*r, queue[0] = queue[0], Record{}
		queue = queue[1:]
		if len(queue) == 0 {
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
