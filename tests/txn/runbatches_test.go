package txn_test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

// Each abort rewinds the partition, which must not make the splitting start over.
func TestBatchesWhoseTransactionsFailAreSplitDownToTheBadRecord(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		p, h, sub := newPoisoned(e)
		var decided []int64
		require.NoError(t, sub.RunBatches(p.Context(), 100, time.Second, func(ctx context.Context, recs []kloop.Record) error {
			produce := h.to.copies(recs)
			if slices.ContainsFunc(recs, func(rec kloop.Record) bool { return rec.Offset == 1 }) {
				produce = func(context.Context) error { return errBoom }
			}
			return h.c.Transact(ctx, h.to, recs, produce)
		}, kloop.WithRetry(2, time.Millisecond, time.Second), kloop.WithOnFailure(func(ctx context.Context, rec kloop.Record, err error) error {
			decided = append(decided, rec.Offset)
			return h.copy(ctx, rec, err)
		})))
		require.Equal(t, []int64{1}, decided)
		p.requireCopiedOnce()
	})
}

func TestSkipIsRefusedDuringATransaction(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		p, h, sub := newPoisoned(e)
		require.NoError(t, sub.Run(p.Context(), func(ctx context.Context, rec kloop.Record) error {
			recs := []kloop.Record{rec}
			return h.c.Transact(ctx, h.to, recs, func(ctx context.Context) error {
				assert.ErrorContains(t, h.c.Skip(ctx, rec.TopicPartition(), rec.Offset), "in a transaction")
				return h.to.copies(recs)(ctx)
			})
		}))
		p.requireCopiedOnce()
	})
}
