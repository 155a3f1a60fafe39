package group_test

import (
	"context"
	"runtime"
	"strings"
	"sync"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// goroutine returns the calling goroutine's number.
func goroutine() string {
	var buf [32]byte
	return strings.Fields(string(buf[:runtime.Stack(buf[:], false)]))[1]
}

// task is a function that runs on a goroutine of its own.
type task struct {
	e         *kit.Env
	goroutine string
	done      chan struct{}
	err       error
}

func start(e *kit.Env, f func() error) *task {
	k := &task{e: e, done: make(chan struct{})}
	id := make(chan string)
	go func() {
		defer close(k.done)
		id <- goroutine()
		k.err = f()
	}()
	k.goroutine = <-id
	return k
}

func (k *task) wait() error {
	k.e.T.Helper()
	await(k.e, k.done, "a call to return")
	return k.err
}

func (k *task) running() bool {
	select {
	case <-k.done:
		return false
	default:
		return true
	}
}

func await(e *kit.Env, event <-chan struct{}, what string) {
	e.T.Helper()
	select {
	case <-event:
	case <-e.Context().Done():
		require.FailNow(e.T, "gave up waiting for "+what)
	}
}

// barrier holds a loop body or callback until the test lets it go on.
type barrier struct {
	e               *kit.Env
	reached, opened chan struct{}
	reach, open     func()
}

func newBarrier(e *kit.Env) *barrier {
	b := &barrier{e: e, reached: make(chan struct{}), opened: make(chan struct{})}
	b.reach = sync.OnceFunc(func() { close(b.reached) })
	b.open = sync.OnceFunc(func() { close(b.opened) })
	return b
}

func (b *barrier) hold() {
	b.reach()
	select {
	case <-b.opened:
	case <-b.e.Context().Done():
	}
}

func (b *barrier) await() {
	b.e.T.Helper()
	await(b.e, b.reached, "the barrier to be reached")
}

// settle lets calls that were just started get as far as they can. On real
// Kafka it only makes that likely, so a test must hold in either order.
func settle(e *kit.Env) {
	if cluster.IsReal() {
		e.Group(e.GroupID)
		return
	}
	synctest.Wait()
}

func cancelled() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

// list is a slice that goroutines share.
type list[T any] struct {
	mu    sync.Mutex
	items []T
}

func (l *list[T]) add(item T) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.items = append(l.items, item)
}

func (l *list[T]) all() []T {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.items[:len(l.items):len(l.items)]
}

func (l *list[T]) len() int { return len(l.all()) }
