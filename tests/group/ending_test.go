package group_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

// The tests in this file say where Close and Unsubscribe run the callbacks, and
// when they return.

func TestEndingWaitsForALoopThatRunsElsewhere(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 1, 10), setup{})
		reader, body := m.readUpTo(3)

		ended := end.start(m)
		m.awaitRevoking()
		m.awaitHeartbeats(2)
		require.True(t, ended.running())
		require.Equal(t, []kind{assigned}, m.kinds())

		body.open()
		require.NoError(t, ended.wait())
		m.requireLeft(offsets{0: 4})
		require.NoError(t, reader.wait())
		require.Equal(t, span(0, 4), offsetsOf(m.records.all()))
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		require.Equal(t, reader.goroutine, m.of(revoked)[0].goroutine)
	})
}

func TestEndingWaitsForTheBodyWithoutAListenerToo(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 1, 10), setup{deaf: true})
		_, body := m.readUpTo(3)
		ended := end.start(m)
		m.awaitRevoking()
		m.awaitHeartbeats(2)

		body.open()
		require.NoError(t, ended.wait())
		m.requireLeft(offsets{0: 4})
	})
}

func TestEndingWakesAPollThatWaitsElsewhere(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 1, 10), setup{})
		poller := start(e, func() error {
			for {
				if _, err := m.sub.Poll(context.Background()); err != nil {
					return err
				}
			}
		})
		m.awaitDone(10)

		require.NoError(t, end.call(e.Context(), m))
		m.requireLeft(offsets{0: 10})
		require.ErrorIs(t, poller.wait(), end.pollErr)
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		require.Equal(t, poller.goroutine, m.of(revoked)[0].goroutine)
	})
}

// pollTwice polls a batch of four, waits at the barrier and polls again.
func pollTwice(m *member) (*task, *barrier) {
	between := newBarrier(m.e)
	poller := start(m.e, func() error {
		recs, err := m.sub.Poll(m.e.Context())
		if err != nil {
			return err
		}
		for _, rec := range recs {
			m.records.add(rec)
		}
		between.hold()
		recs, err = m.sub.Poll(m.e.Context())
		assert.Empty(m.e.T, recs)
		return err
	})
	between.await()
	return poller, between
}

func TestEndingLetsAPollerComeBackWithinTheGrace(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithMaxPollRecords(4), kloop.WithPollGrace(promptly))})
		poller, between := pollTwice(m)

		ended := end.start(m)
		m.awaitRevoking()
		m.awaitHeartbeats(2)
		require.Equal(t, []kind{assigned}, m.kinds())

		between.open()
		require.NoError(t, ended.wait())
		m.requireLeft(offsets{0: int64(m.records.len())})
		require.ErrorIs(t, poller.wait(), end.pollErr)
		require.Equal(t, poller.goroutine, m.of(revoked)[0].goroutine)
	})
}

func TestEndingTakesOverFromAPollerThatStaysAway(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithMaxPollRecords(4))})
		poller, between := pollTwice(m)

		began := time.Now()
		require.NoError(t, end.call(e.Context(), m))
		require.Equal(t, goroutine(), m.of(revoked)[0].goroutine)
		require.WithinRange(t, m.of(revoked)[0].at, began.Add(2*time.Second), began.Add(promptly))
		m.requireLeft(offsets{0: 0})

		between.open()
		require.ErrorIs(t, poller.wait(), end.pollErr)
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		require.Equal(t, offsets{0: 0}, m.stored(), "the late Poll made the batch done")
	})
}

func TestEndingWithNoReaderRunsCallbacksOnTheCaller(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithPollGrace(time.Hour))})
		m.breakAt(3)

		began := time.Now()
		ended := end.start(m)
		require.NoError(t, ended.wait())
		require.Less(t, time.Since(began), promptly)
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		require.Equal(t, ended.goroutine, m.of(revoked)[0].goroutine)
		m.requireLeft(offsets{0: 3})
	})
}

