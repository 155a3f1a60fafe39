package events

import (
	"sync"

	"github.com/kloop/kloop/internal/notify"
)

// Port is the way to one consumer's loop: an unbounded queue of events, so that
// no sender waits, and the news of the loop's end.
type Port struct {
	Notifier *notify.Notifier
	// Changed fires when a caller of Close or Unsubscribe may have work to do.
	Changed Signal
	// Result is set when the loop has ended. What failed is in each Feed.Result.
	Result *Outcome

	wake chan struct{}

	mu      sync.Mutex
	queue   []Event
	starved bool
	shut    bool
}

// NewPort returns an empty port.
func NewPort(notifier *notify.Notifier) *Port {
	return &Port{Notifier: notifier, Result: newOutcome(), wake: make(chan struct{}, 1)}
}

// Post queues an event and wakes the loop. After Shut it drops the event.
func (p *Port) Post(e Event) {
	p.PostLazy(e)
	poke(p.wake)
}

// PostLazy queues an event for the loop's next turn, whenever that is.
func (p *Port) PostLazy(e Event) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.shut {
		p.queue = append(p.queue, e)
	}
}

// Nudge wakes the loop if it is waiting for lazy events.
func (p *Port) Nudge() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.starved && len(p.queue) > 0 {
		poke(p.wake)
	}
}

// Wait returns the channel on which the loop sleeps. starved says whether a
// Nudge should wake it.
func (p *Port) Wait(starved bool) <-chan struct{} {
	p.mu.Lock()
	p.starved = starved
	p.mu.Unlock()
	p.Nudge()
	return p.wake
}

// Take returns the queued events. spare is an earlier result, to be used again.
func (p *Port) Take(spare []Event) []Event {
	clear(spare)
	p.mu.Lock()
	defer p.mu.Unlock()
	taken := p.queue
	p.queue = spare[:0]
	return taken
}

// Shut drops all events, now and later. Their senders see Result instead.
func (p *Port) Shut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.shut, p.queue = true, nil
}

// poke leaves a wake-up in a channel of capacity one.
func poke(ch chan<- struct{}) {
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

func newOutcome() *Outcome { return &Outcome{done: make(chan struct{})} }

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
