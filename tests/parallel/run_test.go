package parallel_test

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

func TestRunHandlesEachRecordOnceAndCommitsIt(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, seen := e.Topic(3), e.Consumer(), newJournal(e)
		e.Produce(topic, spread(3, 200, 7)...)
		running := run(e, e.Subscribe(c, topic), seen.handle, append(opts, kloop.WithMaxInFlight(16))...)
		seen.await(600)
		require.NoError(t, c.Close())
		require.NoError(t, running.wait())
		for p := range int32(3) {
			require.Equal(t, span(0, 200), seen.sorted(p))
		}
		for _, rec := range seen.all() {
			require.Equal(t, cluster.Value(rec.Partition, rec.Offset), rec.Value)
		}
		requireAllCommitted(e, topic)
	})
}

func TestOneWorkerAndEveryCallbackRunOnRunsGoroutine(t *testing.T) {
	t.Parallel()
	for name, workers := range map[string]int{"one worker": 1, "four workers": 4} {
		t.Run(name, func(t *testing.T) {
			kit.Run(t, func(t *testing.T, e *kit.Env) {
				topic, c, caller := filled(e, 1, 5), e.Consumer(), goroutine()
				var ranOn []string
				note := func(context.Context, []kloop.TopicPartition) error {
					ranOn = append(ranOn, goroutine())
					return nil
				}
				sub := e.Subscribe(c, topic, kloop.WithListener(kloop.Listener{OnAssigned: note, OnRevoked: note}))
				require.NoError(t, sub.Run(e.Context(), func(context.Context, kloop.Record) error {
					assert.Equal(t, workers == 1, goroutine() == caller)
					return c.Close()
				}, kloop.WithWorkers(workers)))
				require.Equal(t, []string{caller, caller}, ranOn)
			})
		})
	}
}

func TestNoMoreHandlersRunThanThereAreWorkers(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := filled(e, 2, 20), e.Consumer(), newStall(e, everyRecord)
		run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(7), unordered)
		s.begun.await(7)
		settle()
		require.Equal(t, 7, s.begun.len())
		s.release.fire()
		s.done.await(40)
	})
}

func TestSlowRecordHoldsUpOnlyItsPartition(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := e.Topic(3), e.Consumer(), newStall(e, at(0, 2))
		e.Produce(topic, spread(3, 50, 10)...)
		run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(2))
		s.begun.await(103)
		settle()
		require.Equal(t, span(0, 3), s.begun.offsets(0))
		require.EqualValues(t, 2, commit(e, c, topic))

		s.release.fire()
		s.done.await(150)
		for p := range int32(3) {
			require.Equal(t, span(0, 50), s.done.offsets(p))
		}
	})
}

func TestSlowRecordHoldsUpOnlyItsKey(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := e.Topic(2), e.Consumer(), newStall(e, at(0, 1))
		// Enough keys that some would share a worker or a bucket with the slow one.
		e.Produce(topic, slices.Concat(keyed("bacaa"), spread(1, 500, 500), keyed("a"))...)
		e.Produce(topic, cluster.Record{Partition: 1, Key: []byte("a")})
		run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(2), byKey)
		s.done.await(503)
		settle()
		require.Equal(t, slices.Concat([]int64{0, 2}, span(5, 505)), s.done.sorted(0))
		require.Equal(t, []int64{0}, s.done.offsets(1), "the same key in another partition is another key")
		require.EqualValues(t, 1, commit(e, c, topic))

		s.release.fire()
		require.Equal(t, []int64{1, 3, 4, 505}, offsetsIn(s.done.await(507)[503:], 0))
		require.NoError(t, c.Close())
		requireAllCommitted(e, topic)
	})
}

func TestNullAndEmptyKeysAreOneKey(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := e.Topic(1), e.Consumer(), newStall(e, at(0, 0))
		e.Produce(topic, cluster.Record{}, cluster.Record{Key: []byte{}}, cluster.Record{}, cluster.Record{Key: []byte{0}})
		run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(4), byKey)
		s.done.await(1)
		settle()
		s.release.fire()
		require.Equal(t, []int64{3, 0, 1, 2}, offsetsIn(s.done.await(4), 0))
	})
}

