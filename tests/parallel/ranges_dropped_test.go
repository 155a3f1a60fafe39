package parallel_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// store commits an offset of partition 0 as another client would.
func store(e *kit.Env, topic string, offset int64, metadata string) {
	e.T.Helper()
	req := kmsg.NewPtrOffsetCommitRequest()
	req.Group, req.Topics = e.GroupID, []kmsg.OffsetCommitRequestTopic{{
		Topic: topic, TopicID: e.TopicID(topic),
		Partitions: []kmsg.OffsetCommitRequestTopicPartition{{Offset: offset, LeaderEpoch: -1, Metadata: &metadata}},
	}}
	e.Await("the commit", func() bool {
		resp, err := req.RequestWith(e.Context(), e.Admin())
		return err == nil && resp.Topics[0].Partitions[0].ErrorCode == 0
	})
}

func TestMetadataThatWasNotMadeForTheCommitIsIgnored(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		topic := keyedTopic(e, "axbc")
		leaveRanges(e, topic, 3)
		good := stored(e, topic).Metadata
		for name, c := range map[string]cluster.Commit{
			"foreign":          {Offset: 1, Metadata: "bgAAAAE="},
			"cut short":        {Offset: 1, Metadata: good[:len(good)-2]},
			"a later version":  {Offset: 1, Metadata: strings.Replace(good, ":1:", ":2:", 1)},
			"of a later start": {Offset: 0, Metadata: good},
		} {
			store(e, topic, c.Offset, c.Metadata)
			require.Equal(t, span(c.Offset, 4), readRest(e, topic), name)
		}
		store(e, topic, 1, good)
		require.Equal(t, []int64{1}, readRest(e, topic))
	})
}

func TestRangesOfADeletedTopicAreIgnored(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		topic := keyedTopic(e, "xab")
		leaveRanges(e, topic, 2)
		old := stored(e, topic).Metadata
		e.DeleteTopic(topic)
		e.CreateTopic(topic, 1)
		e.Produce(topic, keyed("xab")...)
		store(e, topic, 0, old) // a broker may keep a deleted topic's offsets
		require.Equal(t, span(0, 3), readRest(e, topic))
	})
}

func TestAStartThatTheApplicationChoosesLoadsNoRanges(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		topic, c := keyedTopic(e, "axbc"), e.Consumer()
		leaveRanges(e, topic, 3)
		require.Equal(t, span(1, 4), readRestOn(e, c, topic, kloop.WithListener(kloop.Listener{
			OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) error {
				return c.Seek(ctx, tps[0], kloop.AtOffset(1))
			},
		})))
	})
}

func TestRunFillsHolesForAnApplicationThatKeepsItsOwnOffsets(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := keyedTopic(e, "baaba"), e.Consumer(), newStall(e, at(0, 1))
		run(e, e.Subscribe(c, topic, kloop.WithListener(kloop.Listener{
			OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) error {
				return c.Seek(ctx, tps[0], kloop.AtOffset(0))
			},
		})), s.handle, kloop.WithWorkers(2), byKey)
		s.done.await(2)
		closed := closing(e, c)
		awaitRevoking(e, c)
		s.release.fire()
		require.NoError(t, closed.wait())
		require.EqualValues(t, 4, stored(e, topic).Offset)
	})
}

func TestSeekAndCommitOffsetsDropTheRanges(t *testing.T) {
	t.Parallel()
	for name, drop := range map[string]func(context.Context, *kloop.Consumer, kloop.TopicPartition) error{
		"Seek": func(ctx context.Context, c *kloop.Consumer, tp kloop.TopicPartition) error {
			return c.Seek(ctx, tp, kloop.AtOffset(1))
		},
		"CommitOffsets": func(ctx context.Context, c *kloop.Consumer, tp kloop.TopicPartition) error {
			return c.CommitOffsets(ctx, map[kloop.TopicPartition]kloop.Checkpoint{tp: {Offset: 1}})
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachRanges(t, func(t *testing.T, e *kit.Env) {
				topic, c := keyedTopic(e, "axbxx"), e.Consumer()
				leaveRanges(e, topic, 2)
				ackOnly(e, c, e.Subscribe(c, topic, manual, withRanges), 3, 4)
				require.NoError(t, c.Commit(e.Context()))
				require.NoError(t, drop(e.Context(), c, part(topic, 0)))
				require.NoError(t, c.Close())
				require.Empty(t, stored(e, topic).Metadata)
				require.Equal(t, span(1, 5), readRest(e, topic))
			})
		})
	}
}

