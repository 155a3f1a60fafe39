package klooptest_test

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/klooptest"
)

func TestAwaitDrainedWaitsForARecordThatIsDeliveredAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := klooptest.NewCluster(t)
		cluster.CreateTopic("jobs", 2)
		cluster.Produce("jobs", 1, "easy", "flaky")

		c := cluster.ShareConsumer("workers", kloop.WithLogger(slog.New(slog.DiscardHandler)))
		require.NoError(t, c.Subscribe(t.Context(), []string{"jobs"}))
		done := make(chan string, 2)
		go func() {
			_ = c.Run(t.Context(), func(_ context.Context, job kloop.Record) error {
				if string(job.Value) == "flaky" && job.Deliveries() < 3 {
					return errors.New("not yet")
				}
				done <- string(job.Value)
				return nil
			})
		}()
		cluster.AwaitDrained("workers", "jobs")
		require.Len(t, done, 2)
	})
}
