package klooptest_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/klooptest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type ownStrategy struct{ sarama.BalanceStrategy }

func (ownStrategy) Name() string { return "own" }

// everywhere runs test for each kind of group, in virtual time and in real time.
func everywhere(t *testing.T, test func(*testing.T, *klooptest.Cluster, []kloop.Option)) {
	t.Parallel()
	group, classic := kloop.WithGroup("g"), kloop.WithProtocol(kloop.ProtocolClassic)
	for name, opts := range map[string][]kloop.Option{
		"consumer":    {group, kloop.WithProtocol(kloop.ProtocolConsumer)},
		"cooperative": {group, classic},
		"static":      {group, kloop.WithInstanceID("one")},
		"own":         {group, classic, kloop.WithStrategies(ownStrategy{sarama.NewBalanceStrategyRoundRobin()})},
	} {
		t.Run(name+"/virtual", func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { test(t, klooptest.NewCluster(t), opts) })
		})
		t.Run(name+"/real", func(t *testing.T) {
			t.Parallel()
			test(t, klooptest.NewCluster(t), opts)
		})
	}
}

func sendTo(ch chan<- []kloop.TopicPartition) func(context.Context, []kloop.TopicPartition) error {
	return func(_ context.Context, tps []kloop.TopicPartition) error {
		ch <- tps
		return nil
	}
}

func TestRebalanceRevokesAndGivesBack(t *testing.T) {
	everywhere(t, func(t *testing.T, c *klooptest.Cluster, opts []kloop.Option) {
		c.CreateTopic("orders", 4)
		seen, revoked := make(chan string, 20), make(chan []kloop.TopicPartition, 20)
		go service(c.Consumer(opts...), kloop.Listener{OnRevoked: sendTo(revoked)}, seen)
		for partition := range int32(4) {
			c.Produce("orders", partition, "before")
			require.Equal(t, "before", <-seen)
		}
		taken, giveBack := c.Rebalance("g")
		require.Len(t, taken, 2)
		require.NotEmpty(t, revoked)
		require.Subset(t, <-revoked, taken)
		require.EqualValues(t, 1, c.Committed("g", "orders", taken[0].Partition))
		c.Produce("orders", taken[0].Partition, "meanwhile")
		giveBack()
		c.AwaitCommitted("g", "orders", taken[0].Partition, 2)
		require.Equal(t, "meanwhile", <-seen)
	})
}

func TestEvictLosesWhatWasNotCommitted(t *testing.T) {
	everywhere(t, func(t *testing.T, c *klooptest.Cluster, opts []kloop.Option) {
		c.CreateTopic("orders", 1)
		c.Produce("orders", 0, "a")
		seen, lost := make(chan string, 20), make(chan []kloop.TopicPartition, 20)
		go service(c.Consumer(append([]kloop.Option{kloop.WithAutoCommit(time.Hour)}, opts...)...), kloop.Listener{OnLost: sendTo(lost)}, seen)
		require.Equal(t, "a", <-seen)
		c.Evict("g")
		require.Equal(t, []kloop.TopicPartition{{Topic: "orders"}}, <-lost)
		require.Equal(t, "a", <-seen)
		require.EqualValues(t, -1, c.Committed("g", "orders", 0))
	})
}

func TestExpiredRecordsAreReportedAsAGap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cluster := klooptest.NewCluster(t)
		cluster.CreateTopic("orders", 1)
		cluster.Produce("orders", 0, "a", "b", "c")
		cluster.Expire("orders", 0, 2)

		var gap kloop.Gap
		from := map[kloop.TopicPartition]kloop.Position{{Topic: "orders"}: kloop.AtOffset(0)}
		sub, err := cluster.Consumer().Assign(t.Context(), from, kloop.WithListener(kloop.Listener{
			OnGap: func(_ context.Context, g kloop.Gap) error { gap = g; return nil },
		}))
		require.NoError(t, err)
		recs, err := sub.Poll(t.Context())
		require.NoError(t, err)
		require.Equal(t, "c", string(recs[0].Value))
		require.ErrorIs(t, gap.Cause, kloop.ErrRetention)
	})
}

func TestRecordsArriveWholeOverLoopbackWithNoDialer(t *testing.T) {
	c := klooptest.NewCluster(t, klooptest.WithLoopback())
	c.CreateTopic("orders", 2)
	sent := kloop.Record{
		Topic: "orders", Partition: 1, Key: []byte("k"), Timestamp: time.UnixMilli(1e12),
		Headers: []kloop.Header{{Key: "h", Value: []byte("v")}},
	}
	c.ProduceRecords(sent)
	consumer, err := kloop.NewConsumer(c.Brokers(), kloop.WithGroup("g"))
	require.NoError(t, err)
	defer consumer.Close()
	sub, err := consumer.Subscribe(t.Context(), []string{"orders"})
	require.NoError(t, err)
	recs, err := sub.Poll(t.Context())
	require.NoError(t, err)
	got := recs[0]
	require.Equal(t, []any{sent.Partition, sent.Key, sent.Value, sent.Headers}, []any{got.Partition, got.Key, got.Value, got.Headers})
	require.True(t, sent.Timestamp.Equal(got.Timestamp))
}

func TestWhatCannotBeDoneFailsTheTestWithItsCause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inner := new(exampleT)
		defer inner.end()
		c := klooptest.NewCluster(inner, klooptest.WithPatience(5*time.Second))
		c.CreateTopic("orders", 1)
		c.Produce("orders", 0, "a")
		go service(c.Consumer(kloop.WithGroup("g")), kloop.Listener{}, make(chan string, 20))
		for want, call := range map[string]func(){
			"no partition orders/1":          func() { c.Produce("orders", 1, "a") },
			"it ends at 1":                   func() { c.Expire("orders", 0, 2) },
			"has committed 1 in orders/0":    func() { c.AwaitCommitted("g", "orders", 0, 2) },
			`group "other" to have a member`: func() { c.Evict("other") },
			"more partitions":                func() { c.Rebalance("g") },
			"create topic orders":            func() { c.CreateTopic("orders", 1) },
		} {
			func() {
				defer func() { require.Contains(t, recover(), want) }()
				call()
			}()
		}
	})
}
