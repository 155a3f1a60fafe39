package txn_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

var errBoom = errors.New("boom")

func TestOutputAndOffsetsAreCommittedTogether(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		link := p.Link()
		c, _, recs := p.holding(kloop.WithDialer(link.Dial))
		to := p.producer("a")
		slices.Reverse(recs) // the order does not matter
		require.NoError(t, c.Transact(p.Context(), to, recs, to.copies(recs)))

		status, err := c.Status(p.Context())
		require.NoError(t, err)
		require.Len(t, status.Partitions, 2)
		for _, partition := range status.Partitions {
			require.EqualValues(t, each, partition.Committed)
		}
		require.NoError(t, c.Close())
		p.requireCopiedOnce()
		require.Empty(t, cluster.Sent[*kmsg.OffsetCommitRequest](link.Requests()), "commits outside the transaction")
	})
}

func TestFailureAbortsAndRewinds(t *testing.T) {
	t.Parallel()
	for name, fail := range map[string]func(*pipe, *kloop.Consumer, *producer, []kloop.Record){
		"error": func(p *pipe, c *kloop.Consumer, to *producer, recs []kloop.Record) {
			require.ErrorIs(p.T, c.Transact(p.Context(), to, recs, to.copies(recs, func() error { return errBoom })), errBoom)
		},
		"panic": func(p *pipe, c *kloop.Consumer, to *producer, recs []kloop.Record) {
			require.PanicsWithValue(p.T, errBoom, func() {
				_ = c.Transact(p.Context(), to, recs, to.copies(recs, func() error { panic(errBoom) }))
			})
		},
		"cancelled before": func(p *pipe, c *kloop.Consumer, to *producer, recs []kloop.Record) {
			ctx, cancel := context.WithCancel(p.Context())
			cancel()
			require.ErrorIs(p.T, c.Transact(ctx, to, recs, to.copies(recs)), context.Canceled)
		},
		"commit not sent": func(p *pipe, c *kloop.Consumer, to *producer, recs []kloop.Record) {
			to.commit = func() error { return errBoom }
			require.ErrorIs(p.T, c.Transact(p.Context(), to, recs, to.copies(recs)), errBoom)
		},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, p *pipe) {
				c, sub, recs := p.holding()
				to := p.producer("a")
				fail(p, c, to, recs)
				require.Equal(t, sarama.ProducerTxnFlagReady, to.TxnStatus())
				require.Empty(t, p.Committed(p.GroupID, p.in))
				require.ErrorIs(t, c.Transact(p.Context(), to, recs, to.copies(recs)), kloop.ErrSeeked, "they will come again")

				p.copyAll(c, sub, to, 2*each)
				p.requireCopiedOnce()
			})
		})
	}
}

func TestLoopGoesOnPastFailedTransactions(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, to := p.member(), p.producer("a")
		tries, copied := 0, 0
		for recs, err := range p.Subscribe(c, p.in).Batches(p.Context(), 3, 10*time.Millisecond) {
			require.NoError(t, err)
			var outcome error
			if tries++; tries%2 == 0 {
				outcome = errBoom
			}
			require.ErrorIs(t, c.Transact(p.Context(), to, recs, to.copies(recs, func() error { return outcome })), outcome)
			if outcome == nil {
				copied += len(recs)
			}
			if copied >= 2*each {
				break
			}
		}
		p.requireCopiedOnce()
	})
}

func TestCommitWhoseReplyWasLostIsNotRepeated(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, sub, recs := p.holding()
		to := p.producer("a")
		to.commit = func() error { return errors.Join(to.CommitTxn(), errBoom) }
		require.ErrorIs(t, c.Transact(p.Context(), to, recs, to.copies(recs)), errBoom)

		p.Fill(p.in, 1)
		p.copyAll(c, sub, p.producer("a"), 2)
		p.requireCopiedOnce()
	})
}

