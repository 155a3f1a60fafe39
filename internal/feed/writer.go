package feed

import (
	"slices"

	"github.com/kloop/kloop/internal/await"
)

// Writer is the loop's handle on a feed.
type Writer struct {
	*Feed
	changed *await.Signal
}

// updateAndWake makes a change that the reader or a caller of Close must see.
func (w *Writer) updateAndWake(change func()) {
	w.update(change)
	w.WakeReader()
	w.changed.Fire()
}

// SetPhase moves the subscription on.
func (w *Writer) SetPhase(p Phase) {
	w.updateAndWake(func() { w.state.Phase = max(w.state.Phase, p) })
}

// SetFatal ends every read with err, now and later.
func (w *Writer) SetFatal(err error) { w.updateAndWake(func() { w.state.Fatal = err }) }

// Probe asks the reader to show that it is alive.
func (w *Writer) Probe() { w.updateAndWake(func() { w.state.Probed = true }) }

// SetExhausted says whether every partition has been read to its end.
func (w *Writer) SetExhausted(on bool) {
	if w.exhausted.Swap(on) != on {
		w.WakeReader()
	}
}

// PostCallback queues a callback.
func (w *Writer) PostCallback(cb *Callback) {
	w.updateAndWake(func() { w.callbacks = append(w.callbacks, cb) })
}

// Withdraw takes back a callback. It reports false if a reader has claimed it.
func (w *Writer) Withdraw(cb *Callback) bool { return w.remove(cb) }

// PostFailure queues an error, in place of a queued one with the same key.
func (w *Writer) PostFailure(failure Failure) {
	w.updateAndWake(func() {
		w.failures = slices.DeleteFunc(w.failures, func(old Failure) bool { return old.Key == failure.Key })
		w.failures = append(w.failures, failure)
	})
}

// HasReader reports whether a goroutine is reading the subscription. The answer
// can change at any moment, so shut a lease's gate first: a reader that enters
// after that takes none of the lease's records.
func (w *Writer) HasReader() bool { return w.hasReader.Load() }

// PollOutstanding reports whether the last reader was a Poll that returned
// records. Ask HasReader first, since a Poll sets this before it leaves.
func (w *Writer) PollOutstanding() bool { return w.pollOutstanding.Load() }
