package appthread

import (
	"slices"

	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/lease"
)

// readTurn is one partition's time at the reader.
type readTurn struct {
	place
	// left is how many more records it may deliver, and charged is what left was
	// when the picker was last told.
	left, charged int
	// toBatchEnd is set once the turn has been made to last until its batch ends.
	toBatchEnd bool
}

func (t *readTurn) allow(records int) { t.left, t.charged = records, records }

// pick returns the lease to take from, or nil if none is ready.
func (s *source) pick() *lease.Progress {
	s.updatePicker()
	if s.turn.lease != nil && s.continueTurn() {
		return s.turn.lease
	}
	s.endTurn()
	for next := s.picker.next(); next.lease != nil; next = s.picker.next() {
		if s.startTurn(next) {
			return next.lease
		}
	}
	return nil
}

// hasWoken reports whether a partition that was idle waits to be picked.
func (s *source) hasWoken() bool {
	s.updatePicker()
	return s.picker.has(priorityWoken)
}

// updatePicker tells the picker what the turn has delivered and what has arrived.
func (s *source) updatePicker() {
	if t := &s.turn; t.lease != nil {
		s.picker.charge(t.place, t.charged-t.left)
		t.charged = t.left
	}
	if !s.feed.HasArrivals() {
		return
	}
	s.parked.evictDropped()
	for ls := s.feed.NextArrival(); ls != nil; ls = s.feed.NextArrival() {
		if ls.Gate()&lease.Ended != 0 {
			delete(s.redo, ls)
		} else if ls != s.turn.lease {
			s.enqueue(ls, true)
		}
	}
}

// enqueue puts a lease in line if it has something to deliver. If it has not, the
// feed names it as an arrival when that changes.
func (s *source) enqueue(ls *lease.Progress, wasIdle bool) {
	if ls.Cursor.InLine || !ls.Ready() {
		return
	}
	if len(s.redo[ls]) > 0 {
		s.picker.addAs(ls, priorityPutBack, 0)
	} else if c := s.feed.Head(ls); c != nil {
		s.picker.add(ls, waiting(ls, c), wasIdle)
	}
}

// waiting returns how many of the chunk's offsets have yet to be taken.
func waiting(ls *lease.Progress, c *feed.Chunk) int64 { return c.End - max(c.From, ls.Cursor.Next) }

// startTurn reports false if the lease has nothing to deliver after all.
func (s *source) startTurn(next place) bool {
	ls := next.lease
	if !ls.Ready() {
		return false
	}
	if len(s.redo[ls]) == 0 {
		s.chunk = s.headOf(ls)
		if s.chunk == nil {
			return false
		}
		s.parked.remove(s.chunk)
	}
	s.turn = readTurn{place: next}
	s.turn.allow(s.picker.turnLength())
	if next.priority == priorityInterrupted && s.chunk != nil {
		s.readToBatchEnd()
	}
	return true
}

// headOf returns the chunk that follows what has been taken of a lease, or nil.
func (s *source) headOf(ls *lease.Progress) *feed.Chunk {
	cursor := &ls.Cursor
	for c := s.feed.Head(ls); c != nil; c = s.feed.Head(ls) {
		if !cursor.Started {
			cursor.Started, cursor.Next = true, c.From
		}
		if c.From <= cursor.Next {
			return c
		}
		// It follows a chunk that could not be read. The loop fetches both again.
		s.release(c)
	}
	return nil
}

// continueTurn reports whether the turn goes on. A batch that there is no room to
// park is read to its end, or it would be decompressed again for each turn. Only
// a quiet partition may interrupt it, since that leaves nothing half-read.
func (s *source) continueTurn() bool {
	t := &s.turn
	if !t.lease.Ready() {
		return false
	}
	if s.chunk == nil {
		return len(s.redo[t.lease]) > 0
	}
	mustFinish := !s.parked.hasRoom(s.chunk)
	switch {
	case t.priority <= priorityQuiet && !mustFinish && s.picker.hasQuietWithin(waiting(t.lease, s.chunk)-1):
		return false
	case t.priority > priorityQuiet && s.picker.has(priorityQuiet):
		if mustFinish {
			s.picker.addAs(t.lease, priorityInterrupted, 0)
		}
		return false
	case t.left > 0:
		return true
	case mustFinish && !t.toBatchEnd:
		s.readToBatchEnd()
		return true
	}
	return false
}

func (s *source) readToBatchEnd() {
	s.turn.toBatchEnd = true
	s.turn.allow(s.chunk.Decoder.Remaining())
}

// endTurn parks the open chunk, and sends its lease back in line.
func (s *source) endTurn() {
	s.report()
	if s.chunk != nil {
		s.parked.add(s.chunk)
	}
	ls := s.turn.lease
	s.chunk, s.turn = nil, readTurn{}
	if ls != nil {
		s.enqueue(ls, false)
	}
}

// maxParked bounds the length of the list of parked chunks.
const maxParked = 256

// parked holds the chunks that were left in the middle of a decompressed batch,
// oldest first.
type parked struct {
	chunks       []*feed.Chunk
	bytes, limit int
}

// hasRoom reports whether c can be parked without another losing its batch.
func (p *parked) hasRoom(c *feed.Chunk) bool {
	size := c.Decoder.Inflated()
	return size == 0 || c.Decoder.Remaining() == 0 || p.bytes+size <= p.limit && len(p.chunks) < maxParked
}

// add parks c. The latest chunk keeps its batch whatever its size. Older ones
// beyond the limit lose theirs, and decompress it again later.
func (p *parked) add(c *feed.Chunk) {
	if c.Dropped() {
		c.Decoder.ReleaseBatch()
	} else if c.Decoder.Remaining() == 0 {
		c.Decoder.CloseBatch()
	}
	if c.Decoder.Inflated() == 0 {
		return
	}
	for p.bytes > p.limit || len(p.chunks) > maxParked {
		p.evict(p.chunks[0])
	}
	p.chunks = append(p.chunks, c)
	p.bytes += c.Decoder.Inflated()
}

// evictDropped lets go of the chunks that the loop has taken back.
func (p *parked) evictDropped() {
	for _, c := range slices.Backward(p.chunks) {
		if c.Dropped() {
			p.evict(c)
		}
	}
}

func (p *parked) evict(c *feed.Chunk) {
	p.remove(c)
	c.Decoder.ReleaseBatch()
}

func (p *parked) remove(c *feed.Chunk) {
	if i := slices.Index(p.chunks, c); i >= 0 {
		p.chunks = slices.Delete(p.chunks, i, i+1)
		p.bytes -= c.Decoder.Inflated()
	}
}
