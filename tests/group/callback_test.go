package group_test

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

var errCallback = errors.New("the callback failed")

func failing(context.Context, []kloop.TopicPartition) error { return errCallback }

func holding(b *barrier) callback {
	return func(context.Context, []kloop.TopicPartition) error {
		b.hold()
		return nil
	}
}

func TestEveryCallbackRunsOnTheReaderWithItsContextValues(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		type key struct{}
		check := func(ctx context.Context, _ []kloop.TopicPartition) error {
			assert.Equal(t, "the reader's", ctx.Value(key{}))
			return nil
		}
		m := join(e, e.Topic(2), setup{on: kloop.Listener{OnAssigned: check, OnRevoked: check, OnLost: check}})
		reader := start(e, func() error { return m.loop(context.WithValue(e.Context(), key{}, "the reader's"), nil) })
		m.awaitOwned(2)
		m.evict()
		m.awaitCall(lost, 1)
		m.awaitOwned(2)
		other := join(e, m.topic, setup{})
		other.read(nil)
		other.awaitOwned(1)
		require.NoError(t, other.Close())
		m.awaitOwned(2)

		require.NoError(t, m.Close())
		require.NoError(t, reader.wait())
		require.GreaterOrEqual(t, len(m.of(revoked)), 2)
		for _, c := range m.calls.all() {
			require.Equal(t, reader.goroutine, c.goroutine, c.kind)
		}
	})
}

func TestNothingIsFetchedUntilOnAssignedReturnsWhileHeartbeatsGoOn(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		inCallback := newBarrier(e)
		m := join(e, filled(e, 2, 3), setup{on: kloop.Listener{OnAssigned: holding(inCallback)}})
		m.read(nil)
		inCallback.await()
		m.awaitHeartbeats(3)
		require.Zero(t, m.sent(isFetch))

		inCallback.open()
		m.awaitRecords(6)
	})
}

func TestACallbackMayOutlastTheSessionTimeout(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		slow := func(ctx context.Context, _ []kloop.TopicPartition) error {
			time.Sleep(10 * time.Second)
			return ctx.Err()
		}
		m := join(e, filled(e, 1, 5), setup{opts: with(session(e, 3*time.Second)), on: kloop.Listener{OnAssigned: slow, OnRevoked: slow}})
		m.breakAt(3)
		require.NoError(t, m.Close())
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		m.requireLeft(offsets{0: 3})
	})
}

func TestASignalDoesNotCancelTheLastFlush(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		var m *member
		inCallback := newBarrier(e)
		m = join(e, filled(e, 1, 5), setup{manual: true, opts: with(kloop.WithAutoCommit(0)), on: kloop.Listener{
			OnRevoked: func(ctx context.Context, _ []kloop.TopicPartition) error {
				inCallback.hold()
				assert.NoError(t, ctx.Err())
				return m.Commit(ctx, m.records.all()...)
			},
		}})
		ctx, signal := context.WithCancel(e.Context())
		reader := start(e, func() error { return m.loop(ctx, nil) })
		m.awaitRecords(5)
		closed := start(e, m.Close)
		inCallback.await()

		signal()
		inCallback.open()
		require.NoError(t, closed.wait())
		m.requireLeft(offsets{0: 5})
		if err := reader.wait(); err != nil {
			require.ErrorIs(t, err, context.Canceled)
		}
	})
}

func TestACallbackOnTheCallerHasItsValuesButNotItsCancellation(t *testing.T) {
	each(t, kit.RunFake, endings, func(t *testing.T, e *kit.Env, end ending) {
		type key struct{}
		ctx, cancel := context.WithCancel(context.WithValue(e.Context(), key{}, "the caller's"))
		defer cancel()
		m := join(e, filled(e, 1, 5), setup{on: kloop.Listener{
			OnRevoked: func(ctx context.Context, _ []kloop.TopicPartition) error {
				cancel()
				assert.Equal(t, "the caller's", ctx.Value(key{}))
				assert.NoError(t, ctx.Err())
				return nil
			},
		}})
		m.breakAt(3)
		_ = end.call(ctx, m)
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
	})
}

