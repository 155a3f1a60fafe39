package reading

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// twoEpochs makes a partition with offsets 0 to 4 in epoch 0 and 5 to 9 in epoch 1.
func (e *env) twoEpochs() string {
	topic := e.filled(1, 5)
	e.lead(topic, 0, 1)
	e.Fill(topic, 5)
	return topic
}

// truncateAtNextLeader elects a leader that has offsets 0 to 5 of epoch 0.
func (e *env) truncateAtNextLeader(topic string) {
	rewrite(e.tap, func(resp *kmsg.OffsetForLeaderEpochResponse) {
		p := &resp.Topics[0].Partitions[0]
		p.LeaderEpoch, p.EndOffset = 0, 6
	})
	e.lead(topic, 0, (e.Kfake().LeaderFor(topic, 0)+1)%3)
}

func TestATruncationAtALeaderChangeIsAGapThatMovesTheCommitBack(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		e.NeedVersion("2.4")
		topic := e.filled(1, 10)
		var w witness
		c := e.member()
		r := e.read(e.Subscribe(c, topic, w.listen(), kloop.WithManualMarks()))
		old := r.expect(topic, offsets{0: span(0, 10)})
		require.NoError(t, c.Commit(e.Context(), old[8]))

		e.truncateAtNextLeader(topic)
		r.expect(topic, offsets{0: span(6, 10)})
		w.requireGaps(t, gap(topic, 0, 10, 6, kloop.ErrTruncated))
		e.awaitLog("WARN", topic, kloop.ErrTruncated.Error())
		require.Error(t, c.Mark(old[9]))
		require.NoError(t, c.Commit(e.Context()))
		require.Equal(t, map[int32]int64{0: 6}, e.Committed(e.GroupID, topic))
	})
}

func TestATruncationNeverSkipsOrCommitsRecordsThatWereNotDone(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		e.NeedVersion("2.4")
		topic := e.filled(1, 10)
		c := e.member(kloop.WithMaxPollRecords(3))
		sub := e.Subscribe(c, topic, kloop.WithManualMarks())
		require.NoError(t, c.Commit(e.Context(), e.Poll(sub, 3)[0]))

		e.truncateAtNextLeader(topic) // with offsets 3 to 9 in the buffer
		time.Sleep(5 * time.Second)
		r := e.read(sub)
		time.Sleep(5 * time.Second)
		got := offsetsOf(r.take(topic, 7))[0]
		require.Subset(t, got, span(3, 10))
		require.NoError(t, c.Close())
		require.Equal(t, map[int32]int64{0: 1}, e.Committed(e.GroupID, topic), "offset 1 was never marked")
	})
}

func TestARecordThatWaitedIsNotHandledBetweenOnGapAndTheJump(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		e.NeedVersion("2.4")
		topic, c := e.filled(1, 10), e.loner()
		var jumped, owned bool
		sub := e.assignAll(c, topic, kloop.WithListener(kloop.Listener{OnGap: func(context.Context, kloop.Gap) error {
			jumped = true
			return nil
		}}))
		require.NoError(t, sub.RunBatches(e.Context(), 10, 0, func(ctx context.Context, recs []kloop.Record) error {
			if !jumped {
				e.truncateAtNextLeader(topic)
				return errors.New("not yet")
			}
			_, err := c.Status(ctx) // by its answer the partition has jumped
			owned = c.Owns(recs[0])
			return errors.Join(err, c.Close())
		}, kloop.WithRetry(2, time.Hour, time.Hour)))
		require.True(t, owned, "the batch is from the log that was truncated")
	})
}

func TestAGapGoesBackToWhereTheLogsPartWhenTheNewLeaderLacksAWholeEpoch(t *testing.T) {
	for name, tc := range map[string]struct{ from, end int64 }{
		"a shorter log": {0, 8}, "a longer log": {0, 12}, "the first epoch that was read": {5, 12},
	} {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				e.NeedVersion("2.4")
				topic := e.twoEpochs()
				var w witness
				r := e.read(e.assign(e.loner(), topic, at(kloop.AtOffset(tc.from)), w.listen()))
				r.expect(topic, offsets{0: span(tc.from, 10)})

				// From offset 5 on, the new leader has records of epoch 0 that nobody has read.
				rewrite(e.tap, func(resp *kmsg.OffsetForLeaderEpochResponse) {
					p := &resp.Topics[0].Partitions[0]
					p.LeaderEpoch, p.EndOffset = 0, tc.end
				})
				e.lead(topic, 0, 2)
				e.Fill(topic, 5)
				time.Sleep(5 * time.Second)
				w.requireGaps(t, gap(topic, 0, 10, 5, kloop.ErrTruncated))
				r.expect(topic, offsets{0: span(5, 15)})
			})
		})
	}
}

