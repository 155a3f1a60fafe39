package feed

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

// Chunk is one partition's part of a fetch reply, still encoded. The reader
// posts a ChunkRead event once it has taken every record.
type Chunk struct {
	Lease *lease.Lease
	// The chunk covers the offsets from From up to End. It may have no records.
	From, End int64
	Decoder   batch.Decoder
	// Buf is a reference to the reply, which the reader releases. A dropped chunk
	// may still be in use, so its reference is left to the garbage collector.
	Buf *buffer.Buf
	// Left counts the unread chunks of the same reply.
	Left *atomic.Int32
	// ID is the fetcher's name for the chunk.
	ID uint64

	dropped atomic.Bool
}

// Dropped reports whether the loop has taken the chunk out of its queue.
func (c *Chunk) Dropped() bool { return c.dropped.Load() }

// queue holds the chunks of one lease, oldest first. Feed.mu guards it.
type queue struct {
	progress *lease.Progress
	chunks   []*Chunk
	inRing   bool
}

func (q *queue) drop() {
	for _, c := range q.chunks {
		c.dropped.Store(true)
	}
	q.chunks = nil
}

// NewLease starts a lease. The reader gets its own handle with the lease's first
// chunk. Ending the lease drops its chunks.
func (w *Writer) NewLease(assignment context.Context, tp kafka.TopicPartition, manual, noCommitUntilMarked bool) *lease.Control {
	cfg := lease.Config{TopicPartition: tp, Owner: w.Owner, Manual: manual, NoCommitUntilMarked: noCommitUntilMarked}
	control, progress := lease.New(assignment, cfg, w.gateChanged)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.queues[control.Lease] = &queue{progress: progress}
	return control
}

// Push queues a chunk behind the others of its lease. The reader sees it at the
// next WakeReader, if not before.
func (w *Writer) Push(c *Chunk) {
	w.withQueue(c.Lease, func(q *queue) {
		q.chunks = append(q.chunks, c)
		w.schedule(q)
	})
}

// DropChunks empties a lease's queue.
func (w *Writer) DropChunks(l *lease.Control) { w.withQueue(l.Lease, (*queue).drop) }

// NextChunk returns the ready lease whose turn it is and its oldest chunk, or nil
// for both. The chunk stays in its queue until Finish.
func (r *Reader) NextChunk() (*lease.Progress, *Chunk) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.turn < len(r.ring) {
		q := r.ring[r.turn]
		r.ring[r.turn], q.inRing = nil, false
		r.turn++
		if r.turn*2 >= len(r.ring) {
			r.ring, r.turn = slices.Delete(r.ring, 0, r.turn), 0
		}
		if len(q.chunks) > 0 && q.progress.Ready() {
			r.schedule(q)
			return q.progress, q.chunks[0]
		}
	}
	return nil, nil
}

// Finish takes a chunk that has been read out of its queue.
func (r *Reader) Finish(c *Chunk) {
	r.withQueue(c.Lease, func(q *queue) {
		if len(q.chunks) > 0 && q.chunks[0] == c {
			q.chunks = slices.Delete(q.chunks, 0, 1)
		}
	})
}

// gateChanged makes the reader look at a lease again.
func (f *Feed) gateChanged(l *lease.Lease) {
	f.withQueue(l, func(q *queue) {
		if l.Gate()&lease.Ended != 0 {
			q.drop()
			delete(f.queues, l)
		}
		f.schedule(q)
	})
	f.WakeReader()
}

// withQueue calls use under the lock, unless the lease has ended.
func (f *Feed) withQueue(l *lease.Lease, use func(*queue)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if q := f.queues[l]; q != nil {
		use(q)
	}
}

func (f *Feed) schedule(q *queue) {
	if !q.inRing && len(q.chunks) > 0 {
		q.inRing = true
		f.ring = append(f.ring, q)
	}
}
