// Package parallel_test covers work that is done out of order or in bulk, and
// consumers with several subscriptions.
package parallel_test

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

func TestMain(m *testing.M) {
	if spec := os.Getenv(victimEnv); spec != "" {
		os.Exit(runVictim(spec))
	}
	if cluster.IsReal() {
		// The tests mostly wait for the broker. The command line still overrides this.
		if err := flag.Set("test.parallel", "48"); err != nil {
			panic(err)
		}
	}
	goleak.VerifyTestMain(m)
}

var (
	errBoom     = errors.New("boom")
	manual      = kloop.WithManualMarks()
	byKey       = kloop.WithOrder(kloop.OrderByKey)
	unordered   = kloop.WithOrder(kloop.Unordered)
	cooperative = kloop.WithStrategies(sarama.NewBalanceStrategyCooperativeSticky())
)

type handler = func(context.Context, kloop.Record) error

// eachOrder runs test as kit.Run does, with one worker and with several under
// each order.
func eachOrder(t *testing.T, test func(t *testing.T, e *kit.Env, opts ...kloop.RunOption)) {
	t.Parallel()
	for name, opts := range map[string][]kloop.RunOption{
		"one worker":   nil,
		"by partition": {kloop.WithWorkers(4)},
		"by key":       {kloop.WithWorkers(4), byKey},
		"unordered":    {kloop.WithWorkers(4), unordered},
	} {
		t.Run(name, func(t *testing.T) {
			kit.Run(t, func(t *testing.T, e *kit.Env) { test(t, e, opts...) })
		})
	}
}

// ending is a call that ends a subscription's stream.
type ending func(context.Context, *kloop.Consumer, *kloop.Subscription) error

// eachEnding runs test as kit.Run does, with Stop, Unsubscribe and Close.
func eachEnding(t *testing.T, test func(*testing.T, *kit.Env, ending)) {
	t.Parallel()
	for name, end := range map[string]ending{
		"Stop":        func(ctx context.Context, _ *kloop.Consumer, s *kloop.Subscription) error { return s.Stop(ctx) },
		"Unsubscribe": func(ctx context.Context, _ *kloop.Consumer, s *kloop.Subscription) error { return s.Unsubscribe(ctx) },
		"Close":       func(_ context.Context, c *kloop.Consumer, _ *kloop.Subscription) error { return c.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			kit.Run(t, func(t *testing.T, e *kit.Env) { test(t, e, end) })
		})
	}
}

// span returns the offsets in [from, to).
func span(from, to int64) []int64 {
	offsets := []int64{}
	for offset := from; offset < to; offset++ {
		offsets = append(offsets, offset)
	}
	return offsets
}

// keyed returns one record of partition 0 for each letter of keys.
func keyed(keys string) []cluster.Record {
	recs := make([]cluster.Record, len(keys))
	for i := range recs {
		recs[i] = cluster.Record{Key: []byte{keys[i]}, Value: []byte("value")}
	}
	return recs
}

// spread returns n records for each partition, over so many keys in each.
func spread(partitions int32, n, keys int) []cluster.Record {
	var recs []cluster.Record
	for i := range n {
		for p := range partitions {
			recs = append(recs, cluster.Record{Partition: p, Key: fmt.Appendf(nil, "%d-%d", p, i%keys), Value: cluster.Value(p, int64(i))})
		}
	}
	return recs
}

// fillLarge writes batches of ten records of 1 KiB each to a partition.
func fillLarge(e *kit.Env, topic string, partition int32, batches int) {
	e.T.Helper()
	p := e.Producer()
	defer p.Close()
	for range batches {
		p.Produce(topic, slices.Repeat([]cluster.Record{{Partition: partition, Value: make([]byte, 1024)}}, 10)...)
	}
}

// filled returns a topic with n records in each partition.
func filled(e *kit.Env, partitions int32, n int) string {
	e.T.Helper()
	topic := e.Topic(partitions)
	e.Fill(topic, n)
	return topic
}

// commit commits what is done, and returns the group's offset in partition 0.
func commit(e *kit.Env, c *kloop.Consumer, topic string) int64 {
	e.T.Helper()
	require.NoError(e.T, c.Commit(e.Context()))
	return e.Committed(e.GroupID, topic)[0]
}

func requireAllCommitted(e *kit.Env, topic string) {
	e.T.Helper()
	require.Equal(e.T, e.EndOffsets(topic), e.Committed(e.GroupID, topic))
}

func status(e *kit.Env, c *kloop.Consumer) kloop.Status {
	e.T.Helper()
	s, err := c.Status(e.Context())
	require.NoError(e.T, err)
	return s
}

// awaitPartition waits until done accepts the status of an owned partition.
func awaitPartition(e *kit.Env, c *kloop.Consumer, tp kloop.TopicPartition, what string, done func(kloop.PartitionStatus) bool) (p kloop.PartitionStatus) {
	e.T.Helper()
	arrived := false
	defer func() {
		if !arrived {
			last, _ := json.Marshal(p)
			e.T.Logf("last status of %v: %s", tp, last)
		}
	}()
	e.AwaitStatus(c, what, func(s kloop.Status) bool {
		for _, owned := range s.Partitions {
			if owned.TopicPartition == tp {
				p = owned
				return done(p)
			}
		}
		return false
	})
	arrived = true
	return p
}

func awaitGate(e *kit.Env, c *kloop.Consumer, tp kloop.TopicPartition, gate kloop.Gate) kloop.PartitionStatus {
	e.T.Helper()
	return awaitPartition(e, c, tp, fmt.Sprintf("the gate %q", gate), func(p kloop.PartitionStatus) bool { return p.Gate == gate })
}

// awaitRevoking waits for a revocation to begin, and returns its partitions.
func awaitRevoking(e *kit.Env, c *kloop.Consumer) (going []int32) {
	e.T.Helper()
	e.AwaitStatus(c, "a revocation", func(s kloop.Status) bool {
		for _, p := range s.Partitions {
			if p.Gate == kloop.GateRevoking {
				going = append(going, p.Partition)
			}
		}
		return len(going) > 0
	})
	return going
}

// awaitOwned waits until c owns n partitions, none of them on its way out.
func awaitOwned(e *kit.Env, c *kloop.Consumer, n int) kloop.Status {
	e.T.Helper()
	return e.AwaitStatus(c, fmt.Sprintf("%d partitions", n), func(s kloop.Status) bool {
		return len(s.Partitions) == n && !slices.ContainsFunc(s.Partitions, func(p kloop.PartitionStatus) bool { return p.Gate == kloop.GateRevoking })
	})
}

func part(topic string, partition int32) kloop.TopicPartition {
	return kloop.TopicPartition{Topic: topic, Partition: partition}
}

type callback = func(context.Context, []kloop.TopicPartition) error

func onRevoked(f callback) kloop.SubscribeOption {
	return kloop.WithListener(kloop.Listener{OnRevoked: f})
}

// goroutine returns the number of the calling goroutine.
func goroutine() string {
	buf := make([]byte, 64)
	return strings.Fields(string(buf[:runtime.Stack(buf, false)]))[1]
}
