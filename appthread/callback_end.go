package appthread

import (
	"context"
	"sync"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/feed"
)

type callbackEndKey struct{}

// callbackEnd tells the loop that a callback is over, once it has returned and every
// delay that it asked for has been released.
type callbackEnd struct {
	port   *events.Port
	ctx    context.Context    // the callback's
	cancel context.CancelFunc // of its deadline, if it has one

	mu   sync.Mutex
	done events.CallbackDone
	open int // the callback itself, and its delays
}

// DelayRelease keeps the OnRevoked that ctx belongs to open until release, or
// until the callback's context ends.
func DelayRelease(ctx context.Context) (release func()) {
	e, ok := ctx.Value(callbackEndKey{}).(*callbackEnd)
	if !ok || !e.extend() {
		return func() {}
	}
	stop := context.AfterFunc(e.ctx, func() { e.release(nil) })
	return func() {
		if stop() {
			e.release(nil)
		}
	}
}

func (e *callbackEnd) extend() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.open == 0 || e.done.Callback.Kind != feed.OnRevoked {
		return false
	}
	e.open++
	return true
}

func (e *callbackEnd) release(err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err != nil {
		e.done.Err = err
	}
	e.open--
	if e.open > 0 {
		return
	}
	if e.cancel != nil {
		e.cancel()
	}
	e.port.Post(e.done)
}
