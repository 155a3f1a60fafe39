package share_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/cluster/slowlink"
)

func TestFourBusyWorkersHoldFourRecordsAndOtherMembersGetTheRest(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 100)
		slow, started := e.member(), make(chan struct{}, 100)
		e.start(slow, func(ctx context.Context, _ kloop.Record) error {
			started <- struct{}{}
			return pause(ctx, time.Hour)
		}, kloop.WithWorkers(4))
		for range 4 {
			receive(e, started)
		}
		rest := e.remaining()
		require.Len(t, rest, 96)
		for _, count := range rest {
			require.Equal(t, 1, count)
		}
		require.Equal(t, 4, e.status(slow).Held)
	})
}

// measure runs handlers of a given length until n records are accepted. It returns
// the most records that were held at once, and the time that it took.
func (e *env) measure(n int, each time.Duration, opts ...kloop.RunOption) (mostHeld int, took time.Duration) {
	var seen outcomes
	c, begun := e.member(seen.option()), time.Now()
	e.start(c, func(ctx context.Context, _ kloop.Record) error { return pause(ctx, each) }, opts...)
	e.Await("the records", func() bool {
		mostHeld = max(mostHeld, e.status(c).Held)
		return seen.get(kloop.ShareAccepted) >= n
	})
	return mostHeld, time.Since(begun)
}

func TestSlowHandlersHoldNoMoreThanTheyRunWhateverTheNumberOfBrokers(t *testing.T) {
	runFake(t, 6, func(t *testing.T, e *env) {
		e.Fill(e.topic, 10)
		held, took := e.measure(60, time.Second, kloop.WithWorkers(4))
		require.Equal(t, 4, held)
		require.Less(t, took, 16*time.Second)
	})
}

func TestIdleBrokersKeepNoWorkerWaiting(t *testing.T) {
	runFake(t, 3, func(t *testing.T, e *env) {
		e.Produce(e.topic, make([]cluster.Record, 100)...) // all in partition 0
		held, took := e.measure(100, 300*time.Millisecond)
		require.Equal(t, 1, held)
		require.Less(t, took, 31*time.Second)
	})
}

func TestALimiterHoldsFewRecords(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 200)
		limiter := rate.NewLimiter(2, 1)
		held, took := e.measure(40, 0, kloop.WithWorkers(4), kloop.WithLimiter(func(kloop.Record) *rate.Limiter { return limiter }))
		require.LessOrEqual(t, held, 6+4, "six may wait, and each worker may have one more")
		require.Equal(t, 20*time.Second, took.Round(2*time.Second))
	})
}

func TestFastHandlersAreKeptBusyWhileMostOfMaxInFlightWaitsForARetry(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		const records, waiting = 3000, 70
		e.Fill(e.topic, records)
		var seen outcomes
		c, begun := e.member(seen.option()), time.Now()
		e.start(c, func(ctx context.Context, r kloop.Record) error {
			if r.Offset < waiting {
				return kloop.RetryAfter(errDown, time.Hour)
			}
			return pause(ctx, 100*time.Microsecond)
		}, kloop.WithRetry(2, 0, 0), kloop.WithMaxInFlight(100))
		e.awaitOutcome(&seen, kloop.ShareAccepted, 1500)
		require.Less(t, time.Since(begun), time.Second)
	})
}

func TestFastHandlersAreKeptBusyOverASlowLink(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		const records, workers, each = 8000, 4, 2 * time.Millisecond
		e.Fill(e.topic, records)
		var seen outcomes
		network := slowlink.New(e.Dial, slowlink.Shape{RoundTrip: 40 * time.Millisecond})
		t.Cleanup(network.Close)
		c := e.member(seen.option(), kloop.WithDialer(network.Dial))
		begun := time.Now()
		e.start(c, func(ctx context.Context, _ kloop.Record) error { return pause(ctx, each) }, kloop.WithWorkers(workers))
		e.awaitOutcome(&seen, kloop.ShareAccepted, records)
		require.Less(t, time.Since(begun), records*each/workers+time.Second)
	})
}

func TestRecordsAcquiredAheadGoBackWhenHandlersSlowDown(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 500)
		c, stuck := e.member(), make(chan struct{})
		e.start(c, func(ctx context.Context, r kloop.Record) error {
			if r.Offset < 200 {
				return pause(ctx, time.Millisecond)
			}
			close(stuck)
			return pause(ctx, time.Hour)
		})
		receive(e, stuck)
		require.Greater(t, e.status(c).Held, 10)
		time.Sleep(3 * time.Second)
		require.Equal(t, 1, e.status(c).Held)
		require.Len(t, e.remaining(), 299)
	})
}

func TestTenGracefulRestartsArchiveNothing(t *testing.T) {
	for name, each := range map[string]time.Duration{"slow handlers": 100 * time.Millisecond, "fast handlers": 0} {
		t.Run(name, func(t *testing.T) {
			run(t, 1, func(t *testing.T, e *env) {
				const records = 600
				e.Fill(e.topic, records)
				var finished [records]atomic.Int32
				for restart := range int32(10) {
					c := e.member()
					var calls atomic.Int32
					require.NoError(t, c.Run(e.Context(), func(ctx context.Context, r kloop.Record) error {
						// Ever shorter lives find the same records waiting again and again.
						n := calls.Add(1)
						if each > 0 && n == 5 || n == max(int32(128)>>restart, 1) {
							assert.NoError(t, c.Close())
						}
						finished[r.Offset].Add(1)
						return pause(ctx, each)
					}, kloop.WithWorkers(4)))
					require.NoError(t, c.Close())
				}
				for offset := range e.remaining() {
					finished[offset].Add(1)
				}
				for offset := range finished {
					require.EqualValues(t, 1, finished[offset].Load(), "offset %d", offset)
				}
			})
		})
	}
}
