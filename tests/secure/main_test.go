// Package secure_test covers TLS, SASL and ACLs, on the embedded cluster or on
// the broker that with-secure-kafka starts.
package secure_test

import (
	"crypto/tls"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"go.uber.org/goleak"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// The passwords. with-secure-kafka sets the first.
const (
	password      = "tall-heron-42"
	wrongPassword = "short-egret-17"
)

// promptly bounds the wait for a refusal. It is shorter than any timeout that
// would end a hung attempt, since consumer raises those.
const promptly = 20 * time.Second

// secrets is the directory that with-secure-kafka has filled, if any.
func secrets() string { return os.Getenv("KAFKA_SECRETS") }

func TestMain(m *testing.M) {
	if version := os.Getenv("KAFKA_VERSION"); cluster.IsReal() && version != "" && secrets() == "" {
		// The broker of tests/with-kafka has no security: start again beside one that has.
		const script = "./with-secure-kafka"
		err := syscall.Exec(script, append([]string{script, "--version", version}, os.Args...), os.Environ())
		fmt.Fprintln(os.Stderr, script+":", err)
		os.Exit(1)
	}
	_ = flag.Set("test.parallel", "8") // a new default: these tests mostly wait
	goleak.VerifyTestMain(m)
}

// listener is a kind of port. The values are with-secure-kafka's names.
type listener string

const (
	plaintext listener = "PLAINTEXT"
	tlsOnly   listener = "SSL"
	mutualTLS listener = "MUTUAL"
	saslOnly  listener = "SASL_PLAINTEXT"
	saslTLS   listener = "SASL_SSL"
)

// env is a listener, a topic with two partitions, and a group.
type env struct {
	*cluster.Cluster
	t            *testing.T
	pki          pki
	addrs        []string // of the listener
	topic, group string
	log          cluster.Output // all that the test's consumers logged, at any level
	next         map[int32]int64
}

func open(t *testing.T, kind listener) *env {
	t.Helper()
	t.Parallel()
	e := &env{t: t, pki: newPKI(t), next: map[int32]int64{}}
	switch {
	case !cluster.IsReal():
		e.Cluster = cluster.New(t, fakeListener(kind, e.pki)...)
		e.addrs = e.Brokers()
	case secrets() == "":
		t.Skip("needs the broker of with-secure-kafka")
	default:
		e.Cluster = cluster.New(t)
		e.pki.load(t, secrets())
		e.addrs = e.Brokers()
		if kind != plaintext {
			e.addrs = strings.Split(os.Getenv("KAFKA_BROKERS_"+string(kind)), ",")
		}
	}
	e.topic, e.group = e.Topic(2), e.Name("group")
	t.Cleanup(func() {
		e.assertNoSecret(e.log.String())
		if t.Failed() {
			t.Logf("the consumers logged:\n%.8000s", e.log.String())
		}
	})
	return e
}

func fakeListener(kind listener, p pki) []cluster.Option {
	opts := []cluster.Option{cluster.Nodes(2)}
	server := &tls.Config{Certificates: []tls.Certificate{p.broker}}
	if kind == mutualTLS {
		server.ClientAuth, server.ClientCAs = tls.RequireAndVerifyClientCert, p.roots
	}
	if kind != plaintext && kind != saslOnly {
		opts = append(opts, cluster.TLS(server, p.withCertificate()))
	}
	if kind == saslOnly || kind == saslTLS {
		opts = append(opts, cluster.SASL(), cluster.Kfake(
			kfake.Superuser("PLAIN", "reader", password),
			kfake.Superuser("SCRAM-SHA-256", "reader", password),
			kfake.Superuser("SCRAM-SHA-512", "reader", password),
			kfake.EnableACLs(), kfake.User("PLAIN", "guest", password)))
	}
	return opts
}

func needReal(t *testing.T) {
	t.Helper()
	if secrets() == "" {
		t.Skip("needs real Kafka: run it under with-secure-kafka")
	}
}

// eachProtocol runs test on a SASL listener under both group protocols.
func eachProtocol(t *testing.T, test func(*testing.T, *env, kloop.Option)) {
	t.Parallel()
	for _, protocol := range []kloop.Protocol{kloop.ProtocolConsumer, kloop.ProtocolClassic} {
		t.Run(protocol.String(), func(t *testing.T) {
			e := open(t, saslOnly)
			if protocol == kloop.ProtocolConsumer {
				e.NeedVersion("4.0")
			}
			test(t, e, kloop.WithProtocol(protocol))
		})
	}
}

func (e *env) consumer(opts ...kloop.Option) *kloop.Consumer {
	e.t.Helper()
	logger := slog.New(slog.NewTextHandler(&e.log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	c, err := kloop.NewConsumer(e.addrs, append([]kloop.Option{
		kloop.WithGroup(e.group), kloop.WithLogger(logger), kloop.WithTimeouts(2*promptly, 2*promptly),
		kloop.WithHeartbeatInterval(200 * time.Millisecond),
	}, opts...)...)
	require.NoError(e.t, err)
	e.t.Cleanup(func() { _ = c.Close() })
	return c
}

func (e *env) subscribe(c *kloop.Consumer, opts ...kloop.SubscribeOption) *kloop.Subscription {
	e.t.Helper()
	sub, err := c.Subscribe(e.Context(), []string{e.topic}, opts...)
	require.NoError(e.t, err)
	return sub
}

// catchUp reads to the end of the topic, and requires each record once and in
// order. It polls past errors that match one of tolerated.
func (e *env) catchUp(sub *kloop.Subscription, tolerated ...error) {
	e.t.Helper()
	for ends := e.EndOffsets(e.topic); e.next[0] < ends[0] || e.next[1] < ends[1]; {
		recs, err := sub.Poll(e.Context())
		if !isOneOf(err, tolerated) {
			require.NoError(e.t, err)
		}
		e.accept(recs)
	}
}

func (e *env) accept(recs []kloop.Record) {
	e.t.Helper()
	for _, rec := range recs {
		require.Equal(e.t, string(cluster.Value(rec.Partition, e.next[rec.Partition])), string(rec.Value))
		e.next[rec.Partition]++
	}
}

// assertNoSecret knows a token by its header.
func (e *env) assertNoSecret(text string) {
	e.t.Helper()
	for _, secret := range []string{password, wrongPassword, tokenHeader, "PRIVATE KEY"} {
		assert.NotContains(e.t, text, secret)
	}
}

// requireNamesBroker also requires that err holds no secret.
func (e *env) requireNamesBroker(err error) {
	e.t.Helper()
	e.t.Log(err)
	var broker *kloop.BrokerError
	require.ErrorAs(e.t, err, &broker)
	require.Contains(e.t, e.addrs, broker.Addr)
	require.ErrorContains(e.t, err, broker.Addr)
	e.assertNoSecret(fmt.Sprintf("%v %+v", err, err))
}
