// Package lease holds what the loop and a reader share about one partition:
// whether its records may be delivered, and which of them are done.
//
// A lease starts when a partition is assigned, and again at each Seek. The loop
// changes it through a Control, and the reader through a Progress. Either side
// may look at the Lease itself, and events use it to name a lease.
//
// This state is shared, not sent, because it is touched for every record. A mark
// in order costs one compare-and-swap and wakes nobody. An Ack out of order takes
// the lease's lock, and so does the loop when it collects the marks.
package lease

import (
	"context"
	"math"
	"sync"
	"sync/atomic"

	"github.com/kloop/kloop/internal/await"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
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

// Owner identifies the consumer and the subscription that deliver a lease's records.
type Owner struct{ Consumer, Subscription uint64 }

// Config is what is fixed for the life of a lease.
type Config struct {
	kafka.TopicPartition
	TopicID kafka.TopicID
	Owner   Owner
	// Manual is set if the application marks the records.
	Manual bool
	// NoCommitUntilMarked keeps Done at 0 until a record is done, as after a Seek.
	NoCommitUntilMarked bool
}

// Lease is the view of a lease that both sides have. It changes nothing.
type Lease struct {
	Config
	// AssignmentCtx ends when the partition is taken away. A Seek's new lease shares it.
	AssignmentCtx context.Context

	marks         atomic.Int64
	taken         atomic.Int64
	gate          atomic.Uint32
	backPressured atomic.Bool
	gateChanged   func(*Lease)
	gateChanges   atomic.Pointer[atomic.Uint64]
	watchers      atomic.Int32
	marked        await.Signal

	mu            sync.Mutex
	tracker       tracker
	timeline      timeline
	start, passed int64
	ranges        finishedRanges
}

// New returns the two handles of a lease that has no position yet. It calls
// gateChanged whenever the result of Gate or Ready may have changed.
func New(assignment context.Context, cfg Config, gateChanged func(*Lease)) (*Control, *Progress) {
	p := &Progress{Lease: Lease{
		Config: cfg, AssignmentCtx: assignment, gateChanged: gateChanged,
		tracker: tracker{NoCommitUntilMarked: cfg.NoCommitUntilMarked}, start: -1,
	}}
	return &Control{&p.Lease}, p
}

// Gate returns why records may not be delivered; zero if they may.
func (l *Lease) Gate() Gate { return Gate(l.gate.Load()) }

// CountGateChanges has a counter raised after each change of the gate. One counter
// can serve many leases, so Run need not look at each of them for every record.
func (l *Lease) CountGateChanges(counter *atomic.Uint64) { l.gateChanges.Store(counter) }

// BackPressured reports whether Run has too many of the lease's records in flight.
func (l *Lease) BackPressured() bool { return l.backPressured.Load() }

// Ready reports whether the reader should take more of the lease's records.
func (l *Lease) Ready() bool { return l.Gate() == 0 && !l.BackPressured() }

// Err is nil while the lease is live, and then says what ended it.
func (l *Lease) Err() error {
	switch {
	case l.marks.Load() >= 0:
		return nil
	case l.AssignmentCtx.Err() != nil:
		return fault.ErrNotAssigned
	}
	return fault.ErrSeeked
}

// Taken is the end of the last record that the reader has taken.
func (l *Lease) Taken() int64 { return l.taken.Load() }

// Done is the offset before which all is done, or 0 if nothing is.
func (l *Lease) Done() (done int64) {
	l.with(func(t *tracker) { done = t.Done() })
	return done
}

// Snapshot is how far a lease has come. Its offsets, apart from Done, are -1 before Begin.
type Snapshot struct {
	// Reached is how far the reader has come, and Next where delivery goes on.
	// They differ when records were put back.
	Reached, Next int64
	// Unfinished counts the offsets that are delivered but not done, including those
	// without a record. Oldest is the first such record, or -1.
	Unfinished, Oldest int64
	// Done is [Lease.Done] at the same moment.
	Done int64
}

// Snapshot looks at the records that end at or before upTo.
func (l *Lease) Snapshot(upTo int64) Snapshot {
	s := Snapshot{Reached: -1, Next: -1, Oldest: -1}
	l.with(func(t *tracker) {
		s.Done = t.Done()
		if l.start < 0 {
			return
		}
		taken := l.Taken() // once, since the reader may be taking more
		upTo = min(upTo, taken)
		s.Reached = max(l.start, l.passed, taken)
		s.Next = max(l.start, t.Next(s.Reached))
		s.Oldest = l.oldest(upTo)
		for open := range t.Unfinished(l.start, upTo) {
			s.Unfinished += open.end - open.from
		}
	})
	return s
}

// Oldest returns Snapshot's field of that name, without the cost of counting.
func (l *Lease) Oldest(upTo int64) (offset int64) {
	l.with(func(*tracker) { offset = l.oldest(upTo) })
	return offset
}

func (l *Lease) oldest(upTo int64) int64 {
	for open := range l.tracker.Unfinished(l.start, min(upTo, l.Taken())) {
		return min(l.tracker.recordAt(open.from), upTo)
	}
	return -1
}

// Watch makes Changed fire on every mark, until the returned function is called.
func (l *Lease) Watch() (stop func()) {
	l.watchers.Add(1)
	return func() { l.watchers.Add(-1) }
}

// Changed is closed at the next mark, or at the end of a watched lease.
func (l *Lease) Changed() <-chan struct{} { return l.marked.Next() }

func (l *Lease) mark(end int64) bool {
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

// with calls f on the tracker, with the marks that came in applied, and then
// publishes how far it got, so that the next Ack in turn needs no lock.
func (l *Lease) with(f func(*tracker)) {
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

func (l *Lease) update(f func(*tracker)) {
	l.with(f)
	l.notify()
}

func (l *Lease) notify() {
	if l.watchers.Load() > 0 {
		l.marked.Fire()
	}
}
