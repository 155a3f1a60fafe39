package parallel_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

const repeatWarning = "the next owner repeats them"

var (
	withRanges    = kloop.WithFinishedRanges(true)
	withoutRanges = kloop.WithFinishedRanges(false)
)

// eachRanges runs test as kit.Run does, on a release that has topic ids.
func eachRanges(t *testing.T, test func(*testing.T, *kit.Env)) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		e.NeedVersion("2.8")
		test(t, e)
	})
}

// keyedTopic returns a topic with one partition, and a record for each letter of keys.
func keyedTopic(e *kit.Env, keys string) string {
	topic := e.Topic(1)
	e.Produce(topic, keyed(keys)...)
	return topic
}

// runWithKeyDown has c handle n records, while those with the key x keep failing.
func runWithKeyDown(e *kit.Env, c *kloop.Consumer, topic string, n int, opts ...kloop.SubscribeOption) *journal {
	e.T.Helper()
	done := newJournal(e)
	run(e, e.Subscribe(c, topic, opts...), func(ctx context.Context, rec kloop.Record) error {
		if string(rec.Key) == "x" {
			return errBoom
		}
		return done.handle(ctx, rec)
	}, kloop.WithWorkers(4), byKey, kloop.WithRetry(1000, time.Hour, time.Hour))
	done.await(n)
	return done
}

// leaveRanges is runWithKeyDown on a member of its own, which then closes.
func leaveRanges(e *kit.Env, topic string, n int, opts ...kloop.Option) {
	e.T.Helper()
	c := e.Consumer(opts...)
	runWithKeyDown(e, c, topic, n)
	require.NoError(e.T, c.Close())
	require.NotEmpty(e.T, stored(e, topic).Metadata)
}

// ackOnly polls n records on a subscription with manual marks, and acks some.
func ackOnly(e *kit.Env, c *kloop.Consumer, sub *kloop.Subscription, n int, offsets ...int64) {
	e.T.Helper()
	for _, rec := range e.Poll(sub, n) {
		if slices.Contains(offsets, rec.Offset) {
			require.NoError(e.T, c.Ack(rec))
		}
	}
}

func stored(e *kit.Env, topic string) cluster.Commit { return e.Commits(e.GroupID, topic)[0] }

// readRest returns the offsets that a new member is given. It closes at the log's end.
func readRest(e *kit.Env, topic string, opts ...kloop.SubscribeOption) []int64 {
	e.T.Helper()
	return readRestOn(e, e.Consumer(), topic, opts...)
}

func readRestOn(e *kit.Env, c *kloop.Consumer, topic string, opts ...kloop.SubscribeOption) []int64 {
	e.T.Helper()
	seen := newJournal(e)
	require.NoError(e.T, loop(e, e.Subscribe(c, topic, append(opts, kloop.WithReadToEnd())...), seen.handle).wait())
	require.NoError(e.T, c.Close())
	return seen.offsets(0)
}

func TestEveryReaderSkipsWhatTheLastOwnerFinished(t *testing.T) {
	t.Parallel()
	type reader func(context.Context, *kloop.Subscription, *journal) error
	for name, read := range map[string]reader{
		"Records": func(_ context.Context, sub *kloop.Subscription, seen *journal) error {
			return loop(seen.e, sub, seen.handle).wait()
		},
		"Batches": func(ctx context.Context, sub *kloop.Subscription, seen *journal) error {
			for recs, err := range sub.Batches(ctx, 2, 0) {
				if err != nil {
					return err
				}
				seen.add(recs...)
			}
			return nil
		},
		"Poll": func(ctx context.Context, sub *kloop.Subscription, seen *journal) error {
			seen.add(seen.e.Poll(sub, 3)...)
			_, err := sub.Poll(ctx)
			require.ErrorIs(seen.e.T, err, kloop.ErrStopped)
			return nil
		},
		"Run": func(ctx context.Context, sub *kloop.Subscription, seen *journal) error {
			return sub.Run(ctx, seen.handle, kloop.WithWorkers(4), unordered)
		},
		"RunBatches": func(ctx context.Context, sub *kloop.Subscription, seen *journal) error {
			return sub.RunBatches(ctx, 2, 0, func(_ context.Context, recs []kloop.Record) error {
				seen.add(recs...)
				return nil
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachRanges(t, func(t *testing.T, e *kit.Env) {
				topic := keyedTopic(e, "axbcxx")
				for _, codec := range []sarama.CompressionCodec{sarama.CompressionSnappy, sarama.CompressionNone, sarama.CompressionSnappy} {
					e.Producer(cluster.Codec(codec)).Produce(topic, keyed(strings.Repeat("defg", 50))...)
				}
				leaveRanges(e, topic, 603)
				require.EqualValues(t, 1, stored(e, topic).Offset)

				// Small fetches make the last range span several.
				c, seen := e.Consumer(kloop.WithFetchBytes(1024, 1024)), newJournal(e)
				require.NoError(t, read(e.Context(), e.Subscribe(c, topic, kloop.WithReadToEnd()), seen))
				require.NoError(t, c.Close())
				require.Equal(t, []int64{1, 4, 5}, seen.sorted(0))
				require.Equal(t, cluster.Commit{Offset: 606}, stored(e, topic))
			})
		})
	}
}

func TestRangesAreCommittedThoughTheOffsetStandsStillAndAreNeverShown(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		topic, c := keyedTopic(e, "xa"), e.Consumer(kloop.WithAutoCommit(50*time.Millisecond))
		runWithKeyDown(e, c, topic, 1)
		e.Await("ranges", func() bool { return stored(e, topic).Metadata != "" })
		first := stored(e, topic).Metadata
		e.Produce(topic, keyed("b")...)
		e.Await("longer ranges", func() bool { return stored(e, topic).Metadata != first })
		require.Zero(t, stored(e, topic).Offset)

		shown, err := c.Committed(e.Context())
		require.NoError(t, err)
		require.Equal(t, map[kloop.TopicPartition]kloop.Checkpoint{part(topic, 0): {}}, shown)
	})
}

