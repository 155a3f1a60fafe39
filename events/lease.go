package events

import (
	"context"
	"math"
	"sync"
	"sync/atomic"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/offsets"
)

// Gate is the set of reasons for not delivering a lease's records.
type Gate uint32

// The reasons.
const (
	Paused Gate = 1 << iota
	Halted      // stopped, or being revoked
	Ended
)

// endedBit shares a word with the marks, so that a mark either lands before the
// end of the lease and is committed, or fails.
const endedBit = math.MinInt64

// Lease is one spell of reading a partition, and the mailbox for its marks. Only
// the loop opens, gates and ends it. A mark costs one compare-and-swap and wakes
// nobody; the loop collects it when it needs it.
type Lease struct {
	kafka.TopicPartition
	Feed   *Feed
	Manual bool
	// Tenure ends when the partition is taken away. A Seek's new lease shares it.
	Tenure context.Context
	// Cursor belongs to the subscription's reader.
	Cursor Cursor
	// Shuffled is set if the last Run on the lease handles records out of order.
	Shuffled atomic.Bool

	marks   atomic.Int64
	taken   atomic.Int64
	gate    atomic.Uint32
	clogged atomic.Bool
	watched atomic.Int32
	changed Signal

	mu            sync.Mutex
	tracker       offsets.Tracker
	start, passed int64

	// Guarded by Feed.mu.
	chunks []*Chunk
	queued bool
}

// Cursor is how far a reader has come.
type Cursor struct {
	Started bool
	Next    int64 // everything before it has been taken or passed
	LastEnd int64 // the end of the last record taken; 0 before the first
}

// NewLease returns a lease with no position. A quiet one has nothing done until
// one of its records is.
func NewLease(tenure context.Context, feed *Feed, tp kafka.TopicPartition, manual, quiet bool) *Lease {
	return &Lease{TopicPartition: tp, Feed: feed, Manual: manual, Tenure: tenure, tracker: offsets.Tracker{Quiet: quiet}, start: -1}
}

// Gate returns why records may not be delivered; zero if they may.
func (l *Lease) Gate() Gate { return Gate(l.gate.Load()) }

// Ready reports whether the reader should take more of the lease's records.
func (l *Lease) Ready() bool { return l.gate.Load() == 0 && !l.clogged.Load() }

// SetGate sets or clears a reason.
func (l *Lease) SetGate(reason Gate, on bool) {
	if on {
		l.gate.Or(uint32(reason))
	} else {
		l.gate.And(^uint32(reason))
	}
	l.Feed.offer(l)
}

// SetClogged says whether Run has too many of the lease's records in flight.
func (l *Lease) SetClogged(on bool) {
	if l.clogged.Swap(on) && !on {
		l.Feed.offer(l)
		l.Feed.Port.PostLazy(Unclogged{Lease: l})
		l.Feed.Port.Nudge()
	}
}

// Clogged returns what SetClogged has set.
func (l *Lease) Clogged() bool { return l.clogged.Load() }

// Err is nil while the lease is live, and then says what ended it.
func (l *Lease) Err() error {
	switch {
	case l.marks.Load() >= 0:
		return nil
	case l.Tenure.Err() != nil:
		return fault.ErrNotAssigned
	}
	return fault.ErrSeeked
}

// Mark finishes everything before end. It reports whether the lease was live.
func (l *Lease) Mark(end int64) bool {
	for {
		marks := l.marks.Load()
		if marks < 0 || end <= marks {
			return marks >= 0
		}
		if l.marks.CompareAndSwap(marks, end) {
			l.notify()
			return true
		}
	}
}

// Ack finishes one record's span. It reports whether the lease was live.
func (l *Lease) Ack(from, end int64) bool {
	if from <= l.marks.Load() {
		return l.Mark(end)
	}
	live := false
	l.update(func(t *offsets.Tracker) {
		if live = l.marks.Load() >= 0; live {
			t.Ack(from, end)
		}
	})
	return live
}

// with calls f on the tracker, with the marks that came in applied, and then
// publishes how far it got, so that the next Ack in turn needs no lock.
func (l *Lease) with(f func(*offsets.Tracker)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.tracker.Mark(l.marks.Load() &^ endedBit)
	f(&l.tracker)
	for {
		marks, done := l.marks.Load(), l.tracker.Done()
		if marks < 0 || done <= marks || l.marks.CompareAndSwap(marks, done) {
			return
		}
	}
}

func (l *Lease) update(f func(*offsets.Tracker)) {
	l.with(f)
	l.notify()
}

func (l *Lease) notify() {
	if l.watched.Load() > 0 {
		l.changed.Fire()
	}
}

// Take says that the reader has taken the record that ends at end.
func (l *Lease) Take(end int64) { l.taken.Store(end) }

// Taken is the end of the last record that the reader has taken.
func (l *Lease) Taken() int64 { return l.taken.Load() }

// Pass says that the reader found no record between from and end.
func (l *Lease) Pass(from, end int64) {
	l.with(func(t *offsets.Tracker) {
		if l.marks.Load() >= 0 {
			l.passed = end
			t.Pass(from, end)
		}
	})
}

// Unread says that a record was put back undelivered or unfinished.
func (l *Lease) Unread(from, end int64) { l.update(func(t *offsets.Tracker) { t.Unread(from, end) }) }

// Retake undoes the oldest Unread, and reports whether the record is still due.
func (l *Lease) Retake(end int64) (due bool) {
	l.with(func(t *offsets.Tracker) { due = t.Retake(end) })
	return due
}

// Begin sets the offset at which the lease starts.
func (l *Lease) Begin(offset int64) { l.with(func(*offsets.Tracker) { l.start = offset }) }

// Replace sets what is done, backwards too. The lease must be live.
func (l *Lease) Replace(done int64) {
	l.update(func(t *offsets.Tracker) {
		t.Mark(l.marks.Swap(done))
		t.Replace(done, l.Taken())
	})
}

// End refuses all later marks.
func (l *Lease) End() {
	l.update(func(t *offsets.Tracker) { t.Mark(l.marks.Or(endedBit) &^ endedBit) })
	l.SetGate(Ended, true)
}

// Done is the offset before which all is done, or 0 if nothing is.
func (l *Lease) Done() (done int64) {
	l.with(func(t *offsets.Tracker) { done = t.Done() })
	return done
}

// Progress is a snapshot of a lease. Its offsets are -1 before Begin.
type Progress struct {
	// Reached is how far the reader has come, and Next where delivery goes on.
	// They differ when records were put back.
	Reached, Next int64
	// Unfinished counts what is delivered but not done, from Oldest on.
	Unfinished, Oldest int64
}

// Progress looks at the records that end at or before upTo.
func (l *Lease) Progress(upTo int64) Progress {
	p := Progress{Reached: -1, Next: -1, Oldest: -1}
	l.with(func(t *offsets.Tracker) {
		if l.start >= 0 {
			p.Reached = max(l.start, l.passed, l.Taken())
			p.Next = max(l.start, t.Next(p.Reached))
			p.Unfinished, p.Oldest = t.Unfinished(l.start, min(upTo, l.Taken()))
		}
	})
	return p
}

// Watch makes Changed fire on every mark, until the returned function is called.
func (l *Lease) Watch() (stop func()) {
	l.watched.Add(1)
	return func() { l.watched.Add(-1) }
}

// Changed is closed at the next mark, or at the end of a watched lease.
func (l *Lease) Changed() <-chan struct{} { return l.changed.Next() }
