package group_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

func TestAMarkMadeAfterCloseBeganIsInTheLastCommit(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{manual: true})
		var closed *task
		var held kloop.Record
		for rec, err := range m.sub.Records(e.Context()) {
			require.NoError(t, err)
			if held = rec; rec.Offset == 6 {
				closed = start(e, m.Close)
				m.awaitRevoking()
				require.NoError(t, m.Mark(rec))
			}
		}
		require.NoError(t, closed.wait())
		m.requireLeft(offsets{0: 7})
		require.ErrorIs(t, m.Mark(held), kloop.ErrClosed)
	})
}

func TestAMarkIsRefusedOnceTheLastCommitIsOnItsWay(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{manual: true, opts: with(noTimedCommit(), kloop.WithPollGrace(0))})
		recs := e.Poll(m.sub, 10)
		require.NoError(t, m.Mark(recs[2]))

		commit := m.link.HoldRequest(kmsg.OffsetCommit)
		closed := start(e, m.Close)
		commit.Wait()
		require.ErrorIs(t, m.Mark(recs[8]), kloop.ErrNotAssigned)
		require.Zero(t, m.sent(isLeave), "the leave went before the commit was answered")
		commit.Release()
		require.NoError(t, closed.wait())
		m.requireLeft(offsets{0: 3})
	})
}

func TestEveryMarkThatRacesCloseIsCommittedOrRefused(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		const n = 400
		race := make(chan struct{})
		m := join(e, filled(e, 1, n), setup{manual: true, on: kloop.Listener{
			OnRevoked: func(context.Context, []kloop.TopicPartition) error { close(race); return nil },
		}})
		recs := e.Poll(m.sub, n)
		var accepted int64
		marker := start(e, func() error {
			<-race
			for _, rec := range recs {
				if err := m.Mark(rec); err != nil {
					return err
				}
				accepted = rec.Offset + 1
			}
			return nil
		})
		require.NoError(t, m.Close())
		if err := marker.wait(); err != nil && !errors.Is(err, kloop.ErrClosed) {
			require.ErrorIs(t, err, kloop.ErrNotAssigned)
		}
		m.requireLeft(offsets{0: accepted})
	})
}

func TestManyClosesWakeABlockedPollAndShareOneResult(t *testing.T) {
	each(t, kit.RunFake, map[string]bool{"success": false, "failure": true}, func(t *testing.T, e *kit.Env, fails bool) {
		m := join(e, filled(e, 1, 5), setup{opts: with(noTimedCommit())})
		e.Poll(m.sub, 5)
		poller := start(e, func() error {
			_, err := m.sub.Poll(context.Background())
			return err
		})
		m.awaitDone(5)
		if fails {
			failPartitions(e, kmsg.OffsetCommit, kerr.TopicAuthorizationFailed, forever)
		}

		var closes []*task
		for range 16 {
			closes = append(closes, start(e, m.Close))
		}
		first := closes[0].wait()
		require.Equal(t, fails, first != nil, "Close returned %v", first)
		for _, closed := range closes {
			require.Equal(t, first, closed.wait())
		}
		require.Equal(t, first, m.Close())
		require.ErrorIs(t, poller.wait(), kloop.ErrClosed)
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		require.Equal(t, 1, m.sent(isLeave))
		e.Await("the connections to close", func() bool { return m.link.Conns() == 0 })
	})
}

func TestCloseNamesThePartitionsWhoseLastCommitFailed(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 3, 5), setup{manual: true, opts: with(noTimedCommit())})
		require.NoError(t, m.Mark(e.Poll(m.sub, 15)...))
		failPartitions(e, kmsg.OffsetCommit, kerr.TopicAuthorizationFailed, forever, 0, 2)

		err := m.Close()
		require.ErrorIs(t, err, asSarama(kerr.TopicAuthorizationFailed))
		require.ErrorContains(t, err, m.tp(0).String())
		require.ErrorContains(t, err, m.tp(2).String())
		require.NotContains(t, err.Error(), m.tp(1).String())
		m.requireLeft(offsets{1: 5})
	})
}

func TestALaterCloseGivesTheResultOfOneInsideALoop(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{})
		failPartitions(e, kmsg.OffsetCommit, kerr.TopicAuthorizationFailed, forever)
		require.NoError(t, m.loop(e.Context(), func(kloop.Record) { require.NoError(t, m.Close()) }))
		require.ErrorContains(t, m.Close(), m.tp(0).String())
	})
}

