package group_test

import (
	"context"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/kit"
)

func TestADelayedReleaseKeepsMarksAliveWhileOtherPartitionsFlow(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		type revocation struct {
			ctx       context.Context
			partition int32
			release   func()
		}
		cooperative := func() kloop.Option { return kloop.WithStrategies(sarama.NewBalanceStrategyCooperativeSticky()) }
		topic, c := e.Topic(2), e.Consumer(cooperative())
		e.Fill(topic, 1)
		revoked, records := make(chan revocation, 1), make(chan kloop.Record, 8)
		first := true
		sub := e.Subscribe(c, topic, kloop.WithManualMarks(), kloop.WithListener(kloop.Listener{
			OnAssigned: func(ctx context.Context, _ []kloop.TopicPartition) error {
				kloop.DelayRelease(ctx) // does nothing here
				return nil
			},
			OnRevoked: func(ctx context.Context, tps []kloop.TopicPartition) error {
				if first {
					first = false
					revoked <- revocation{ctx, tps[0].Partition, kloop.DelayRelease(ctx)}
				}
				return nil
			},
		}))
		held := e.Poll(sub, 2)
		go func() {
			for rec, err := range sub.Records(e.Context()) {
				assert.NoError(t, err)
				records <- rec
			}
		}()
		e.Subscribe(e.Consumer(cooperative()), topic)
		r := <-revoked

		e.Fill(topic, 1)
		require.Equal(t, 1-r.partition, (<-records).Partition)
		require.NoError(t, r.ctx.Err())
		require.NoError(t, c.Mark(held...))
		r.release()
		r.release()
		e.AwaitStatus(c, "the release", func(s kloop.Status) bool { return len(s.Partitions) == 1 })
		e.Await("its commit", func() bool { return e.Committed(e.GroupID, topic)[r.partition] == 1 })
		require.ErrorIs(t, c.Mark(held...), kloop.ErrNotAssigned)
		require.Error(t, r.ctx.Err())
	})
}

func TestADelayThatIsNeverReleasedEndsWithItsContext(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic, c := filled(e, 1, 3), e.Consumer()
		sub := e.Subscribe(c, topic, kloop.WithListener(kloop.Listener{
			OnRevoked: func(ctx context.Context, _ []kloop.TopicPartition) error {
				kloop.DelayRelease(ctx)
				return nil
			},
		}))
		require.NoError(t, c.Mark(e.Poll(sub, 3)...))
		ctx, cancel := context.WithTimeout(e.Context(), 2*time.Second)
		defer cancel()
		require.NoError(t, c.CloseContext(ctx))
		require.NoError(t, ctx.Err())
		require.Equal(t, map[int32]int64{0: 3}, e.Committed(e.GroupID, topic))
	})
}
