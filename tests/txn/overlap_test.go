package txn_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func TestASecondTransactionOnAPartitionIsRefusedAndRewoundAfterTheFirst(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		p.narrow()
		c, first, second := p.member(), p.producer("a"), p.producer("b")
		sub := p.Subscribe(c, p.in, kloop.WithManualMarks())
		recs := p.Poll(sub, each)
		require.NoError(t, c.Transact(p.Context(), first, recs[:2], first.copies(recs[:2], func() error {
			require.ErrorContains(t, c.Transact(p.Context(), second, recs[2:], second.copies(recs[2:])), "another transaction")
			return nil
		})))
		p.copyAll(c, sub, first, each-2)
		p.requireCopiedOnce()
	})
}

func TestASeekUnderATransactionAbortsIt(t *testing.T) {
	run(t, func(t *testing.T, p *pipe) {
		c, sub, recs := p.holding()
		to := p.producer("a")
		require.ErrorIs(t, c.Transact(p.Context(), to, recs, to.copies(recs, func() error {
			return c.Seek(p.Context(), kloop.TopicPartition{Topic: p.in}, kloop.AtStart())
		})), kloop.ErrSeeked)
		p.copyAll(c, sub, to, 2*each)
		p.requireCopiedOnce()
	})
}

func TestATruncationWaitsForTheOpenTransaction(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		p := newPipe(e)
		p.narrow()
		c, to, gap := p.member(), p.producer("a"), make(chan struct{})
		records := p.keepPolling(c, p.Subscribe(c, p.in, kloop.WithManualMarks(), kloop.WithListener(kloop.Listener{
			OnGap: func(context.Context, kloop.Gap) error { close(gap); return nil },
		})))
		recs := p.take(records, each)[:2]
		require.NoError(t, c.Transact(p.Context(), to, recs, to.copies(recs, func() error {
			e.FeignTruncation(p.in, each-1)
			<-gap
			time.Sleep(time.Second)
			return nil
		})))
		rest := p.take(records, each-2)
		require.NoError(t, c.Transact(p.Context(), to, rest, to.copies(rest)))
		p.requireCopiedOnce()
	})
}
