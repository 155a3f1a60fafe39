package feed

// Reader is the application's handle on a feed.
type Reader struct{ Feed }

// Enter says that a goroutine has started to read.
func (r *Reader) Enter() { r.hasReader.Store(true) }

// Leave says that the read has ended, and whether it was a Poll that returned records.
func (r *Reader) Leave(pollOutstanding bool) {
	r.pollOutstanding.Store(pollOutstanding)
	r.hasReader.Store(false)
}

// Wake is the channel on which the reader sleeps.
func (r *Reader) Wake() <-chan struct{} { return r.wake }

// HasControlEvent reports whether something other than records waits for the
// reader. It is one atomic load, made for each record.
func (r *Reader) HasControlEvent() bool { return r.hasControlEvent.Load() }

// Exhausted reports whether every partition has been read to its end.
func (r *Reader) Exhausted() bool { return r.exhausted.Load() }

// State returns the subscription's state.
func (r *Reader) State() (s State) {
	r.update(func() { s = r.state })
	return s
}

// TakeState is State, but it also clears Probed. The caller must answer the probe.
func (r *Reader) TakeState() (s State) {
	r.update(func() { s, r.state.Probed = r.state, false })
	return s
}

// Claim takes a callback in order to run it. It reports false if the loop has
// withdrawn it, or another goroutine has claimed it.
func (r *Reader) Claim(cb *Callback) bool { return r.remove(cb) }

// TakeFailure returns the oldest error that still stands, or nil.
func (r *Reader) TakeFailure() (err error) {
	r.update(func() {
		for len(r.failures) > 0 && err == nil {
			if first := r.failures[0]; first.Lease == nil || first.Lease.Err() == nil {
				err = first.Err
			}
			r.failures = r.failures[1:]
		}
	})
	return err
}
