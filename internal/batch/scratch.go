package batch

import (
	"bytes"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

const (
	// Header keys past these limits cost an allocation each.
	maxInternedKeys   = 1024
	maxInternedKeyLen = 256

	recentKeys = 16

	// A record that is kept pins its slab, so slabs stay small unless they
	// are recycled.
	maxSlab       = 512
	maxReusedSlab = 1 << 16
)

// Scratch is one reader's state, shared by all of its Decoders and used by one
// goroutine at a time. The zero value is ready, and needs no closing.
type Scratch struct {
	// MaxBatch caps the bytes of one decompressed batch; DefaultMaxBatch if 0.
	MaxBatch int
	// ReadCommitted skips the batches of aborted transactions.
	// Reuse makes a record's bytes last only while its Backing is held, and
	// its Headers only until Recycle. Without it, records live for ever.
	ReadCommitted, Reuse bool

	slab, previousSlab []Header
	used               int // how much of slab has been handed out

	keys   map[string]string
	recent [recentKeys]string // by position: most records repeat the keys of the last

	zstd      *zstd.Decoder
	gzip      *gzip.Reader
	gzipInput bytes.Reader
	inflaters *inflaters // nil until InflateAhead needs them
}

// Empty waits for the goroutines of InflateAhead, and returns a Scratch with the
// same settings and none of the memory.
func (s *Scratch) Empty() Scratch {
	if s.inflaters != nil {
		s.inflaters.running.Wait()
	}
	return Scratch{MaxBatch: s.MaxBatch, ReadCommitted: s.ReadCommitted, Reuse: s.Reuse}
}

// Recycle declares, under Reuse, that the Headers slices handed out so far are
// dead, so that their memory may be used again.
func (s *Scratch) Recycle() {
	if s.Reuse {
		s.used = 0
	}
}

// Rotate is Recycle for a reader that always has some records out. It declares
// that the Headers slices handed out before the previous Rotate are dead.
func (s *Scratch) Rotate() {
	if s.Reuse {
		s.slab, s.previousSlab, s.used = s.previousSlab, s.slab, 0
	}
}

func (s *Scratch) maxBatch() int {
	if s.MaxBatch <= 0 {
		return DefaultMaxBatch
	}
	return min(s.MaxBatch, HighestMaxBatch)
}

// newSlab makes room for the n headers of one record, and for those of the
// records expected to follow in the same memory.
func (s *Scratch) newSlab(n, following int) {
	size := min(n*(1+min(following, maxSlab)), maxSlab)
	if s.Reuse {
		size = min(max(2*len(s.slab), maxSlab), maxReusedSlab)
	}
	s.slab, s.used = make([]Header, max(n, size)), 0
}

// dropSlab is called on leaving a buffer. Header values point into it, so
// records that shared a slab across buffers would pin each other's.
func (s *Scratch) dropSlab() {
	if !s.Reuse {
		s.slab, s.used = nil, 0
	}
}

// intern returns key as a string that shares no memory with it.
func (s *Scratch) intern(key []byte, position uint) string {
	if len(key) > maxInternedKeyLen {
		return string(key)
	}
	text, ok := s.keys[string(key)]
	if !ok {
		if s.keys == nil {
			s.keys = make(map[string]string)
		} else if len(s.keys) == maxInternedKeys {
			clear(s.keys)
		}
		text = string(key)
		s.keys[text] = text
	}
	s.recent[position%recentKeys] = text
	return text
}
