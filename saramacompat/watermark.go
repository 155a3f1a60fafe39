package saramacompat

import "sync/atomic"

// watermarkInterval is how many offsets may be delivered before a cached high watermark
// is stale. sarama updates its own at each fetch, which can hold far more.
const watermarkInterval = 500

// highWatermark caches a partition's end. Programs ask for it with each message, and
// asking the kloop consumer that often would be slow.
type highWatermark struct {
	next         atomic.Int64 // the offset after the last one delivered
	cached       atomic.Int64
	nextAtUpdate atomic.Int64
}

// update stores a newer end. Calls must not overlap.
func (w *highWatermark) update(end int64) {
	w.cached.Store(max(w.cached.Load(), end))
	w.nextAtUpdate.Store(w.next.Load())
}

func (w *highWatermark) isStale() bool {
	next := w.next.Load()
	return next > w.cached.Load() || next-w.nextAtUpdate.Load() >= watermarkInterval
}

func (w *highWatermark) get() int64 { return max(w.cached.Load(), w.next.Load()) }