func TestAGapDropsTheRanges(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		topic := keyedTopic(e, "xabxc")
		leaveRanges(e, topic, 3)
		e.DeleteRecords(topic, 0, 2)
		require.Equal(t, span(2, 5), readRest(e, topic))
	})
}

func TestTheApplicationsMetadataIsNeverReplacedByRanges(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		topic, c := keyedTopic(e, "xa"), e.Consumer()
		own := map[kloop.TopicPartition]kloop.Checkpoint{part(topic, 0): {Metadata: "mine"}}
		done := runWithKeyDown(e, c, topic, 1)
		require.NoError(t, c.CommitOffsets(e.Context(), own))
		e.Produce(topic, keyed("b")...)
		done.await(2)
		require.NoError(t, c.Close())

		next := e.Consumer()
		runWithKeyDown(e, next, topic, 2)
		require.NoError(t, next.Commit(e.Context()))
		shown, err := next.Committed(e.Context())
		require.NoError(t, err)
		require.Equal(t, own, shown)
	})
}

func TestACommitThatIsRefusedForItsSizeIsSentAgainWithoutRanges(t *testing.T) {
	t.Parallel()
	for _, refusal := range []*kerr.Error{kerr.OffsetMetadataTooLarge, kerr.InvalidCommitOffsetSize} {
		t.Run(refusal.Message, func(t *testing.T) {
			kit.RunFake(t, func(t *testing.T, e *kit.Env) {
				e.NeedVersion("2.8")
				var refused atomic.Int32
				e.Kfake().ControlKey(kmsg.OffsetCommit.Int16(), func(r kmsg.Request) (kmsg.Response, error, bool) {
					e.Kfake().KeepControl()
					topic := r.(*kmsg.OffsetCommitRequest).Topics[0]
					if len(*topic.Partitions[0].Metadata) <= 20 {
						return nil, nil, false
					}
					refused.Add(1)
					return &kmsg.OffsetCommitResponse{Version: r.GetVersion(), Topics: []kmsg.OffsetCommitResponseTopic{{
						Topic: topic.Topic, TopicID: topic.TopicID, Partitions: []kmsg.OffsetCommitResponseTopicPartition{{ErrorCode: refusal.Code}},
					}}}, nil, true
				})
				logger, logged := logTo()
				topic, c := filled(e, 1, 4), e.Consumer(logger)
				ackOnly(e, c, e.Subscribe(c, topic, manual, withRanges), 4, 0, 2, 3)
				require.EqualValues(t, 1, commit(e, c, topic))
				time.Sleep(time.Minute)
				require.NoError(t, c.Close())
				require.EqualValues(t, 1, refused.Load())
				require.Contains(t, logged(repeatWarning)[0], "records=2")
				require.Equal(t, span(1, 4), readRest(e, topic))
			})
		})
	}
}

// answerEpochEnds has every leader give one answer about any epoch of partition 0.
func answerEpochEnds(e *kit.Env, topic string, answer kmsg.OffsetForLeaderEpochResponseTopicPartition) {
	e.Kfake().ControlKey(kmsg.OffsetForLeaderEpoch.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		e.Kfake().KeepControl()
		return &kmsg.OffsetForLeaderEpochResponse{Version: req.GetVersion(), Topics: []kmsg.OffsetForLeaderEpochResponseTopic{{
			Topic: topic, Partitions: []kmsg.OffsetForLeaderEpochResponseTopicPartition{answer},
		}}}, nil, true
	})
}

func moveLeader(e *kit.Env, topic string) {
	fake := e.Kfake()
	require.NoError(e.T, fake.MoveTopicPartition(topic, 0, (fake.LeaderFor(topic, 0)+1)%int32(len(e.Brokers()))))
}