func TestEndingByTheLastPollerNeedsNoGraceAndCountsNoHeldRecord(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithMaxPollRecords(1), kloop.WithPollGrace(time.Hour))})
		e.Poll(m.sub, 5)

		began := time.Now()
		require.NoError(t, end.call(e.Context(), m))
		require.Less(t, time.Since(began), promptly)
		require.Equal(t, goroutine(), m.of(revoked)[0].goroutine)
		m.requireLeft(offsets{0: 4})
		_, err := m.sub.Poll(e.Context())
		require.ErrorIs(t, err, end.pollErr)
	})
}

func TestEndingBeforeAnyReadRunsNoCallback(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 2, 3), setup{})
		m.awaitAssignment(2)

		require.NoError(t, end.call(e.Context(), m))
		require.Empty(t, m.kinds())
		require.Zero(t, m.sent(isFetch))
		require.Empty(t, e.Group(e.GroupID).Members)
	})
}

func TestEndingInsideALoopBodyIsSeenThroughByTheLoop(t *testing.T) {
	type exit struct {
		ending
		breaks bool
		done   int64
	}
	exits := map[string]exit{}
	for name, end := range endings {
		exits[name+" and go on"], exits[name+" and break"] = exit{end, false, 4}, exit{end, true, 3}
	}
	each(t, kit.Run, exits, func(t *testing.T, e *kit.Env, x exit) {
		m := join(e, filled(e, 1, 10), setup{})
		var seen []int64
		for rec, err := range m.sub.Records(e.Context()) {
			require.NoError(t, err)
			seen = append(seen, rec.Offset)
			if rec.Offset < 3 {
				continue
			}
			require.NoError(t, x.call(e.Context(), m))
			require.Equal(t, []kind{assigned}, m.kinds(), "a callback ran inside the body")
			require.True(t, m.Owns(rec))
			if x.breaks {
				break
			}
		}
		m.requireLeft(offsets{0: x.done})
		require.Equal(t, span(0, 4), seen)
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		require.Equal(t, goroutine(), m.of(revoked)[0].goroutine)
		require.NoError(t, m.Close())
	})
}

func TestEndingInsideALoopBodyThatThenPanicsStillCommitsAndLeaves(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		m := join(e, filled(e, 1, 10), setup{})
		require.PanicsWithValue(t, "in the body", func() {
			for rec, err := range m.sub.Records(e.Context()) {
				assert.NoError(t, err)
				if rec.Offset == 3 {
					assert.NoError(t, end.call(e.Context(), m))
					panic("in the body")
				}
			}
		})
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 3})
	})
}

func TestEndingInsideOnAssigned(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		var m *member
		m = join(e, filled(e, 1, 10), setup{on: kloop.Listener{
			OnAssigned: func(ctx context.Context, _ []kloop.TopicPartition) error { return end.call(ctx, m) },
		}})
		require.NoError(t, m.loop(e.Context(), nil))
		require.Empty(t, e.Group(e.GroupID).Members)
		require.Empty(t, m.records.all())
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		require.NoError(t, m.Close())
	})
}

func TestEndingInsideOnRevokedOfARebalance(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		var m *member
		m = join(e, filled(e, 2, 5), setup{opts: with(cooperative(), noTimedCommit()), on: kloop.Listener{
			OnRevoked: func(ctx context.Context, _ []kloop.TopicPartition) error { return end.call(ctx, m) },
		}})
		reader := m.read(nil)
		m.awaitDone(10)

		next := join(e, m.topic, setup{opts: with(cooperative())})
		next.read(nil)
		require.NoError(t, reader.wait())
		require.Equal(t, offsets{0: 5, 1: 5}, m.stored())
		require.Equal(t, 1, m.sent(isLeave))
		require.Equal(t, []kind{assigned, revoked, revoked}, m.kinds())
		next.awaitOwned(2)
		require.NoError(t, m.Close())
	})
}

func TestEndingInsideItsOwnOnRevoked(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		var m *member
		m = join(e, filled(e, 1, 10), setup{on: kloop.Listener{
			OnRevoked: func(ctx context.Context, _ []kloop.TopicPartition) error {
				assert.NoError(t, m.sub.Unsubscribe(ctx))
				return m.Close()
			},
		}})
		m.breakAt(3)
		began := time.Now()
		require.NoError(t, end.call(e.Context(), m))
		require.Less(t, time.Since(began), promptly)
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		m.requireLeft(offsets{0: 3})
	})
}

