package group_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// The tests in this file let a callback meet an event that it did not expect.

func TestAnOnAssignedThatMeetsTheEndIsFollowedByOnRevoked(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		inCallback := newBarrier(e)
		m := join(e, filled(e, 1, 5), setup{on: kloop.Listener{OnAssigned: holding(inCallback)}})
		m.read(nil)
		inCallback.await()
		ended := end.start(m)
		m.awaitRevoking()

		inCallback.open()
		require.NoError(t, ended.wait())
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		require.Zero(t, m.sent(isFetch))
	})
}

func TestAnOnAssignedThatOutlastsTheEndIsFollowedByOnLost(t *testing.T) {
	each(t, kit.RunFake, endings, func(t *testing.T, e *kit.Env, end ending) {
		inCallback := newBarrier(e)
		m := join(e, filled(e, 1, 5), setup{opts: with(kloop.WithCloseTimeout(3 * time.Second)), on: kloop.Listener{OnAssigned: holding(inCallback)}})
		reader := m.read(nil)
		inCallback.await()
		require.NoError(t, end.call(e.Context(), m))
		require.Empty(t, e.Group(e.GroupID).Members)

		inCallback.open()
		require.NoError(t, reader.wait())
		require.Equal(t, []kind{assigned, lost}, m.kinds())
	})
}

func TestALossThatNoReaderHasHeardOfIsToldByTheEnd(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 1, 5), setup{})
		rec := m.breakAt(2)
		m.evict()
		e.Await("the loss", func() bool { return !m.Owns(rec) })
		m.awaitAssignment(1)

		began := time.Now()
		require.NoError(t, end.call(e.Context(), m))
		require.Less(t, time.Since(began), promptly)
		require.Equal(t, []kind{assigned, lost}, m.kinds())
		require.Equal(t, goroutine(), m.of(lost)[0].goroutine)
	})
}

func TestALossWhileTheBodyHoldsUpTheEndIsReported(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 1, 5), setup{opts: with(noTimedCommit())})
		_, body := m.readUpTo(2)
		ended := end.start(m)
		m.awaitRevoking()
		m.evict()
		e.Await("the loss", func() bool { return !m.Owns(m.records.all()[0]) })

		body.open()
		err := ended.wait()
		require.ErrorIs(t, err, kloop.ErrNotAssigned)
		require.ErrorContains(t, err, m.tp(0).String())
		require.Equal(t, []kind{assigned, lost}, m.kinds())
		require.Empty(t, e.Group(e.GroupID).Members)
		require.Zero(t, m.sent(isCommit))
	})
}

// The handler returns the moment that its partition is lost, while the loop is still
// busy with the other partitions.
func TestAHandlerThatALossCancelsIsFollowedByOnLostAndNotAWaitingOnRevoked(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, inHandler := e.Topic(500), newBarrier(e)
		e.Produce(topic, cluster.Record{Partition: 0})
		m := join(e, topic, setup{opts: with(noTimedCommit())})
		running := start(e, func() error {
			return m.sub.Run(e.Context(), func(ctx context.Context, _ kloop.Record) error {
				inHandler.reach()
				<-ctx.Done()
				return nil
			})
		})
		inHandler.await()
		closed := start(e, m.Close)
		m.awaitRevoking()
		m.evict()

		require.NoError(t, running.wait())
		require.ErrorIs(t, closed.wait(), kloop.ErrNotAssigned)
		require.Equal(t, []kind{assigned, lost}, m.kinds())
	})
}

func TestAPollerThatReturnsDuringTheClosersOnRevokedRunsNoSecondCallback(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		inCallback := newBarrier(e)
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithPollGrace(0)), on: kloop.Listener{OnRevoked: holding(inCallback)}})
		poller, between := pollTwice(m)
		ended := end.start(m)
		inCallback.await()
		between.open()
		settle(e)

		inCallback.open()
		require.NoError(t, ended.wait())
		require.ErrorIs(t, poller.wait(), end.pollErr)
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
	})
}

func TestAReaderThatQuitsOnASignalLeavesTheCallbacksToClose(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{})
		ctx, signal := context.WithCancel(e.Context())
		defer signal()
		require.ErrorIs(t, m.loop(ctx, func(rec kloop.Record) {
			if rec.Offset == 3 {
				signal()
			}
		}), context.Canceled)
		require.Equal(t, []kind{assigned}, m.kinds())
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 4})
	})
}

func TestAFailedOnAssignedIsTriedAgainForAllItsPartitionsTogether(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, e.Topic(8), setup{on: kloop.Listener{OnAssigned: failing}})
		m.read(nil)
		m.awaitCall(assigned, 4)
		for _, c := range m.of(assigned) {
			require.Len(t, c.tps, 8)
		}
	})
}

func TestALaterUnsubscribeGivesTheResultOfOneInsideALoop(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{})
		failPartitions(e, kmsg.OffsetCommit, kerr.TopicAuthorizationFailed, forever)
		require.NoError(t, m.loop(e.Context(), func(kloop.Record) { require.NoError(t, m.sub.Unsubscribe(e.Context())) }))
		require.ErrorContains(t, m.sub.Unsubscribe(e.Context()), m.tp(0).String())
	})
}
