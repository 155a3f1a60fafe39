package reading

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// hideLogBounds makes OFFSET_OUT_OF_RANGE say no more than a real broker must.
func (e *env) hideLogBounds() {
	e.tap.rewriteFetched(func(_ *fetch, _ kloop.TopicPartition, p *fetchedPartition) {
		if p.ErrorCode == kerr.OffsetOutOfRange.Code {
			p.HighWatermark, p.LastStableOffset, p.LogStartOffset = -1, -1, -1
		}
	})
}

// failLookups fails ListOffsets for some partitions until stop is called.
func (e *env) failLookups(cause *kerr.Error, partitions ...int32) (stop func()) {
	return rewrite(e.tap, func(resp *kmsg.ListOffsetsResponse) {
		for _, topic := range resp.Topics {
			for i := range topic.Partitions {
				if p := &topic.Partitions[i]; slices.Contains(partitions, p.Partition) {
					p.ErrorCode, p.Offset = cause.Code, -1
				}
			}
		}
	})
}

// failCommittedLookup fails OffsetFetch for a partition until stop is called.
func (e *env) failCommittedLookup(cause *kerr.Error, partition int32) (stop func()) {
	return rewrite(e.tap, func(resp *kmsg.OffsetFetchResponse) {
		for _, topic := range resp.Topics {
			for i := range topic.Partitions {
				if p := &topic.Partitions[i]; p.Partition == partition {
					p.ErrorCode, p.Offset = cause.Code, -1
				}
			}
		}
		for _, group := range resp.Groups {
			for _, topic := range group.Topics {
				for i := range topic.Partitions {
					if p := &topic.Partitions[i]; p.Partition == partition {
						p.ErrorCode, p.Offset = cause.Code, -1
					}
				}
			}
		}
	})
}

// requireLeftAlone requires that no fetch has covered a partition since the one
// that was told its offset is out of range.
func (e *env) requireLeftAlone(tp kloop.TopicPartition) {
	e.T.Helper()
	refused := false
	for _, f := range e.tap.fetches() {
		offset, covered := f.from[tp]
		require.False(e.T, refused && covered, "%v has no position, and was fetched at %d", tp, offset)
		refused = refused || f.codes[tp] == kerr.OffsetOutOfRange.Code
	}
	require.True(e.T, refused, "%v was never out of range", tp)
}

// expired makes a topic of 20 records in each of 4 partitions, all committed at
// 5. Retention has taken the first 10, 11 and 12 of partitions 0, 1 and 2.
func (e *env) expired() string {
	topic := e.filled(4, 20)
	e.SetCommitted(e.GroupID, topic, map[int32]int64{0: 5, 1: 5, 2: 5, 3: 5})
	for partition := range int32(3) {
		e.DeleteRecords(topic, partition, 10+int64(partition))
	}
	return topic
}

func TestNoFetchNamesAPartitionThatIsRecoveringFromRetention(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.expired()
		e.hideLogBounds()
		lookup := e.link.HoldReply(kmsg.ListOffsets)
		var w witness
		c := e.member(kloop.WithOffsetReset(kloop.ResetLatest))
		r := e.read(e.Subscribe(c, topic, w.listen()))

		lookup.Wait()
		r.expect(topic, offsets{3: span(5, 20)})
		e.Fill(topic, 5)
		r.expect(topic, offsets{3: span(20, 25)})
		e.awaitFetches(3)
		for partition := range int32(3) {
			e.requireLeftAlone(part(topic, partition))
			e.awaitGate(c, part(topic, partition), kloop.GatePositioning)
		}

		lookup.Release()
		r.expect(topic, offsets{0: span(10, 25), 1: span(11, 25), 2: span(12, 25)})
		w.requireGaps(t,
			gap(topic, 0, 5, 10, kloop.ErrRetention),
			gap(topic, 1, 5, 11, kloop.ErrRetention),
			gap(topic, 2, 5, 12, kloop.ErrRetention))
		e.awaitLog("WARN", topic, kloop.ErrRetention.Error())
		require.NoError(t, c.Close())
		require.Equal(t, e.EndOffsets(topic), e.Committed(e.GroupID, topic))
	}, cluster.Nodes(1))
}

func TestEachPartitionRecoversFromRetentionAlone(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.expired()
		e.hideLogBounds()
		heal := e.failLookups(kerr.OffsetNotAvailable, 1)
		r := e.read(e.Subscribe(e.member(), topic))

		r.expect(topic, offsets{0: span(10, 20), 2: span(12, 20), 3: span(5, 20)})
		e.awaitFetches(3)
		e.requireLeftAlone(part(topic, 1))

		heal()
		r.expect(topic, offsets{1: span(11, 20)})
	}, cluster.Nodes(1))
}

func TestAFailingOnGapKeepsItsPartitionGated(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.expired()
		refusal := errors.New("not without an operator")
		var allowed atomic.Bool
		c := e.member()
		r := e.readPastErrors(e.Subscribe(c, topic, kloop.WithListener(kloop.Listener{
			OnGap: func(_ context.Context, g kloop.Gap) error {
				if g.Partition == 1 && !allowed.Load() {
					return refusal
				}
				return nil
			},
		})))

		r.expect(topic, offsets{0: span(10, 20), 2: span(12, 20), 3: span(5, 20)})
		require.ErrorIs(t, r.firstError(), refusal)
		e.awaitGate(c, part(topic, 1), kloop.GateGap)
		e.awaitFetches(3)
		e.requireLeftAlone(part(topic, 1))
		require.NoError(t, c.Commit(e.Context()))
		require.Equal(t, int64(5), e.Committed(e.GroupID, topic)[1], "the jump was not accepted")

		allowed.Store(true)
		r.expect(topic, offsets{1: span(11, 20)})
	}, cluster.Nodes(1))
}