func TestCloseKeepsItsDeadlineAndSaysWhatWasNotCommitted(t *testing.T) {
	outages := map[string]func(*member){
		"silent coordinator":  func(m *member) { m.link.BlackHole(m.e.Coordinator(m.e.GroupID)) },
		"every broker silent": func(m *member) { m.link.BlackHole() },
		"every broker gone":   func(m *member) { m.link.Refuse() },
	}
	each(t, kit.RunFake, outages, func(t *testing.T, e *kit.Env, outage func(*member)) {
		const timeout = 6 * time.Second
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithCloseTimeout(timeout), noTimedCommit())})
		m.breakAt(3)
		outage(m)

		began := time.Now()
		require.ErrorContains(t, m.Close(), m.tp(0).String())
		require.LessOrEqual(t, time.Since(began), timeout)
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		require.Empty(t, m.stored())
	})
}

func TestCloseKeepsTheDeadlineOfItsContext(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{opts: with(noTimedCommit())})
		m.breakAt(3)
		m.link.BlackHole()

		ctx, cancel := context.WithTimeout(e.Context(), 4*time.Second)
		defer cancel()
		began := time.Now()
		require.ErrorContains(t, m.CloseContext(ctx), m.tp(0).String())
		require.LessOrEqual(t, time.Since(began), 5*time.Second)
	})
}

func TestCloseCommitsOnceAnOutageEnds(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{opts: with(noTimedCommit())})
		m.breakAt(3)
		m.link.Refuse()
		closed := start(e, m.Close)
		m.awaitCall(revoked, 1)
		dials := m.link.Dials()
		e.Await("more tries", func() bool { return m.link.Dials() >= dials+2 })

		m.link.Heal()
		require.NoError(t, closed.wait())
		m.requireLeft(offsets{0: 3})
	})
}

func TestCloseWithACancelledContextStillRevokesCommitsAndLeaves(t *testing.T) {
	each(t, kit.RunFake, map[string]bool{"sound connection": false, "stuck connection": true}, func(t *testing.T, e *kit.Env, stuck bool) {
		var m *member
		var last kloop.Record
		m = join(e, filled(e, 1, 10), setup{manual: true, opts: with(noTimedCommit()), on: kloop.Listener{
			OnRevoked: func(context.Context, []kloop.TopicPartition) error { return m.Mark(last) },
		}})
		last = m.breakAt(3)
		if stuck {
			m.link.HoldReply(keyFor(e, kmsg.Heartbeat), isHeartbeat).Wait()
		}

		began := time.Now()
		require.NoError(t, m.CloseContext(cancelled()))
		require.LessOrEqual(t, time.Since(began), 2*time.Second)
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		m.requireLeft(offsets{0: 4})
	})
}

func TestCloseDuringAJoinLeavesNoGhost(t *testing.T) {
	type hold func(*cluster.Link, kmsg.Key, ...func(kmsg.Request) bool) *cluster.Trap
	holds := map[string]hold{"reply held": (*cluster.Link).HoldReply, "request held": (*cluster.Link).HoldRequest}
	each(t, kit.Run, holds, func(t *testing.T, e *kit.Env, hold hold) {
		link := e.Link()
		joining := hold(link, keyFor(e, kmsg.JoinGroup), isJoin)
		m := join(e, e.Topic(2), setup{link: link})
		joining.Wait()

		closed := start(e, m.Close)
		settle(e)
		joining.Release()
		require.NoError(t, closed.wait())
		e.Await("the connections to close", func() bool { return link.Conns() == 0 })
		settle(e)
		require.Empty(t, e.Group(e.GroupID).Members)
		require.Empty(t, m.kinds())
	})
}

func TestCloseLeavesEvenIfTheJoinIsNeverAnswered(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		e.NeedVersion("2.2") // before it, only the reply tells a classic member its id
		link := e.Link()
		joining := link.HoldReply(keyFor(e, kmsg.JoinGroup), isJoin)
		m := join(e, e.Topic(2), setup{link: link, opts: with(kloop.WithCloseTimeout(5 * time.Second))})
		joining.Wait()
		require.Len(t, e.Group(e.GroupID).Members, 1)

		began := time.Now()
		require.NoError(t, m.Close())
		require.LessOrEqual(t, time.Since(began), 5*time.Second)
		require.Empty(t, e.Group(e.GroupID).Members)
	})
}

func TestCloseOfAnUnusedConsumerTouchesNoBroker(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := newMember(e, setup{})
		require.NoError(t, m.Close())
		require.Zero(t, m.link.Dials())
	})
}

func TestCloseEndsASubscribeThatWaitsForABroker(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := newMember(e, setup{})
		m.link.BlackHole()
		subscribed := start(e, func() error {
			_, err := m.Subscribe(context.Background(), []string{"orders"})
			return err
		})
		settle(e)
		began := time.Now()
		require.NoError(t, m.Close())
		require.ErrorIs(t, subscribed.wait(), kloop.ErrClosed)
		require.Less(t, time.Since(began), 2*time.Second)
	})
}

