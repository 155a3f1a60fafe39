// Package buffer provides reference-counted, pooled byte buffers.
package buffer

import (
	"math/bits"
	"sync"
	"sync/atomic"
)

// Each doubling of size has 1<<stepBits classes, so a buffer is at most an
// eighth larger than was asked for.
const (
	stepBits = 3
	minBits  = 6
	maxBits  = 28

	minPooled = 1 << minBits
	hugeAbove = 4 << 20
	maxPooled = 1 << maxBits // larger buffers are left to the collector
	classes   = (maxBits-minBits)<<stepBits + 1
)

// poison overwrites released buffers in race builds.
const poison = 0xDB

var pools [classes]sync.Pool

// Buf is a byte buffer with a count of references. Its methods are safe from
// any goroutine, and do nothing on nil. A Buf that is never released is
// collected like any other memory.
type Buf struct {
	// B is the contents. Its holder may reslice it.
	B []byte

	whole   []byte
	pool    *sync.Pool // nil above maxPooled
	refs    atomic.Int32
	escaped atomic.Bool
}

// Get returns a buffer with len(B) == n, undefined contents and one reference.
func Get(n int) *Buf {
	var b *Buf
	if n > maxPooled {
		b = &Buf{whole: Alloc(n)}
	} else {
		class, size := classOf(n)
		pool := &pools[class]
		b, _ = pool.Get().(*Buf)
		if b == nil {
			if size > hugeAbove {
				discardHuge()
			}
			b = &Buf{whole: Alloc(size), pool: pool}
		}
	}
	b.B = b.whole[:n]
	b.refs.Store(1)
	return b
}

// discardHuge leaves one pooled buffer of each huge class to the collector. Fetches
// change their size, and the pools would otherwise keep a buffer of every size that they had.
func discardHuge() {
	first, _ := classOf(hugeAbove + 1)
	for class := first; class < classes; class++ {
		pools[class].Get()
	}
}

// classOf returns the smallest class that holds n bytes, and its size.
func classOf(n int) (class, size int) {
	if n <= minPooled {
		return 0, minPooled
	}
	shift := bits.Len(uint(n-1)) - 1 - stepBits
	steps := (n-1)>>shift + 1
	return (shift+stepBits-minBits)<<stepBits + steps - 1<<stepBits, steps << shift
}

// Retain adds a reference. The caller must already hold one.
func (b *Buf) Retain() {
	if b != nil {
		b.refs.Add(1)
	}
}

// Release drops a reference. The last one returns the buffer to its pool.
// Race builds overwrite it first, so that bytes kept too long show, and panic
// on a release too many.
func (b *Buf) Release() {
	if b == nil {
		return
	}
	refs := b.refs.Add(-1)
	if Checked && refs < 0 {
		panic("buffer: released more often than retained")
	}
	if refs != 0 || b.escaped.Load() {
		return
	}
	if Checked {
		overwrite(b.whole)
	}
	if b.pool != nil {
		b.pool.Put(b)
	}
}

// Shared reports whether anyone but the caller holds a reference.
func (b *Buf) Shared() bool { return b != nil && b.refs.Load() > 1 }

// Escape records that the bytes were handed to the application for good: they
// are never pooled or overwritten. The caller must hold a reference.
func (b *Buf) Escape() {
	// This runs for every batch, and a load is far cheaper than a store.
	if b != nil && !b.escaped.Load() {
		b.escaped.Store(true)
	}
}

func overwrite(b []byte) {
	b[0] = poison
	for done := 1; done < len(b); done *= 2 {
		copy(b[done:], b[:done])
	}
}