func TestNoFetchNamesAPartitionThatIsRecoveringFromASeekOutOfRange(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(3, 20)
		e.SetCommitted(e.GroupID, topic, map[int32]int64{0: 15, 1: 15, 2: 15})
		e.DeleteRecords(topic, 0, 10)
		e.hideLogBounds()
		var w witness
		c := e.member()
		r := e.read(e.Subscribe(c, topic, w.listen(), kloop.WithManualMarks()))
		r.expect(topic, offsets{0: span(15, 20), 1: span(15, 20), 2: span(15, 20)})

		lookup := e.link.HoldReply(kmsg.ListOffsets)
		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(3)))
		require.NoError(t, c.Seek(e.Context(), part(topic, 1), kloop.AtOffset(1000)))
		lookup.Wait()
		e.Fill(topic, 5)
		r.expect(topic, offsets{2: span(20, 25)})
		e.awaitFetches(3)
		e.requireLeftAlone(part(topic, 0))
		e.requireLeftAlone(part(topic, 1))

		lookup.Release()
		r.expect(topic, offsets{0: span(10, 25), 1: span(0, 25)})
		w.requireGaps(t, gap(topic, 0, 3, 10, kloop.ErrRetention), gap(topic, 1, 1000, 0, kloop.ErrPastEnd))
		require.NoError(t, c.Close())
		require.Equal(t, map[int32]int64{0: 15, 1: 15, 2: 15}, e.Committed(e.GroupID, topic), "nothing was marked")
	}, cluster.Nodes(1))
}

func TestAFailedCommittedLookupGatesItsPartitionAndNeverResetsIt(t *testing.T) {
	for _, cause := range []*kerr.Error{kerr.UnstableOffsetCommit, kerr.UnknownTopicOrPartition, kerr.UnknownServerError} {
		t.Run(cause.Message, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(2, 10)
				e.SetCommitted(e.GroupID, topic, map[int32]int64{0: 4, 1: 4})
				heal := e.failCommittedLookup(cause, 0)
				c := e.member()
				r := e.readPastErrors(e.Subscribe(c, topic))

				r.expect(topic, offsets{1: span(4, 10)})
				time.Sleep(20 * time.Second)
				require.Empty(t, e.tap.asked(part(topic, 0)))
				require.Zero(t, e.sent(kmsg.ListOffsets))
				require.Less(t, e.sent(kmsg.OffsetFetch), 40)

				heal()
				r.expect(topic, offsets{0: span(4, 10)})
			})
		})
	}
}

func TestNothingIsFetchedUntilOnAssignedReturnsNil(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 5)
		notReady := errors.New("the store is still loading")
		var fetchesSeen journal[int]
		r := e.readPastErrors(e.Subscribe(e.member(), topic, kloop.WithListener(kloop.Listener{
			OnAssigned: func(context.Context, []kloop.TopicPartition) error {
				fetchesSeen.add(len(e.tap.fetches()))
				if len(fetchesSeen.all()) < 4 {
					return notReady
				}
				return nil
			},
		})))

		r.expect(topic, offsets{0: span(0, 5)})
		require.Equal(t, []int{0, 0, 0, 0}, fetchesSeen.all())
		require.ErrorIs(t, r.firstError(), notReady)
	})
}

func TestAPartitionWithoutALeaderHoldsUpNoOther(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 5)
		elect := e.hideLeader(0)
		c := e.member()
		r := e.read(e.Subscribe(c, topic))

		r.expect(topic, offsets{1: span(0, 5)})
		e.awaitGate(c, part(topic, 0), kloop.GateNoLeader)
		require.Empty(t, e.tap.asked(part(topic, 0)))

		elect()
		r.expect(topic, offsets{0: span(0, 5)})
	})
}

// hideLeader makes metadata name no leader for a partition until stop is called.
func (e *env) hideLeader(partition int32) (stop func()) {
	return rewrite(e.tap, func(resp *kmsg.MetadataResponse) {
		for _, topic := range resp.Topics {
			for i := range topic.Partitions {
				if p := &topic.Partitions[i]; p.Partition == partition {
					p.ErrorCode, p.Leader = kerr.LeaderNotAvailable.Code, -1
				}
			}
		}
	})
}

func TestAStoppedSubscriptionIsNotFetched(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		stopped, running := e.filled(1, 3), e.filled(1, 3)
		c := e.member()
		sub := e.Subscribe(c, stopped)
		first, second := e.read(sub), e.read(e.Subscribe(c, running))
		first.expect(stopped, offsets{0: span(0, 3)})
		second.expect(running, offsets{0: span(0, 3)})

		require.NoError(t, sub.Stop(e.Context()))
		e.awaitGate(c, part(stopped, 0), kloop.GateStopped)
		e.awaitFetches(2)
		before := e.tap.asked(part(stopped, 0))
		e.Fill(stopped, 3)
		e.Fill(running, 3)
		second.expect(running, offsets{0: span(3, 6)})
		e.awaitFetches(2)
		require.Equal(t, before, e.tap.asked(part(stopped, 0)))
	}, cluster.Nodes(1))
}
