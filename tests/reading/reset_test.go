package reading

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// hourly fills each partition of a new topic with 10 records, of which the one
// at offset i is 10-i hours older than the time returned.
func (e *env) hourly(partitions int32) (topic string, now time.Time) {
	topic, now = e.Topic(partitions), time.Now().Truncate(time.Millisecond)
	var records []cluster.Record
	for partition := range partitions {
		for offset := range int64(10) {
			records = append(records, cluster.Record{
				Partition: partition, Value: cluster.Value(partition, offset),
				Timestamp: now.Add(time.Duration(offset-10) * time.Hour),
			})
		}
	}
	e.Produce(topic, records...)
	return topic, now
}

// policies gives, for each policy that finds an offset, the one that it finds in
// an hourly partition whose first two records are gone.
var policies = map[string]struct {
	option kloop.Option
	finds  int64
}{
	"default":              {kloop.Option{}, 2},
	"earliest":             {kloop.WithOffsetReset(kloop.ResetEarliest), 2},
	"latest":               {kloop.WithOffsetReset(kloop.ResetLatest), 10},
	"age":                  {kloop.WithResetByAge(3*time.Hour + 30*time.Minute), 7},
	"age with none so new": {kloop.WithResetByAge(time.Minute), 10},
	"age before the epoch": {kloop.WithResetByAge(200 * 365 * 24 * time.Hour), 2},
}

func TestTheResetPolicyAppliesWhereNothingOrTooMuchIsCommitted(t *testing.T) {
	for name, policy := range policies {
		t.Run(name, func(t *testing.T) {
			inGroup(t, func(t *testing.T, e *env) {
				const nothing, tooMuch, inRange = 0, 1, 2
				topic, _ := e.hourly(3)
				e.DeleteRecords(topic, nothing, 2)
				e.DeleteRecords(topic, tooMuch, 2)
				e.SetCommitted(e.GroupID, topic, map[int32]int64{tooMuch: 500, inRange: 4})
				e.hideLogBounds()
				var w witness
				c := e.member(policy.option)
				r := e.read(e.Subscribe(c, topic, w.listen()))
				for partition := range int32(3) {
					e.awaitPosition(c, part(topic, partition), 10)
				}

				e.Fill(topic, 2)
				r.expect(topic, offsets{nothing: span(policy.finds, 12), tooMuch: span(policy.finds, 12), inRange: span(4, 12)})
				w.requireGaps(t, gap(topic, tooMuch, 500, policy.finds, kloop.ErrPastEnd))
				require.NoError(t, c.Close())
				require.Equal(t, e.EndOffsets(topic), e.Committed(e.GroupID, topic))
			})
		})
	}
}

func TestRetentionResumesAtTheLogStartWhateverThePolicy(t *testing.T) {
	for _, name := range []string{"earliest", "latest", "age"} {
		t.Run(name, func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) {
				topic, _ := e.hourly(1)
				e.DeleteRecords(topic, 0, 4)
				var w witness
				var hooked journal[kloop.Gap]
				c := e.loner(policies[name].option, kloop.WithHooks(kloop.Hooks{OnGap: func(g kloop.Gap) { hooked.add(g) }}))
				e.read(e.assign(c, topic, at(kloop.AtOffset(1)), w.listen())).expect(topic, offsets{0: span(4, 10)})
				w.requireGaps(t, gap(topic, 0, 1, 4, kloop.ErrRetention))
				e.Await("the hook", func() bool { return len(hooked.all()) > 0 })
				require.Equal(t, w.gaps.all(), hooked.all())
			})
		})
	}
}

func TestRetentionThatEmptiesAPausedPartitionIsAGap(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 5)
		var w witness
		c := e.member()
		r := e.read(e.Subscribe(c, topic, w.listen()))
		r.expect(topic, offsets{0: span(0, 5), 1: span(0, 5)})
		require.NoError(t, c.Pause(e.Context(), part(topic, 0)))
		e.awaitFetches(2)
		e.Fill(topic, 5)
		e.DeleteRecords(topic, 0, 10)

		require.NoError(t, c.Resume(e.Context(), part(topic, 0)))
		e.awaitPosition(c, part(topic, 0), 10)
		w.requireGaps(t, gap(topic, 0, 5, 10, kloop.ErrRetention))
		r.expect(topic, offsets{1: span(5, 10)})
		require.NoError(t, c.Close())
		require.Equal(t, e.EndOffsets(topic), e.Committed(e.GroupID, topic), "the next owner would meet the same gap")
	}, cluster.Nodes(1))
}

func TestAGapComesAfterTheRecordsFetchedBeforeItAndCommitsNoneOfThem(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 5)
		c := e.member(kloop.WithMaxPollRecords(1))
		var w witness
		sub := e.Subscribe(c, topic, w.listen(), kloop.WithManualMarks())
		recs := e.Poll(sub, 1)

		e.Await("a fetch past the buffer", func() bool { return slices.Contains(e.tap.asked(part(topic, 0)), 5) })
		e.link.Refuse()
		e.Fill(topic, 5)
		e.DeleteRecords(topic, 0, 8)
		e.link.Heal()
		e.awaitGate(c, part(topic, 0), kloop.GateGap)
		recs = append(recs, e.Poll(sub, 4)...)
		w.requireGaps(t)
		recs = append(recs, e.Poll(sub, 2)...)
		requireFilled(t, offsets{0: {0, 1, 2, 3, 4, 8, 9}}, recs)
		w.requireGaps(t, gap(topic, 0, 5, 8, kloop.ErrRetention))

		require.NoError(t, c.Commit(e.Context(), recs[2]))
		require.Equal(t, map[int32]int64{0: 3}, e.Committed(e.GroupID, topic))
		require.NoError(t, c.Commit(e.Context(), recs[4]))
		require.Equal(t, map[int32]int64{0: 8}, e.Committed(e.GroupID, topic))
	})
}

