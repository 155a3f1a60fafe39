package parallel_test

import (
	"context"
	"sync"
	"testing/synctest"
	"time"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// settle gives whatever should not happen the time to happen. That is free in
// virtual time. On real Kafka it does nothing, and what follows is a weaker check.
func settle() {
	if !cluster.IsReal() {
		time.Sleep(3 * time.Second)
		synctest.Wait()
	}
}

// signal is an event that happens once. Waits for it end with the test.
type signal struct {
	e    *kit.Env
	ch   chan struct{}
	fire func()
}

func newSignal(e *kit.Env) *signal {
	ch := make(chan struct{})
	return &signal{e: e, ch: ch, fire: sync.OnceFunc(func() { close(ch) })}
}

func (s *signal) fired() bool {
	select {
	case <-s.ch:
		return true
	default:
		return false
	}
}

// block waits on any goroutine.
func (s *signal) block() {
	select {
	case <-s.ch:
	case <-s.e.T.Context().Done():
	}
}

// await waits on the test's goroutine.
func (s *signal) await(what string) {
	s.e.T.Helper()
	select {
	case <-s.ch:
	case <-s.e.Context().Done():
		s.e.T.Fatalf("gave up waiting for %s", what)
	}
}

// task is a call on another goroutine.
type task struct {
	done *signal
	err  error
}

// spawn calls f with a context that ends with the test, which waits for it.
func spawn(e *kit.Env, f func(context.Context) error) *task {
	k := &task{done: newSignal(e)}
	go func() {
		defer k.done.fire()
		k.err = f(e.T.Context())
	}()
	e.T.Cleanup(func() { <-k.done.ch })
	return k
}

func (k *task) wait() error {
	k.done.e.T.Helper()
	k.done.await("a call to return")
	return k.err
}

// requireWaiting checks that the call does not return by itself.
func (k *task) requireWaiting() {
	k.done.e.T.Helper()
	settle()
	if k.done.fired() {
		k.done.e.T.Fatalf("the call returned early, with %v", k.err)
	}
}

func run(e *kit.Env, sub *kloop.Subscription, handle handler, opts ...kloop.RunOption) *task {
	return spawn(e, func(ctx context.Context) error { return sub.Run(ctx, handle, opts...) })
}

// loop calls body for each record of a Records loop on another goroutine.
func loop(e *kit.Env, sub *kloop.Subscription, body handler) *task {
	return spawn(e, func(ctx context.Context) error {
		for rec, err := range sub.Records(ctx) {
			if err == nil {
				err = body(ctx, rec)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func closing(e *kit.Env, c *kloop.Consumer) *task {
	return spawn(e, func(context.Context) error { return c.Close() })
}

// join adds a member that reads topic, and returns what it reads.
func join(e *kit.Env, topic string, opts ...kloop.Option) (*kloop.Consumer, *journal) {
	e.T.Helper()
	c, seen := e.Consumer(opts...), newJournal(e)
	loop(e, e.Subscribe(c, topic), seen.handle)
	return c, seen
}

// stall is a handler that holds chosen records until release.
type stall struct {
	begun, done *journal
	release     *signal
	holds       func(kloop.Record) bool
}

func newStall(e *kit.Env, holds func(kloop.Record) bool) *stall {
	return &stall{begun: newJournal(e), done: newJournal(e), release: newSignal(e), holds: holds}
}

func (s *stall) handle(_ context.Context, rec kloop.Record) error {
	s.begun.add(rec)
	if s.holds(rec) {
		s.release.block()
	}
	s.done.add(rec)
	return nil
}

func at(partition int32, offset int64) func(kloop.Record) bool {
	return func(rec kloop.Record) bool { return rec.Partition == partition && rec.Offset == offset }
}

func everyRecord(kloop.Record) bool { return true }
