package notify

import (
	"sync"
	"time"
)

// maxWaiting bounds the calls behind a slow logger or hook.
const maxWaiting = 4096

// queue runs calls in order, on a goroutine that exists only while there are some.
type queue struct {
	onDrop func(n int) // run in turn, after calls were dropped

	mu      sync.Mutex
	calls   []waitingCall
	limited int // how many of them count towards maxWaiting
	dropped int
	idle    chan struct{} // non-nil while the goroutine runs
	closed  bool
}

type waitingCall struct {
	run     func()
	limited bool
}

// add queues a call, or drops it if too many are waiting.
func (q *queue) add(call func()) { q.push(waitingCall{call, true}) }

// addAlways is add for a caller that bounds its own calls. They are not dropped,
// and take no room from the others.
func (q *queue) addAlways(call func()) { q.push(waitingCall{call, false}) }

func (q *queue) push(call waitingCall) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return
	}
	if call.limited {
		if q.limited == maxWaiting {
			q.dropped++
			return
		}
		q.limited++
	}
	q.calls = append(q.calls, call)
	if q.idle == nil {
		q.idle = make(chan struct{})
		go q.run()
	}
}

func (q *queue) run() {
	for call := q.next(); call != nil; call = q.next() {
		call()
	}
}

func (q *queue) next() func() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.calls) > 0 {
		call := q.calls[0]
		q.calls[0], q.calls = waitingCall{}, q.calls[1:]
		if call.limited {
			q.limited--
		}
		return call.run
	}
	if n := q.dropped; n > 0 {
		q.dropped = 0
		return func() { q.onDrop(n) }
	}
	close(q.idle)
	q.idle = nil
	return nil
}

// close waits for the queued calls until giveUp fires, and drops all others.
func (q *queue) close(giveUp <-chan time.Time) {
	q.mu.Lock()
	q.closed = true
	idle := q.idle
	q.mu.Unlock()
	if idle == nil {
		return
	}
	select {
	case <-idle:
	case <-giveUp:
		q.mu.Lock()
		q.calls, q.dropped = nil, 0
		q.mu.Unlock()
	}
}