func TestACallbacksContextEndsInTimeForTheLastCommit(t *testing.T) {
	each(t, kit.RunFake, endings, func(t *testing.T, e *kit.Env, end ending) {
		const timeout = 8 * time.Second
		m := join(e, filled(e, 1, 5), setup{opts: with(kloop.WithCloseTimeout(timeout), noTimedCommit()), on: kloop.Listener{
			OnRevoked: func(ctx context.Context, _ []kloop.TopicPartition) error {
				<-ctx.Done()
				return nil
			},
		}})
		m.breakAt(3)
		began := time.Now()
		_ = end.call(e.Context(), m)
		require.WithinRange(t, time.Now(), began.Add(timeout/2), began.Add(timeout))
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		m.requireLeft(offsets{0: 3})
	})
}

func TestACallbacksContextEndsWhenItsPartitionsAreLost(t *testing.T) {
	each(t, kit.Run, map[string]kind{"OnAssigned": assigned, "OnRevoked": revoked}, func(t *testing.T, e *kit.Env, k kind) {
		entered, ended := newBarrier(e), newBarrier(e)
		var once atomic.Bool
		wait := func(ctx context.Context, _ []kloop.TopicPartition) error {
			if !once.Swap(true) {
				entered.reach()
				<-ctx.Done()
				ended.reach()
			}
			return nil
		}
		on := kloop.Listener{OnAssigned: wait}
		if k == revoked {
			on = kloop.Listener{OnRevoked: wait}
		}
		m := join(e, e.Topic(2), setup{on: on})
		m.read(nil)
		if k == revoked {
			m.awaitOwned(2)
			join(e, m.topic, setup{}).read(nil)
		}
		entered.await()

		began := time.Now()
		m.evict()
		ended.await()
		require.Less(t, time.Since(began), promptly)
		m.awaitCall(assigned, 2)
	})
}

func TestAFailedOnAssignedReachesTheReaderAndIsTriedAgainWithBackoff(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		var m *member
		m = join(e, filled(e, 1, 3), setup{on: kloop.Listener{
			OnAssigned: func(context.Context, []kloop.TopicPartition) error {
				assert.Zero(t, m.sent(isFetch))
				if len(m.of(assigned)) <= 3 {
					return errCallback
				}
				return nil
			},
		}})
		m.read(nil)
		require.Equal(t, span(0, 3), offsetsOf(m.awaitRecords(3)))
		require.Len(t, m.errs.all(), 3)
		for _, err := range m.errs.all() {
			require.ErrorIs(t, err, errCallback)
		}
		tries := m.of(assigned)
		require.Len(t, tries, 4)
		for i := range 3 {
			require.Greater(t, tries[i+1].at.Sub(tries[i].at), 10*time.Millisecond)
		}
	})
}

func TestAPartitionWhoseOnAssignedFailedIsNeverRevoked(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 3), setup{on: kloop.Listener{OnAssigned: failing}})
		_, err := m.sub.Poll(e.Context())
		require.ErrorIs(t, err, errCallback)
		require.NoError(t, m.Close())
		require.Equal(t, []kind{assigned}, m.kinds())
		require.Empty(t, e.Group(e.GroupID).Members)
	})
}

func TestAFailedOnRevokedReachesTheReaderAndStillReleases(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 2, 5), setup{opts: with(cooperative(), noTimedCommit()), on: kloop.Listener{OnRevoked: failing}})
		reader := m.read(nil)
		m.awaitDone(10)
		next := join(e, m.topic, setup{opts: with(cooperative())})
		next.read(nil)
		moved := next.awaitOwned(1)[0]

		require.EqualValues(t, 5, m.stored()[moved.Partition])
		require.Len(t, m.of(revoked), 1)
		require.Len(t, m.errs.all(), 1)
		require.ErrorIs(t, m.errs.all()[0], errCallback)
		require.True(t, reader.running())
	})
}

func TestAFailedOnLostReachesTheReader(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, e.Topic(1), setup{on: kloop.Listener{OnLost: failing}})
		m.read(nil)
		m.awaitOwned(1)
		m.evict()
		m.awaitCall(assigned, 2)
		require.Equal(t, []kind{assigned, lost, assigned}, m.kinds())
		require.Len(t, m.errs.all(), 1)
		require.ErrorIs(t, m.errs.all()[0], errCallback)
	})
}

