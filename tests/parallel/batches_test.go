package parallel_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// batches calls body for each batch of a loop on another goroutine.
func batches(e *kit.Env, sub *kloop.Subscription, size int, linger time.Duration, body func(...kloop.Record)) *task {
	return spawn(e, func(ctx context.Context) error {
		for recs, err := range sub.Batches(ctx, size, linger) {
			if err != nil {
				return err
			}
			assert.NotEmpty(e.T, recs)
			assert.LessOrEqual(e.T, len(recs), size)
			body(recs...)
		}
		return nil
	})
}

func TestFullBatchDoesNotLinger(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 3, 20), e.Consumer()
		sub := e.Subscribe(c, topic)
		var kept [][]kloop.Record
		for recs, err := range sub.Batches(e.Context(), 12, time.Hour) {
			require.NoError(t, err)
			require.Len(t, recs, 12)
			if kept = append(kept, recs); len(kept) == 5 {
				require.NoError(t, c.Close())
			}
		}
		for p := range int32(3) {
			require.Equal(t, span(0, 20), offsetsIn(slices.Concat(kept...), p), "a slice that is kept stays as it was")
		}
		requireAllCommitted(e, topic)
	})
}

func TestLingerStartsWithTheFirstRecord(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c := e.Topic(1), e.Consumer()
		var sizes []int
		var times []time.Time
		reading := batches(e, e.Subscribe(c, topic), 100, 10*time.Second, func(recs ...kloop.Record) {
			sizes, times = append(sizes, len(recs)), append(times, time.Now())
		})
		var firsts []time.Time
		for range 2 {
			time.Sleep(25 * time.Second)
			e.Fill(topic, 1)
			firsts = append(firsts, time.Now())
			time.Sleep(7 * time.Second)
			e.Fill(topic, 2)
		}
		time.Sleep(time.Minute)
		require.NoError(t, c.Close())
		require.NoError(t, reading.wait())
		require.Equal(t, []int{3, 3}, sizes)
		for i, first := range firsts {
			require.WithinDuration(t, first.Add(10*time.Second), times[i], 100*time.Millisecond)
		}
	})
}

func TestZeroLingerYieldsAllThatIsThere(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 7), e.Consumer()
		for recs, err := range e.Subscribe(c, topic).Batches(e.Context(), 1<<40, 0) {
			require.NoError(t, err)
			require.Equal(t, span(0, 7), offsetsIn(recs, 0))
			require.NoError(t, c.Close())
		}
		requireAllCommitted(e, topic)
	})
}

func TestLingerIsNotTimeAway(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c, seen, heard := filled(e, 1, 3), e.Consumer(kloop.WithMaxPollInterval(10*time.Second)), newJournal(e), new(calls)
		batches(e, e.Subscribe(c, topic, heard.listener()), 100, time.Minute, seen.add)
		time.Sleep(50 * time.Second)
		require.Zero(t, seen.len())
		require.Zero(t, commit(e, c, topic), "a lingering record is not done")
		require.Len(t, seen.await(3), 3)
		require.Empty(t, heard.of("lost"))
	})
}

// lingering starts a Batches loop that will not yield by itself, and waits until
// it has n records of each partition.
func lingering(e *kit.Env, c *kloop.Consumer, sub *kloop.Subscription, n int64, body func(...kloop.Record)) *task {
	e.T.Helper()
	reading := batches(e, sub, 1000, time.Hour, body)
	e.AwaitStatus(c, "the linger", func(s kloop.Status) bool {
		return len(s.Partitions) > 0 && !slices.ContainsFunc(s.Partitions, func(p kloop.PartitionStatus) bool { return p.Position != n })
	})
	return reading
}

func TestStopAndCloseEndTheLingerAndTheBatchIsDone(t *testing.T) {
	eachEnding(t, func(t *testing.T, e *kit.Env, end ending) {
		topic, c, seen := filled(e, 1, 3), e.Consumer(), newJournal(e)
		sub := e.Subscribe(c, topic)
		reading := lingering(e, c, sub, 3, seen.add)
		require.NoError(t, end(e.Context(), c, sub))
		require.NoError(t, reading.wait())
		require.NoError(t, c.Close())
		require.Equal(t, span(0, 3), seen.offsets(0))
		requireAllCommitted(e, topic)
	})
}

func TestBatchIsFinishedAndCommittedBeforeItsPartitionMoves(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, seen, heard, finish := filled(e, 2, 3), e.Consumer(), newJournal(e), new(calls), newSignal(e)
		lingering(e, c, e.Subscribe(c, topic, heard.listener()), 3, func(recs ...kloop.Record) {
			seen.add(recs...)
			finish.block()
		})
		other, next := join(e, topic)
		recs := seen.await(6)
		settle()
		require.Empty(t, heard.of("revoked"))
		for _, rec := range recs {
			require.True(t, c.Owns(rec))
		}

		finish.fire()
		moved := awaitOwned(e, other, 1).Partitions[0].Partition
		require.EqualValues(t, 3, e.Committed(e.GroupID, topic)[moved])
		e.Fill(topic, 1)
		require.EqualValues(t, 3, next.await(1)[0].Offset)
	})
}

