package wire

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
)

var errPanicked = errors.New("panicked")

// abandonedCalls tracks the goroutines that run user code, which may ignore
// cancellation. A worker can leave them behind, and Close can still wait for them.
type abandonedCalls struct {
	mu      sync.Mutex
	running map[chan struct{}]struct{}
}

// await runs f on a goroutine of its own and waits for it or for ctx. A panic
// or a Goexit in f becomes an error. A value that comes too late goes to
// discard, which may be nil.
func await[T any](ctx context.Context, s *abandonedCalls, f func() (T, error), discard func(T)) (T, error) {
	type result struct {
		value T
		err   error
	}
	results := make(chan result)
	ended := s.add()
	go func() {
		defer s.remove(ended)
		r := result{err: fmt.Errorf("%w: runtime.Goexit", errPanicked)}
		defer func() {
			select {
			case results <- r:
			case <-ctx.Done():
				if r.err == nil && discard != nil {
					_ = catch(func() error { discard(r.value); return nil })
				}
			}
		}()
		r.err = catch(func() (err error) {
			r.value, err = f()
			return err
		})
	}()
	select {
	case r := <-results:
		return r.value, r.err
	case <-ctx.Done():
		var none T
		return none, context.Cause(ctx)
	}
}

// catch turns a panic in f into an error.
func catch(f func() error) (err error) {
	defer func() {
		if v := recover(); v != nil {
			err = fmt.Errorf("%w: %v", errPanicked, v)
		}
	}()
	return f()
}

func (s *abandonedCalls) add() chan struct{} {
	ended := make(chan struct{})
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running == nil {
		s.running = map[chan struct{}]struct{}{}
	}
	s.running[ended] = struct{}{}
	return ended
}

func (s *abandonedCalls) remove(ended chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.running, ended)
	close(ended)
}

// wait returns when all have ended, or after grace.
func (s *abandonedCalls) wait(grace time.Duration) {
	s.mu.Lock()
	running := slices.Collect(maps.Keys(s.running))
	s.mu.Unlock()
	t := time.NewTimer(grace)
	defer t.Stop()
	for _, ended := range running {
		select {
		case <-ended:
		case <-t.C:
			return
		}
	}
}