// failure is a way for a callback to end badly, and what its goroutine then sees.
type failure struct {
	fail func() error
	want outcome
}

type outcome struct {
	returned, failed bool
	panicked         string
}

var failures = map[string]failure{
	"error":  {func() error { return errCallback }, outcome{returned: true, failed: true}},
	"panic":  {func() error { panic("in the callback") }, outcome{panicked: "in the callback"}},
	"Goexit": {func() error { runtime.Goexit(); return nil }, outcome{}},
}

// observe starts f, and returns a function that waits for how it ends.
func observe(e *kit.Env, f func() error) func() outcome {
	var o outcome
	k := start(e, func() error {
		defer func() { o.panicked, _ = recover().(string) }()
		o.failed = errors.Is(f(), errCallback)
		o.returned = true
		return nil
	})
	return func() outcome {
		_ = k.wait()
		return o
	}
}

func (f failure) callback(context.Context, []kloop.TopicPartition) error { return f.fail() }

func TestTheLeaveIsSentWhenOnRevokedEndsBadlyOnTheCaller(t *testing.T) {
	type both struct {
		ending
		failure
	}
	cases := map[string]both{}
	for ends, end := range endings {
		for fails, f := range failures {
			cases[ends+" "+fails] = both{end, f}
		}
	}
	each(t, kit.Run, cases, func(t *testing.T, e *kit.Env, c both) {
		m := join(e, filled(e, 1, 5), setup{on: kloop.Listener{OnRevoked: c.callback}})
		m.breakAt(3)
		began := time.Now()
		require.Equal(t, c.want, observe(e, func() error { return c.call(e.Context(), m) })())

		e.AwaitStable(e.GroupID, 0)
		require.Less(t, time.Since(began), promptly)
		m.requireLeft(offsets{0: 3})
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
	})
}

func TestTheLeaveIsSentWhenOnRevokedEndsBadlyOnTheReader(t *testing.T) {
	each(t, kit.Run, failures, func(t *testing.T, e *kit.Env, f failure) {
		m := join(e, filled(e, 1, 5), setup{on: kloop.Listener{OnRevoked: f.callback}})
		reader := observe(e, func() error { return m.loop(e.Context(), nil) })
		m.awaitDone(5)

		began := time.Now()
		require.NoError(t, m.Close())
		require.Less(t, time.Since(began), promptly)
		m.requireLeft(offsets{0: 5})
		require.Equal(t, f.want, reader())
	})
}

func TestTheNextReaderCarriesOnAfterOnAssignedEndsBadly(t *testing.T) {
	each(t, kit.Run, failures, func(t *testing.T, e *kit.Env, f failure) {
		var once atomic.Bool
		m := join(e, filled(e, 1, 5), setup{on: kloop.Listener{
			OnAssigned: func(context.Context, []kloop.TopicPartition) error {
				if once.Swap(true) {
					return nil
				}
				return f.fail()
			},
		}})
		require.Equal(t, f.want, observe(e, func() error {
			_, err := m.sub.Poll(e.Context())
			return err
		})())

		m.breakAt(3)
		require.NoError(t, m.Close())
		require.Equal(t, []kind{assigned, assigned, revoked}, m.kinds())
		m.requireLeft(offsets{0: 3})
	})
}

func TestANilOnLostDoesNotFallBackToOnRevoked(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := newMember(e, setup{})
		var kinds list[kind]
		note := func(k kind) callback {
			return func(context.Context, []kloop.TopicPartition) error { kinds.add(k); return nil }
		}
		sub := e.Subscribe(m.Consumer, e.Topic(1), kloop.WithListener(kloop.Listener{OnAssigned: note(assigned), OnRevoked: note(revoked)}))
		start(e, func() error {
			_, err := sub.Poll(e.Context())
			return err
		})
		e.Await("the assignment", func() bool { return kinds.len() == 1 })
		m.evict()
		e.Await("the next assignment", func() bool { return kinds.len() > 1 })
		require.Equal(t, []kind{assigned, assigned}, kinds.all())
	})
}
