// Package kit holds what the black-box suites share beyond the cluster: running
// a test under both group protocols, and making consumers that clean up.
package kit

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// Env is a cluster, a fresh group and the protocol under test.
type Env struct {
	*cluster.Cluster
	T        *testing.T
	GroupID  string
	Protocol kloop.Protocol
}

// NewEnv names a new group on a cluster, or skips the test if that lacks the protocol.
// On real Kafka it waits for the group's coordinator, which refuses requests at first
// on a node that has just started.
func NewEnv(t *testing.T, c *cluster.Cluster, protocol kloop.Protocol) *Env {
	t.Helper()
	if protocol == kloop.ProtocolConsumer {
		c.NeedVersion("4.0")
	}
	e := &Env{Cluster: c, T: t, GroupID: c.Name("group"), Protocol: protocol}
	if cluster.IsReal() {
		c.Group(e.GroupID)
	}
	return e
}

// Run runs test under each protocol, as cluster.Run does.
func Run(t *testing.T, test func(*testing.T, *Env), opts ...cluster.Option) {
	t.Helper()
	eachProtocol(t, cluster.Run, test, opts)
}

// RunFake runs test under each protocol, as cluster.RunFake does.
func RunFake(t *testing.T, test func(*testing.T, *Env), opts ...cluster.Option) {
	t.Helper()
	eachProtocol(t, cluster.RunFake, test, opts)
}

type runner func(*testing.T, func(*testing.T, *cluster.Cluster), ...cluster.Option)

func eachProtocol(t *testing.T, run runner, test func(*testing.T, *Env), opts []cluster.Option) {
	t.Helper()
	t.Parallel()
	for _, protocol := range []kloop.Protocol{kloop.ProtocolConsumer, kloop.ProtocolClassic} {
		t.Run(protocol.String(), func(t *testing.T) {
			t.Parallel()
			run(t, func(t *testing.T, c *cluster.Cluster) {
				test(t, NewEnv(t, c, protocol))
			}, opts...)
		})
	}
}

// Classic reports whether the classic protocol is under test.
func (e *Env) Classic() bool { return e.Protocol == kloop.ProtocolClassic }

// Only skips the test under the other protocol.
func (e *Env) Only(protocol kloop.Protocol) {
	if e.Protocol != protocol {
		e.T.Skipf("only under the %v protocol", protocol)
	}
}

// Consumer returns a member of the test's group that logs to the test and is
// closed with it. opts win over the defaults, which on real Kafka are quicker
// than the library's.
func (e *Env) Consumer(opts ...kloop.Option) *kloop.Consumer {
	e.T.Helper()
	base := []kloop.Option{
		kloop.WithGroup(e.GroupID), kloop.WithProtocol(e.Protocol), kloop.WithDialer(e.Dial),
		kloop.WithLogger(slog.New(slog.NewTextHandler(e.T.Output(), nil))),
	}
	if cluster.IsReal() {
		base = append(base, kloop.WithHeartbeatInterval(200*time.Millisecond), kloop.WithMetadataMaxAge(time.Second))
	}
	c, err := kloop.NewConsumer(e.Brokers(), append(base, opts...)...)
	require.NoError(e.T, err)
	e.T.Cleanup(func() { _ = c.Close() })
	return c
}

// Subscribe subscribes c to one topic.
func (e *Env) Subscribe(c *kloop.Consumer, topic string, opts ...kloop.SubscribeOption) *kloop.Subscription {
	e.T.Helper()
	sub, err := c.Subscribe(e.Context(), []string{topic}, opts...)
	require.NoError(e.T, err)
	return sub
}

// Poll polls until it has at least n records. The last batch is still held.
func (e *Env) Poll(sub *kloop.Subscription, n int) []kloop.Record {
	e.T.Helper()
	var all []kloop.Record
	for len(all) < n {
		recs, err := sub.Poll(e.Context())
		require.NoError(e.T, err, "after %d of %d records", len(all), n)
		all = append(all, recs...)
	}
	return all
}

// AwaitStatus waits until done accepts the consumer's status, and returns it.
func (e *Env) AwaitStatus(c *kloop.Consumer, what string, done func(kloop.Status) bool) kloop.Status {
	e.T.Helper()
	var status kloop.Status
	e.Await(what, func() bool {
		var err error
		status, err = c.Status(e.Context())
		require.NoError(e.T, err, "waiting for %s; last status: %+v", what, status)
		return done(status)
	})
	return status
}
