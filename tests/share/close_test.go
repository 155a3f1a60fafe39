package share_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestCloseLetsRunningHandlersFinishReleasesTheRestAndLeaves(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 4)
		link := e.Link()
		c := e.member(kloop.WithDialer(link.Dial))
		started, finish := make(chan struct{}, 4), make(chan struct{})
		result := e.start(c, func(ctx context.Context, r kloop.Record) error {
			started <- struct{}{}
			<-finish
			assert.NoError(t, ctx.Err())
			if r.Offset == 1 {
				return errDown
			}
			return nil
		}, kloop.WithWorkers(2))
		receive(e, started)
		receive(e, started)

		closed := make(chan error, 1)
		go func() { closed <- c.Close() }()
		e.Await("the close to begin", func() bool { return e.status(c).State == kloop.StateLeaving })
		close(finish)
		require.NoError(t, receive(e, closed))
		require.NoError(t, receive(e, result))
		require.Empty(t, started)

		acks := cluster.Sent[*kmsg.ShareAcknowledgeRequest](link.Requests())
		require.Positive(t, cluster.Sent[*kmsg.ShareFetchRequest](link.Requests())[0].MaxBytes, "which kfake ignores")
		require.EqualValues(t, -1, acks[len(acks)-1].ShareSessionEpoch)
		require.Zero(t, e.ShareMembers(e.group))
		require.Equal(t, map[int64]int{1: 2, 2: 1, 3: 1}, e.remaining())
	})
}

func TestCloseEndsAHandlerAtItsDeadlineAndNamesTheRecord(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		c, stuck := e.member(), make(chan struct{})
		result := e.start(c, func(ctx context.Context, r kloop.Record) error {
			if r.Offset == 1 {
				close(stuck)
				<-ctx.Done()
			}
			return nil // too late to count
		})
		receive(e, stuck)
		ctx, cancel := context.WithCancel(e.Context())
		cancel()
		err := c.CloseContext(ctx)
		require.ErrorContains(t, err, "at offset 1: the record was not finished: the handler had not returned")
		require.Equal(t, err.Error(), c.Close().Error())
		require.NoError(t, receive(e, result))
		require.Equal(t, map[int64]int{1: 2}, e.remaining())
	})
}

func TestCloseKeepsItsDeadlineAndReportsWhatASilentBrokerDidNotAcknowledge(t *testing.T) {
	runFake(t, 2, func(t *testing.T, e *env) {
		e.Fill(e.topic, 3)
		var seen outcomes
		link := e.Link()
		c := e.member(seen.option(), kloop.WithDialer(link.Dial), kloop.WithCloseTimeout(4*time.Second))
		recs := e.poll(c, 6)
		link.BlackHole(e.Leader(e.topic, 1))
		require.NoError(t, c.Accept(recs...))
		flushed := make(chan error, 1)
		go func() { flushed <- c.Flush(e.Context()) }()

		begun := time.Now()
		err := c.Close()
		require.LessOrEqual(t, time.Since(begun), 4*time.Second)
		require.ErrorIs(t, err, kloop.ErrLockLost)
		require.ErrorContains(t, err, "/1 at offset 0: 3 records were not accepted")
		require.ErrorIs(t, receive(e, flushed), kloop.ErrLockLost)
		require.Equal(t, 3, seen.get(kloop.ShareAccepted))
	})
}

func TestCloseReportsAnEarlierFailureThatFlushHasNot(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		var seen outcomes
		link := e.Link()
		c := e.member(seen.option(), kloop.WithDialer(link.Dial))
		rec := e.poll(c, 1)[0]
		link.Cut()
		require.NoError(t, c.Accept(rec))
		e.awaitOutcome(&seen, kloop.ShareLost, 1)
		require.ErrorIs(t, c.Close(), kloop.ErrLockLost)
	})
}

