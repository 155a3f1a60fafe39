package events

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kloop/kloop/internal/kafka"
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
	Lease *Lease
	Err   error
}

// View is what a reader sees of its subscription.
type View struct {
	Phase  Phase
	Fatal  error
	Probed bool // the loop wants a Present event
}

// Feed carries chunks, callbacks and errors from the loop to one subscription.
type Feed struct {
	Port *Port
	// Result is the outcome of Unsubscribe, or of this subscription's part in Close.
	Result *Outcome
	// Attended is set while the subscription has a reader, and Lent if the last one
	// was a Poll that returned records.
	Attended, Lent atomic.Bool

	wake      chan struct{}
	attention atomic.Bool
	exhausted atomic.Bool

	mu        sync.Mutex
	view      View
	callbacks []*Callback
	failures  []Failure
	ring      []*Lease // from turn on, the leases that may have chunks
	turn      int
}

// NewFeed returns an empty feed.
func NewFeed(port *Port) *Feed {
	return &Feed{Port: port, Result: newOutcome(), wake: make(chan struct{}, 1)}
}

// Wake is the channel on which the reader sleeps.
func (f *Feed) Wake() <-chan struct{} { return f.wake }

// Poke wakes the reader.
func (f *Feed) Poke() { poke(f.wake) }

// Attention reports whether something other than records waits for the reader.
// It is one atomic load, made for each record.
func (f *Feed) Attention() bool { return f.attention.Load() }

// edit runs f under the lock and brings Attention up to date.
func (f *Feed) edit(change func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	change()
	v := f.view
	f.attention.Store(v.Phase != PhaseRunning || v.Fatal != nil || v.Probed || len(f.callbacks)+len(f.failures) > 0)
}

// announce is edit for a change that the reader or a closer must hear of.
func (f *Feed) announce(change func()) {
	f.edit(change)
	f.Poke()
	f.Port.Changed.Fire()
}

// SetPhase moves the subscription on.
func (f *Feed) SetPhase(p Phase) { f.announce(func() { f.view.Phase = max(f.view.Phase, p) }) }

// SetFatal ends every read with err, now and later.
func (f *Feed) SetFatal(err error) { f.announce(func() { f.view.Fatal = err }) }

// Probe asks the reader to show that it is there.
func (f *Feed) Probe() { f.announce(func() { f.view.Probed = true }) }

// Look returns the view, and takes the probe.
func (f *Feed) Look() (v View) {
	f.edit(func() { v, f.view.Probed = f.view, false })
	return v
}

// Peek returns the view.
func (f *Feed) Peek() (v View) {
	f.edit(func() { v = f.view })
	return v
}

// SetExhausted says whether every partition has been read to its end.
func (f *Feed) SetExhausted(on bool) {
	if f.exhausted.Swap(on) != on {
		f.Poke()
	}
}

// Exhausted returns what SetExhausted has set.
func (f *Feed) Exhausted() bool { return f.exhausted.Load() }

// PostCallback queues a callback.
func (f *Feed) PostCallback(cb *Callback) {
	f.announce(func() { f.callbacks = append(f.callbacks, cb) })
}

// Callbacks returns the queued callbacks, oldest first.
func (f *Feed) Callbacks() (all []*Callback) {
	f.edit(func() { all = slices.Clone(f.callbacks) })
	return all
}

// Claim takes a callback out of the queue, to run it or to withdraw it. Only the
// first claim succeeds.
func (f *Feed) Claim(cb *Callback) (ok bool) {
	f.edit(func() {
		if i := slices.Index(f.callbacks, cb); i >= 0 {
			f.callbacks, ok = slices.Delete(f.callbacks, i, i+1), true
		}
	})
	return ok
}

// PostFailure queues an error, in place of a queued one with the same key.
func (f *Feed) PostFailure(failure Failure) {
	f.announce(func() {
		f.failures = slices.DeleteFunc(f.failures, func(old Failure) bool { return old.Key == failure.Key })
		f.failures = append(f.failures, failure)
	})
}

// TakeFailure returns the oldest error that still stands, or nil.
func (f *Feed) TakeFailure() (err error) {
	f.edit(func() {
		for len(f.failures) > 0 && err == nil {
			if first := f.failures[0]; first.Lease == nil || first.Lease.Err() == nil {
				err = first.Err
			}
			f.failures = f.failures[1:]
		}
	})
	return err
}