func TestAStoredOffsetIsValidatedByItsEpoch(t *testing.T) {
	for name, tc := range map[string]struct {
		offset int64
		epoch  int32
		starts int64
	}{
		"inside its epoch":        {3, 0, 3},
		"at the end of its epoch": {5, 0, 5},
		"in the current epoch":    {8, 1, 8},
		"past its epoch":          {8, 0, 5},
		"with no epoch":           {8, -7, 8},
	} {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic := e.twoEpochs()
				starts := tc.starts
				if !e.AtLeast("2.4") {
					starts = tc.offset // there is no way to validate
				}
				var w witness
				r := e.read(e.assign(e.loner(), topic, at(kloop.AtOffsetEpoch(tc.offset, tc.epoch)), w.listen()))
				r.expect(topic, offsets{0: span(starts, 10)})
				if starts == tc.offset {
					w.requireGaps(t)
				} else {
					w.requireGaps(t, gap(topic, 0, tc.offset, starts, kloop.ErrTruncated))
				}
			})
		})
	}
}

func TestACommittedEpochThatDoesNotFitItsOffsetLosesNothing(t *testing.T) {
	for name, epoch := range map[string]int32{"older": 0, "from the future": 40} {
		t.Run(name, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				topic := e.twoEpochs()
				commit := kmsg.NewPtrOffsetCommitRequest()
				commit.Group, commit.Topics = e.GroupID, []kmsg.OffsetCommitRequestTopic{{
					Topic: topic, TopicID: e.TopicID(topic),
					Partitions: []kmsg.OffsetCommitRequestTopicPartition{{Offset: 8, LeaderEpoch: epoch}},
				}}
				_, err := commit.RequestWith(e.Context(), e.Admin())
				require.NoError(t, err)
				require.Equal(t, cluster.Commit{Offset: 8, LeaderEpoch: epoch}, e.Commits(e.GroupID, topic)[0])

				c := e.member(kloop.WithOffsetReset(kloop.ResetLatest))
				r := e.read(e.Subscribe(c, topic))
				e.awaitPosition(c, part(topic, 0), 10)
				recs := r.take(topic, 2)
				require.Contains(t, []int64{5, 8}, recs[0].Offset)
				requireFilled(t, offsets{0: span(recs[0].Offset, 10)}, recs)
			})
		})
	}
}

func TestReadToEndStopsAtTheEndOfALogThatHasShrunk(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 6)
		var once sync.Once
		rewrite(e.tap, func(resp *kmsg.ListOffsetsResponse) { once.Do(func() { resp.Topics[0].Partitions[0].Offset = 10 }) })
		require.Equal(t, span(0, 6), e.readToEnd(e.assignAll(e.loner(), topic, kloop.WithReadToEnd())))
	})
}

func TestReadToEndDoesNotStopAtAHighWatermarkThatLags(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 6)
		var once sync.Once
		rewrite(e.tap, func(resp *kmsg.FetchResponse) {
			once.Do(func() {
				p := &resp.Topics[0].Partitions[0]
				resp.SessionID, p.HighWatermark, p.RecordBatches = 0, 0, nil
			})
		})
		require.Equal(t, span(0, 6), e.readToEnd(e.assignAll(e.loner(), topic, kloop.WithReadToEnd())))
	})
}

func TestReadToEndFindsACommitPastTheEndOfTheLog(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 10)
		e.SetCommitted(e.GroupID, topic, map[int32]int64{0: 100})
		var w witness
		require.Equal(t, span(0, 10), e.readToEnd(e.Subscribe(e.member(), topic, w.listen(), kloop.WithReadToEnd())))
		w.requireGaps(t, gap(topic, 0, 100, 0, kloop.ErrPastEnd))
	})
}

func TestReadToEndTakesAPositionInRecordsWrittenSinceForTheEnd(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 2), e.loner()
		var w witness
		sub := e.assignAll(c, topic, w.listen(), kloop.WithReadToEnd())
		e.Poll(sub, 1)
		e.Fill(topic, 3)
		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(4)))
		require.Empty(t, e.readToEnd(sub))
		w.requireGaps(t)
	})
}

// readToEnd returns the offsets that a loop gets before it ends by itself.
func (e *env) readToEnd(sub *kloop.Subscription) (read []int64) {
	e.T.Helper()
	for rec, err := range sub.Records(e.Context()) {
		require.NoError(e.T, err)
		read = append(read, rec.Offset)
	}
	return read
}
