// Package share_test tests the share consumer from outside, on kfake and on real Kafka.
package share_test

import (
	"context"
	"flag"
	"log/slog"
	"maps"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"go.uber.org/goleak"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestMain(m *testing.M) {
	if cluster.IsReal() { // there the tests mostly wait
		_ = flag.Set("test.parallel", "8")
	}
	goleak.VerifyTestMain(m)
}

// env is a cluster with a new share group and a topic.
type env struct {
	*cluster.Cluster
	t            *testing.T
	group, topic string
}

// lockTime is the length of a lock under shortLocks on real Kafka, and always on kfake.
func lockTime() time.Duration {
	if cluster.IsReal() {
		return 3 * time.Second
	}
	return 30 * time.Second
}

// shortLocks is the group setting for lockTime.
func shortLocks() []string {
	return []string{"share.record.lock.duration.ms", strconv.FormatInt(lockTime().Milliseconds(), 10)}
}

// sweepOften makes kfake expire a lock on time, as Kafka does.
var sweepOften = cluster.Kfake(kfake.BrokerConfigs(map[string]string{"share.record.lock.sweep.interval.ms": "100"}))

// run runs a test on kfake in virtual time, or on real Kafka.
func run(t *testing.T, partitions int32, test func(*testing.T, *env), groupConfigs ...string) {
	t.Parallel()
	cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
		test(t, &env{c, t, c.ShareGroup(groupConfigs...), c.Topic(partitions)})
	}, sweepOften)
}

// runFake is run for a test that needs kfake.
func runFake(t *testing.T, partitions int32, test func(*testing.T, *env)) {
	t.Parallel()
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		e := &env{c, t, c.ShareGroup(), c.Topic(partitions)}
		for p := range partitions { // one leader each, as far as the nodes go
			require.NoError(t, c.Kfake().MoveTopicPartition(e.topic, p, p%3))
		}
		test(t, e)
	}, sweepOften)
}

// consumer returns a consumer of the group that is closed with the test.
func (e *env) consumer(opts ...kloop.Option) *kloop.ShareConsumer {
	e.t.Helper()
	base := []kloop.Option{
		kloop.WithGroup(e.group), kloop.WithDialer(e.Dial), kloop.WithLogger(slog.New(slog.NewTextHandler(e.t.Output(), nil))),
	}
	c, err := kloop.NewShareConsumer(e.Brokers(), append(base, opts...)...)
	require.NoError(e.t, err)
	e.t.Cleanup(func() { _ = c.Close() })
	return c
}

// member returns a consumer that is subscribed to the topic.
func (e *env) member(opts ...kloop.Option) *kloop.ShareConsumer {
	e.t.Helper()
	c := e.consumer(opts...)
	require.NoError(e.t, c.Subscribe(e.Context(), []string{e.topic}))
	return c
}

type handler = func(context.Context, kloop.Record) error

// start calls Run on another goroutine. Its result comes on the channel.
func (e *env) start(c *kloop.ShareConsumer, handle handler, opts ...kloop.RunOption) <-chan error {
	result, ended := make(chan error, 1), make(chan struct{})
	ctx, cancel := context.WithCancel(e.Context())
	go func() {
		defer close(ended)
		result <- c.Run(ctx, handle, opts...)
	}()
	e.t.Cleanup(func() {
		cancel()
		<-ended
	})
	return result
}

func receive[T any](e *env, ch <-chan T) (value T) {
	e.t.Helper()
	select {
	case value = <-ch:
	case <-e.Context().Done():
		e.t.Fatal("nothing came on the channel")
	}
	return value
}

// poll polls until it has at least n records.
func (e *env) poll(c *kloop.ShareConsumer, n int) (all []kloop.Record) {
	e.t.Helper()
	for len(all) < n {
		recs, err := c.Poll(e.Context())
		require.NoError(e.t, err, "after %d of %d records", len(all), n)
		all = append(all, recs...)
	}
	return all
}

// remaining takes what is available in partition 0 with a new member, and returns
// the delivery count for each offset. It knows the end by a record that it adds.
func (e *env) remaining() map[int64]int {
	e.t.Helper()
	end := e.Produce(e.topic, cluster.Record{Value: []byte("end")})[0]
	c, found := e.member(), map[int64]int{}
	for found[end] == 0 {
		recs := e.poll(c, 1)
		maps.Copy(found, deliveries(recs))
		require.NoError(e.t, c.Accept(recs...))
	}
	require.NoError(e.t, c.Close())
	delete(found, end)
	return found
}

func deliveries(recs []kloop.Record) map[int64]int {
	counts := map[int64]int{}
	for _, r := range recs {
		counts[r.Offset] = r.Deliveries()
	}
	return counts
}

func (e *env) status(c *kloop.ShareConsumer) kloop.ShareStatus {
	e.t.Helper()
	status, err := c.Status(e.Context())
	require.NoError(e.t, err)
	return status
}

// pause stands for work that takes a time.
func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// outcomes counts what the broker has confirmed, through the hook.
type outcomes struct {
	mu     sync.Mutex
	counts map[kloop.ShareOutcome]int
}

func (o *outcomes) option() kloop.Option {
	o.counts = map[kloop.ShareOutcome]int{}
	return kloop.WithHooks(kloop.Hooks{OnShareOutcome: func(_ kloop.TopicPartition, outcome kloop.ShareOutcome, records int) {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.counts[outcome] += records
	}})
}

func (o *outcomes) get(outcome kloop.ShareOutcome) int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.counts[outcome]
}

func (e *env) awaitOutcome(o *outcomes, outcome kloop.ShareOutcome, records int) {
	e.t.Helper()
	e.Await(strconv.Itoa(records)+" records to be "+string(outcome), func() bool { return o.get(outcome) >= records })
}
