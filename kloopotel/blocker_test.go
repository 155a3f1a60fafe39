package kloopotel_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

func TestGaugesSayHowLateAPartitionIsAndWhyButNameNoKey(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, b, c := e.Topic(1), newBackend(t, e.GroupID), e.Consumer()
		e.Produce(topic, cluster.Record{}, cluster.Record{Key: []byte("alice"), Timestamp: time.Now().Add(-time.Hour)})
		_, err := b.Observe(c)
		require.NoError(t, err)
		sub, ended := e.Subscribe(c, topic, kloop.WithReadToEnd()), make(chan error, 1)
		go func() {
			ended <- sub.Run(t.Context(), func(_ context.Context, rec kloop.Record) error {
				if rec.Key != nil {
					return errors.New("alice is away")
				}
				return nil
			}, kloop.WithRetry(10, time.Minute, time.Minute))
		}()
		time.Sleep(150 * time.Second)
		require.EqualValues(t, 1, b.total("kloop.blocker.offset", partitionKey, "0"))
		require.EqualValues(t, 3, b.total("kloop.blocker.attempts"))
		require.InDelta(t, 150, b.total("kloop.blocker.duration"), 5)
		require.InDelta(t, 3600+150, b.total("kloop.behind"), 5)
		require.Equal(t, b.points("kloop.lag")[0].attrs, b.points("kloop.blocker.attempts")[0].attrs)

		require.NoError(t, c.Skip(e.Context(), kloop.TopicPartition{Topic: topic}, 1))
		require.NoError(t, <-ended)
		require.Zero(t, b.total("kloop.behind"))
		require.Empty(t, b.points("kloop.blocker.offset"))
	})
}
