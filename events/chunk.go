package events

import (
	"sync/atomic"

	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/buffer"
)

// Chunk is one partition's share of a fetch reply, still encoded. The reader
// posts it back to the loop once it has taken every record.
type Chunk struct {
	Message
	Lease *Lease
	// The chunk covers the offsets from From up to End. It may have no records.
	From, End int64
	Decoder   batch.Decoder
	// Buf is a reference to the reply, which the reader releases. A dropped chunk
	// may still be in use, so its reference is left to the garbage collector.
	Buf *buffer.Buf
	// Left counts the unread chunks of the same reply.
	Left *atomic.Int32
	// Ticket is the fetcher's name for the chunk.
	Ticket uint64

	dropped atomic.Bool
}

// Dropped reports whether the loop has taken the chunk out of its queue.
func (c *Chunk) Dropped() bool { return c.dropped.Load() }

// Push queues a chunk behind the others of its lease. The reader hears of it at
// the next Poke.
func (f *Feed) Push(c *Chunk) {
	f.mu.Lock()
	defer f.mu.Unlock()
	c.Lease.chunks = append(c.Lease.chunks, c)
	f.enqueue(c.Lease)
}

// DropChunks empties a lease's queue.
func (f *Feed) DropChunks(l *Lease) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, c := range l.chunks {
		c.dropped.Store(true)
	}
	l.chunks = nil
}

// NextChunk returns the oldest chunk of the ready lease whose turn it is, or nil.
// The chunk stays in its queue until Finish.
func (f *Feed) NextChunk() *Chunk {
	f.mu.Lock()
	defer f.mu.Unlock()
	for f.turn < len(f.ring) {
		l := f.ring[f.turn]
		f.ring[f.turn], l.queued = nil, false
		if f.turn++; f.turn*2 >= len(f.ring) {
			f.ring, f.turn = dropFront(f.ring, f.turn), 0
		}
		if len(l.chunks) > 0 && l.Ready() {
			f.enqueue(l)
			return l.chunks[0]
		}
	}
	return nil
}

// Finish takes a chunk that has been read out of its queue.
func (f *Feed) Finish(c *Chunk) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if l := c.Lease; len(l.chunks) > 0 && l.chunks[0] == c {
		l.chunks = dropFront(l.chunks, 1)
	}
}

// offer makes the reader look at a lease again.
func (f *Feed) offer(l *Lease) {
	f.mu.Lock()
	f.enqueue(l)
	f.mu.Unlock()
	f.Poke()
}

func (f *Feed) enqueue(l *Lease) {
	if !l.queued && len(l.chunks) > 0 {
		l.queued = true
		f.ring = append(f.ring, l)
	}
}

// dropFront removes the first n elements in place, so the memory is used again.
func dropFront[T any](s []*T, n int) []*T {
	kept := copy(s, s[n:])
	clear(s[kept:])
	return s[:kept]
}
