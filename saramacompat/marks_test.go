package saramacompat_test

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

func TestMarksOnlyRiseAndResetsOnlyFall(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic, h := e.Topic(1), &handler{}
		e.config.Consumer.Offsets.AutoCommit.Enable = false
		r := e.start(h, topic)
		e.awaitClaims(h, 1)
		s := h.session(0)
		commits := func(offset int64, metadata string) {
			t.Helper()
			s.Commit()
			got := e.Commits(e.groupID, topic)[0]
			require.Equal(t, offset, got.Offset)
			require.Equal(t, metadata, got.Metadata)
		}
		s.MarkOffset(topic, 0, 5, "five")
		s.MarkOffset(topic, 0, 5, "again")
		s.MarkOffset(topic, 0, 4, "older")
		s.ResetOffset(topic, 0, 6, "higher")
		s.MarkOffset(topic, 1, 9, "not claimed")
		commits(5, "five")
		s.ResetOffset(topic, 0, 5, "same")
		commits(5, "same")
		s.ResetOffset(topic, 0, 0, "back")
		commits(0, "back")

		s.MarkOffset(topic, 0, 8, "never committed")
		require.NoError(t, r.stop())
		require.Equal(t, offsets{0: 0}, e.Committed(e.groupID, topic))
	})
}

func TestSetupChoosesWhereClaimsStart(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic := e.filled(5, 10)
		e.SetCommitted(e.groupID, topic, offsets{0: 5, 1: 5, 2: 5, 3: 5})
		h := &handler{setup: func(s session) error {
			s.ResetOffset(topic, 0, 2, "")
			s.MarkOffset(topic, 1, 8, "")
			s.ResetOffset(topic, 2, sarama.OffsetOldest, "")
			s.ResetOffset(topic, 4, 7, "") // nothing is committed, so this is no step back
			return nil
		}}
		r := e.start(h, topic)
		e.awaitCommitted(topic, e.EndOffsets(topic))
		require.NoError(t, r.stop())
		for partition, start := range (offsets{0: 2, 1: 8, 2: 0, 3: 5, 4: 0}) {
			require.Equal(t, span(start, 10), h.offsets(partition))
		}
	})
}

func TestAResetInAClaimAppliesToTheNextSession(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic, g := e.filled(1, 6), e.group()
		for _, to := range []int64{2, sarama.OffsetOldest} {
			require.NoError(t, g.Consume(e.Context(), []string{topic}, &handler{each: func(s session, _ claim, msg *message) error {
				if s.MarkMessage(msg, ""); msg.Offset < 5 {
					return nil
				}
				s.ResetOffset(topic, 0, to, "")
				return errDone
			}}))
			h := &handler{each: until(5)}
			require.NoError(t, g.Consume(e.Context(), []string{topic}, h))
			require.Equal(t, span(max(to, 0), 6), h.offsets(0))
		}
	})
}

func TestWithoutAutoCommitUncommittedMarksEndWithTheSession(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		e.config.Consumer.Offsets.AutoCommit.Enable = false
		topic, g := e.filled(1, 4), e.group()
		for range 2 {
			h := &handler{each: until(3)}
			require.NoError(t, g.Consume(e.Context(), []string{topic}, h))
			require.Equal(t, span(0, 4), h.offsets(0))
		}
		require.NoError(t, g.Close())
		require.Empty(t, e.Committed(e.groupID, topic))
	})
}

func TestAnOffsetOutOfRangeIsAnErrorIfResetsAreOff(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic, h := e.filled(1, 10), &handler{}
		e.SetCommitted(e.groupID, topic, offsets{0: 2})
		e.DeleteRecords(topic, 0, 7)
		e.config.Consumer.Group.ResetInvalidOffsets = false
		err := e.nextError(e.start(h, topic))
		require.ErrorIs(t, err, sarama.ErrOffsetOutOfRange)
		var named *sarama.ConsumerError
		require.ErrorAs(t, err, &named)
		require.Equal(t, topic, named.Topic)
		require.Empty(t, h.offsets(0))
		require.Equal(t, offsets{0: 2}, e.Committed(e.groupID, topic))
	})
}

func TestRetentionResumesAtTheLogStartWhateverTheInitialOffset(t *testing.T) {
	ours(t, func(t *testing.T, e *env) {
		topic, h := e.filled(1, 10), &handler{}
		e.SetCommitted(e.groupID, topic, offsets{0: 2})
		e.DeleteRecords(topic, 0, 7)
		e.config.Consumer.Offsets.Initial = sarama.OffsetNewest
		e.start(h, topic)
		e.awaitCommitted(topic, offsets{0: 10})
		require.Equal(t, span(7, 10), h.offsets(0))
	})
}

