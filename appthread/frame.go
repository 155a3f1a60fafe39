package appthread

import (
	"context"
	"slices"

	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/lease"
)

// frame is a call that is running the application's code: a read, or a Close or
// Unsubscribe inside a callback. A Close or Unsubscribe made within it cannot
// wait, so it leaves the waiting to the frame. Guarded by Client.mu.
type frame struct {
	sub                      *Subscription
	closeDue, unsubscribeDue bool
	// transaction has the leases of a call of Transact.
	transaction []*lease.Lease
}

func (c *Client) push(id goroutine.ID, f *frame) { c.frames[id] = append(c.frames[id], f) }

func (c *Client) pop(id goroutine.ID, f *frame) {
	c.frames[id] = slices.DeleteFunc(c.frames[id], func(other *frame) bool { return other == f })
	if len(c.frames[id]) == 0 {
		delete(c.frames, id)
	}
}

// frameOf returns the frame in which a goroutine is serving s, or nil.
func (c *Client) frameOf(id goroutine.ID, s *Subscription) *frame {
	for _, f := range c.frames[id] {
		if f.sub == s {
			return f
		}
	}
	return nil
}

// finishDeferredClose waits for a Close or Unsubscribe that was called inside a
// frame that has now ended. A later Close or Unsubscribe returns its result.
func (c *Client) finishDeferredClose(ctx context.Context, f *frame) {
	c.mu.Lock()
	due := *f
	c.mu.Unlock()
	switch {
	case due.closeDue:
		_ = c.Close(context.WithoutCancel(ctx), 0)
	case due.unsubscribeDue:
		_ = due.sub.unsubscribe(context.WithoutCancel(ctx), false)
	}
}
