// Package await has the few ways in which one goroutine waits for another.
package await

import "sync"

// IsClosed reports whether ch is closed, without waiting.
func IsClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

// Wake leaves a wake-up in a channel of capacity one.
func Wake(ch chan<- struct{}) {
	select {
	case ch <- struct{}{}:
	default:
	}
}

// Outcome is an error that is set once and read by many.
type Outcome struct {
	done chan struct{}
	err  error
}

// NewOutcome returns an outcome that is not set.
func NewOutcome() *Outcome { return &Outcome{done: make(chan struct{})} }

// Set must be called at most once.
func (o *Outcome) Set(err error) {
	o.err = err
	close(o.done)
}

// Done is closed by Set.
func (o *Outcome) Done() <-chan struct{} { return o.done }

// IsSet reports whether Set has been called.
func (o *Outcome) IsSet() bool { return IsClosed(o.done) }

// Err may be called once Done is closed.
func (o *Outcome) Err() error { return o.err }

// Signal wakes every goroutine that waits for it. Take Next before looking at
// the state, so that no change is missed.
type Signal struct {
	mu sync.Mutex
	ch chan struct{}
}

// Next returns a channel that the next Fire closes.
func (s *Signal) Next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ch == nil {
		s.ch = make(chan struct{})
	}
	return s.ch
}

// Fire wakes the waiters.
func (s *Signal) Fire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ch != nil {
		close(s.ch)
		s.ch = nil
	}
}
