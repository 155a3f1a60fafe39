package appthread

import (
	"context"
	"sync"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/feed"
)

type endingKey struct{}

// ending tells the loop that a callback is over, once it has returned and every
// delay that it asked for has been released.
type ending struct {
	port   *events.Port
	ctx    context.Context    // the callback's
	cancel context.CancelFunc // of its deadline, if it has one

	mu   sync.Mutex
	done events.CallbackDone
	open int
}

// DelayRelease keeps the OnRevoked that ctx belongs to open until release, or
// until the callback's context ends.
func DelayRelease(ctx context.Context) (release func()) {
	e, ok := ctx.Value(endingKey{}).(*ending)
	if !ok || !e.extend() {
		return func() {}
	}
	stop := context.AfterFunc(e.ctx, func() { e.leave(nil) })
	return func() {
		if stop() {
			e.leave(nil)
		}
	}
}

func (e *ending) extend() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.open == 0 || e.done.Callback.Kind != feed.OnRevoked {
		return false
	}
	e.open++
	return true
}

func (e *ending) leave(err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err != nil {
		e.done.Err = err
	}
	if e.open--; e.open > 0 {
		return
	}
	if e.cancel != nil {
		e.cancel()
	}
	e.port.Post(e.done)
}