// With nothing committed, asking the reset policy again would skip the records.
func TestFailedFirstCommitLosesNothingUnderResetLatest(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		p.in = p.Topic(2)
		c, to := p.member(kloop.WithOffsetReset(kloop.ResetLatest)), p.producer("a")
		records := p.keepPolling(c, p.Subscribe(c, p.in, kloop.WithManualMarks()))
		p.AwaitStatus(c, "both positions", func(s kloop.Status) bool {
			return len(s.Partitions) == 2 && s.Partitions[0].Position == 0 && s.Partitions[1].Position == 0
		})
		p.Fill(p.in, each)
		recs := p.take(records, 2*each)
		to.commit = func() error { return errBoom }
		require.ErrorIs(t, c.Transact(p.Context(), to, recs, to.copies(recs)), errBoom)

		recs = p.take(records, 2*each)
		require.NoError(t, c.Transact(p.Context(), to, recs, to.copies(recs)))
		p.requireCopiedOnce()
	})
}

func TestOneStaleRecordRewindsTheOthers(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, sub, recs := p.holding()
		to := p.producer("a")
		require.NoError(t, c.Seek(p.Context(), kloop.TopicPartition{Topic: p.in}, kloop.AtStart()))
		require.ErrorIs(t, c.Transact(p.Context(), to, recs, to.copies(recs)), kloop.ErrSeeked)
		require.Zero(t, p.EndOffsets(p.out)[0], "nothing was produced")

		p.copyAll(c, sub, to, 2*each)
		p.requireCopiedOnce()
	})
}

func TestAutoCommitIsRefused(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, _, recs := p.holding(kloop.WithAutoCommit(time.Hour))
		to := p.producer("a")
		require.ErrorContains(t, c.Transact(p.Context(), to, recs, to.copies(recs)), "WithAutoCommit(0)")
		require.Equal(t, sarama.ProducerTxnFlagReady, to.TxnStatus())
		require.Zero(t, p.EndOffsets(p.out)[0], "nothing was produced")
	})
}

func TestBadArgumentsAreNamed(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, _, recs := p.holding()
		to := p.producer("a")
		require.ErrorContains(t, c.Transact(p.Context(), nil, recs, to.copies(recs)), "producer")
		require.ErrorContains(t, c.Transact(p.Context(), to, recs, nil), "produce")
		require.ErrorContains(t, c.Transact(p.Context(), to, []kloop.Record{{Topic: p.in}}, to.copies(recs)), "ecord")

		loner, err := kloop.NewConsumer(p.Brokers(), kloop.WithDialer(p.Dial), kloop.WithAutoCommit(0))
		require.NoError(t, err)
		defer loner.Close()
		_, err = loner.GroupMetadata(p.Context())
		require.ErrorIs(t, err, kloop.ErrNoGroup)
		require.ErrorIs(t, loner.Transact(p.Context(), to, nil, to.copies(recs)), kloop.ErrNoGroup)

		require.NoError(t, c.Close())
		require.ErrorIs(t, c.Transact(p.Context(), to, recs, to.copies(recs)), kloop.ErrClosed)
		require.Zero(t, p.EndOffsets(p.out)[0], "nothing was produced")
	})
}

func TestAssignedPartitionsCanBeTransacted(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		p.Only(kloop.ProtocolClassic) // Assign uses neither
		c := p.member()
		sub, err := c.Assign(p.Context(), map[kloop.TopicPartition]kloop.Position{
			{Topic: p.in, Partition: 0}: kloop.AtCommitted(), {Topic: p.in, Partition: 1}: kloop.AtCommitted(),
		})
		require.NoError(t, err)
		p.copyAll(c, sub, p.producer("a"), 2*each)
		p.requireCopiedOnce()
	})
}

func TestGroupMetadataNamesTheMember(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, _, recs := p.holding(kloop.WithInstanceID("host-1"))
		meta, err := c.GroupMetadata(p.Context())
		require.NoError(t, err)
		require.Equal(t, p.GroupID, meta.GroupID)
		require.Equal(t, p.Group(p.GroupID).Members[0].ID, meta.MemberID)
		require.Equal(t, new("host-1"), meta.GroupInstanceID)
		require.Positive(t, meta.GenerationID)

		require.NoError(t, p.commitByHand(p.producer("a"), recs, meta))
		p.requireCopiedOnce()
	})
}