func TestSeekToTheCommittedOffsetFallsBackOnThePolicyAndCommitsNothing(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 5)
		c := e.member(kloop.WithOffsetReset(kloop.ResetLatest))
		e.read(e.Subscribe(c, topic, kloop.WithListener(kloop.Listener{
			OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) error {
				return c.Seek(ctx, tps[0], kloop.AtCommitted())
			},
		})))
		e.awaitPosition(c, part(topic, 0), 5)
		require.NoError(t, c.Close())
		require.Empty(t, e.Committed(e.GroupID, topic))
	})
}

func TestAnOffsetFoundByThePolicyIsCommittedSoLatestIsLookedUpOnce(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 10)
		first := e.member(kloop.WithOffsetReset(kloop.ResetLatest))
		e.read(e.Subscribe(first, topic))
		e.awaitPosition(first, part(topic, 0), 10)
		require.NoError(t, first.Close())

		e.Fill(topic, 3)
		second := e.Consumer(kloop.WithOffsetReset(kloop.ResetLatest))
		e.read(e.Subscribe(second, topic)).expect(topic, offsets{0: span(10, 13)})
	})
}

func TestResetNoneReportsAnErrorUntilTheApplicationSeeks(t *testing.T) {
	for name, tc := range map[string]struct {
		committed map[int32]int64
		cause     error
	}{
		"nothing committed": {map[int32]int64{1: 8}, kloop.ErrNoOffset},
		"retention":         {map[int32]int64{0: 1, 1: 8}, kloop.ErrRetention},
		"past the end":      {map[int32]int64{0: 500, 1: 8}, kloop.ErrPastEnd},
	} {
		t.Run(name, func(t *testing.T) {
			inGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(2, 10)
				e.DeleteRecords(topic, 0, 4)
				e.SetCommitted(e.GroupID, topic, tc.committed)
				var w witness
				c := e.member(kloop.WithOffsetReset(kloop.ResetNone))
				r := e.readPastErrors(e.Subscribe(c, topic, w.listen()))

				requirePartitionError(t, r.firstError(), part(topic, 0), tc.cause)
				require.ErrorIs(t, e.awaitGate(c, part(topic, 0), kloop.GateError).Err, tc.cause)
				r.expect(topic, offsets{1: span(8, 10)})
				status, err := c.Status(e.Context())
				require.NoError(t, err)
				require.False(t, status.Ready)

				require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(6)))
				r.expect(topic, offsets{0: span(6, 10)})
				w.requireGaps(t)
				e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready })
				require.NoError(t, c.Close())
				require.Equal(t, e.EndOffsets(topic), e.Committed(e.GroupID, topic))
			})
		})
	}
}

func TestAnErrorThatNeedsADecisionIsRepeatedButIsNoFlood(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		sub := e.Subscribe(e.member(kloop.WithOffsetReset(kloop.ResetNone)), topic)
		_, err := sub.Poll(e.Context())
		require.ErrorIs(t, err, kloop.ErrNoOffset)

		seen := 0
		for ctx := e.within(time.Minute); ; seen++ {
			if _, err = sub.Poll(ctx); errors.Is(err, context.DeadlineExceeded) {
				break
			}
			require.ErrorIs(t, err, kloop.ErrNoOffset)
			require.Less(t, seen, 100)
		}
		require.Positive(t, seen, "a later reader would wait in silence")
	})
}

func TestUnderResetLatestPartitionsAddedLaterAreReadFromTheirStart(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 5)
		c := e.member(kloop.WithOffsetReset(kloop.ResetLatest))
		r := e.read(e.Subscribe(c, topic))
		e.awaitPosition(c, part(topic, 0), 5)

		// The consumer hears of the new partitions only after they have records.
		e.link.BlackHole()
		e.AddPartitions(topic, 2)
		e.Fill(topic, 3)
		e.link.Heal()
		r.expect(topic, offsets{0: span(5, 8), 1: span(0, 3), 2: span(0, 3)})
	})
}

func TestUnderResetLatestATopicMadeLaterIsReadFromItsStart(t *testing.T) {
	for _, kind := range []string{"name", "pattern"} {
		t.Run(kind, func(t *testing.T) {
			inGroup(t, func(t *testing.T, e *env) {
				old, late := e.filled(1, 5), e.Name("late")
				c := e.member(kloop.WithOffsetReset(kloop.ResetLatest))
				var sub *kloop.Subscription
				var err error
				if kind == "name" {
					sub, err = c.Subscribe(e.Context(), []string{old, late})
				} else {
					sub, err = c.SubscribePattern(e.Context(), old+"|"+late)
				}
				require.NoError(t, err)
				r := e.read(sub)
				e.awaitPosition(c, part(old, 0), 5)

				e.link.BlackHole()
				e.CreateTopic(late, 2)
				e.Fill(late, 3)
				e.link.Heal()
				r.expect(late, offsets{0: span(0, 3), 1: span(0, 3)})
				require.Empty(t, r.fresh(old))
			})
		})
	}
}
