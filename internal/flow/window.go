package flow

import (
	"cmp"
	"time"
)

const (
	// growth multiplies a window that the reader has emptied before it was refilled.
	growth = 4
	// minTurnBytes is the least that a partition gets when many take turns.
	minTurnBytes = 128 << 10
	// cutOffRatio keeps a fetch this many times as large as the cut-off batch at its
	// end, which the broker has to send again.
	cutOffRatio = 16
	// manyBatches is the size of a fetch in batches from which a cut-off one is negligible.
	manyBatches = 32
	// manyBacklogs is after how many small backlogs the next is taken to be small too.
	manyBacklogs = 4
	// maxChunks bounds the chunks that wait in one partition.
	maxChunks = 16
)

// Mode says how a partition is to be fetched.
type Mode uint8

// The modes.
const (
	Closed  Mode = iota // the fetch gate is shut
	Wait                // not until the reader has taken more
	Poll                // in the broker's long poll
	CatchUp             // with a grant, for which it has queued
)

// Window is one partition's buffer, and the size of its next fetch.
type Window struct {
	quota *Quota
	link  *Link // nil while it is closed
	mode  Mode
	// These say how the quota and the link count it.
	lag               Lag
	starved, unserved bool
	// quiet is set from the time that it is polled at the end of its log until its next grant.
	quiet bool
	place place

	size   int
	left   int // about how much the log had after the last chunk
	batch  int // the mean size of the last chunk's batches, or 0
	cutOff int // the most that has lately been cut off

	chunks    []chunk
	buffered  int
	filledAt  time.Time
	lastChunk uint64
	// lastStay is how long the last chunk stayed in the buffer; -1 before the first.
	lastStay time.Duration
}

// NewWindow returns a closed window that is charged to the quota.
func (q *Quota) NewWindow() *Window {
	return &Window{quota: q, size: cmp.Or(q.controller.cfg.PartitionBytes, startBytes), lastStay: -1}
}

// Lag is where a partition stands in its log.
type Lag uint8

// The lags.
const (
	Unknown Lag = iota
	AtEnd
	NearEnd // behind by a few records
	Behind
)

// IsBehind reports whether the log is known to have more records.
func (l Lag) IsBehind() bool { return l >= NearEnd }

// Open says that the partition may be fetched over a link, and returns how. Call
// it again after each reply and each Release, but not while a grant is in flight.
func (w *Window) Open(l *Link, lag Lag) Mode {
	w.count(-1)
	if w.link != l {
		w.place = place{}
	}
	if lag == NearEnd {
		// One that has had no records yet is taken for quiet, as no poll could show it.
		w.quiet, lag = w.quiet || w.lastChunk == 0, Behind
	}
	w.link, w.lag = l, lag
	w.setUnserved(lag != AtEnd && w.lastChunk == 0)
	switch {
	case w.quota.exhausted || w.full():
		w.mode, w.place = Wait, place{}
	case lag == Behind:
		w.mode = CatchUp
		w.enqueue()
	default:
		w.mode, w.place, w.quiet = Poll, place{}, lag == AtEnd
	}
	w.starved = w.mode == Wait && len(w.chunks) == 0
	w.count(+1)
	return w.mode
}

// Close says that the partition may not be fetched. Its buffer stays.
func (w *Window) Close() {
	w.count(-1)
	w.link, w.mode, w.place = nil, Closed, place{}
	w.setUnserved(false)
}

// Expect says that a closed window will be opened soon.
func (w *Window) Expect() { w.setUnserved(w.lastChunk == 0) }

func (w *Window) setUnserved(on bool) {
	switch {
	case on && !w.unserved:
		w.quota.unserved++
	case !on && w.unserved:
		w.quota.unserved--
	}
	w.unserved = on
}

