package txn_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// awaitRevocation returns once c has been revoking for several heartbeats, which
// is long enough to have let go if nothing held it back.
func (p *pipe) awaitRevocation(c *kloop.Consumer, link *cluster.Link) {
	p.T.Helper()
	p.AwaitStatus(c, "a revocation", func(s kloop.Status) bool {
		return slices.ContainsFunc(s.Partitions, func(ps kloop.PartitionStatus) bool { return ps.Gate == kloop.GateRevoking })
	})
	beats := func() int {
		sent := link.Requests()
		return len(cluster.Sent[*kmsg.HeartbeatRequest](sent)) + len(cluster.Sent[*kmsg.ConsumerGroupHeartbeatRequest](sent))
	}
	before := beats()
	p.Await("three heartbeats", func() bool { return beats() >= before+3 })
}

// The reader is free to run callbacks, so only the transaction holds the partitions.
func TestRevocationWaitsForTheOpenTransaction(t *testing.T) {
	t.Parallel()
	for name, strategy := range map[string]func() sarama.BalanceStrategy{
		"eager": sarama.NewBalanceStrategyRoundRobin, "cooperative": sarama.NewBalanceStrategyCooperativeSticky,
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, p *pipe) {
				if name == "eager" {
					p.Only(kloop.ProtocolClassic)
				}
				link := p.Link()
				first, sub, recs := p.holding(kloop.WithDialer(link.Dial), kloop.WithStrategies(strategy()))
				p.keepPolling(first, sub)
				second, to := p.member(kloop.WithStrategies(strategy())), p.producer("a")
				var bySecond <-chan kloop.Record
				require.NoError(t, first.Transact(p.Context(), to, recs, to.copies(recs, func() error {
					bySecond = p.keepPolling(second, p.Subscribe(second, p.in))
					p.awaitRevocation(first, link)
					taken, err := second.Assignment(p.Context())
					require.Empty(t, taken)
					return err
				})))
				p.requireCopiedOnce()

				p.Fill(p.in, 1)
				require.EqualValues(t, each, p.take(bySecond, 1)[0].Offset, "the new owner starts after the transaction")
			})
		})
	}
}

func TestCloseWaitsForTheOpenTransaction(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		link := p.Link()
		c, sub, recs := p.holding(kloop.WithDialer(link.Dial))
		p.keepPolling(c, sub)
		to, closed := p.producer("a"), make(chan error, 1)
		require.NoError(t, c.Transact(p.Context(), to, recs, to.copies(recs, func() error {
			go func() { closed <- c.Close() }()
			p.awaitRevocation(c, link)
			require.Empty(t, closed)
			return nil
		})))
		require.NoError(t, <-closed)
		p.requireCopiedOnce()
	})
}

// raiseEpoch has a member join for another topic, which moves no partition.
func (p *pipe) raiseEpoch(c *kloop.Consumer, opts ...kloop.Option) {
	p.T.Helper()
	before, err := c.Status(p.Context())
	require.NoError(p.T, err)
	other := p.member(opts...)
	p.keepPolling(other, p.Subscribe(other, p.Topic(1)))
	p.AwaitStatus(c, "a new epoch", func(s kloop.Status) bool { return s.Epoch > before.Epoch && s.State == kloop.StateStable })
}

func cooperative() kloop.Option {
	return kloop.WithStrategies(sarama.NewBalanceStrategyCooperativeSticky())
}

func TestEpochThatRisesWhileProducingDoesNotFailTheTransaction(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, _, recs := p.holding(cooperative())
		to := p.producer("a")
		require.NoError(t, c.Transact(p.Context(), to, recs, to.copies(recs, func() error {
			p.raiseEpoch(c, cooperative())
			return nil
		})))
		p.requireCopiedOnce()
	})
}

func TestEpochThatRisesJustBeforeTheCommitCostsOneRetryAtMost(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, sub, recs := p.holding(cooperative())
		to := p.producer("a")
		to.commit = func() error {
			p.raiseEpoch(c, cooperative())
			return to.CommitTxn()
		}
		err := c.Transact(p.Context(), to, recs, to.copies(recs))
		if cluster.IsReal() && p.AtLeast("4.3") && !p.Classic() {
			require.NoError(t, err, "the broker knows that the partitions have not moved (KIP-1251)")
		} else {
			require.ErrorIs(t, err, sarama.ErrIllegalGeneration)
			p.copyAll(c, sub, to, 2*each)
		}
		p.requireCopiedOnce()
	})
}

func TestCancelledCloseGivesUpOnTheOpenTransaction(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		p := newPipe(e)
		c, _, recs := p.holding()
		cancelled, cancel := context.WithCancel(p.Context())
		cancel()
		began := time.Now()
		err := c.Transact(p.Context(), p.producer("a"), recs, func(context.Context) error {
			closed := make(chan error)
			go func() { closed <- c.CloseContext(cancelled) }()
			return <-closed
		})
		require.ErrorIs(t, err, kloop.ErrClosed)
		require.Less(t, time.Since(began), 2*time.Second)
		require.Empty(t, p.Committed(p.GroupID, p.in))
	})
}

func TestCloseOrUnsubscribeInsideATransactionFollowsIt(t *testing.T) {
	for name, end := range map[string]func(*pipe, *kloop.Consumer, *kloop.Subscription) error{
		"Close":       func(_ *pipe, c *kloop.Consumer, _ *kloop.Subscription) error { return c.Close() },
		"Unsubscribe": func(p *pipe, _ *kloop.Consumer, sub *kloop.Subscription) error { return sub.Unsubscribe(p.Context()) },
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(t *testing.T, p *pipe) {
				c, sub, recs := p.holding()
				to := p.producer("a")
				require.NoError(t, c.Transact(p.Context(), to, recs, to.copies(recs, func() error { return end(p, c, sub) })))
				require.Empty(t, p.Group(p.GroupID).Members)
				p.requireCopiedOnce()
			})
		})
	}
}