func TestRangesSurviveACrashAndTheOffsetRefresh(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		e.NeedVersion("2.8")
		topic, link := keyedTopic(e, "axbxc"), e.Link()
		runWithKeyDown(e, e.Consumer(kloop.WithDialer(link.Dial)), topic, 3)
		time.Sleep(3 * time.Minute)
		link.BlackHole()
		e.AwaitGroup(e.GroupID, func(g cluster.Group) bool { return len(g.Members) == 0 })
		require.Equal(t, []int64{1, 3}, readRest(e, topic))
	})
}

func TestRangesPassFromOwnerToOwnerUntilTheirHolesAreFilled(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		topic := keyedTopic(e, "xaxbxc")
		leaveRanges(e, topic, 3)

		// This one reads nothing.
		idle := e.Consumer()
		e.Subscribe(idle, topic)
		awaitOwned(e, idle, 1)
		require.NoError(t, idle.Close())

		// This one finishes the first record, and never comes to the later ranges.
		brief := e.Consumer()
		for rec, err := range e.Subscribe(brief, topic).Records(e.Context()) {
			require.NoError(t, err)
			require.NoError(t, brief.Mark(rec))
			break
		}
		require.NoError(t, brief.Close())

		e.Produce(topic, keyed("de")...)
		leaveRanges(e, topic, 2)
		require.Equal(t, []int64{2, 4}, readRest(e, topic))
	})
}

func TestAcksGiveRangesOnlyWhenAsked(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		consumer []kloop.Option
		sub      []kloop.SubscribeOption
		want     []int64
	}{
		"by default":          {nil, nil, span(1, 5)},
		"asked":               {nil, []kloop.SubscribeOption{withRanges}, []int64{1, 4}},
		"with no auto-commit": {[]kloop.Option{kloop.WithAutoCommit(0)}, []kloop.SubscribeOption{withRanges}, []int64{1, 4}},
	} {
		t.Run(name, func(t *testing.T) {
			eachRanges(t, func(t *testing.T, e *kit.Env) {
				topic, c := filled(e, 1, 5), e.Consumer(tc.consumer...)
				ackOnly(e, c, e.Subscribe(c, topic, append(tc.sub, manual)...), 5, 0, 2, 3)
				require.EqualValues(t, 1, commit(e, c, topic))
				require.NoError(t, c.Close())
				require.Equal(t, tc.want, readRest(e, topic))
			})
		})
	}
}

func TestASubscriptionWithoutRangesGetsEveryRecordFromTheCommittedOffset(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		topic := keyedTopic(e, "axbc")
		leaveRanges(e, topic, 3)
		require.Equal(t, span(1, 4), readRest(e, topic, manual))
		require.Equal(t, span(1, 4), readRestOn(e, e.Consumer(kloop.WithAutoCommit(0)), topic))
		require.Equal(t, span(1, 4), readRest(e, topic, withoutRanges))
	})
}

