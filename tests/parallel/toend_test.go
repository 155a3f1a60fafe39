package parallel_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

var toEnd = kloop.WithReadToEnd()

// readToEnd returns all that a new subscription yields before it stops.
func readToEnd(e *kit.Env, c *kloop.Consumer, topic string) []kloop.Record {
	e.T.Helper()
	seen := newJournal(e)
	require.NoError(e.T, loop(e, e.Subscribe(c, topic, toEnd), seen.handle).wait())
	return seen.all()
}

func TestEveryKindOfReaderStopsAtTheEndThatWasAssigned(t *testing.T) {
	t.Parallel()
	for name, read := range map[string]func(*kit.Env, *kloop.Subscription, handler) *task{
		"Records": loop,
		"Run": func(e *kit.Env, sub *kloop.Subscription, h handler) *task {
			return run(e, sub, h, kloop.WithWorkers(4), byKey)
		},
		"Batches": func(e *kit.Env, sub *kloop.Subscription, h handler) *task {
			return batches(e, sub, 7, time.Hour, func(recs ...kloop.Record) {
				for _, rec := range recs {
					_ = h(e.Context(), rec)
				}
			})
		},
		"Poll": func(e *kit.Env, sub *kloop.Subscription, h handler) *task {
			return spawn(e, func(ctx context.Context) error {
				for {
					recs, err := sub.Poll(ctx)
					if errors.Is(err, kloop.ErrStopped) {
						return nil
					} else if err != nil {
						return err
					}
					for _, rec := range recs {
						_ = h(ctx, rec)
					}
				}
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			kit.Run(t, func(t *testing.T, e *kit.Env) {
				topic, c, s := e.Topic(3), e.Consumer(), newStall(e, everyRecord)
				e.Produce(topic, spread(2, 30, 3)...) // the third partition is empty
				reading := read(e, e.Subscribe(c, topic, toEnd), s.handle)
				s.begun.await(1)
				for p := range int32(3) {
					awaitPartition(e, c, part(topic, p), "its end", func(p kloop.PartitionStatus) bool { return p.End >= 0 })
				}
				e.Fill(topic, 5)
				settle()
				s.release.fire()
				require.NoError(t, reading.wait())
				require.Equal(t, span(0, 30), s.done.sorted(0))
				require.Equal(t, span(0, 30), s.done.sorted(1))
				require.Empty(t, s.done.sorted(2))
				require.Len(t, status(e, c).Partitions, 3, "the partitions stay owned")
				require.NoError(t, c.Close())
				require.Equal(t, map[int32]int64{0: 30, 1: 30, 2: 0}, e.Committed(e.GroupID, topic))
			})
		})
	}
}

func TestReadToEndStopsWhenThereIsNothingToRead(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		empty, deleted, caughtUp := e.Topic(2), filled(e, 1, 5), filled(e, 1, 5)
		e.DeleteRecords(deleted, 0, 5)
		e.SetCommitted(e.GroupID, caughtUp, map[int32]int64{0: 5})
		for _, topic := range []string{empty, deleted, caughtUp} {
			c := e.Consumer()
			require.Empty(t, readToEnd(e, c, topic))
			require.NoError(t, c.Close())
		}
		require.Empty(t, readToEnd(e, e.Consumer(kloop.WithOffsetReset(kloop.ResetLatest)), filled(e, 2, 5)))
	})
}

func TestReadToEndOfALogThatEndsInAMarker(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic := transactions(e)
		for _, level := range []struct {
			opt  kloop.Option
			want []int64
		}{{kloop.WithReadCommitted(), []int64{0, 5, 6}}, {kloop.Option{}, []int64{0, 2, 3, 5, 6, 8}}} {
			e.GroupID = e.Name("group")
			c := e.Consumer(level.opt)
			require.Equal(t, level.want, offsetsIn(readToEnd(e, c, topic), 0))
			require.NoError(t, c.Close())
			requireAllCommitted(e, topic)
		}
	})
}

func TestReadToEndDoesNotWaitForAnOpenTransaction(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, p := filled(e, 1, 3), e.Producer(cluster.Transactional(e.Name("txn")))
		p.Begin()
		p.Produce(topic, keyed("ab")...)
		require.Equal(t, span(0, 3), offsetsIn(readToEnd(e, e.Consumer(kloop.WithReadCommitted()), topic), 0))
		p.Abort()
	})
}

