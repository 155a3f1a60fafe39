package flow

import (
	"cmp"
	"slices"
	"time"
)

const (
	// chunkOverhead is charged for each chunk, for the structures around it.
	chunkOverhead = 512
	// longStay is how long a chunk is buffered before its reader counts as slow.
	longStay = 250 * time.Millisecond
)

// Memory is a buffer that chunks point into. It is charged in full, to each quota
// with a chunk in it, until the last of those has been released.
type Memory struct {
	Bytes   int
	chunks  int
	charges []*charge
}

type charge struct {
	memory *Memory
	quota  *Quota
	chunks int
}

// Data describes one partition's records in a reply.
type Data struct {
	Bytes, Batches int
	// CutOff is the size of the incomplete batch that followed them.
	CutOff int
	// Left is about how many more bytes the log has.
	Left int
}

type chunk struct {
	id      uint64
	bytes   int
	arrived time.Time
	charge  *charge // nil for a chunk with no data
}

// Buffered reports whether the reader has yet to finish a chunk.
func (w *Window) Buffered() bool { return len(w.chunks) > 0 }

// FilledAt is when the last chunk came.
func (w *Window) FilledAt() time.Time { return w.filledAt }

// CompareTurns orders windows by their last chunks, the oldest first.
func (w *Window) CompareTurns(other *Window) int { return cmp.Compare(w.lastChunk, other.lastChunk) }

// WouldPin reports whether a chunk of this size should be copied out of its reply,
// because it would keep much else in memory while it waits.
func (w *Window) WouldPin(now time.Time, bytes, replyBytes int) bool {
	quota := w.quota.controller.quotaBytes()
	switch {
	case bytes > replyBytes/4*3 || replyBytes < quota/1024:
		return false
	case replyBytes > quota/2:
		return true
	case w.Buffered() && now.Sub(w.chunks[0].arrived) >= longStay:
		return true
	case w.lastStay < 0:
		return !w.quota.readsQuickly && w.quota.used > 0 // the first reply shows how fast the reader is
	}
	return w.lastStay >= longStay
}

// Fill buffers a chunk, and returns the id for its Release. memory is nil if the
// chunk has no data.
func (w *Window) Fill(now time.Time, data Data, memory *Memory) uint64 {
	c := chunk{id: w.quota.controller.nextSerial(), bytes: data.Bytes, arrived: now}
	if w.batch > 0 && data.Left > 0 {
		// Batches of one size are not cut off once that size is known. These vary.
		w.cutOff = max(data.CutOff, (3*w.cutOff+data.CutOff)/4)
	}
	if memory != nil {
		c.charge = memory.hold(w.quota)
		w.batch = data.Bytes / max(data.Batches, 1)
		if w.link != nil {
			w.link.batch = w.batch
		}
	}
	if w.lastChunk == 0 && w.link != nil {
		w.link.noteFirstChunk(data)
	}
	w.left = data.Left
	if data.Left > 0 {
		w.grow(now, data.Bytes)
	}
	w.chunks = append(w.chunks, c)
	w.buffered += c.bytes
	w.filledAt, w.lastChunk = now, c.id
	return c.id
}

// Release says that the reader has finished the oldest chunk. One that was
// dropped meanwhile is ignored.
func (w *Window) Release(now time.Time, id uint64) {
	if len(w.chunks) == 0 || w.chunks[0].id != id {
		return
	}
	c := w.chunks[0]
	w.chunks = slices.Delete(w.chunks, 0, 1)
	w.buffered -= c.bytes
	c.charge.release()
	w.lastStay = now.Sub(c.arrived)
	if w.left > 0 {
		w.quota.readsQuickly = w.lastStay < longStay
	}
	w.shrink()
}

// Drop forgets every chunk. The next fetch is small again, as it may be dropped too.
func (w *Window) Drop() {
	for _, c := range w.chunks {
		c.charge.release()
	}
	w.chunks, w.buffered, w.left, w.lastStay = nil, 0, 0, -1
	w.size = min(w.size, max(startBytes, w.quota.controller.cfg.PartitionBytes))
}

func (m *Memory) hold(q *Quota) *charge {
	i := slices.IndexFunc(m.charges, func(c *charge) bool { return c.quota == q })
	if i < 0 {
		i = len(m.charges)
		m.charges = append(m.charges, &charge{memory: m, quota: q})
	}
	c := m.charges[i]
	if m.chunks == 0 {
		q.controller.used += m.Bytes
	}
	if c.chunks == 0 {
		q.used += m.Bytes
	}
	m.chunks++
	c.chunks++
	q.controller.used += chunkOverhead
	q.used += chunkOverhead
	return c
}

func (c *charge) release() {
	if c == nil {
		return
	}
	m, q := c.memory, c.quota
	m.chunks--
	c.chunks--
	q.controller.used -= chunkOverhead
	q.used -= chunkOverhead
	if m.chunks == 0 {
		q.controller.used -= m.Bytes
	}
	if c.chunks == 0 {
		q.used -= m.Bytes
	}
}
