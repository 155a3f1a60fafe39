package kloopotel_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopotel"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

const partitionKey = "messaging.destination.partition.id"

func (b *backend) await(e *kit.Env, want int64, name string, pairs ...string) {
	b.t.Helper()
	e.Await(fmt.Sprint(name, pairs, " to be ", want), func() bool { return b.total(name, pairs...) == want })
}

func TestCountersAddUpToWhatWasReadAndCommitted(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, b := e.Topic(2), newBackend(t, e.GroupID, attribute.String("messaging.client.id", "first"))
		e.Produce(topic,
			cluster.Record{Partition: 0, Key: []byte("k"), Value: []byte("12345")},
			cluster.Record{Partition: 0, Value: []byte("123")},
			cluster.Record{Partition: 1, Key: []byte("key")})
		c := e.Consumer(kloop.WithHooks(b.Hooks()), kloop.WithAutoCommit(0))
		require.NoError(t, c.Commit(e.Context(), e.Poll(e.Subscribe(c, topic), 3)...))

		b.await(e, 3, "messaging.client.consumed.messages")
		require.Equal(t, []point{{value: 2, attrs: map[string]string{
			"messaging.system.name": "kafka", "messaging.operation.name": "poll", "messaging.client.id": "first",
			"messaging.consumer.group.name": e.GroupID, "messaging.destination.name": topic, partitionKey: "0",
		}}}, b.points("messaging.client.consumed.messages", partitionKey, "0"))
		b.await(e, 9, "kloop.consumed.size", partitionKey, "0")
		b.await(e, 3, "kloop.consumed.size", partitionKey, "1")
		b.await(e, 1, "messaging.client.operation.duration",
			"messaging.operation.name", "commit", "messaging.operation.type", "settle", "error.type", "")
	})
}

func TestGaugesFollowTheStatus(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, b := e.Topic(1), newBackend(t, e.GroupID)
		e.Fill(topic, 10)
		c := e.Consumer(kloop.WithMaxPollRecords(4))
		gauges, err := b.Observe(c)
		require.NoError(t, err)
		require.Zero(t, b.total("kloop.ready"))

		sub := e.Subscribe(c, topic, kloop.WithManualMarks())
		require.NoError(t, c.Mark(e.Poll(sub, 4)[2]))
		b.await(e, 7, "kloop.lag", "messaging.destination.name", topic, partitionKey, "0")
		b.await(e, 1, "kloop.ready")
		require.EqualValues(t, 1, b.total("kloop.partitions"))
		require.Positive(t, b.total("kloop.buffer.usage"))

		require.NoError(t, c.Close())
		require.Empty(t, b.points("kloop.lag"), "a partition that has gone leaves no stale lag")
		require.Zero(t, b.total("kloop.ready"))
		require.NoError(t, gauges.Unregister())
		require.Empty(t, b.points("kloop.ready"))
	})
}

func TestRebalancesAndRefusedMarksAreCounted(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, b := e.Topic(2), newBackend(t, e.GroupID)
		e.Fill(topic, 3)
		cooperative := func() kloop.Option { return kloop.WithStrategies(sarama.NewBalanceStrategyCooperativeSticky()) }
		c := e.Consumer(kloop.WithHooks(b.Hooks()), cooperative())
		sub := e.Subscribe(c, topic, kloop.WithManualMarks())
		recs := e.Poll(sub, 6)
		b.await(e, 2, "kloop.rebalance.partitions", "kloop.rebalance.change", "assigned")
		before := b.total("kloop.rebalance.duration")
		require.Positive(t, before)

		ran := make(chan error, 1)
		go func() { ran <- sub.Run(e.Context(), func(context.Context, kloop.Record) error { return nil }) }()
		e.Subscribe(e.Consumer(cooperative()), topic)
		b.await(e, 1, "kloop.rebalance.partitions", "kloop.rebalance.change", "revoked")
		require.Greater(t, b.total("kloop.rebalance.duration"), before)
		require.Zero(t, b.total("kloop.rebalance.partitions", "kloop.rebalance.change", "lost"))

		require.ErrorIs(t, c.Mark(recs...), kloop.ErrNotAssigned)
		b.await(e, 3, "kloop.marks.refused")
		require.NoError(t, c.Close())
		require.NoError(t, <-ran)
	})
}

func TestAGapIsCountedWithItsCauseAndLength(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, b := e.Topic(1), newBackend(t, e.GroupID)
		e.Fill(topic, 10)
		e.SetCommitted(e.GroupID, topic, map[int32]int64{0: 2})
		e.DeleteRecords(topic, 0, 7)
		e.Poll(e.Subscribe(e.Consumer(kloop.WithHooks(b.Hooks())), topic), 3)
		b.await(e, 5, "kloop.gap.skipped", "kloop.gap.cause", "retention")
		require.EqualValues(t, 1, b.total("kloop.gaps", "kloop.gap.cause", "retention", partitionKey, "0"))
	})
}

func TestAFailedCommitCarriesTheBrokersCode(t *testing.T) {
	b := newBackend(t, "")
	b.Hooks().OnCommit(1500*time.Millisecond, &kloop.PartitionError{Err: sarama.ErrOffsetMetadataTooLarge})
	require.Equal(t, []point{{value: 1, sum: 1.5, attrs: map[string]string{
		"messaging.system.name": "kafka", "messaging.operation.name": "commit", "messaging.operation.type": "settle",
		"error.type": "12",
	}}}, b.points("messaging.client.operation.duration"))
}

func TestAJumpBackSkipsNothing(t *testing.T) {
	b := newBackend(t, "")
	for name, cause := range map[string]error{
		"truncated": kloop.ErrTruncated, "past_end": kloop.ErrPastEnd, "topic_recreated": kloop.ErrTopicRecreated,
	} {
		b.Hooks().OnGap(kloop.Gap{From: 9, To: 4, Cause: cause})
		require.EqualValues(t, 1, b.total("kloop.gaps", "kloop.gap.cause", name))
	}
	require.Zero(t, b.total("kloop.gap.skipped"))
}

func TestNilArgumentsAreRefused(t *testing.T) {
	tel, err := kloopotel.New(kloopotel.Config{})
	require.NoError(t, err)
	_, err = tel.Observe(nil)
	require.ErrorContains(t, err, "the consumer is nil")
	require.Nil(t, tel.Handler(nil))
}