// count adds an open window to the counts of its quota and link, or takes it out.
func (w *Window) count(change int) {
	if w.mode == Closed {
		return
	}
	w.quota.open += change
	switch w.lag {
	case Behind:
		w.quota.behind += change
		w.link.behind += change
	case Unknown:
		w.link.unknown += change
	case AtEnd, NearEnd:
	}
	if w.starved {
		w.quota.starved += change
	}
}

// full reports whether enough waits behind the chunk that is being read.
func (w *Window) full() bool {
	q := w.quota
	if w.lag != Behind && q.used > q.limit(prefetch) {
		// Memory is short, so the polled partitions share what is kept for them.
		if w.buffered > q.controller.quotaBytes()/8/(q.open+1) {
			return true
		}
	}
	return len(w.chunks) >= maxChunks || len(w.chunks) >= 2 && w.buffered >= min(w.size, w.fairBytes())
}

// PollBytes is the most that a long poll asks for from the partition. Polls are
// not granted, so with many partitions each asks for little until it proves to be behind.
func (w *Window) PollBytes() int {
	q := w.quota
	fair := max(q.limit(prefetch)/max(q.open, 1), minTurnBytes)
	return w.wholeBatches(min(w.size, fair, q.limit(prefetch)/2))
}

// fairBytes is an equal part for each partition that is behind. One more part is left
// for the reply that is being read while the others are on their way. Neighbours
// whose lag is not known yet are likely to be behind too. Under a slow reader each
// partition holds two chunks, so each is half the size.
func (w *Window) fairBytes() int {
	q := w.quota
	bytes := q.limit(prefetch) / (q.behind + w.link.unknown*len(q.controller.links) + 1)
	if !q.readsQuickly {
		return bytes / 2
	}
	return bytes
}

// wanted is what the partition should get in its next grant.
func (w *Window) wanted() int {
	fair := max(w.fairBytes(), minTurnBytes)
	if w.lastChunk == 0 && w.link.smallBacklogs >= manyBacklogs {
		fair = minTurnBytes // so that more of them fit into one fetch
	}
	bytes := max(min(w.size, fair), cutOffRatio*w.cutOff)
	if fair < w.size && w.left > 0 && w.left <= bytes/2*3 {
		// The end is near. One fetch should reach it, and leave the rest of the room to others.
		bytes = w.left + w.left/4 + w.batch
	}
	return min(bytes, w.quota.limit(prefetch)/2)
}

// wholeBatches rounds down to a number of batches, at least one, so that little
// is cut off. It leaves some room for batches to vary, and keeps to the user's cap.
func (w *Window) wholeBatches(bytes int) int {
	batch := cmp.Or(w.batch, w.link.batch)
	if batch > 0 && bytes < manyBatches*batch {
		bytes = max(bytes/batch, 1)*batch + batch/64
	}
	return max(min(bytes, w.quota.controller.cfg.partitionCap()), 1)
}

// Missed says that a fetch brought nothing for the partition although it is
// behind. Its next batch may be larger than what it asked for.
func (w *Window) Missed() {
	w.batch = min(2*w.batch, maxFetchBytes, w.quota.limit(prefetch)/4)
}

// grow follows a chunk that left the partition behind. If the reader had emptied
// the buffer by then, it reads faster than fetches of this size come.
func (w *Window) grow(now time.Time, bytes int) {
	if len(w.chunks) > 0 || w.link == nil {
		return
	}
	most := max(w.link.windowBytes(), w.quota.controller.cfg.PartitionBytes)
	w.size = min(max(w.size, growth*bytes), most)
	if w.lastStay < longStay {
		w.link.readerWaitedAt = now
	}
}

// shrink follows a chunk that has been read. If it lasted for several fetches,
// half as much would have kept the reader busy.
func (w *Window) shrink() {
	if w.link == nil || w.lastStay < max(4*w.link.took, longStay) {
		return
	}
	fair := w.fairBytes()
	least := max(min(startBytes, fair), minTurnBytes)
	w.size = min(w.size, max(min(w.size, fair)/2, least))
}