func TestCloseUnderRunReportsFinishedWorkOnlyWhileItsLeaderIsStillFailing(t *testing.T) {
	for name, healed := range map[string]bool{"still failing": false, "recovered": true} {
		t.Run(name, func(t *testing.T) {
			runFake(t, 1, func(t *testing.T, e *env) {
				e.Fill(e.topic, 1)
				var seen outcomes
				link, leader := e.Link(), e.Leader(e.topic, 0)
				c := e.member(seen.option(), kloop.WithDialer(link.Dial))
				e.start(c, func(ctx context.Context, r kloop.Record) error {
					if r.Deliveries() == 1 {
						link.Refuse(leader)
						<-ctx.Done()
					}
					return nil
				}, kloop.WithWorkers(2))
				e.awaitOutcome(&seen, kloop.ShareLost, 1)
				if !healed {
					require.ErrorContains(t, c.Close(), "at offset 0: the record was not accepted")
					return
				}
				link.Heal()
				e.awaitOutcome(&seen, kloop.ShareAccepted, 1)
				require.NoError(t, c.Close())
			})
		})
	}
}

func TestCloseEndsAHandlerThatHasAcknowledgedItsOwnRecord(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		c := e.member()
		require.NoError(t, c.Run(e.Context(), func(ctx context.Context, r kloop.Record) error {
			assert.NoError(t, c.Accept(r))
			assert.NoError(t, c.Close())
			<-ctx.Done()
			assert.ErrorIs(t, context.Cause(ctx), kloop.ErrClosed)
			return nil
		}))
		require.NoError(t, c.Close())
	})
}

func TestCloseIsQuickWhenIdleEvenWithEveryBrokerSilent(t *testing.T) {
	for name, most := range map[string]time.Duration{"healthy": time.Second, "silent": 9 * time.Second} {
		t.Run(name, func(t *testing.T) {
			runFake(t, 3, func(t *testing.T, e *env) {
				link := e.Link()
				c := e.member(kloop.WithDialer(link.Dial))
				result := e.start(c, func(context.Context, kloop.Record) error { return nil })
				time.Sleep(time.Minute)
				if name == "silent" {
					link.BlackHole()
				}
				begun := time.Now()
				require.NoError(t, c.Close())
				require.NoError(t, receive(e, result))
				require.Less(t, time.Since(begun), most)
			})
		})
	}
}

func TestCloseGivesAnotherGoroutineTimeToAcknowledgeWhatItPolled(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		c := e.member(kloop.WithPollGrace(time.Minute))
		recs := e.poll(c, 2)
		closed := make(chan error, 1)
		go func() { closed <- c.Close() }()
		e.Await("the close to begin", func() bool { return e.status(c).State == kloop.StateLeaving })
		require.NoError(t, c.Accept(recs[0]))
		_, err := c.Poll(e.Context())
		require.ErrorIs(t, err, kloop.ErrClosed)
		polledAgain := time.Now()
		require.NoError(t, receive(e, closed))
		if !cluster.IsReal() {
			require.Zero(t, time.Since(polledAgain), "the grace ends with the next Poll")
		}
		require.Equal(t, map[int64]int{1: 2}, e.remaining())
	})
}

func TestCloseEndsAWaitingCallAndRefusesLaterOnes(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		link := e.Link()
		c := e.consumer(kloop.WithDialer(link.Dial))
		join, results := link.HoldReply(kmsg.ShareGroupHeartbeat), make(chan error, 3)
		go func() { results <- c.Subscribe(e.Context(), []string{e.topic}) }()
		join.Wait()
		go func() {
			_, err := c.Poll(e.Context())
			results <- err
		}()
		go func() { results <- c.Close() }()
		require.ErrorIs(t, receive(e, results), kloop.ErrClosed)
		require.ErrorIs(t, receive(e, results), kloop.ErrClosed)

		// The leave follows the join that was in flight.
		join.Release()
		require.NoError(t, receive(e, results))
		require.Zero(t, e.ShareMembers(e.group))

		_, err := c.Status(e.Context())
		require.ErrorIs(t, err, kloop.ErrClosed)
		require.ErrorIs(t, c.Flush(e.Context()), kloop.ErrClosed)
		require.ErrorIs(t, c.Subscribe(e.Context(), []string{e.topic}), kloop.ErrClosed)
		require.ErrorIs(t, c.Run(e.Context(), func(context.Context, kloop.Record) error { return nil }), kloop.ErrClosed)
	})
}
