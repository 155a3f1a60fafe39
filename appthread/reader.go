package appthread

import (
	"context"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/kafka"
)

// reader is one loop, Run or Poll call. It handles everything but the records:
// callbacks, errors, and the end of the subscription.
type reader struct {
	*Subscription
	ctx   context.Context
	done  <-chan struct{}
	id    goroutine.ID
	frame frame
	// afterClose is set if Close had finished before the read began.
	afterClose bool
	// holding is set by a Poll that returns records.
	holding bool
	// free says whether no handler holds a record of the partitions. Only Run sets it.
	free func([]kafka.TopicPartition) bool
	// busy says whether a worker will answer the loop's probe instead. Only Run sets it.
	busy func() bool
}

// step is what a reader does next.
type step uint8

const (
	stepRead step = iota
	stepWait      // the subscription is ending, and more callbacks may come
	stepEnd
)

// enter makes the caller the subscription's reader, until exit.
func (s *Subscription) enter(ctx context.Context) (*reader, error) {
	c := s.client
	r := &reader{Subscription: s, ctx: ctx, done: ctx.Done(), id: goroutine.Current(), frame: frame{sub: s}, afterClose: c.port.Result.IsSet()}
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.reading || s.inCallback == r.id {
		return nil, fault.ErrBusy
	}
	s.reading, s.pollHolder = true, 0
	s.feed.Enter()
	c.push(r.id, &r.frame)
	return r, nil
}

// exit ends the read, and must be deferred. If the subscription is ending, it
// first runs the callbacks that are due, also after a break or a panic.
func (r *reader) exit() {
	c := r.client
	defer c.finishDeferredClose(r.ctx, &r.frame)
	defer func() {
		c.mu.Lock()
		r.reading = false
		if r.holding {
			r.pollHolder = r.id
		}
		r.feed.Leave(r.holding)
		c.pop(r.id, &r.frame)
		if r.feed.Result.IsSet() {
			c.releaseEnded()
		}
		c.mu.Unlock()
		c.port.Changed.Fire()
	}()
	r.source.report()
	if r.holding || !r.feed.HasControlEvent() {
		return
	}
	phase := r.feed.State().Phase
	if phase != feed.PhaseRunning {
		r.source.clear()
	}
	for ran := phase >= feed.PhaseEnding; ran; {
		ran, _ = r.runCallback(true)
	}
}

// interrupted reports whether handleControl has work. It is called for each record.
func (r *reader) interrupted() bool {
	return r.feed.HasControlEvent() || r.source.err != nil || r.ctx.Err() != nil
}

// handleControl runs the callbacks that are due and says how to go on. An error that
// comes with stepRead does not end the read.
func (r *reader) handleControl() (step, error) {
	r.source.report()
	for {
		state := r.takeState()
		if err := r.ctx.Err(); err != nil && state.Phase == feed.PhaseRunning {
			return stepEnd, err
		}
		ran, err := r.runCallback(false)
		switch {
		case err != nil:
			return stepRead, err
		case ran:
			continue
		case state.Phase == feed.PhaseEnding && r.ctx.Err() == nil:
			return stepWait, nil
		case r.afterClose:
			return stepEnd, fault.ErrClosed
		case state.Phase >= feed.PhaseEnding:
			return stepEnd, nil
		case state.Fatal != nil || state.Phase == feed.PhaseStopped:
			return stepEnd, state.Fatal
		}
		if err := r.source.takeErr(); err != nil {
			return stepRead, err
		}
		return stepRead, r.feed.TakeFailure()
	}
}

// takeState returns the feed's state, and answers the loop's probe if there is one.
func (r *reader) takeState() feed.State {
	state := r.feed.TakeState()
	if state.Probed && (r.busy == nil || !r.busy()) {
		r.client.port.Post(events.ReaderAlive{Feed: &r.feed.Feed})
	}
	return state
}

// runCallback runs one callback, if one is due and none is running elsewhere.
func (r *reader) runCallback(keepErr bool) (ran bool, err error) {
	for cb := r.nextCallback(r.free); cb != nil; cb = r.nextCallback(r.free) {
		r.client.mu.Lock()
		busy := r.inCallback != 0
		claimed := !busy && r.claim(r.id, cb)
		r.client.mu.Unlock()
		if busy {
			break
		}
		if claimed {
			err := r.call(r.ctx, cb, keepErr)
			if cb.Kind == feed.OnGap {
				// The loop answers once it has made the jump. Until then, records from before
				// the gap that were put back would still be delivered.
				_, _ = r.client.Leases(context.Background(), cb.Partitions)
			}
			return true, err
		}
	}
	return false, nil
}

// handleControlAndWait handles control events for a reader that holds no record.
// If the subscription is ending, it stays to run callbacks until the end.
func (r *reader) handleControlAndWait() (end bool, err error) {
	for {
		next, err := r.handleControl()
		if next != stepWait {
			return next == stepEnd, err
		}
		r.sleep(nil, nil)
	}
}

// keepLooping handles control events between the iterations of a loop, and passes
// an error to fail. It reports whether the loop goes on.
func (r *reader) keepLooping(fail func(error) bool) bool {
	end, err := r.handleControlAndWait()
	return (err == nil || fail(err)) && !end
}

// idle sleeps until something changes, when the reader holds nothing and there is nothing to read.
func (r *reader) idle() {
	if !r.stopAtEnd() && !r.interrupted() {
		r.sleep(nil, nil)
	}
}

// stopAtEnd stops a subscription that has been read to its end.
func (r *reader) stopAtEnd() bool {
	if !r.feed.Exhausted() || !r.source.empty() || r.feed.HasControlEvent() {
		return false
	}
	_ = r.Stop() // fails only after Close, which ends the read too
	return true
}

// sleep waits for the feed, the context, or one of two more channels.
func (r *reader) sleep(timer <-chan time.Time, signal <-chan struct{}) {
	r.source.report()
	select {
	case <-r.feed.Wake():
	case <-r.done:
	case <-timer:
	case <-signal:
	}
}
