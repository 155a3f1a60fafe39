package group_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func TestCloseJoinsACancelledUnsubscribe(t *testing.T) {
	// The revocation is held up at one of its steps while the two calls are made.
	steps := map[string]int{"reader": 0, "OnRevoked": 1, "commit": 2, "leave": 3}
	each(t, kit.Run, steps, func(t *testing.T, e *kit.Env, step int) {
		var m *member
		inCallback := newBarrier(e)
		var revocations atomic.Int64
		hooks := kloop.WithHooks(kloop.Hooks{OnRebalance: func(r kloop.Rebalance) { revocations.Add(int64(r.Revoked)) }})
		m = join(e, filled(e, 1, 10), setup{manual: true, opts: with(noTimedCommit(), hooks), on: kloop.Listener{
			OnRevoked: func(context.Context, []kloop.TopicPartition) error {
				inCallback.hold()
				return m.Mark(m.records.all()...)
			},
		}})
		reader, body := m.readUpTo(3)
		commit := m.link.HoldReply(kmsg.OffsetCommit)
		leave := m.link.HoldReply(keyFor(e, kmsg.LeaveGroup), isLeave)
		reach := []func(){m.awaitRevoking, inCallback.await, func() { commit.Wait() }, func() { leave.Wait() }}
		pass := []func(){body.open, inCallback.open, commit.Release, leave.Release}

		ctx, cancel := context.WithCancel(e.Context())
		unsubscribed := start(e, func() error { return m.sub.Unsubscribe(ctx) })
		for i := range step {
			reach[i]()
			pass[i]()
		}
		reach[step]()
		cancel()
		require.ErrorIs(t, unsubscribed.wait(), context.Canceled)

		closed := start(e, m.Close)
		settle(e)
		require.True(t, closed.running(), "Close did not wait for the revocation")
		for _, next := range pass[step:] {
			next()
		}
		require.NoError(t, closed.wait())
		require.NoError(t, reader.wait())
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		m.requireLeft(offsets{0: 4})
		require.Equal(t, []int64{4}, m.commitsOf(0))
		require.EqualValues(t, 1, revocations.Load(), "Close began a revocation of its own")
		require.Empty(t, m.logs.all())
	})
}

func TestCloseJoinsACancelledUnsubscribeThatHadNoReader(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{})
		m.breakAt(3)
		leave := m.link.HoldReply(keyFor(e, kmsg.LeaveGroup), isLeave)
		require.ErrorIs(t, m.sub.Unsubscribe(cancelled()), context.Canceled)
		leave.Release()

		require.NoError(t, m.Close())
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		m.requireLeft(offsets{0: 3})
	})
}

func TestCloseWaitsForAnOnRevokedThatUnsubscribeIsRunning(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		var m *member
		var last kloop.Record
		inCallback := newBarrier(e)
		m = join(e, filled(e, 1, 10), setup{manual: true, on: kloop.Listener{
			OnRevoked: func(ctx context.Context, _ []kloop.TopicPartition) error {
				inCallback.hold()
				return m.Commit(ctx, last)
			},
		}})
		last = m.breakAt(3)
		unsubscribed := endings["Unsubscribe"].start(m)
		inCallback.await()

		closed := start(e, m.Close)
		m.awaitHeartbeats(2)
		require.True(t, closed.running())
		inCallback.open()
		require.NoError(t, unsubscribed.wait())
		require.NoError(t, closed.wait())
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		m.requireLeft(offsets{0: 4})
	})
}

func TestACancelledUnsubscribeGoesOn(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{})
		reader, body := m.readUpTo(3)
		require.ErrorIs(t, m.sub.Unsubscribe(cancelled()), context.Canceled)
		m.awaitRevoking()

		body.open()
		require.NoError(t, reader.wait())
		e.AwaitStable(e.GroupID, 0)
		m.requireLeft(offsets{0: 4})
		require.NoError(t, m.sub.Unsubscribe(e.Context()), "a repeat")
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
	})
}

func TestUnsubscribeIsBoundedByTheCloseTimeout(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		const timeout = 6 * time.Second
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithCloseTimeout(timeout), noTimedCommit())})
		m.breakAt(3)
		m.link.BlackHole()

		began := time.Now()
		require.ErrorContains(t, m.sub.Unsubscribe(context.Background()), m.tp(0).String())
		require.LessOrEqual(t, time.Since(began), timeout)

		m.link.Heal()
		again := m.also(m.topic, setup{})
		again.breakAt(9)
	})
}

