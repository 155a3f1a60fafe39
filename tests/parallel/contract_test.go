package parallel_test

import (
	"context"
	"iter"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func TestRunReturnsAFailureOfOnAssignedAndTheNextRunTriesAgain(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		failure := errBoom
		sub := e.Subscribe(e.Consumer(), filled(e, 1, 3), toEnd, kloop.WithListener(kloop.Listener{
			OnAssigned: func(context.Context, []kloop.TopicPartition) error { return failure },
		}))
		seen := newJournal(e)
		require.ErrorIs(t, sub.Run(e.Context(), seen.handle), errBoom)
		failure = nil
		require.NoError(t, sub.Run(e.Context(), seen.handle))
		require.Equal(t, span(0, 3), seen.offsets(0))
	})
}

func TestNoPartitionsMeansNoneToPauseAndAllToCommitted(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		c := e.Consumer()
		recs := e.Poll(e.Subscribe(c, filled(e, 2, 1), manual), 2)
		require.NoError(t, c.Pause(e.Context()))
		for _, p := range status(e, c).Partitions {
			require.NotEqual(t, kloop.GatePaused, p.Gate)
		}
		require.NoError(t, c.Commit(e.Context(), recs...))
		committed, err := c.Committed(e.Context())
		require.NoError(t, err)
		require.Len(t, committed, 2)
	})
}

func TestCloseWaitsForAPulledLoopUnlessItIsStoppedFirst(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		timeClose := func(stopFirst bool) time.Duration {
			c := e.Consumer()
			next, stop := iter.Pull2(e.Subscribe(c, filled(e, 1, 3)).Records(e.Context()))
			defer stop()
			_, err, _ := next()
			require.NoError(t, err)
			if stopFirst {
				stop()
			}
			began := time.Now()
			require.NoError(t, c.Close())
			return time.Since(began)
		}
		require.Less(t, timeClose(true), time.Second)
		require.Greater(t, timeClose(false), 10*time.Second)
	})
}
