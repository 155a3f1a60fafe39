package events

import (
	"sync"

	"github.com/kloop/kloop/internal/await"
	"github.com/kloop/kloop/internal/notify"
)

// Port is the way to one consumer's loop: an unbounded queue of events, so that
// no sender waits, and the news of the loop's end.
type Port struct {
	Notifier *notify.Notifier
	// Changed fires when a caller of Close or Unsubscribe may have work to do.
	Changed await.Signal
	// Result is set when the loop has ended. What failed is in each Feed.Result.
	Result *await.Outcome

	wake chan struct{}

	mu      sync.Mutex
	queue   []Event
	starved bool
	shut    bool
}

// NewPort returns an empty port.
func NewPort(notifier *notify.Notifier) *Port {
	return &Port{Notifier: notifier, Result: await.NewOutcome(), wake: make(chan struct{}, 1)}
}

// Post queues an event and wakes the loop. After Shut it drops the event.
func (p *Port) Post(e Event) {
	p.Enqueue(e)
	await.Wake(p.wake)
}

// Enqueue queues an event for the loop's next turn, without waking the loop.
func (p *Port) Enqueue(e Event) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.shut {
		p.queue = append(p.queue, e)
	}
}

// WakeIfStarved wakes the loop if it cannot fetch until it sees the queued events.
func (p *Port) WakeIfStarved() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.starved && len(p.queue) > 0 {
		await.Wake(p.wake)
	}
}

// Wait returns the channel on which the loop sleeps. starved says whether
// WakeIfStarved should wake it.
func (p *Port) Wait(starved bool) <-chan struct{} {
	p.mu.Lock()
	p.starved = starved
	p.mu.Unlock()
	p.WakeIfStarved()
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
