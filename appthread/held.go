package appthread

import (
	"slices"

	"github.com/kloop/kloop/internal/lease"
)

// held is the batch that Poll or Batches is gathering or has handed out. The
// application gets a copy, which it may reorder or overwrite.
type held struct {
	recs   []Record
	bytes  int // of recs and of the copy
	pins   pins
	copied int      // how many of the first recs are known to have bytes of their own
	lent   []Record // the copy, kept for the next batch under buffer reuse
}

// gather adds ready records to the batch. It reports whether the batch is full,
// by count or by a quarter of the budget.
func (s *source) gather(limit int) (full bool) {
	h := &s.held
	for {
		n := len(h.recs)
		full = n >= limit || h.bytes > s.budget/4
		if full {
			break
		}
		h.recs = slices.Grow(h.recs, 1)
		r := &h.recs[:n+1][n]
		if !s.next(r) {
			*r = Record{}
			break
		}
		h.recs, h.bytes = h.recs[:n+1], h.bytes+r.size()+recordSize
		if s.chunk != nil {
			h.pins.add(s.chunk.Decoder.Backing())
		}
	}
	// A few small records can keep many large replies alive, which the loop no
	// longer counts.
	if h.pins.soleBytes() > h.bytes+s.budget/16 {
		for ; h.copied < len(h.recs); h.copied++ {
			h.recs[h.copied] = h.recs[h.copied].Clone()
		}
		h.pins.release()
	}
	return full
}

// lend returns the application's copy of the batch. Records whose gate has shut
// since they were gathered, for a reason other than allowed, are put back.
func (s *source) lend(allowed lease.Gate) []Record {
	h := &s.held
	var shut map[*lease.Progress]bool
	for i := range h.recs {
		if ls := h.recs[i].lease; ls.Gate()&^allowed != 0 {
			if shut == nil {
				shut = map[*lease.Progress]bool{}
			}
			shut[ls] = true
		}
	}
	if shut != nil {
		var back []Record
		h.recs = slices.DeleteFunc(h.recs, func(r Record) bool {
			if shut[r.lease] {
				back = append(back, r)
			}
			return shut[r.lease]
		})
		s.unread(back...)
	}
	switch {
	case len(h.recs) == 0:
		s.drop()
		return nil
	case s.scratch.Reuse:
		h.lent = append(h.lent[:0], h.recs...)
		return h.lent
	}
	return slices.Clone(h.recs)
}

// complete ends a batch that the application has finished with.
func (s *source) complete(manual bool) {
	recs := s.held.recs
	for i := 0; i < len(recs) && !manual; i++ {
		if r := &recs[i]; i+1 == len(recs) || recs[i+1].lease != r.lease {
			r.lease.Mark(r.end()) // refused if the lease has ended; the next owner repeats it
		}
	}
	s.drop()
}

// giveBack ends a batch that was not finished.
func (s *source) giveBack() {
	if len(s.held.recs) > 0 {
		s.unread(s.held.recs...)
	}
	s.drop()
}

// abandonPoll ends a polled batch when another kind of reader takes over. Only
// the next Poll would make it done, so it is delivered again. With manual marks
// it is not, because the application still has the records to mark.
func (s *source) abandonPoll(manual bool) {
	if manual {
		s.drop()
	} else {
		s.giveBack()
	}
}

// drop forgets the batch and frees its memory.
func (s *source) drop() {
	h := &s.held
	h.pins.release()
	clear(h.recs)
	h.recs, h.bytes, h.copied = h.recs[:0], 0, 0
	if s.scratch.Reuse {
		s.scratch.Recycle()
	}
}
