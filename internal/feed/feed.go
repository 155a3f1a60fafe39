// Package feed carries fetched data, callbacks and errors from the loop to the
// reader of one subscription.
//
// The loop holds the Writer and the application's side holds the Reader. Either
// side may look at the Feed itself, and events use it to name a subscription.
package feed

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kloop/kloop/internal/await"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

// Phase is a subscription's place in its life. It only moves forward.
type Phase uint8

// The phases.
const (
	PhaseRunning Phase = iota
	PhaseStopped
	PhaseEnding // Unsubscribe or Close is under way
	PhaseEnded  // everything is released; an OnLost may still be queued
)

// CallbackKind names a listener's field.
type CallbackKind uint8

// The kinds.
const (
	OnAssigned CallbackKind = iota
	OnRevoked
	OnLost
	OnGap
)

// Callback asks a subscription's reader to call its listener.
type Callback struct {
	Kind       CallbackKind
	Partitions []kafka.TopicPartition // sorted
	Gap        kafka.Gap
	// Ctx ends at a revocation's Deadline, or on loss.
	Ctx      context.Context
	Deadline time.Time
}

// Failure is an error for a reader. It lapses when Lease, if set, ends.
type Failure struct {
	Key   string
	Lease *lease.Lease
	Err   error
}

// State is what a reader sees of its subscription.
type State struct {
	Phase  Phase
	Fatal  error
	Probed bool // the loop wants a ReaderAlive event
}

// Feed is the view of a feed that both sides have.
type Feed struct {
	Owner lease.Owner
	// Result is the outcome of Unsubscribe, or of this subscription's part in Close.
	Result *await.Outcome

	wake            chan struct{}
	hasControlEvent atomic.Bool
	hasArrivals     atomic.Bool
	exhausted       atomic.Bool
	hasReader       atomic.Bool
	pollOutstanding atomic.Bool

	mu          sync.Mutex
	state       State
	callbacks   []*Callback
	failures    []Failure
	queues      map[*lease.Lease]*queue // of the live leases
	arrivals    []*queue                // the reader has yet to see those from nextArrival on
	nextArrival int
}

// New returns the two handles of an empty feed. The writer fires changed when a
// caller of Close or Unsubscribe may have work to do.
func New(owner lease.Owner, changed *await.Signal) (*Writer, *Reader) {
	r := &Reader{Feed{Owner: owner, Result: await.NewOutcome(), wake: make(chan struct{}, 1), queues: map[*lease.Lease]*queue{}}}
	return &Writer{&r.Feed, changed}, r
}

// WakeReader wakes the reader, or keeps it from its next sleep.
func (f *Feed) WakeReader() { await.Wake(f.wake) }

// Callbacks returns the queued callbacks, oldest first.
func (f *Feed) Callbacks() (all []*Callback) {
	f.update(func() { all = slices.Clone(f.callbacks) })
	return all
}

// update makes a change under the lock, and brings HasControlEvent up to date.
func (f *Feed) update(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
	s := f.state
	f.hasControlEvent.Store(s.Phase != PhaseRunning || s.Fatal != nil || s.Probed || len(f.callbacks)+len(f.failures) > 0)
}

// remove takes a callback out of the queue, and reports whether it was there.
func (f *Feed) remove(cb *Callback) (found bool) {
	f.update(func() {
		if i := slices.Index(f.callbacks, cb); i >= 0 {
			f.callbacks, found = slices.Delete(f.callbacks, i, i+1), true
		}
	})
	return found
}