func TestRangesAreSkippedOnlyIfTheLeaderConfirmsTheirLastRecord(t *testing.T) {
	t.Parallel()
	type answer = kmsg.OffsetForLeaderEpochResponseTopicPartition
	for name, tc := range map[string]struct {
		answer answer
		want   []int64
	}{
		"the epoch reaches it":     {answer{LeaderEpoch: 1, EndOffset: 4}, []int64{1}},
		"the epoch ends before it": {answer{LeaderEpoch: 1, EndOffset: 3}, span(1, 4)},
		"only an older epoch":      {answer{LeaderEpoch: 0, EndOffset: 4}, span(1, 4)},
		"an unknown epoch":         {answer{LeaderEpoch: -1, EndOffset: -1}, span(1, 4)},
		"errors for ever":          {answer{ErrorCode: kerr.UnknownServerError.Code}, span(1, 4)},
	} {
		t.Run(name, func(t *testing.T) {
			kit.RunFake(t, func(t *testing.T, e *kit.Env) {
				e.NeedVersion("2.8")
				topic := e.Topic(1)
				moveLeader(e, topic)
				e.Produce(topic, keyed("axbc")...)
				leaveRanges(e, topic, 3)
				answerEpochEnds(e, topic, tc.answer)
				require.Equal(t, tc.want, readRest(e, topic))
			})
		})
	}
}

func TestRangesOutliveACleanChangeOfLeader(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		e.NeedVersion("2.8")
		topic := keyedTopic(e, "axbc")
		leaveRanges(e, topic, 3)
		moveLeader(e, topic)
		e.Produce(topic, keyed("d")...)
		require.Equal(t, []int64{1, 4}, readRest(e, topic))
	})
}

func TestATruncationAheadOfTheReaderDropsRangesThatWereConfirmed(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		e.NeedVersion("2.8")
		topic, link := keyedTopic(e, "axbc"), e.Link()
		leaveRanges(e, topic, 3)
		c, seen, confirmation := e.Consumer(kloop.WithDialer(link.Dial)), newJournal(e), link.HoldReply(kmsg.OffsetForLeaderEpoch)
		reading := loop(e, e.Subscribe(c, topic, kloop.WithReadToEnd()), seen.handle)
		confirmation.Wait()
		e.FeignTruncation(topic, 3)
		confirmation.Release()
		require.NoError(t, reading.wait())
		require.Equal(t, span(1, 4), seen.offsets(0))
	})
}

func TestWithoutTopicIDsRunFillsHolesAndStoresNoRanges(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c, s := keyedTopic(e, "aab"), e.Consumer(), newStall(e, at(0, 0))
		run(e, e.Subscribe(c, topic), s.handle, kloop.WithWorkers(2), byKey)
		s.done.await(1)
		settle()
		require.NoError(t, c.Commit(e.Context()))
		require.Empty(t, stored(e, topic).Metadata)
		closed := closing(e, c)
		awaitRevoking(e, c)
		s.release.fire()
		require.NoError(t, closed.wait())
		requireAllCommitted(e, topic)
	}, cluster.Version("2.7"))
}

// compactAway waits until the record at an offset is gone.
func compactAway(e *kit.Env, topic string, offset int64) {
	e.Await("compaction", func() bool {
		e.Produce(topic, keyed("z")...) // the last segment is left alone
		if !cluster.IsReal() {
			e.Kfake().Compact()
		}
		c := e.Consumer(kloop.WithGroup(e.Name("look")), kloop.WithAutoCommit(0))
		defer func() { require.NoError(e.T, c.Close()) }()
		sub, err := c.Assign(e.Context(), map[kloop.TopicPartition]kloop.Position{part(topic, 0): kloop.AtOffset(offset)})
		require.NoError(e.T, err)
		return e.Poll(sub, 1)[0].Offset > offset
	})
}

func TestRangesHoldWhenTheirRecordsAreCompactedAway(t *testing.T) {
	eachRanges(t, func(t *testing.T, e *kit.Env) {
		topic, c := e.Topic(1, "cleanup.policy=compact", "segment.ms=100", "min.cleanable.dirty.ratio=0"), e.Consumer()
		e.Produce(topic, keyed("abcdefg")...)
		ackOnly(e, c, e.Subscribe(c, topic, manual, withRanges), 7, 1, 2, 4, 6)
		require.NoError(t, c.Close())

		// The first unfinished record goes, and so do the first and the last finished one.
		e.Produce(topic, keyed("abg")...)
		compactAway(e, topic, 6)
		rest := readRest(e, topic)
		require.Equal(t, []int64{3, 5, 7, 8, 9}, rest[:5])
		requireAllCommitted(e, topic)
	})
}
