package share_test

import (
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

var errDown = errors.New("the service is down")

func TestRunAcceptsRejectsOrReleasesAsTheHandlerSays(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 4)
		var seen outcomes
		var calls [4]atomic.Int32
		c := e.member(seen.option())
		result := e.start(c, func(ctx context.Context, r kloop.Record) error {
			calls[r.Offset].Add(1)
			switch {
			case r.Offset == 1:
				return kloop.Permanent(errDown)
			case r.Offset == 2 && kloop.Attempt(ctx) == 1, r.Offset == 3 && r.Deliveries() == 1:
				return errDown
			}
			return nil
		}, kloop.WithRetry(2, time.Millisecond, time.Millisecond))
		e.awaitOutcome(&seen, kloop.ShareAccepted, 3)
		require.NoError(t, c.Close())
		require.NoError(t, receive(e, result))

		require.Equal(t, map[kloop.ShareOutcome]int{kloop.ShareAccepted: 3, kloop.ShareRejected: 1, kloop.ShareReleased: 1}, seen.counts)
		require.Equal(t, []int32{1, 1, 2, 3}, []int32{calls[0].Load(), calls[1].Load(), calls[2].Load(), calls[3].Load()})
		require.Empty(t, e.remaining())
	})
}

func TestOnFailureAcceptsWithNilAndReleasesWithAnyError(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		var seen outcomes
		c := e.member(seen.option())
		e.start(c, func(context.Context, kloop.Record) error { return kloop.Permanent(errDown) }, kloop.WithWorkers(2),
			kloop.WithOnFailure(func(_ context.Context, r kloop.Record, err error) error {
				assert.ErrorIs(t, err, errDown)
				if r.Offset == 1 && r.Deliveries() == 1 {
					return err
				}
				return nil
			}))
		e.awaitOutcome(&seen, kloop.ShareAccepted, 2)
		require.NoError(t, c.Close())
		require.Equal(t, map[kloop.ShareOutcome]int{kloop.ShareAccepted: 2, kloop.ShareReleased: 1}, seen.counts)
	})
}

func TestAFailedRecordHoldsItsWorkerForASecondDoubledForEachDelivery(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		var log cluster.Output
		c := e.member(kloop.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))
		type call struct {
			offset int64
			at     time.Duration
		}
		calls, begun := make(chan call, 10), time.Now()
		e.start(c, func(_ context.Context, r kloop.Record) error {
			calls <- call{r.Offset, time.Since(begun).Round(time.Second)}
			return errDown
		})
		for _, want := range []call{{0, 0}, {0, 1}, {0, 3}, {0, 7}, {0, 15}, {1, 31}} {
			require.Equal(t, call{want.offset, want.at * time.Second}, receive(e, calls))
		}
		require.Contains(t, log.String(), `offset=0 deliveries=5 pause=16s error="the service is down"`)
	})
}

func TestAShortOutageArchivesNothing(t *testing.T) {
	runFake(t, 3, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1000)
		var seen outcomes
		var handled atomic.Int32
		var outageEnd atomic.Pointer[time.Time]
		c := e.member(seen.option(), kloop.WithLogger(slog.New(slog.DiscardHandler)))
		e.start(c, func(context.Context, kloop.Record) error {
			if handled.Add(1) == 1000 { // by now many records are acquired ahead
				outageEnd.Store(new(time.Now().Add(12 * time.Second)))
			}
			if end := outageEnd.Load(); end != nil && time.Now().Before(*end) {
				return errDown
			}
			return nil
		}, kloop.WithWorkers(8))
		e.awaitOutcome(&seen, kloop.ShareAccepted, 3000)
	})
}

func TestOtherRecordsPassOneThatWaitsForItsRetry(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 20)
		var seen outcomes
		c := e.member(seen.option())
		e.start(c, func(_ context.Context, r kloop.Record) error {
			if r.Offset == 0 {
				return kloop.RetryAfter(errDown, time.Hour)
			}
			return nil
		}, kloop.WithRetry(2, 0, 0))
		e.awaitOutcome(&seen, kloop.ShareAccepted, 19)
		require.NoError(t, c.Close()) // which does not wait for the retry
		require.Equal(t, map[int64]int{0: 2}, e.remaining())
	})
}