func TestUnorderedRecordHoldsUpOnlyTheCommit(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := e.Topic(1), e.Consumer(), newStall(e, at(0, 0))
		e.Produce(topic, keyed(strings.Repeat("a", 50))...)
		run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(2), unordered)
		s.done.await(49)
		require.Zero(t, commit(e, c, topic))
		s.release.fire()
		require.NoError(t, c.Close())
		requireAllCommitted(e, topic)
	})
}

func TestMarkUnderRunCoversItsOwnRecordAlone(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := filled(e, 1, 10), e.Consumer(), newStall(e, at(0, 0))
		run(e, e.Subscribe(c, topic), func(ctx context.Context, rec kloop.Record) error {
			if rec.Offset > 0 {
				assert.NoError(t, c.Mark(rec))
				assert.NoError(t, c.Commit(ctx, rec))
			}
			return s.handle(ctx, rec)
		}, kloop.WithWorkers(2), unordered)
		s.done.await(9)
		require.Zero(t, commit(e, c, topic))
	})
}

func TestRunWithManualMarksCommitsOnlyWhatIsAcked(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, seen := filled(e, 1, 10), e.Consumer(), newJournal(e)
		running := run(e, e.Subscribe(c, topic, manual), seen.handle, opts...)
		for _, rec := range seen.await(10) {
			if rec.Offset != 6 {
				require.NoError(t, c.Ack(rec))
			}
		}
		require.NoError(t, c.Close())
		require.NoError(t, running.wait())
		require.Equal(t, map[int32]int64{0: 6}, e.Committed(e.GroupID, topic))
	})
}

func TestStuckRecordHoldsBackOnlyItsPartitionAndStatusNamesIt(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := e.Topic(2), e.Consumer(), newStall(e, at(0, 3))
		e.Produce(topic, spread(2, 300, 2)...)
		run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(4), byKey, kloop.WithMaxInFlight(10))
		awaitPartition(e, c, part(topic, 1), "the other partition to finish", func(p kloop.PartitionStatus) bool { return p.Done == 300 })
		settle()
		p := awaitPartition(e, c, part(topic, 0), "back-pressure", func(p kloop.PartitionStatus) bool {
			return p.Gate == kloop.GateBackPressure && p.Done == 3
		})
		require.EqualValues(t, 3, p.Oldest)
		require.EqualValues(t, 297, p.Lag)
		require.LessOrEqual(t, p.Position, int64(23), "every second record waits, and ten may")
		require.Positive(t, p.InFlight)

		e.Produce(topic, cluster.Record{Partition: 1})
		awaitPartition(e, c, part(topic, 1), "a new record", func(p kloop.PartitionStatus) bool { return p.Done == 301 })
		s.release.fire()
		s.done.await(601)
		require.Equal(t, span(0, 300), s.done.sorted(0))
	})
}

func TestStuckPartitionDoesNotUseUpTheBuffer(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		const budget = 128 << 10
		topic, c, s := e.Topic(2), e.Consumer(kloop.WithBufferBytes(budget)), newStall(e, at(0, 0))
		fillLarge(e, topic, 0, 50)
		run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(2))
		settle()
		p := awaitGate(e, c, part(topic, 0), kloop.GateBackPressure)
		require.LessOrEqual(t, p.InFlight, int64(budget/1024), "large records reach the bound in bytes first")

		fillLarge(e, topic, 1, 50)
		s.done.await(500)
		require.LessOrEqual(t, status(e, c).BufferedBytes, budget+22<<10)
		s.release.fire()
		s.done.await(1000)
		require.Equal(t, span(0, 500), s.done.offsets(0))
	})
}