func TestUnsubscribeReportsAFailedLastCommit(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{opts: with(noTimedCommit())})
		m.breakAt(3)
		failPartitions(e, kmsg.OffsetCommit, kerr.TopicAuthorizationFailed, forever)
		err := m.sub.Unsubscribe(e.Context())
		require.ErrorIs(t, err, asSarama(kerr.TopicAuthorizationFailed))
		require.ErrorContains(t, err, m.tp(0).String())
		m.requireLeft(offsets{})
		require.NoError(t, m.Close(), "the caller has heard of it")
	})
}

func TestCloseReportsTheFailedCommitOfAnUnsubscribeInsideALoop(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{opts: with(noTimedCommit())})
		failPartitions(e, kmsg.OffsetCommit, kerr.TopicAuthorizationFailed, forever)
		for _, err := range m.sub.Records(e.Context()) {
			require.NoError(t, err)
			require.NoError(t, m.sub.Unsubscribe(e.Context()))
		}
		err := m.Close()
		require.ErrorIs(t, err, asSarama(kerr.TopicAuthorizationFailed))
		require.ErrorContains(t, err, m.tp(0).String())
	})
}

func TestSubscribingAgainResumesFromTheCommitUnderNewLeases(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{})
		for _, offset := range []int64{2, 5, 8} {
			old := m.breakAt(offset)
			require.NoError(t, m.sub.Unsubscribe(e.Context()))
			require.Equal(t, []kind{assigned, revoked}, m.kinds())
			require.Equal(t, kloop.StateIdle, m.status().State)
			require.Empty(t, e.Group(e.GroupID).Members)

			ended := m.sub
			m = m.also(m.topic, setup{})
			for rec, err := range m.sub.Records(e.Context()) {
				require.NoError(t, err)
				require.Equal(t, offset, rec.Offset)
				break
			}
			require.ErrorIs(t, m.Mark(old), kloop.ErrNotAssigned)
			require.NoError(t, ended.Unsubscribe(e.Context()), "a repeat must leave the new subscription alone")
			_, err := ended.Poll(e.Context())
			require.ErrorIs(t, err, kloop.ErrStopped)
		}
		require.Empty(t, m.logs.all())
	})
}

func TestSubscribingWhileTheLeaveIsInFlightJoinsAfterIt(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m, other := join(e, filled(e, 1, 10), setup{}), filled(e, 1, 3)
		m.breakAt(3)
		leave := m.link.HoldRequest(keyFor(e, kmsg.LeaveGroup), isLeave)
		unsubscribed := endings["Unsubscribe"].start(m)
		leave.Wait()

		next := m.also(other, setup{})
		reader := next.read(nil)
		settle(e)
		leave.Release()
		require.NoError(t, unsubscribed.wait())
		next.awaitRecords(3)
		next.awaitHeartbeats(2)
		require.NoError(t, m.Close())
		require.NoError(t, reader.wait())
		require.Equal(t, []kind{assigned, revoked}, next.kinds())
	})
}

func TestUnsubscribeLeavesTheOtherSubscriptionReading(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		goes := join(e, filled(e, 1, 10), setup{opts: with(cooperative())})
		stays := goes.also(filled(e, 1, 3), setup{})
		stays.read(nil)
		stays.awaitRecords(3)
		goes.breakAt(4)

		require.NoError(t, goes.sub.Unsubscribe(e.Context()))
		require.Equal(t, offsets{0: 4}, goes.stored())
		e.Fill(stays.topic, 3)
		require.Equal(t, span(0, 6), offsetsOf(stays.awaitRecords(6)))
		require.Equal(t, []kind{assigned}, stays.kinds())
		require.Zero(t, stays.sent(isLeave))

		heir := join(e, goes.topic, setup{opts: with(cooperative())})
		require.EqualValues(t, 4, e.Poll(heir.sub, 1)[0].Offset)
	})
}

func TestTwoLoopsThatUnsubscribeEachOtherEndByTheCloseTimeout(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		const timeout = 5 * time.Second
		a := join(e, filled(e, 1, 5), setup{opts: with(cooperative(), kloop.WithCloseTimeout(timeout))})
		b := a.also(filled(e, 1, 5), setup{})
		a.awaitAssignment(2)
		inA, inB := newBarrier(e), newBarrier(e)
		readA := a.read(func(kloop.Record) { inA.hold(); _ = b.sub.Unsubscribe(e.Context()) })
		readB := b.read(func(kloop.Record) { inB.hold(); _ = a.sub.Unsubscribe(e.Context()) })
		inA.await()
		inB.await()

		began := time.Now()
		inA.open()
		inB.open()
		require.NoError(t, readA.wait())
		require.NoError(t, readB.wait())
		require.LessOrEqual(t, time.Since(began), timeout)
		require.Empty(t, a.owns())
		require.Empty(t, b.owns())
		e.AwaitStable(e.GroupID, 0)
	})
}