func TestRangesPassMarkersAndAbortedRecords(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		topic, p := e.Topic(1), e.Producer(cluster.Transactional(e.Name("txn")))
		for _, keys := range []string{"a", "xb", "!!", "cx", "x", "d"} { // at 0, 2, 5, 8, 11 and 13
			p.Begin()
			p.Produce(topic, keyed(keys)...)
			if keys == "!!" {
				p.Abort()
			} else {
				p.Commit()
			}
		}
		leaveRanges(e, topic, 4, kloop.WithReadCommitted())
		require.Equal(t, []int64{2, 9, 11}, readRestOn(e, e.Consumer(kloop.WithReadCommitted()), topic))
		requireAllCommitted(e, topic)
	})
}

func TestAGracefulEndWaitsOnlyForRunningHandlersAndRepeatsNothing(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*kit.Env, *kloop.Consumer, string){
		"Close": func(e *kit.Env, c *kloop.Consumer, _ string) { require.NoError(e.T, c.Close()) },
		"an eager rebalance": func(e *kit.Env, c *kloop.Consumer, _ string) {
			e.Only(kloop.ProtocolClassic)
			other, _ := join(e, e.Topic(1))
			awaitOwned(e, other, 1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			kit.RunFake(t, func(t *testing.T, e *kit.Env) {
				e.NeedVersion("2.8")
				logger, logged := logTo()
				topic, c, done := e.Topic(1), e.Consumer(logger), newJournal(e)
				e.Produce(topic, slices.Concat(keyed(strings.Repeat("s", 100)), spread(1, 500, 500))...)
				revoked := make(chan time.Time, 2)
				run(e, e.Subscribe(c, topic, onRevoked(func(context.Context, []kloop.TopicPartition) error {
					revoked <- time.Now()
					return nil
				})), func(ctx context.Context, rec kloop.Record) error {
					if rec.Offset < 100 {
						time.Sleep(500 * time.Millisecond)
					}
					return done.handle(ctx, rec)
				}, kloop.WithWorkers(8), byKey)
				done.await(500)
				limit := time.Now().Add(500 * time.Millisecond)
				if name != "Close" {
					limit = limit.Add(3 * time.Second) // the member hears of it with its next heartbeat
				}
				end(e, c, topic)
				require.WithinRange(t, <-revoked, time.Time{}, limit)
				require.NoError(t, c.Close())
				require.Empty(t, logged(repeatWarning))
				require.Equal(t, span(0, 600), slices.Sorted(slices.Values(append(done.offsets(0), readRest(e, topic)...))))
			})
		})
	}
}

func TestADeadlineThatLeavesFinishedWorkWarnsWithACount(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		logger, logged := logTo()
		topic, c, s := keyedTopic(e, "sasbcd"), e.Consumer(logger), newStall(e, at(0, 0))
		run(e, e.Subscribe(c, topic, withoutRanges), s.handle, kloop.WithWorkers(2), byKey)
		s.done.await(4)
		require.NoError(t, c.Close())
		require.Len(t, logged(repeatWarning), 1)
		require.Contains(t, logged(repeatWarning)[0], fmt.Sprintf("partition=%v records=4", part(topic, 0)))
	})
}

func TestRangesThatOutgrowTheMetadataAreCutShort(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		const pairs, fit = 1600, 1512
		logger, logged := logTo()
		topic := keyedTopic(e, strings.Repeat("xa", pairs))
		leaveRanges(e, topic, pairs, logger)
		require.InDelta(t, 4095, len(stored(e, topic).Metadata), 1)
		require.Len(t, logged(repeatWarning), 1)
		require.Contains(t, logged(repeatWarning)[0], fmt.Sprintf("records=%d", pairs-fit))

		listed := func(offset int64) bool { return offset%2 == 1 && offset < 2*fit }
		require.Equal(t, slices.DeleteFunc(span(0, 2*pairs), listed), readRest(e, topic))
	})
}

func TestRunFillsHolesOnlyUntilTheRangesFit(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		const pairs = 1600
		topic, c, s := keyedTopic(e, strings.Repeat("sa", pairs)), e.Consumer(), newStall(e, at(0, 0))
		run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(2), byKey, kloop.WithMaxInFlight(2*pairs))
		s.done.await(pairs)
		closed := closing(e, c)
		awaitRevoking(e, c)
		s.release.fire()
		require.NoError(t, closed.wait())
		require.Equal(t, pairs+(pairs-1512), s.done.len())
		require.Equal(t, span(0, 2*pairs), slices.Sorted(slices.Values(append(s.done.offsets(0), readRest(e, topic)...))))
	})
}