func TestEachAttemptTakesATokenAndHasATimeout(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 10)
		var seen outcomes
		c, limiter, begun := e.member(seen.option()), rate.NewLimiter(1, 1), time.Now()
		e.start(c, func(ctx context.Context, _ kloop.Record) error {
			if kloop.Attempt(ctx) == 1 {
				<-ctx.Done()
				assert.ErrorIs(t, ctx.Err(), context.DeadlineExceeded)
			}
			return ctx.Err()
		}, kloop.WithWorkers(4), kloop.WithRetry(2, 0, 0), kloop.WithHandlerTimeout(100*time.Millisecond),
			kloop.WithLimiter(func(kloop.Record) *rate.Limiter { return limiter }))
		e.awaitOutcome(&seen, kloop.ShareAccepted, 10)
		require.Equal(t, 19*time.Second, time.Since(begun).Round(time.Second))
	})
}

func TestTheEndOfRunsContextReleasesWhatIsUnfinished(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 3)
		c := e.member()
		ctx, cancel := context.WithCancel(e.Context())
		defer cancel()
		err := c.Run(ctx, func(ctx context.Context, r kloop.Record) error {
			if r.Offset == 0 {
				return nil
			}
			cancel()
			return kloop.Permanent(ctx.Err()) // none of the record's fault
		})
		require.ErrorIs(t, err, context.Canceled)
		require.NoError(t, c.Flush(e.Context()))
		recs := deliveries(e.poll(c, 2))
		require.Equal(t, 2, recs[1])
		require.NotContains(t, recs, int64(0))
	})
}

func TestAPanicIsRaisedOnRunsGoroutineAndAcceptsNothing(t *testing.T) {
	for _, workers := range []int{1, 3} {
		t.Run("", func(t *testing.T) {
			run(t, 1, func(t *testing.T, e *env) {
				e.Fill(e.topic, 3)
				c := e.member(kloop.WithLogger(slog.New(slog.DiscardHandler)))
				var started atomic.Int32
				all := make(chan struct{})
				require.PanicsWithValue(t, "bad", func() {
					_ = c.Run(e.Context(), func(context.Context, kloop.Record) error {
						if int(started.Add(1)) == workers {
							close(all)
						}
						<-all
						panic("bad")
					}, kloop.WithWorkers(workers))
				})
				require.NoError(t, c.Close())
				require.Len(t, e.remaining(), 3)
			})
		})
	}
}

func TestAHandlerMayAcknowledgeItsOwnRecord(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		var seen outcomes
		c := e.member(seen.option())
		require.NoError(t, c.Run(e.Context(), func(ctx context.Context, r kloop.Record) error {
			assert.NoError(t, c.Reject(r))
			assert.NoError(t, c.Flush(ctx))
			return c.Close()
		}))
		require.NoError(t, c.Close())
		require.Equal(t, map[kloop.ShareOutcome]int{kloop.ShareRejected: 1}, seen.counts)
	})
}

func TestRecordsThatAreKeptStayWholeInBulk(t *testing.T) {
	runFake(t, 2, func(t *testing.T, e *env) {
		const each = 4000
		e.Fill(e.topic, each)
		c := e.member(kloop.WithMaxPollRecords(300))
		polled := e.poll(c, 1)
		require.NoError(t, c.Accept(polled...))
		var handled []kloop.Record
		require.NoError(t, c.Run(e.Context(), func(ctx context.Context, r kloop.Record) error {
			if r.Offset%1000 == 999 && kloop.Attempt(ctx) == 1 {
				return errDown
			}
			handled = append(handled, r)
			if len(polled)+len(handled) == 2*each {
				return c.Close()
			}
			return nil
		}, kloop.WithRetry(2, time.Second, time.Second)))
		values := map[string]bool{}
		for _, r := range append(handled, polled...) {
			require.Equal(t, cluster.Value(r.Partition, r.Offset), r.Value)
			values[string(r.Value)] = true
		}
		require.Len(t, values, 2*each)
	})
}

func TestThereIsOneReaderAtATime(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		c := e.member()
		require.NoError(t, c.Run(e.Context(), func(ctx context.Context, _ kloop.Record) error {
			_, err := c.Poll(ctx)
			assert.ErrorIs(t, err, kloop.ErrBusy)
			assert.ErrorIs(t, c.Run(ctx, func(context.Context, kloop.Record) error { return nil }), kloop.ErrBusy)
			return c.Close()
		}))
	})
}