func TestFullBufferEndsTheLinger(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, seen := e.Topic(1), e.Consumer(kloop.WithBufferBytes(64<<10)), newJournal(e)
		fillLarge(e, topic, 0, 30)
		batches(e, e.Subscribe(c, topic), 1000, time.Hour, func(recs ...kloop.Record) {
			assert.LessOrEqual(t, len(recs), 64)
			seen.add(recs...)
		})
		require.Equal(t, span(0, 230), offsetsIn(seen.await(230)[:230], 0))
	})
}

func TestBatchThatIsBrokenOffGoesToTheNextReader(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 12), e.Consumer()
		sub := e.Subscribe(c, topic)
		for recs, err := range sub.Batches(e.Context(), 4, time.Hour) {
			require.NoError(t, err)
			if recs[0].Offset == 4 {
				break
			}
		}
		require.EqualValues(t, 4, commit(e, c, topic))
		require.PanicsWithValue(t, errBoom, func() {
			for recs, err := range sub.Batches(e.Context(), 4, time.Hour) {
				require.NoError(t, err)
				require.Equal(t, span(4, 8), offsetsIn(recs, 0))
				require.NoError(t, c.Mark(recs[1]))
				panic(errBoom)
			}
		})
		require.EqualValues(t, 6, commit(e, c, topic))
		require.Equal(t, span(6, 12), offsetsIn(e.Poll(sub, 6), 0))
	})
}

func TestCancelledLingerLosesNoRecord(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 3), e.Consumer()
		sub := e.Subscribe(c, topic)
		ctx, cancel := context.WithTimeout(e.Context(), 30*time.Second)
		defer cancel()
		var errs []error
		for recs, err := range sub.Batches(ctx, 100, time.Hour) {
			require.Empty(t, recs)
			errs = append(errs, err)
		}
		require.Len(t, errs, 1)
		require.ErrorIs(t, errs[0], context.DeadlineExceeded)
		require.Zero(t, commit(e, c, topic))
		require.NoError(t, c.Drain(e.Context()), "a record is held only once it is yielded")
		require.Equal(t, span(0, 3), offsetsIn(e.Poll(sub, 3), 0))
	})
}

func TestLingeringRecordsAreDroppedBySeekAndHeldBackByPause(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c, seen := filled(e, 3, 4), e.Consumer(), newJournal(e)
		lingering(e, c, e.Subscribe(c, topic), 4, seen.add)
		require.NoError(t, c.Pause(e.Context(), part(topic, 0)))
		require.NoError(t, c.Seek(e.Context(), part(topic, 1), kloop.AtOffset(3)))
		settle()
		require.NoError(t, c.Close())
		require.Empty(t, seen.offsets(0))
		require.Equal(t, []int64{3}, seen.offsets(1))
		require.Equal(t, span(0, 4), seen.offsets(2))
		require.Zero(t, e.Committed(e.GroupID, topic)[0])
	})
}

func TestLingeringRecordsOfALostPartitionAreNeverYielded(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, link, seen, heard := filled(e, 1, 3), e.Link(), newJournal(e), new(calls)
		c := e.Consumer(kloop.WithDialer(link.Dial))
		lingering(e, c, e.Subscribe(c, topic, heard.listener()), 3, seen.add)
		link.Refuse()
		e.Await("OnLost", func() bool { return len(heard.of("lost")) == 1 })
		require.Zero(t, seen.len())
	})
}

func TestBatchesWithManualMarksCommitOnlyWhatIsMarked(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 12), e.Consumer()
		for recs, err := range e.Subscribe(c, topic, manual, kloop.WithReadToEnd()).Batches(e.Context(), 4, time.Hour) {
			require.NoError(t, err)
			require.NoError(t, c.Ack(recs[:3]...))
		}
		require.EqualValues(t, 3, commit(e, c, topic))
	})
}

func TestBodyMayReorderItsBatch(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 2, 6), e.Consumer()
		for recs, err := range e.Subscribe(c, topic, kloop.WithReadToEnd()).Batches(e.Context(), 4, time.Hour) {
			require.NoError(t, err)
			slices.Reverse(recs)
			clear(recs[:1])
		}
		require.NoError(t, c.Close())
		requireAllCommitted(e, topic)
	})
}

// Builds with -race overwrite released buffers, so an early release shows.
func TestReusedBuffersLastUntilTheBatchIsFinished(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := e.Topic(2), e.Consumer(kloop.WithFetchBytes(256, 512))
		for _, codec := range cluster.Codecs {
			e.Fill(topic, 15, cluster.Codec(codec))
			e.Fill(topic, 15, cluster.Codec(codec))
		}
		var clones []kloop.Record
		for recs, err := range e.Subscribe(c, topic, kloop.WithBufferReuse(), kloop.WithReadToEnd()).Batches(e.Context(), 70, time.Hour) {
			require.NoError(t, err)
			settle()
			for _, rec := range recs {
				clones = append(clones, rec.Clone())
			}
		}
		require.Len(t, clones, 300)
		for _, rec := range clones {
			require.Equal(t, cluster.Value(rec.Partition, rec.Offset), rec.Value)
		}
	})
}
