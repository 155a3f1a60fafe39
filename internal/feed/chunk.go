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
	// LookAgainAt belongs to the reader. Records below it lie before End and before
	// the next range that an earlier owner has finished.
	LookAgainAt int64
	Decoder     batch.Decoder
	// Buf is a reference to the reply, which the reader releases. A dropped chunk
	// may still be in use, so its reference is left to the garbage collector.
	Buf *buffer.Buf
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
	fed      bool // it has had a chunk
	arrived  bool // it is in Feed.arrivals
}

func (q *queue) drop() {
	for _, c := range q.chunks {
		c.dropped.Store(true)
	}
	q.chunks = nil
}

// NewLease starts a lease. The reader gets its own handle with the lease's first
// chunk. Ending the lease drops its chunks.
func (w *Writer) NewLease(assignment context.Context, tp kafka.TopicPartition, id kafka.TopicID, manual, noCommitUntilMarked bool) *lease.Control {
	cfg := lease.Config{TopicPartition: tp, TopicID: id, Owner: w.Owner, Manual: manual, NoCommitUntilMarked: noCommitUntilMarked}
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
		q.fed = true
		if len(q.chunks) == 1 {
			w.arrive(q)
		}
	})
}

// DropChunks empties a lease's queue.
func (w *Writer) DropChunks(l *lease.Control) {
	w.withQueue(l.Lease, func(q *queue) {
		q.drop()
		w.arrive(q)
	})
}

// HasArrivals reports whether NextArrival has a lease to return. It is one atomic
// load, made for each record.
func (r *Reader) HasArrivals() bool { return r.hasArrivals.Load() }

// NextArrival returns a lease that the reader should look at again, or nil. Its
// queue has stopped being empty or has been dropped, or its gate has changed.
func (r *Reader) NextArrival() *lease.Progress {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.nextArrival == len(r.arrivals) {
		clear(r.arrivals)
		r.arrivals, r.nextArrival = r.arrivals[:0], 0
		r.hasArrivals.Store(false)
		return nil
	}
	q := r.arrivals[r.nextArrival]
	r.nextArrival++
	q.arrived = false
	return q.progress
}

// Head returns the oldest chunk of a lease, or nil. It stays there until Finish.
func (r *Reader) Head(p *lease.Progress) (c *Chunk) {
	r.withQueue(&p.Lease, func(q *queue) {
		if len(q.chunks) > 0 {
			c = q.chunks[0]
		}
	})
	return c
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
		f.arrive(q)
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

func (f *Feed) arrive(q *queue) {
	if q.fed && !q.arrived {
		q.arrived = true
		f.arrivals = append(f.arrivals, q)
		f.hasArrivals.Store(true)
	}
}
