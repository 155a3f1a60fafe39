// Package klooptest gives an application's tests an embedded Kafka cluster, and
// ways to put a consumer through a rebalance, a loss and retention.
//
// The cluster is franz-go's kfake. It speaks both group protocols. By default
// it lives on an in-memory network, so it also works inside testing/synctest,
// where timeouts take no real time; make it inside the bubble.
//
// Methods return no errors. They fail the test, so call them on its goroutine.
package klooptest

import (
	"context"
	"net"
	"strconv"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kloop/kloop"
)

// pace is the interval of heartbeats and of timed commits.
const pace = 100 * time.Millisecond

// TB is the part of testing.TB that a Cluster uses. Fatalf must not return.
type TB interface {
	Helper()
	Cleanup(func())
	Fatalf(format string, args ...any)
}

// Option configures a Cluster.
type Option struct{ apply func(*Cluster) }

// WithLoopback serves the cluster on a loopback TCP port, for code that cannot
// be given [Cluster.Dial]. It does not work inside testing/synctest.
func WithLoopback() Option {
	return Option{func(c *Cluster) { c.loopback = true }}
}

// WithPatience sets how long a method waits before it fails the test. The
// default is 30 s.
func WithPatience(d time.Duration) Option {
	return Option{func(c *Cluster) { c.patience = d }}
}

// Cluster is an embedded Kafka cluster of one broker.
type Cluster struct {
	t        TB
	loopback bool
	patience time.Duration
	dial     func(ctx context.Context, network, addr string) (net.Conn, error)
	fake     *kfake.Cluster
	client   *kgo.Client
}

// NewCluster starts a cluster that is closed with the test.
func NewCluster(t TB, opts ...Option) *Cluster {
	t.Helper()
	c := &Cluster{t: t, patience: 30 * time.Second, dial: new(net.Dialer).DialContext}
	for _, opt := range opts {
		if opt.apply != nil {
			opt.apply(c)
		}
	}
	if c.patience <= 0 {
		t.Fatalf("klooptest: WithPatience is %v; pass more than 0", c.patience)
	}
	fakeOpts := []kfake.Opt{
		kfake.NumBrokers(1),
		kfake.GroupMinSessionTimeout(time.Millisecond),
		kfake.BrokerConfigs(map[string]string{"group.consumer.heartbeat.interval.ms": strconv.FormatInt(pace.Milliseconds(), 10)}),
	}
	if !c.loopback {
		network := new(kfake.VirtualNetwork)
		c.dial = network.DialContext
		// Not 9092: a client that lacks Dial must not reach a developer's own broker.
		fakeOpts = append(fakeOpts, kfake.ListenFn(network.Listen), kfake.Ports(1))
	}
	var err error
	c.fake, err = kfake.NewCluster(fakeOpts...)
	c.must(err, "start the cluster")
	t.Cleanup(c.fake.Close)

	c.client, err = kgo.NewClient(kgo.SeedBrokers(c.Brokers()...), kgo.Dialer(c.dial), kgo.ClientID("klooptest"),
		kgo.DisableClientMetrics(), kgo.MetadataMinAge(10*time.Millisecond), kgo.ProducerLinger(0),
		kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerBatchCompression(kgo.NoCompression()))
	c.must(err, "start a client")
	t.Cleanup(c.client.Close)
	return c
}

// Brokers returns the cluster's address. Without [WithLoopback], only
// [Cluster.Dial] reaches it.
func (c *Cluster) Brokers() []string { return c.fake.ListenAddrs() }

// Dial connects to the cluster, from any goroutine. It fits [kloop.WithDialer].
func (c *Cluster) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	return c.dial(ctx, network, addr)
}

// Consumer returns a consumer of the cluster that is closed with the test. It
// sends heartbeats and commits every 100 ms, unless opts say otherwise.
func (c *Cluster) Consumer(opts ...kloop.Option) *kloop.Consumer {
	c.t.Helper()
	base := []kloop.Option{kloop.WithDialer(c.dial), kloop.WithHeartbeatInterval(pace), kloop.WithAutoCommit(pace)}
	consumer, err := kloop.NewConsumer(c.Brokers(), append(base, opts...)...)
	c.must(err, "make a consumer")
	c.t.Cleanup(func() { _ = consumer.Close() }) // a test that cares closes it itself
	return consumer
}

func (c *Cluster) must(err error, what string) {
	c.t.Helper()
	if err != nil {
		c.t.Fatalf("klooptest: %s: %v", what, err)
	}
}

func (c *Cluster) context() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), c.patience)
}

// await polls until done returns true, and reports whether it did in time.
func (c *Cluster) await(done func() bool) bool {
	for deadline := time.Now().Add(c.patience); !done(); time.Sleep(pace / 10) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}
