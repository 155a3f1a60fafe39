package appthread

import (
	"context"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/await"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/kafka"
)

// closeResult is the result of Close or Unsubscribe. The first caller to finish
// works it out, and every other caller gets the same.
type closeResult struct {
	known bool
	err   error
}

// get returns the errors of subs that no Unsubscribe has returned yet.
func (r *closeResult) get(subs ...*Subscription) error {
	if !r.known {
		var errs []error
		for _, s := range subs {
			if !s.resultReported && s.feed.Result.IsSet() {
				errs = append(append(errs, s.feed.Result.Err()), s.callbackErrs...)
			}
		}
		*r = closeResult{true, join(errs...)}
	}
	return r.err
}

// Close posts LeaveOnClose, and runs the callbacks of subscriptions that have no
// reader until the loop has ended.
func (c *Client) Close(ctx context.Context, leave kafka.LeaveMode) error {
	c.closing.Store(true)
	deadline, _ := ctx.Deadline()
	// This fails only when the loop has ended, and then there is nobody to wait for.
	readersBy, _ := tell(c, func(r events.Reply[time.Time]) events.Event {
		return events.LeaveOnClose{Reply: r, Leave: leave, Deadline: deadline}
	})

	w := c.newWaiter(ctx, c.port.Result, readersBy)
	c.mu.Lock()
	frames := c.frames[w.id]
	if len(frames) > 0 {
		frames[0].closeDue = true
	}
	w.subs = c.subs
	c.mu.Unlock()
	if len(frames) > 0 {
		return nil
	}

	w.waitForClose()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.releaseEnded()
	return c.closed.get(w.subs...)
}

func (s *Subscription) startUnsubscribe() (readersBy time.Time, err error) {
	return tell(s.client, func(r events.Reply[time.Time]) events.Event { return events.Unsubscribe{Reply: r, Feed: &s.feed.Feed} })
}

// Unsubscribe is Close for one subscription, except that it stops waiting when
// ctx ends.
func (s *Subscription) Unsubscribe(ctx context.Context) error { return s.unsubscribe(ctx, true) }

// unsubscribe keeps a failure for Close to return, unless reportsResult says that
// the application gets it from this call.
func (s *Subscription) unsubscribe(ctx context.Context, reportsResult bool) error {
	c := s.client
	readersBy, err := s.startUnsubscribe()
	if err != nil {
		return err
	}

	w := c.newWaiter(ctx, s.feed.Result, readersBy)
	w.subs = []*Subscription{s}
	c.mu.Lock()
	enclosing := c.frameOf(w.id, s)
	if enclosing != nil {
		enclosing.unsubscribeDue = true
	}
	c.mu.Unlock()
	if enclosing != nil {
		return nil
	}

	defer func() {
		w.frame.unsubscribeDue = false // this call has done the waiting
		c.finishDeferredClose(ctx, &w.frame)
	}()
	if !w.wait(ctx.Done()) {
		return ctx.Err()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	err = s.result.get(s)
	// If Close has begun, it must return this error too.
	if (reportsResult || err == nil) && !c.closing.Load() {
		s.resultReported = true
	}
	c.releaseEnded()
	return err
}

// waiter is a caller of Close or Unsubscribe.
type waiter struct {
	client *Client
	ctx    context.Context
	id     goroutine.ID
	frame  frame
	subs   []*Subscription
	result *await.Outcome
	// graceEnd is when it stops waiting for another goroutine to poll again.
	graceEnd time.Time
}

func (c *Client) newWaiter(ctx context.Context, result *await.Outcome, readersBy time.Time) *waiter {
	now := time.Now()
	grace := min(c.cfg.PollGrace, readersBy.Sub(now)/4*3)
	return &waiter{client: c, ctx: ctx, id: goroutine.Current(), result: result, graceEnd: now.Add(grace)}
}

// waitForClose waits for the loop's end whatever happens. If ctx ends, it tells the
// loop to hurry. If a callback panics, the panic goes on after the commit and the leave.
func (w *waiter) waitForClose() {
	finished := false
	defer func() {
		if !finished {
			w.waitForClose()
		}
	}()
	// This goroutine may be inside a callback when ctx ends, so another sends Hurry.
	defer context.AfterFunc(w.ctx, func() { w.client.port.Post(events.Hurry{}) })()
	if !w.wait(w.ctx.Done()) {
		w.graceEnd = time.Time{}
		w.wait(nil)
	}
	finished = true
}

// wait serves callbacks until the result is set and none is due. It reports
// false if cancel is closed first.
func (w *waiter) wait(cancel <-chan struct{}) bool {
	grace := time.NewTimer(time.Until(w.graceEnd))
	defer grace.Stop()
	for {
		changed := w.client.port.Changed.Next()
		done := w.result.Done()
		if w.result.IsSet() {
			done = nil
		} else if await.IsClosed(cancel) {
			return false
		}
		served, pending := w.serve()
		if served {
			continue
		}
		if done == nil && !pending {
			return true
		}
		select {
		case <-changed:
		case <-done:
		case <-grace.C:
		case <-cancel:
			return false
		}
	}
}

// serve runs one callback that is due on this goroutine. If there is none, it
// reports whether one will be, once the grace has passed.
func (w *waiter) serve() (served, pending bool) {
	c := w.client
	s, cb, pending := w.claim()
	if cb == nil {
		return false, pending
	}
	defer func() {
		c.mu.Lock()
		c.pop(w.id, &w.frame)
		c.mu.Unlock()
	}()
	_ = s.call(w.ctx, cb, true)
	return true, false
}

// claim reserves a callback of a subscription that has no reader.
func (w *waiter) claim() (_ *Subscription, _ *feed.Callback, pending bool) {
	c := w.client
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range w.subs {
		if s.reading || s.inCallback != 0 {
			continue
		}
		for cb := s.nextCallback(nil); cb != nil; cb = s.nextCallback(nil) {
			if s.pollHolder != 0 && s.pollHolder != w.id && time.Now().Before(w.graceEnd) {
				pending = true
				break
			}
			if s.claim(w.id, cb) {
				w.frame.sub = s
				c.push(w.id, &w.frame)
				return s, cb, false
			}
		}
	}
	return nil, nil, pending
}
