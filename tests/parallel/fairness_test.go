package parallel_test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

func TestPartitionsShareSlowWorkersAndAQuietOneGoesFirst(t *testing.T) {
	t.Parallel()
	const busy, took = 12, 20 * time.Millisecond
	for _, workers := range []int{1, 8} {
		for _, order := range []kloop.Order{kloop.OrderByPartition, kloop.OrderByKey} {
			t.Run(fmt.Sprintf("%d workers, order %d", workers, order), func(t *testing.T) {
				kit.RunFake(t, func(t *testing.T, e *kit.Env) {
					e.Only(kloop.ProtocolConsumer)
					topic, c, quiet := e.Topic(busy+1), e.Consumer(), newSignal(e)
					e.Produce(topic, spread(busy, 400, 100)...)
					var counts [busy]atomic.Int64
					run(e, e.Subscribe(c, topic), func(_ context.Context, rec kloop.Record) error {
						if rec.Partition == busy {
							quiet.fire()
						} else {
							counts[rec.Partition].Add(1)
						}
						time.Sleep(took)
						return nil
					}, kloop.WithWorkers(workers), kloop.WithOrder(order))
					e.Await("a start", func() bool { return counts[0].Load() > 0 })
					time.Sleep(time.Second)

					var shares [busy]int64
					for i := range counts {
						shares[i] = -counts[i].Load()
					}
					time.Sleep(10 * busy * took)
					for i := range counts {
						shares[i] += counts[i].Load()
					}
					require.GreaterOrEqual(t, slices.Min(shares[:]), int64(9*workers), "%v", shares)

					e.Produce(topic, cluster.Record{Partition: busy})
					written := time.Now()
					quiet.await("the quiet partition's record")
					require.LessOrEqual(t, time.Since(written), 2*took)
				}, cluster.Nodes(1))
			})
		}
	}
}

func TestAFailingKeyHoldsUpNoOther(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		e.Only(kloop.ProtocolConsumer)
		const waiting = 20_000
		topic, c, done := e.Topic(1), e.Consumer(), newJournal(e)
		down := cluster.Record{Key: []byte("down"), Value: make([]byte, 200)}
		e.Produce(topic, slices.Concat(slices.Repeat([]cluster.Record{down}, waiting), keyed("abc"))...)
		run(e, e.Subscribe(c, topic), func(ctx context.Context, rec kloop.Record) error {
			if string(rec.Key) == "down" {
				return errBoom
			}
			return done.handle(ctx, rec)
		}, kloop.WithWorkers(4), byKey, kloop.WithRetry(2, time.Hour, time.Hour))
		done.await(3)
		require.Equal(t, span(waiting, waiting+3), done.sorted(0))
	})
}

func TestAnExplicitMaxInFlightCountsTheRecordsBehindARetry(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, tried := e.Topic(1), e.Consumer(), newJournal(e)
		e.Produce(topic, keyed("aaaaaaab")...)
		run(e, e.Subscribe(c, topic), failAt(tried, 0), kloop.WithWorkers(2), byKey, kloop.WithRetry(2, time.Hour, time.Hour), kloop.WithMaxInFlight(5))
		tried.await(1)
		settle()
		require.EqualValues(t, 5, awaitGate(e, c, part(topic, 0), kloop.GateBackPressure).InFlight)
		require.Equal(t, []int64{0}, tried.offsets(0))
	})
}

func TestASlowKeyBelowTheBoundHoldsUpNoOtherBesideABusyPartition(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		e.Only(kloop.ProtocolConsumer)
		const each, slow = 2000, 600
		topic, c, s := e.Topic(2), e.Consumer(), newStall(e, at(0, 0))
		recs := spread(2, each, each)
		for i := range slow {
			recs[2*i].Key = []byte("slow")
		}
		e.Produce(topic, recs...)
		run(e, e.Subscribe(c, topic), func(ctx context.Context, rec kloop.Record) error {
			time.Sleep(10 * time.Millisecond)
			return s.handle(ctx, rec)
		}, kloop.WithWorkers(4), byKey)
		s.done.await(2*each - slow)
		require.Equal(t, span(slow, each), s.done.sorted(0))
	})
}

func TestAPartitionWhoseRecordsWaitGetsTheRoomThatAnotherFrees(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		topic, c, done, began := e.Topic(2), e.Consumer(kloop.WithBufferBytes(4<<20)), newJournal(e), time.Now()
		fillLarge(e, topic, 0, 100)
		run(e, e.Subscribe(c, topic), done.handle, workers, unordered, kloop.WithNotBefore(func(rec kloop.Record) time.Time {
			switch {
			case rec.Partition == 0:
				return began.Add(time.Minute)
			case rec.Offset < 399:
				return began.Add(time.Hour)
			}
			return began
		}))
		awaitGate(e, c, part(topic, 0), kloop.GateBackPressure)
		fillLarge(e, topic, 1, 40)
		awaitGate(e, c, part(topic, 1), kloop.GateBackPressure)
		done.await(1001)
		require.Less(t, time.Since(began), 2*time.Minute)
		require.Equal(t, []int64{399}, done.offsets(1))
	})
}