func TestStuckPartitionGivesWayWhileAnotherSubscriptionIsBusy(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, busy, s := e.Topic(2), e.Topic(1), newStall(e, at(0, 0))
		c := e.Consumer(kloop.WithBufferBytes(256 << 10))
		fillLarge(e, topic, 0, 50)
		run(e, e.Subscribe(c, busy), newJournal(e).handle)
		run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(2))
		awaitGate(e, c, part(topic, 0), kloop.GateBackPressure)

		fillLarge(e, topic, 1, 5)
		for range 100 {
			e.Produce(busy, cluster.Record{})
			time.Sleep(100 * time.Millisecond)
		}
		require.Equal(t, span(0, 50), s.done.offsets(1))
		s.release.fire()
	}, cluster.Nodes(1))
}

func TestRecordLargerThanTheBufferIsHandled(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, seen := e.Topic(1), e.Consumer(kloop.WithBufferBytes(100)), newJournal(e)
		fillLarge(e, topic, 0, 2)
		run(e, e.Subscribe(c, topic), seen.handle, append(opts, kloop.WithMaxInFlight(1))...)
		seen.await(20)
		require.Equal(t, span(0, 20), seen.offsets(0))
	})
}

func TestPauseHoldsBackRecordsThatWaitForAWorker(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, s := filled(e, 1, 50), e.Consumer(), newStall(e, everyRecord)
		run(e, e.Subscribe(c, topic), s.handle, opts...)
		s.begun.await(1)
		settle()
		require.NoError(t, c.Pause(e.Context(), part(topic, 0)))
		s.release.fire()
		s.done.await(1)
		settle()
		require.LessOrEqual(t, s.begun.len(), 4)

		require.NoError(t, c.Resume(e.Context(), part(topic, 0)))
		s.done.await(50)
		require.NoError(t, c.Close())
		require.Equal(t, span(0, 50), s.done.sorted(0))
	})
}

func TestSeekUnderRunDropsWhatWaitsAndKeepsThePartitionsOrder(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := filled(e, 1, 20), e.Consumer(), newStall(e, at(0, 2))
		running := run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(4))
		s.begun.await(3)
		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(15)))
		settle()
		require.Equal(t, 3, s.begun.len(), "one handler at a time, across the seek too")
		s.release.fire()
		s.done.await(8)
		require.NoError(t, c.Close())
		require.NoError(t, running.wait())
		require.Equal(t, slices.Concat(span(0, 3), span(15, 20)), s.done.offsets(0))
		requireAllCommitted(e, topic)
	})
}

// Builds with -race overwrite released buffers, so an early release shows.
func TestReusedBuffersLastUntilTheHandlerReturns(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c, clones := e.Topic(2), e.Consumer(kloop.WithFetchBytes(512, 1024)), newJournal(e)
		recs := spread(2, 200, 5)
		for i, chunk := range slices.Collect(slices.Chunk(recs, 100)) {
			p := e.Producer(cluster.Codec(cluster.Codecs[i]))
			for batch := range slices.Chunk(chunk, 20) {
				p.Produce(topic, batch...)
			}
			p.Close()
		}
		s, failed := newStall(e, func(rec kloop.Record) bool { return rec.Partition == 0 && rec.Offset%150 == 0 }), sync.Map{}
		running := run(e, e.Subscribe(c, topic, kloop.WithBufferReuse()), func(ctx context.Context, rec kloop.Record) error {
			if _, again := failed.LoadOrStore([2]int64{int64(rec.Partition), rec.Offset}, true); !again && rec.Offset%10 == 9 {
				return errBoom
			}
			defer func() { clones.add(rec.Clone()) }()
			return s.handle(ctx, rec)
		}, append(opts, kloop.WithRetry(2, time.Millisecond, time.Millisecond))...)
		s.begun.await(1)
		settle()
		s.release.fire()
		for _, rec := range clones.await(400) {
			want := recs[2*rec.Offset+int64(rec.Partition)]
			require.Equal(t, string(want.Key), string(rec.Key))
			require.Equal(t, string(want.Value), string(rec.Value))
		}
		require.NoError(t, c.Close())
		require.NoError(t, running.wait())
		requireAllCommitted(e, topic)
	})
}
