package group_test

import (
	"context"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func TestARecordThatTheBodyLeftIsNotDoneUnlessItWasMarked(t *testing.T) {
	type exit struct {
		leave  func()
		marked bool
	}
	exits := map[string]exit{
		"break":            {func() {}, false},
		"panic":            {func() { panic("in the body") }, false},
		"Goexit":           {runtime.Goexit, false},
		"marked and break": {func() {}, true},
		"marked and panic": {func() { panic("in the body") }, true},
	}
	each(t, kit.Run, exits, func(t *testing.T, e *kit.Env, x exit) {
		m := join(e, filled(e, 1, 10), setup{})
		observe(e, func() error {
			for rec, err := range m.sub.Records(e.Context()) {
				assert.NoError(t, err)
				if rec.Offset < 3 {
					continue
				}
				if x.marked {
					assert.NoError(t, m.Mark(rec))
				}
				x.leave()
				break
			}
			return nil
		})()

		next := int64(3)
		if x.marked {
			next = 4
		}
		require.NoError(t, m.Commit(e.Context()))
		require.Equal(t, offsets{0: next}, m.stored())
		require.Equal(t, span(next, 10), offsetsOf(e.Poll(m.sub, 10-int(next))))
	})
}

func TestTheNextPollMakesABatchDone(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithMaxPollRecords(4))})
		for range 3 {
			batch := e.Poll(m.sub, 1)
			require.NoError(t, m.Commit(e.Context()))
			require.Equal(t, offsets{0: batch[0].Offset}, m.stored())
		}
	})
}

func TestATimedCommitLeavesOutWhatIsDeliveredButNotDone(t *testing.T) {
	holds := map[string]func(*member){
		"in the body": func(m *member) {
			_, body := m.readUpTo(4)
			m.e.T.Cleanup(body.open)
		},
		"polled": func(m *member) { m.e.Poll(m.sub, 6) },
	}
	each(t, kit.Run, holds, func(t *testing.T, e *kit.Env, hold func(*member)) {
		m := join(e, filled(e, 1, 10), setup{opts: with(
			kloop.WithAutoCommit(50*time.Millisecond), kloop.WithMaxPollRecords(2), kloop.WithCloseTimeout(time.Second))})
		hold(m)
		m.awaitStored(offsets{0: 4})
		m.awaitHeartbeats(2)

		m.link.Refuse() // as if the process had been killed
		m.evict()
		next := join(e, m.topic, setup{})
		require.Equal(t, span(4, 10), offsetsOf(e.Poll(next.sub, 6)))
	})
}

func TestUnderManualMarksOnlyAMarkMakesARecordDone(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{manual: true})
		m.read(nil)
		recs := m.awaitRecords(10)
		require.NoError(t, m.Commit(e.Context()))
		require.Equal(t, offsets{0: 0}, m.stored())

		require.NoError(t, m.Mark(recs[6]))
		s := m.status().Partitions[0]
		require.Equal(t, []int64{10, 7, 0}, []int64{s.Position, s.Done, s.Committed})
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 7})
	})
}

func TestAckNeedsManualMarks(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 5), setup{})
		require.ErrorIs(t, m.Ack(m.breakAt(2)), kloop.ErrAutoMarks)
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 2})
	})
}

func TestTheLatestOffsetIsLookedUpOnce(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		latest := setup{opts: with(kloop.WithOffsetReset(kloop.ResetLatest))}
		m := join(e, filled(e, 1, 5), latest)
		m.read(nil)
		m.awaitDone(5)
		require.NoError(t, m.Close())
		require.Empty(t, m.records.all())

		e.Fill(m.topic, 3)
		require.Equal(t, span(5, 8), offsetsOf(e.Poll(join(e, m.topic, latest).sub, 3)))
	})
}

func TestAPolledBatchIsDeliveredAgainToALoop(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 6), setup{opts: with(kloop.WithMaxPollRecords(2))})
		e.Poll(m.sub, 4)
		m.read(nil)
		require.Equal(t, span(2, 6), offsetsOf(m.awaitRecords(4)))
	})
}

func TestACancelledReadLosesNoRecord(t *testing.T) {
	each(t, kit.Run, map[string]bool{"Poll": true, "Records": false}, func(t *testing.T, e *kit.Env, polls bool) {
		const n = 60
		m := join(e, filled(e, 1, n), setup{opts: with(kloop.WithMaxPollRecords(3))})
		var seen []kloop.Record
		for turn := 0; len(seen) < n; turn++ {
			require.NoError(t, e.Context().Err(), "saw only %v", offsetsOf(seen))
			ctx, cancel := context.WithTimeout(e.Context(), time.Duration(turn%5)*3*time.Millisecond)
			if polls {
				recs, err := m.sub.Poll(ctx)
				require.NotEqual(t, err == nil, len(recs) == 0, "records or an error, never both")
				seen = append(seen, recs...)
			} else {
				errs := 0
				for rec, err := range m.sub.Records(ctx) {
					if err != nil {
						require.ErrorIs(t, err, ctx.Err())
						errs++
						continue
					}
					seen = append(seen, rec)
					cancel()
				}
				require.Equal(t, 1, errs, "the end of the context is yielded once")
			}
			cancel()
		}
		require.Equal(t, span(0, n), offsetsOf(seen))
	})
}
