package parallel_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// logTo returns an option that logs to a buffer, and a function that finds lines in it.
func logTo() (kloop.Option, func(text string) []string) {
	out := new(cluster.Output)
	return kloop.WithLogger(slog.New(slog.NewTextHandler(out, nil))), func(text string) []string {
		return slices.DeleteFunc(out.Lines(), func(line string) bool { return !strings.Contains(line, text) })
	}
}

func TestAHungHandlerIsNamedOnceAndTheOtherWorkersGoOn(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		logger, logged := logTo()
		topic, c, s := filled(e, 2, 500), e.Consumer(logger, kloop.WithMaxPollInterval(time.Minute)), newStall(e, at(1, 300))
		run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(2))
		s.done.await(800)
		time.Sleep(55 * time.Second)
		require.True(t, status(e, c).Ready)

		time.Sleep(10 * time.Second)
		got := status(e, c)
		require.False(t, got.Ready)
		require.Contains(t, got.Reason, topic+"/1 at offset 300")
		time.Sleep(10 * time.Minute)
		warnings := logged("max poll interval")
		require.Len(t, warnings, 1)
		require.Contains(t, warnings[0], topic+"/1 offset=300")
		require.Len(t, status(e, c).Partitions, 2, "a worker is free, so the partitions stay")

		s.release.fire()
		s.done.await(1000)
		require.True(t, status(e, c).Ready)
	})
}

func TestPartitionsAreGivenUpWhileEveryWorkerHangs(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		limit := kloop.WithMaxPollInterval(time.Minute)
		topic, c, s := filled(e, 1, 10), e.Consumer(limit), newStall(e, everyRecord)
		running := run(e, e.Subscribe(c, topic), s.handle, workers, unordered)
		s.begun.await(1)
		time.Sleep(55 * time.Second)
		require.Len(t, status(e, c).Partitions, 1)
		time.Sleep(15 * time.Second)
		got := status(e, c)
		require.Empty(t, got.Partitions)
		require.False(t, got.Ready)
		require.Contains(t, got.Reason, topic+"/0 at offset 0")

		s.release.fire()
		awaitPartition(e, c, part(topic, 0), "the partition to come back", func(p kloop.PartitionStatus) bool { return p.Done == 10 })
		running.requireWaiting()
	})
}

// The handler is quick at first, so a worker takes many records at once.
func TestWorkersThatAreAlwaysBusyDoNotCountAsHung(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		logger, logged := logTo()
		topic, c := filled(e, 4, 500), e.Consumer(logger, kloop.WithMaxPollInterval(10*time.Second))
		run(e, e.Subscribe(c, topic), func(_ context.Context, rec kloop.Record) error {
			if rec.Offset >= 300 {
				time.Sleep(9 * time.Second)
			}
			return nil
		}, workers)
		awaitOwned(e, c, 4)
		e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready })
		for range 60 {
			time.Sleep(time.Second)
			got := status(e, c)
			require.True(t, got.Ready, got.Reason)
		}
		require.Empty(t, logged("max poll interval"))
	})
}

func TestARecordThatKeepsFailingShowsInStatusAndInAQuietLog(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		logger, logged := logTo()
		topic, c, cured := filled(e, 1, 50), e.Consumer(logger), newSignal(e)
		run(e, e.Subscribe(c, topic), func(_ context.Context, rec kloop.Record) error {
			if rec.Offset >= 3 && !cured.fired() {
				return errBoom
			}
			return nil
		}, kloop.WithWorkers(4), unordered, kloop.WithRetry(1000, time.Second, time.Second))
		time.Sleep(100 * time.Second)
		got := status(e, c)
		require.True(t, got.Ready, got.Reason)
		var failure *kloop.PartitionError
		require.ErrorAs(t, got.Partitions[0].Err, &failure)
		require.ErrorIs(t, failure, errBoom)
		require.EqualValues(t, 3, failure.Offset)
		require.Len(t, logged("boom"), 4, "one line in 30 s")

		cured.fire()
		require.NoError(t, awaitPartition(e, c, part(topic, 0), "the end", func(p kloop.PartitionStatus) bool { return p.Done == 50 }).Err)
	})
}

func TestAnyErrorAfterALossIsLoggedAndRunGoesOn(t *testing.T) {
	t.Parallel()
	for _, where := range []string{"the handler", "OnFailure"} {
		t.Run(where, func(t *testing.T) {
			eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
				logger, logged := logTo()
				topic, link, begun, cancelled := filled(e, 1, 5), e.Link(), newJournal(e), newSignal(e)
				call := func(ctx context.Context, rec kloop.Record) error {
					if err := untilCancelled(begun, cancelled)(ctx, rec); err != nil {
						return fmt.Errorf("rpc error: %s", err.Error()) // as gRPC does, it wraps nothing
					}
					return nil
				}
				handle, opts := call, []kloop.RunOption{workers}
				if where == "OnFailure" {
					handle = func(context.Context, kloop.Record) error { return errors.New("bad record") }
					opts = append(opts, kloop.WithOnFailure(func(ctx context.Context, rec kloop.Record, _ error) error { return call(ctx, rec) }))
				}
				running := run(e, e.Subscribe(e.Consumer(logger, kloop.WithDialer(link.Dial)), topic), handle, opts...)
				begun.await(3)
				link.Refuse()
				cancelled.await("the context to end")
				running.requireWaiting()
				require.Len(t, logged("rpc error"), 1)

				link.Heal()
				e.Await("the last record", func() bool { return slices.Contains(begun.offsets(0), 4) })
			})
		})
	}
}
