package klooptest_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/klooptest"
)

func TestRecordsReadsATopicBackInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := klooptest.NewCluster(t)
		c.CreateTopic("orders", 3)
		require.Empty(t, c.Records("orders"))
		c.Produce("orders", 2, "gone", "c")
		c.Expire("orders", 2, 1)
		c.Produce("orders", 0, "a")
		c.ProduceRecords(kloop.Record{Topic: "orders", Key: []byte("k"), Value: []byte("b"), Headers: []kloop.Header{{Key: "h", Value: []byte("v")}}})

		recs := c.Records("orders")
		require.Len(t, recs, 3)
		require.Equal(t, "abc", string(recs[0].Value)+string(recs[1].Value)+string(recs[2].Value))
		require.Equal(t, []byte("k"), recs[1].Key)
		require.Equal(t, []kloop.Header{{Key: "h", Value: []byte("v")}}, recs[1].Headers)
		require.EqualValues(t, 1, recs[2].Offset)
	})
}

func TestCrashCommitsNothingAndRevokesNothing(t *testing.T) {
	everywhere(t, func(t *testing.T, c *klooptest.Cluster, opts []kloop.Option) {
		c.CreateTopic("orders", 1)
		c.Produce("orders", 0, "a", "b")
		seen, revoked, lost := make(chan string, 20), make(chan []kloop.TopicPartition, 1), make(chan []kloop.TopicPartition, 1)
		consumer := c.Consumer(append(opts[:len(opts):len(opts)], kloop.WithAutoCommit(time.Hour))...)
		go service(consumer, kloop.Listener{OnRevoked: sendTo(revoked), OnLost: sendTo(lost)}, seen)
		require.Equal(t, "ab", <-seen+<-seen)

		c.Crash(consumer)
		require.Len(t, <-lost, 1)
		require.Empty(t, revoked)
		require.EqualValues(t, -1, c.Committed("g", "orders", 0))

		c.Evict("g") // fails unless the member is still there
		go service(c.Consumer(opts...), kloop.Listener{}, seen)
		require.Equal(t, "ab", <-seen+<-seen)
	})
}

func TestAfterACrashTheGroupWaitsForTheSessionAndNotForTheHandler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := klooptest.NewCluster(t)
		c.CreateTopic("orders", 1)
		c.Produce("orders", 0, "a")
		consumer := c.Consumer(kloop.WithGroup("g"))
		sub, err := consumer.Subscribe(t.Context(), []string{"orders"}, kloop.WithListener(kloop.Listener{
			OnLost: func(context.Context, []kloop.TopicPartition) error { return nil },
		}))
		require.NoError(t, err)
		handling, release, ended := make(chan context.Context), make(chan struct{}), make(chan error)
		go func() {
			ended <- sub.Run(t.Context(), func(ctx context.Context, _ kloop.Record) error {
				handling <- ctx
				<-release
				return nil
			})
		}()
		ctx := <-handling

		start := time.Now()
		c.Crash(consumer)
		require.Less(t, time.Since(start), time.Second)
		<-ctx.Done()
		close(release)
		require.NoError(t, <-ended)

		seen := make(chan string, 1)
		go service(c.Consumer(kloop.WithGroup("g")), kloop.Listener{}, seen)
		require.Equal(t, "a", <-seen)
		require.Greater(t, time.Since(start), 40*time.Second)
	})
}
