package cluster

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"net"
	"os"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
)

// clientID marks the harness's own requests, which are not recorded.
const clientID = "cluster-harness"

// Cluster is one test's view of a cluster. It is cleaned up with the test.
type Cluster struct {
	t       testing.TB
	ctx     context.Context
	cfg     config
	brokers []string
	dial    func(ctx context.Context, network, addr string) (net.Conn, error)
	fake    *kfake.Cluster // nil on real Kafka
	admin   *kgo.Client
	seen    recorder
	suffix  string
	virtual bool
	serial  int // unique in the process
	names   atomic.Int32
}

var started atomic.Int32

// IsReal reports whether tests run on real Kafka.
func IsReal() bool { return os.Getenv("KAFKA_BROKERS") != "" }

// Run calls test with kfake in virtual time, or with real Kafka in real time.
func Run(t *testing.T, test func(t *testing.T, c *Cluster), opts ...Option) {
	t.Helper()
	if IsReal() {
		test(t, New(t, opts...))
		return
	}
	synctest.Test(t, func(t *testing.T) { test(t, start(t, true, opts)) })
}

// RunFake is [Run] for a test that needs kfake. It skips on real Kafka.
func RunFake(t *testing.T, test func(t *testing.T, c *Cluster), opts ...Option) {
	t.Helper()
	skipIfReal(t)
	Run(t, test, opts...)
}

// New returns kfake on loopback TCP, or real Kafka.
func New(t testing.TB, opts ...Option) *Cluster {
	t.Helper()
	return start(t, false, opts)
}

// Fake is [New] for a test that needs kfake. It skips on real Kafka.
func Fake(t testing.TB, opts ...Option) *Cluster {
	t.Helper()
	skipIfReal(t)
	return New(t, opts...)
}

// Real is [New] for a test that needs real Kafka. It skips without one.
func Real(t testing.TB, opts ...Option) *Cluster {
	t.Helper()
	if !IsReal() {
		t.Skip("needs real Kafka: run it under tests/with-kafka")
	}
	return New(t, opts...)
}

func skipIfReal(t testing.TB) {
	t.Helper()
	if IsReal() {
		t.Skip("needs the embedded cluster, and KAFKA_BROKERS is set")
	}
}

func start(t testing.TB, virtual bool, opts []Option) *Cluster {
	t.Helper()
	c := &Cluster{
		t:       t,
		virtual: virtual,
		serial:  int(started.Add(1)),
		cfg:     newConfig(virtual, opts),
		dial:    new(net.Dialer).DialContext,
		suffix:  strings.ToLower(rand.Text()[:6]),
	}
	var cancel context.CancelFunc
	c.ctx, cancel = context.WithTimeout(context.Background(), c.cfg.patience)
	t.Cleanup(cancel)
	if virtual {
		// kfake's timers keep a stuck bubble alive, so synctest sees no deadlock.
		stuck := fmt.Sprintf("cluster: %s is stuck after %v of virtual time", t.Name(), 2*c.cfg.patience)
		watchdog := time.AfterFunc(2*c.cfg.patience, func() {
			debug.SetTraceback("all")
			panic(stuck)
		})
		t.Cleanup(func() { watchdog.Stop() })
	}

	if IsReal() {
		require.False(t, c.cfg.secured(), "the TLS and SASL options need Fake or RunFake")
		c.brokers = strings.Split(os.Getenv("KAFKA_BROKERS"), ",")
	} else {
		c.startFake()
	}

	adminOpts := []kgo.Opt{
		kgo.SeedBrokers(c.brokers...), kgo.ClientID(clientID), kgo.Dialer(c.dialSecure),
		kgo.MetadataMinAge(10 * time.Millisecond), kgo.DisableClientMetrics(),
		kgo.RetryBackoffFn(func(int) time.Duration { return 100 * time.Millisecond }),
	}
	if c.cfg.sasl {
		adminOpts = append(adminOpts, kgo.SASL(plain.Auth{User: clientID, Pass: clientID}.AsMechanism()))
	}
	var err error
	c.admin, err = kgo.NewClient(adminOpts...)
	require.NoError(t, err)
	t.Cleanup(c.admin.Close)
	return c
}

// Brokers returns the seed addresses.
func (c *Cluster) Brokers() []string { return slices.Clone(c.brokers) }

// Dial connects to a broker, without TLS. Pass it to kloop.WithDialer.
func (c *Cluster) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	return c.dial(ctx, network, addr)
}

// dialSecure is Dial for the harness's own clients.
func (c *Cluster) dialSecure(ctx context.Context, network, addr string) (net.Conn, error) {
	conn, err := c.Dial(ctx, network, addr)
	if err != nil || c.cfg.clientTLS == nil {
		return conn, err
	}
	cfg := c.cfg.clientTLS.Clone()
	if cfg.ServerName == "" {
		cfg.ServerName, _, _ = net.SplitHostPort(addr)
	}
	return tls.Client(conn, cfg), nil
}

// Context ends when the test has used up its [Patience], so that a call which
// would hang fails instead. Unlike t.Context, it is live in the test's cleanups.
func (c *Cluster) Context() context.Context { return c.ctx }

// Admin returns a franz-go client for requests that have no helper. It is a
// superuser, and its requests are not recorded.
func (c *Cluster) Admin() *kgo.Client { return c.admin }

var notInName = regexp.MustCompile(`[^a-zA-Z0-9]+`)

// Name returns a topic, group or transactional id that nothing else uses.
func (c *Cluster) Name(prefix string) string {
	test := notInName.ReplaceAllString(strings.TrimPrefix(c.t.Name(), "Test"), "-")
	return fmt.Sprintf("%s-%.60s-%s-%d", prefix, test, c.suffix, c.names.Add(1))
}

// Await polls until done returns true. It fails the test, saying what it waited
// for, if [Cluster.Context] ends first.
func (c *Cluster) Await(what string, done func() bool) {
	c.t.Helper()
	c.retry("wait for "+what, func() error {
		if done() {
			return nil
		}
		return errNotYet
	})
}
