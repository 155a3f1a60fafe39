package txn_test

import (
	"context"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// replace cuts a member off until another has taken its partitions and copied them.
func (p *pipe) replace(link *cluster.Link) (successor *kloop.Consumer) {
	link.BlackHole()
	p.AwaitStable(p.GroupID, 0)
	successor = p.member()
	p.copyAll(successor, p.Subscribe(successor, p.in, kloop.WithManualMarks()), p.producer("successor"), 2*each)
	link.Heal()
	return successor
}

// The zombie stalls after kloop's last check, so only the broker can stop it.
func TestBrokerFencesAZombie(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		link := p.Link()
		zombie, _, recs := p.holding(kloop.WithDialer(link.Dial), p.shortSession())
		to := p.producer("zombie")
		to.commit = func() error {
			p.replace(link)
			return to.CommitTxn()
		}
		err := zombie.Transact(p.Context(), to, recs, to.copies(recs))
		code := sarama.ErrNoError
		require.ErrorAs(t, err, &code)
		// The second, if it has joined again under its old id by now.
		require.Contains(t, []sarama.KError{sarama.ErrUnknownMemberId, sarama.ErrIllegalGeneration}, code)
		require.Equal(t, sarama.ProducerTxnFlagReady, to.TxnStatus())
		p.requireCopiedOnce()
	})
}

// The zombie is a member again, so the broker would take its commit.
func TestMemberThatLostItsPartitionsCannotCommitThemAfterRejoining(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		link := p.Link()
		zombie, sub, recs := p.holding(kloop.WithDialer(link.Dial), p.shortSession())
		p.keepPolling(zombie, sub)
		to := p.producer("zombie")
		err := zombie.Transact(p.Context(), to, recs, to.copies(recs, func() error {
			require.NoError(t, p.replace(link).Close())
			p.AwaitStatus(zombie, "the partitions to come back", func(s kloop.Status) bool {
				return !zombie.Owns(recs[0]) && s.State == kloop.StateStable && len(s.Partitions) == 2
			})
			return nil
		}))
		require.ErrorIs(t, err, kloop.ErrNotAssigned)
		p.requireCopiedOnce()
	})
}

func TestMetadataOfAFormerMemberIsRefused(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		former, _, recs := p.holding()
		meta, err := former.GroupMetadata(p.Context())
		require.NoError(t, err)
		require.NoError(t, former.Close())

		to := p.producer("a")
		require.ErrorIs(t, p.commitByHand(to, recs, meta), sarama.ErrUnknownMemberId)
		require.NoError(t, to.AbortTxn())
		require.Empty(t, p.Committed(p.GroupID, p.in))
	})
}

// Metadata with no member in it would turn the broker's check off.
func TestNoMetadataIsGivenOutsideTheGroup(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		link := p.Link()
		c, _, recs := p.holding(kloop.WithDialer(link.Dial), p.shortSession())
		link.BlackHole()
		defer link.Heal()
		p.Await("the partitions to be lost", func() bool { return !c.Owns(recs[0]) })
		ctx, cancel := context.WithTimeout(p.Context(), 100*time.Millisecond)
		defer cancel()
		meta, err := c.GroupMetadata(ctx)
		require.Error(t, err, "got %+v", meta)
	})
}

func TestFencedProducerIsReplacedAndNothingIsRepeated(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, sub, recs := p.holding()
		old := p.producer("a")
		var fresh *producer
		err := c.Transact(p.Context(), old, recs, old.copies(recs, func() error {
			fresh = p.producer("a")
			return nil
		}))
		require.ErrorIs(t, err, sarama.ErrProducerFenced)
		require.NotZero(t, old.TxnStatus()&sarama.ProducerTxnFlagFatalError)

		p.copyAll(c, sub, fresh, 2*each)
		p.requireCopiedOnce()
	})
}

// This is the table in docs/transactions.md.
func TestProducerStateAfterEachRefusalOfTheOffsets(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		code   sarama.KError
		usable bool
	}{
		"illegal generation":     {sarama.ErrIllegalGeneration, true},
		"unknown member":         {sarama.ErrUnknownMemberId, true},
		"fenced instance":        {sarama.ErrFencedInstancedId, true},
		"group authorization":    {sarama.ErrGroupAuthorizationFailed, true},
		"stale member epoch":     {sarama.ErrStaleMemberEpoch, false},
		"producer fenced":        {sarama.ErrProducerFenced, false},
		"invalid producer epoch": {sarama.ErrInvalidProducerEpoch, false},
	} {
		t.Run(name, func(t *testing.T) {
			kit.RunFake(t, func(t *testing.T, e *kit.Env) {
				p := newPipe(e)
				c, sub, recs := p.holding()
				to := p.producer("a")
				p.Kfake().ControlKey(kmsg.TxnOffsetCommit.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
					resp := req.ResponseKind().(*kmsg.TxnOffsetCommitResponse)
					resp.Topics = []kmsg.TxnOffsetCommitResponseTopic{{
						Topic: p.in, Partitions: []kmsg.TxnOffsetCommitResponseTopicPartition{{ErrorCode: int16(tc.code)}},
					}}
					return resp, nil, true
				})
				require.ErrorIs(t, c.Transact(p.Context(), to, recs, to.copies(recs)), tc.code)
				require.Equal(t, tc.usable, to.TxnStatus() == sarama.ProducerTxnFlagReady, "it is %v", to.TxnStatus())
				if !tc.usable {
					to = p.producer("a")
				}
				p.copyAll(c, sub, to, 2*each)
				p.requireCopiedOnce()
			})
		})
	}
}
