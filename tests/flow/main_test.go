// Package flow tests flow control through the public API, in virtual time: who is
// served when, how much is fetched, and how much memory and how many connections
// that takes.
//
// The budget and the backlogs are an eighth of their real sizes. With KLOOP_FULL=1
// the budget is the default.
package flow

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/cluster/slowlink"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const defaultBudget = 64 << 20

var (
	near = slowlink.Shape{RoundTrip: 2 * time.Millisecond, Rate: 10 * slowlink.Gbit}
	far  = slowlink.Shape{RoundTrip: 60 * time.Millisecond, Rate: slowlink.Gbit}
)

// scaled shrinks a size, unless the tests run in full.
func scaled(n int) int {
	if os.Getenv("KLOOP_FULL") != "" {
		return n
	}
	return n / 8
}

// backlog is a topic whose first partitions have the same records.
type backlog struct {
	*cluster.Cluster
	t          *testing.T
	topic      string
	partitions int32
	each       cluster.Backlog
	records    int
}

// newBacklog spreads so many bytes over the partitions that are behind, in batches of ten records.
func newBacklog(t *testing.T, c *cluster.Cluster, behind, idle int32, bytes, valueBytes int) *backlog {
	each := cluster.Backlog{Batches: max(bytes/int(behind)/valueBytes/10, 1), BatchRecords: 10, ValueBytes: valueBytes}
	b := &backlog{Cluster: c, t: t, topic: c.SpreadTopic(behind + idle), partitions: behind + idle, each: each, records: each.Records() * int(behind)}
	for partition := range behind {
		c.Append(b.topic, partition, each)
	}
	return b
}

// client reads a whole topic over slow links.
type client struct {
	*kloop.Consumer
	sub     *kloop.Subscription
	network *slowlink.Network
	close   func()
}

func (b *backlog) connect(link slowlink.Shape, opts ...kloop.Option) *client {
	network := slowlink.New(b.Dial, link)
	base := []kloop.Option{kloop.WithDialer(network.Dial), kloop.WithLogger(slog.New(slog.NewTextHandler(b.t.Output(), nil)))}
	if budget := scaled(defaultBudget); budget != defaultBudget {
		base = append(base, kloop.WithBufferBytes(budget))
	}
	consumer, err := kloop.NewConsumer(b.Brokers(), append(base, opts...)...)
	require.NoError(b.t, err)
	c := &client{Consumer: consumer, network: network, close: sync.OnceFunc(func() {
		require.NoError(b.t, consumer.Close())
		network.Close()
	})}
	b.t.Cleanup(c.close)
	from := map[kloop.TopicPartition]kloop.Position{}
	for partition := range b.partitions {
		from[kloop.TopicPartition{Topic: b.topic, Partition: partition}] = kloop.AtStart()
	}
	c.sub, err = consumer.Assign(b.Context(), from)
	require.NoError(b.t, err)
	return c
}

// A reader calls handle for each record until ctx ends.
type reader func(ctx context.Context, sub *kloop.Subscription, handle func(kloop.Record)) error

func records(ctx context.Context, sub *kloop.Subscription, handle func(kloop.Record)) error {
	for rec, err := range sub.Records(ctx) {
		if err != nil {
			return err
		}
		handle(rec)
	}
	return nil
}

func run(opts ...kloop.RunOption) reader {
	return func(ctx context.Context, sub *kloop.Subscription, handle func(kloop.Record)) error {
		return sub.Run(ctx, func(_ context.Context, rec kloop.Record) error {
			handle(rec)
			return nil
		}, opts...)
	}
}

// start reads on another goroutine, until stop is called.
func (b *backlog) start(c *client, read reader, handle func(kloop.Record)) (stop func()) {
	ctx, cancel := context.WithCancel(b.Context())
	ended := make(chan error, 1)
	go func() { ended <- read(ctx, c.sub, handle) }()
	stop = sync.OnceFunc(func() {
		cancel()
		if err := <-ended; !errors.Is(err, context.Canceled) {
			b.t.Errorf("the reader ended with: %v", err)
		}
	})
	b.t.Cleanup(stop)
	return stop
}

// readN handles n records, and returns the time from the first one's start to the last one's end.
func (b *backlog) readN(c *client, read reader, n int, handle func(kloop.Record)) time.Duration {
	var (
		mu    sync.Mutex
		first time.Time
	)
	done := make(chan time.Time, 1)
	stop := b.start(c, read, func(rec kloop.Record) {
		mu.Lock()
		if first.IsZero() {
			first = time.Now()
		}
		mu.Unlock()
		handle(rec)
		mu.Lock()
		defer mu.Unlock()
		n--
		if n == 0 {
			done <- time.Now()
		}
	})
	defer stop()
	return receive(b, done).Sub(first)
}

func receive[T any](b *backlog, from <-chan T) (value T) {
	b.t.Helper()
	select {
	case value = <-from:
	case <-b.Context().Done():
		b.t.Fatal("the records did not come")
	}
	return value
}
