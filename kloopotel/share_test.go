package kloopotel_test

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/klooptest"
)

func TestAShareConsumerReportsOutcomesHeldRecordsAndDeliveries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster, b := klooptest.NewCluster(t), newBackend(t, "workers")
		cluster.CreateTopic("jobs", 1)
		cluster.Produce("jobs", 0, "a", "b", "c", "d")
		c := cluster.ShareConsumer("workers", kloop.WithHooks(b.Hooks()))
		_, err := b.ObserveShare(c)
		require.NoError(t, err)
		require.NoError(t, c.Subscribe(t.Context(), []string{"jobs"}))
		recs, err := c.Poll(t.Context())
		require.NoError(t, err)
		require.NoError(t, c.Accept(recs[:2]...))
		require.NoError(t, c.Reject(recs[2]))
		require.EqualValues(t, 1, b.total("kloop.share.held"))
		require.EqualValues(t, 1, b.total("kloop.ready"))

		_, end := b.Start(t.Context(), recs[3])
		end(nil)
		require.Equal(t, "1", asMap(b.spans.Ended()[0].Attributes())["kloop.share.deliveries"])

		require.NoError(t, c.Close())
		require.Zero(t, b.total("kloop.ready"))
		require.EqualValues(t, 4, b.total("messaging.client.consumed.messages"))
		for outcome, want := range map[string]int64{"accepted": 2, "rejected": 1, "released": 1} {
			require.Equal(t, want, b.total("kloop.share.outcomes", "kloop.share.outcome", outcome, "messaging.destination.name", "jobs"))
		}
	})
}