func TestEndingInsideOnLost(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		var m *member
		m = join(e, filled(e, 1, 5), setup{on: kloop.Listener{
			OnLost: func(ctx context.Context, _ []kloop.TopicPartition) error { return end.call(ctx, m) },
		}})
		reader := m.read(nil)
		m.awaitDone(5)

		m.evict()
		require.NoError(t, reader.wait())
		require.Empty(t, e.Group(e.GroupID).Members)
		require.Equal(t, []kind{assigned, lost}, m.kinds())
		require.NoError(t, m.Close())
	})
}

func TestEndingInsideOnGap(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		topic := filled(e, 1, 10)
		e.SetCommitted(e.GroupID, topic, offsets{0: 2})
		e.DeleteRecords(topic, 0, 6)
		var m *member
		m = join(e, topic, setup{on: kloop.Listener{
			OnGap: func(ctx context.Context, _ kloop.Gap) error { return end.call(ctx, m) },
		}})
		require.NoError(t, m.loop(e.Context(), nil))
		require.Empty(t, e.Group(e.GroupID).Members)
		require.Empty(t, m.records.all())
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
		require.NoError(t, m.Close())
	})
}

func TestEndingInsideACallbackThatPollRuns(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		var m *member
		m = join(e, filled(e, 1, 10), setup{on: kloop.Listener{
			OnAssigned: func(ctx context.Context, _ []kloop.TopicPartition) error { return end.call(ctx, m) },
		}})
		recs, err := m.sub.Poll(e.Context())
		require.ErrorIs(t, err, end.pollErr)
		require.Empty(t, recs)
		require.Empty(t, e.Group(e.GroupID).Members)
		require.Equal(t, []kind{assigned, revoked}, m.kinds())
	})
}

func TestEndingRunsARevocationThatWaitsForAReaderThatHasQuit(t *testing.T) {
	each(t, kit.Run, endings, func(t *testing.T, e *kit.Env, end ending) {
		var m *member
		var recs []kloop.Record
		m = join(e, filled(e, 2, 5), setup{manual: true, opts: with(kloop.WithAutoCommit(0)), on: kloop.Listener{
			OnRevoked: func(ctx context.Context, tps []kloop.TopicPartition) error {
				return m.Commit(ctx, within(recs, tps...)...)
			},
		}})
		recs = e.Poll(m.sub, 10)
		next := join(e, m.topic, setup{})
		next.read(nil)
		m.awaitRevoking()

		require.NoError(t, end.call(e.Context(), m))
		require.Equal(t, offsets{0: 5, 1: 5}, m.stored())
		require.Empty(t, m.of(lost))
		next.awaitOwned(2)
		next.awaitDone(10)
		require.Empty(t, next.records.all())
	})
}

func TestEndingGivesUpOnAStuckReaderAndTellsItOfTheLoss(t *testing.T) {
	each(t, kit.RunFake, endings, func(t *testing.T, e *kit.Env, end ending) {
		const timeout = 8 * time.Second
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithCloseTimeout(timeout), noTimedCommit())})
		reader, body := m.readUpTo(3)

		began := time.Now()
		_ = end.call(e.Context(), m)
		require.WithinRange(t, time.Now(), began.Add(timeout/2), began.Add(timeout))
		require.Equal(t, offsets{0: 3}, m.stored())
		require.Empty(t, e.Group(e.GroupID).Members)
		require.Equal(t, []kind{assigned}, m.kinds())
		require.False(t, m.Owns(m.records.all()[3]))

		body.open()
		require.NoError(t, reader.wait())
		require.Equal(t, []kind{assigned, lost}, m.kinds())
		require.Equal(t, reader.goroutine, m.of(lost)[0].goroutine)
		require.Equal(t, span(0, 4), offsetsOf(m.records.all()))
		m.requireLeft(offsets{0: 3})
	})
}

// within returns the records of the given partitions.
func within(recs []kloop.Record, tps ...kloop.TopicPartition) (kept []kloop.Record) {
	for _, rec := range recs {
		for _, tp := range tps {
			if partitionOf(rec) == tp {
				kept = append(kept, rec)
			}
		}
	}
	return kept
}