func TestMarksCountAgainAfterAnOffsetPastTheEnd(t *testing.T) {
	ours(t, func(t *testing.T, e *env) {
		topic, h := e.filled(1, 4), &handler{}
		e.SetCommitted(e.groupID, topic, offsets{0: 100})
		e.start(h, topic)
		e.awaitCommitted(topic, offsets{0: 4})
		require.Equal(t, span(0, 4), h.offsets(0))
	})
}

func TestOnePartitionsBadMetadataSpoilsNoOtherCommit(t *testing.T) {
	ours(t, func(t *testing.T, e *env) {
		topic, h := e.Topic(2), &handler{}
		e.config.Consumer.Offsets.AutoCommit.Enable = false
		r := e.start(h, topic)
		e.awaitClaims(h, 2)
		s := h.session(0)
		s.MarkMessage(nil, "")
		s.MarkOffset(topic, 0, 1, strings.Repeat("x", 1<<16))
		s.MarkOffset(topic, 1, 1, "")
		s.Commit()
		require.Equal(t, &sarama.ConsumerError{Topic: topic, Err: sarama.ErrOffsetMetadataTooLarge}, e.nextError(r))
		require.Equal(t, offsets{1: 1}, e.Committed(e.groupID, topic))
	})
}

func TestOptionsCannotTurnOnKloopsOwnCommits(t *testing.T) {
	ours(t, func(t *testing.T, e *env) {
		topic, h := e.filled(1, 1), &handler{}
		e.config.Consumer.Offsets.Initial = sarama.OffsetNewest
		r := e.start(h, topic, kloop.WithAutoCommit(time.Millisecond), kloop.WithGroup("another"))
		e.awaitClaims(h, 1)
		e.AwaitStable(e.groupID, 1)
		require.NoError(t, r.stop())
		require.Empty(t, e.Committed(e.groupID, topic))
	})
}

func TestADeletedTopicSpoilsNoOtherTopicsLastCommit(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		e.config.Consumer.Offsets.AutoCommit.Interval = time.Hour
		kept, deleted, h := e.filled(1, 3), e.filled(1, 3), &handler{}
		g := e.group()
		go func() { _ = g.Consume(e.Context(), []string{kept, deleted}, h) }()
		e.awaitRead(h, 0, 6)
		e.DeleteTopic(deleted)
		e.awaitCommitted(kept, offsets{0: 3})
	})
}

func TestATruncationSkipsNoMessageThatWasNotMarked(t *testing.T) {
	for name, busyAt := range map[string]int64{"after marks": 2, "before any": 0} {
		t.Run(name, func(t *testing.T) {
			oursInVirtualTime(t, func(t *testing.T, e *env) {
				e.NeedVersion("2.4")
				topic := e.filled(1, 10)
				var stalled atomic.Bool
				h := &handler{each: func(s session, _ claim, m *message) error {
					if m.Offset == busyAt && !stalled.Swap(true) {
						<-s.Context().Done()
						return errDone
					}
					s.MarkMessage(m, "")
					return nil
				}}
				r := e.start(h, topic)
				e.awaitRead(h, 0, int(busyAt)+1)
				e.FeignTruncation(topic, 6)
				e.awaitCommitted(topic, offsets{0: 10})
				require.NoError(t, r.stop())
				require.Equal(t, append(span(0, busyAt+1), span(busyAt, 10)...), h.offsets(0))
			})
		})
	}
}

func TestAFailedLookupIsNotTakenForNothingCommitted(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 10)
		e.SetCommitted(e.groupID, topic, offsets{0: 3})
		e.config.Consumer.Offsets.Initial = sarama.OffsetNewest
		healed := time.Now().Add(5 * time.Second)
		e.Kfake().ControlKey(kmsg.OffsetFetch.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
			e.Kfake().KeepControl()
			unknown := kmsg.OffsetFetchResponseGroupTopicPartition{Offset: -1, ErrorCode: int16(sarama.ErrUnknownTopicOrPartition)}
			return &kmsg.OffsetFetchResponse{Version: req.GetVersion(), Groups: []kmsg.OffsetFetchResponseGroup{{
				Group: e.groupID, Topics: []kmsg.OffsetFetchResponseGroupTopic{{Topic: topic, Partitions: []kmsg.OffsetFetchResponseGroupTopicPartition{unknown}}},
			}}}, nil, time.Now().Before(healed)
		})
		h := &handler{}
		r := e.start(h, topic)
		e.awaitRead(h, 0, 7)
		require.NoError(t, r.stop())
		require.Equal(t, span(3, 10), h.offsets(0))
	})
}
