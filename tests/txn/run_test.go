package txn_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func TestRecordsOfARunOutOfOrderAreRefused(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, to := p.member(), p.producer("a")
		sub := p.Subscribe(c, p.in)
		for _, order := range []kloop.Order{kloop.OrderByKey, kloop.Unordered} {
			err := sub.Run(p.Context(), func(ctx context.Context, rec kloop.Record) error {
				return c.Transact(ctx, to, []kloop.Record{rec}, to.copies([]kloop.Record{rec}))
			}, kloop.WithOrder(order))
			require.ErrorContains(t, err, "OrderByPartition")
		}
		p.copyAll(c, sub, to, 2*each)
		p.requireCopiedOnce()
	})
}

// poisoned is a handler whose transactions all fail at offset 1.
type poisoned struct {
	c     *kloop.Consumer
	to    *producer
	tries []time.Time
}

func newPoisoned(e *kit.Env) (*pipe, *poisoned, *kloop.Subscription) {
	p := newPipe(e)
	p.narrow()
	h := &poisoned{c: p.member(), to: p.producer("a")}
	return p, h, p.Subscribe(h.c, p.in, kloop.WithReadToEnd())
}

func (h *poisoned) handle(ctx context.Context, rec kloop.Record) error {
	if rec.Offset != 1 {
		return h.copy(ctx, rec, nil)
	}
	h.tries = append(h.tries, time.Now())
	return h.c.Transact(ctx, h.to, []kloop.Record{rec}, func(context.Context) error { return errBoom })
}

func (h *poisoned) copy(ctx context.Context, rec kloop.Record, _ error) error {
	return h.c.Transact(ctx, h.to, []kloop.Record{rec}, h.to.copies([]kloop.Record{rec}))
}

func TestRunCountsAbortedTransactionsAsAttemptsAndBacksOff(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		p, h, sub := newPoisoned(e)
		require.ErrorIs(t, sub.Run(p.Context(), h.handle, kloop.WithRetry(3, 10*time.Second, time.Minute)), errBoom)
		require.Len(t, h.tries, 3)
		require.GreaterOrEqual(t, h.tries[1].Sub(h.tries[0]), 10*time.Second)
		require.GreaterOrEqual(t, h.tries[2].Sub(h.tries[1]), 20*time.Second)
		require.Equal(t, map[int32]int64{0: 1}, p.Committed(p.GroupID, p.in))
	})
}

func TestOnFailureCanCommitARecordWhoseTransactionsFail(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		p, h, sub := newPoisoned(e)
		require.NoError(t, sub.Run(p.Context(), h.handle, kloop.WithRetry(2, time.Millisecond, time.Second), kloop.WithOnFailure(h.copy)))
		require.Len(t, h.tries, 2)
		p.requireCopiedOnce()
	})
}

func TestRunGoesOnWhenTheInputOfATransactionIsDeleted(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		p := newPipe(e)
		c, to := p.member(), p.producer("a")
		ctx, cancel := context.WithTimeout(p.Context(), time.Minute)
		defer cancel()
		require.ErrorIs(t, p.Subscribe(c, p.in).Run(ctx, func(ctx context.Context, rec kloop.Record) error {
			return c.Transact(ctx, to, []kloop.Record{rec}, func(context.Context) error {
				p.DeleteTopic(p.in)
				time.Sleep(20 * time.Second)
				return nil
			})
		}), context.DeadlineExceeded)
	})
}