// commitByHand copies the pipe's first records without Transact.
func (p *pipe) commitByHand(to *producer, recs []kloop.Record, meta *sarama.ConsumerGroupMetadata) error {
	require.NoError(p.T, to.BeginTxn())
	require.NoError(p.T, to.copies(recs)(p.Context()))
	require.NoError(p.T, to.AddOffsetsToTxnWithGroupMetadata(map[string][]*sarama.PartitionOffsetMetadata{
		p.in: {{Partition: 0, Offset: each, LeaderEpoch: -1}, {Partition: 1, Offset: each, LeaderEpoch: -1}},
	}, meta))
	return to.CommitTxn()
}

// The group's offset lies past the batch, but not because of its transaction.
func TestFailedCommitDoesNotUndoASeekBack(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		p.SetCommitted(p.GroupID, p.in, map[int32]int64{0: each, 1: each})
		c, to := p.member(), p.producer("a")
		replay := func(ctx context.Context, _ []kloop.TopicPartition) error {
			return c.Seek(ctx, kloop.TopicPartition{Topic: p.in}, kloop.AtStart())
		}
		sub := p.Subscribe(c, p.in, kloop.WithListener(kloop.Listener{OnAssigned: replay}))
		recs := p.Poll(sub, each)[:2]
		to.commit = func() error { return errBoom }
		require.ErrorIs(t, c.Transact(p.Context(), to, recs, to.copies(recs)), errBoom)

		p.Fill(p.in, 1)
		again := slices.DeleteFunc(p.Poll(sub, 2), func(rec kloop.Record) bool { return rec.Partition != 0 })
		require.Zero(t, again[0].Offset)
	})
}

func TestFailedCommitOfAReplayIsRewound(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		p.narrow()
		p.SetCommitted(p.GroupID, p.in, map[int32]int64{0: each})
		c, to := p.member(), p.producer("a")
		replay := func(ctx context.Context, tps []kloop.TopicPartition) error {
			return c.Seek(ctx, tps[0], kloop.AtStart())
		}
		sub := p.Subscribe(c, p.in, kloop.WithListener(kloop.Listener{OnAssigned: replay}))
		recs := p.Poll(sub, each)
		to.commit = func() error { return errBoom }
		require.ErrorIs(t, c.Transact(p.Context(), to, recs, to.copies(recs)), errBoom)
		p.Fill(p.in, 1)
		require.Zero(t, p.Poll(sub, 1)[0].Offset)
	})
}

func TestAnAbortAlsoRewindsToEarlierRecordsThatAreNotDone(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, sub, recs := p.holding()
		to := p.producer("a")
		last := slices.DeleteFunc(recs, func(rec kloop.Record) bool { return rec.Offset < each-1 })
		require.ErrorIs(t, c.Transact(p.Context(), to, last, func(context.Context) error { return errBoom }), errBoom)
		p.copyAll(c, sub, to, 2*each)
		p.requireCopiedOnce()
	})
}

func TestNothingIsCommittedToATopicThatReplacedTheInput(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, _, recs := p.holding(kloop.WithMetadataMaxAge(time.Second))
		to := p.producer("a")
		p.DeleteTopic(p.in)
		p.CreateTopic(p.in, 2)
		p.Await("the deletion to show", func() bool {
			return errors.Is(c.CommitOffsets(p.Context(), map[kloop.TopicPartition]kloop.Checkpoint{{Topic: p.in}: {}}), sarama.ErrUnknownTopicOrPartition)
		})
		require.ErrorIs(t, c.Transact(p.Context(), to, recs, to.copies(recs)), kloop.ErrNotAssigned)
		require.Zero(t, p.Committed(p.GroupID, p.in)[1])
	})
}
