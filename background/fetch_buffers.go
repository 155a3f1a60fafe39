package background

import (
	"time"

	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/lease"
)

const (
	// bufferCheck is how often buffers are looked at while a partition waits for room.
	bufferCheck = time.Second
	// A partition that Run holds back has stalled once it has not moved for stallTime.
	// While others move, its turn may just be slow to come, and it gets busyStallTime.
	stallTime     = 2 * time.Second
	busyStallTime = 30 * time.Second
)

// bufferState is what evictIdleBuffers knows of one subscription.
type bufferState struct {
	nextCheck time.Time
	progress  map[*partition]progress
	movedAt   time.Time // when any of the partitions last moved
}

// progress is how far a reader had come in a partition, and since when.
type progress struct {
	taken, done int64
	since       time.Time
}

// evictIdleBuffers drops the buffers of paused and stalled partitions while others
// wait for the room. A partition that is merely slow keeps its buffer, and so does
// one whose pause is brief, or their records would be fetched twice.
func (f *fetching) evictIdleBuffers(sub *subscription) {
	b := &sub.buffers
	if f.now.Before(b.nextCheck) {
		return
	}
	if !sub.quota.Starved() || sub.phase != feed.PhaseRunning {
		*b = bufferState{}
		return
	}
	buffered := f.parts.filter(func(p *partition) bool { return p.sub == sub && p.fetch.Buffered() })
	b.observe(f.now, buffered)
	for _, p := range buffered {
		idle := f.now.Sub(b.progress[p].since)
		stalled := idle >= busyStallTime || f.now.Sub(b.movedAt) >= stallTime
		switch {
		case p.lease.Gate()&lease.Paused != 0 && idle >= bufferCheck:
			f.dropBuffer(p)
		case p.lease.BackPressured() && stalled:
			p.fetch.SetBackPressured(true)
			f.dropBuffer(p)
		}
	}
}

func (b *bufferState) observe(now time.Time, parts []*partition) {
	before := b.progress
	b.nextCheck, b.progress = now.Add(bufferCheck), make(map[*partition]progress, len(parts))
	for _, p := range parts {
		was, known := before[p]
		is := progress{p.lease.Taken(), p.lease.Done(), was.since}
		if !known || is != was {
			is.since, b.movedAt = now, now
		}
		b.progress[p] = is
	}
}

// dropOverdrawnBuffers makes room for a subscription that has just been added.
func (f *fetching) dropOverdrawnBuffers() {
	if !f.subs.has(func(sub *subscription) bool { return sub.quota.Overdrawn() }) {
		return
	}
	for _, p := range f.parts.filter(func(p *partition) bool { return p.fetch.Buffered() && p.sub.quota.Overdrawn() }) {
		f.dropBuffer(p)
	}
}

// dropBuffer drops a partition's buffer, to fetch it again from where the reader
// is. The reader may be further by now; it skips what it has seen.
func (f *fetching) dropBuffer(p *partition) {
	p.sub.Feed.DropChunks(p.lease)
	p.sub.Feed.WakeReader()
	p.fetch.Rewind(p.lease.Snapshot(0).Reached)
	f.again = true
}