func TestCloseInOneLoopEndsTheOtherSubscriptions(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		busy := join(e, filled(e, 1, 10), setup{opts: with(cooperative())})
		unread := busy.also(filled(e, 1, 10), setup{})
		closing := busy.also(filled(e, 1, 10), setup{})
		closing.awaitAssignment(3)
		reader, body := busy.readUpTo(5)
		unread.breakAt(2)

		require.NoError(t, closing.loop(e.Context(), func(kloop.Record) {
			require.NoError(t, closing.Close())
			body.open()
		}))
		busy.requireLeft(offsets{0: 6})
		unread.requireLeft(offsets{0: 2})
		closing.requireLeft(offsets{0: 1})
		require.NoError(t, reader.wait())
		require.Equal(t, reader.goroutine, busy.of(revoked)[0].goroutine)
		require.Equal(t, goroutine(), unread.of(revoked)[0].goroutine)
	})
}

func TestCloseInANestedLoopIsSeenThroughByTheOuterOne(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		outer := join(e, filled(e, 1, 5), setup{opts: with(cooperative())})
		inner := outer.also(filled(e, 1, 5), setup{})
		inner.awaitAssignment(2)

		began := time.Now()
		require.NoError(t, outer.loop(e.Context(), func(kloop.Record) {
			require.NoError(t, inner.loop(e.Context(), func(kloop.Record) { require.NoError(t, inner.Close()) }))
		}))
		require.Less(t, time.Since(began), promptly)
		outer.requireLeft(offsets{0: 1})
		inner.requireLeft(offsets{0: 1})
		require.Equal(t, []kind{assigned, revoked}, outer.kinds())
	})
}

func TestAPanicInOneOnRevokedDoesNotSkipAnothers(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		a := join(e, filled(e, 1, 5), setup{opts: with(cooperative()), on: kloop.Listener{OnRevoked: failures["panic"].callback}})
		b := a.also(filled(e, 1, 5), setup{on: kloop.Listener{OnRevoked: failures["panic"].callback}})
		a.breakAt(1)
		b.breakAt(2)
		require.Panics(t, func() { _ = a.Close() })
		a.requireLeft(offsets{0: 1})
		b.requireLeft(offsets{0: 2})
	})
}

// everyCall makes each call but Close and the reads.
func everyCall(ctx context.Context, m *member, rec kloop.Record) map[string]error {
	tp := m.tp(0)
	errs := map[string]error{
		"Mark":          m.Mark(rec),
		"Ack":           m.Ack(rec),
		"Commit":        m.Commit(ctx),
		"Commit(rec)":   m.Commit(ctx, rec),
		"CommitOffsets": m.CommitOffsets(ctx, map[kloop.TopicPartition]kloop.Checkpoint{tp: {Offset: 1}}),
		"Drain":         m.Drain(ctx, tp),
		"Pause":         m.Pause(ctx, tp),
		"Resume":        m.Resume(ctx, tp),
		"Seek":          m.Seek(ctx, tp, kloop.AtStart()),
		"Stop":          m.sub.Stop(ctx),
		"Unsubscribe":   m.sub.Unsubscribe(ctx),
	}
	_, errs["Committed"] = m.Committed(ctx, tp)
	_, errs["Assignment"] = m.Assignment(ctx)
	_, errs["Status"] = m.Status(ctx)
	_, errs["Partitions"] = m.Partitions(ctx, m.topic)
	_, errs["Offsets"] = m.Offsets(ctx, kloop.AtEnd(), tp)
	_, errs["Subscribe"] = m.Subscribe(ctx, []string{"other"})
	_, errs["SubscribePattern"] = m.SubscribePattern(ctx, "other.*")
	_, errs["Assign"] = m.Assign(ctx, map[kloop.TopicPartition]kloop.Position{tp: kloop.AtStart()})
	return errs
}

func TestEveryCallAfterCloseReturnsErrClosed(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{manual: true})
		rec := m.breakAt(0)
		require.NoError(t, m.Close())
		dials, ctx := m.link.Dials(), e.Context()

		errs := everyCall(ctx, m, rec)
		_, errs["Poll"] = m.sub.Poll(ctx)
		errs["Records"] = m.loop(ctx, nil)
		errs["Run"] = m.sub.Run(ctx, func(context.Context, kloop.Record) error { return errors.New("a record after Close") })
		errs["Batches"] = nil
		for _, err := range m.sub.Batches(ctx, 1, 0) {
			errs["Batches"] = err
		}
		for name, err := range errs {
			assert.ErrorIs(t, err, kloop.ErrClosed, name)
		}
		require.False(t, m.Owns(rec))
		require.NoError(t, m.Close())
		require.NoError(t, m.CloseContext(cancelled()))
		require.Equal(t, dials, m.link.Dials())
	})
}