func TestReadToEndWhenTheLastRecordsHaveSinceBeenCompactedAway(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := e.Topic(1, "cleanup.policy=compact"), e.Consumer(), newStall(e, func(kloop.Record) bool { return false })
		e.Produce(topic, keyed("ab")...)
		e.Produce(topic, keyed("xx")...)
		reading := loop(e, e.Subscribe(c, topic, toEnd, kloop.WithListener(kloop.Listener{
			OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) error { return c.Pause(ctx, tps...) },
		})), s.handle)
		awaitGate(e, c, part(topic, 0), kloop.GatePaused)
		reading.requireWaiting()
		e.Produce(topic, keyed("x")...)
		e.Produce(topic, keyed("y")...)
		e.Kfake().Compact()

		require.NoError(t, c.Resume(e.Context(), part(topic, 0)))
		require.NoError(t, reading.wait())
		require.Equal(t, span(0, 2), s.done.offsets(0))
		require.EqualValues(t, 4, commit(e, c, topic), "the record past the end is left for next time")
	})
}

func TestReadToEndWaitsForARetry(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		topic, c := filled(e, 1, 3), e.Consumer()
		var tries atomic.Int32
		require.NoError(t, e.Subscribe(c, topic, toEnd).Run(e.Context(), func(_ context.Context, rec kloop.Record) error {
			if rec.Offset == 1 && tries.Add(1) < 3 {
				return errBoom
			}
			return nil
		}, append(opts, kloop.WithRetry(3, 50*time.Millisecond, time.Second))...))
		require.EqualValues(t, 3, commit(e, c, topic))
	})
}

func TestLastRecordThatIsBrokenOffComesAgainBeforeTheEnd(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, seen := filled(e, 1, 3), e.Consumer(), newJournal(e)
		sub := e.Subscribe(c, topic, toEnd)
		require.ErrorIs(t, loop(e, sub, failAt(seen, 2)).wait(), errBoom)
		settle()
		require.NoError(t, loop(e, sub, seen.handle).wait())
		require.Equal(t, []int64{0, 1, 2, 2}, seen.offsets(0))
	})
}

func TestReadToEndWithAssignAndASeekBack(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c, seen := filled(e, 2, 5), e.Consumer(), newJournal(e)
		sub, err := c.Assign(e.Context(), map[kloop.TopicPartition]kloop.Position{
			part(topic, 0): kloop.AtOffset(3), part(topic, 1): kloop.AtEnd(),
		}, toEnd)
		require.NoError(t, err)
		require.NoError(t, loop(e, sub, func(ctx context.Context, rec kloop.Record) error {
			if seen.add(rec); seen.len() == 2 {
				return c.Seek(ctx, part(topic, 0), kloop.AtOffset(2))
			}
			return nil
		}).wait())
		require.Equal(t, []int64{3, 4, 2, 3, 4}, seen.offsets(0))
		require.Empty(t, seen.offsets(1))
	})
}

func TestReadToEndStopsOnlyItsOwnSubscription(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		live, cache, c, seen := filled(e, 1, 1), filled(e, 2, 4), e.Consumer(cooperative), newJournal(e)
		loop(e, e.Subscribe(c, live), seen.handle)
		seen.await(1)
		require.Len(t, readToEnd(e, c, cache), 8, "it waits for its own partitions in a group that is already stable")
		e.Fill(live, 1)
		seen.await(2)
	})
}

// The first member has everything when the second joins, so the second starts
// with no partitions. It must not take that for the end.
func TestTwoMembersReadToTheEndBetweenThem(t *testing.T) {
	t.Parallel()
	for name, strategy := range map[string]kloop.Option{"default": {}, "cooperative": cooperative} {
		t.Run(name, func(t *testing.T) {
			kit.Run(t, func(t *testing.T, e *kit.Env) {
				topic, s, second := filled(e, 4, 50), newStall(e, everyRecord), newJournal(e)
				job := func(c *kloop.Consumer, handle handler) *task {
					sub := e.Subscribe(c, topic, toEnd)
					return spawn(e, func(ctx context.Context) error { return errors.Join(sub.Run(ctx, handle), c.Close()) })
				}
				c := e.Consumer(strategy)
				first := job(c, s.handle)
				s.begun.await(1)
				other := job(e.Consumer(strategy), second.handle)
				awaitRevoking(e, c)
				settle()
				s.release.fire()
				require.NoError(t, first.wait())
				require.NoError(t, other.wait())
				second.add(s.done.all()...)
				for p := range int32(4) {
					require.Equal(t, span(0, 50), second.sorted(p))
				}
				requireAllCommitted(e, topic)
			})
		})
	}
}

func TestSpareMemberOfAReadToEndEnds(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic := filled(e, 1, 3)
		_, seen := join(e, topic, cooperative)
		seen.await(3)
		require.Empty(t, readToEnd(e, e.Consumer(cooperative), topic))
	})
}
