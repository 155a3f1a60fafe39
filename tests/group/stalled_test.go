package group_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func TestAStalledSubscriptionKeepsItsTopicFromAPattern(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{opts: with(kloop.WithMaxPollInterval(3 * time.Second))})
		pattern, err := m.SubscribePattern(e.Context(), m.topic+".*")
		require.NoError(t, err)
		var taken list[kloop.Record]
		start(e, func() error {
			return pattern.Run(e.Context(), func(_ context.Context, rec kloop.Record) error {
				taken.add(rec)
				return nil
			})
		})
		_, stall := m.readUpTo(0)
		stall.await()
		<-time.After(20 * time.Second)

		status := m.status()
		require.False(t, status.Ready)
		require.Empty(t, status.Partitions)
		if e.Classic() {
			require.Empty(t, status.UnreadPartitions, "a classic member can leave the topic out of its pattern")
		} else {
			require.Equal(t, []kloop.TopicPartition{m.tp(0)}, status.UnreadPartitions)
		}

		stall.open()
		m.awaitStored(offsets{0: 10})
		require.Empty(t, taken.all())
		require.Subset(t, offsetsOf(m.records.all()), span(0, 10))
		require.Empty(t, m.status().UnreadPartitions)
	})
}
