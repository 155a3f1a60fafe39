package reading

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// withStaleBroker returns a dialer, and a tap that sees only the first seed.
func (e *env) withStaleBroker() (kloop.Option, *tap) {
	stale := newTap(e.T, e.link.Dial)
	return kloop.WithDialer(func(ctx context.Context, network, addr string) (net.Conn, error) {
		if addr == e.Brokers()[0] {
			return stale.dial(ctx, network, addr)
		}
		return e.tap.dial(ctx, network, addr)
	}), stale
}

func TestMetadataThatCuresNothingIsAskedOfAnotherBroker(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.Topic(1)
		dead := e.lead(topic, 0, 1)
		e.Fill(topic, 1)
		dialer, stale := e.withStaleBroker()
		var first []kmsg.MetadataResponseTopic
		rewrite(stale, func(resp *kmsg.MetadataResponse) {
			if len(first) == 0 {
				first = resp.Topics
			}
			resp.Topics = first
		})
		sub := e.assignAll(e.loner(dialer), topic)
		e.Poll(sub, 1)

		e.link.Refuse(dead)
		e.lead(topic, 0, 2)
		e.Fill(topic, 1)
		start := time.Now()
		e.Poll(sub, 1)
		require.Less(t, time.Since(start), 10*time.Second)
	})
}

func TestACoordinatorThatCuresNothingIsAskedOfAnotherBroker(t *testing.T) {
	for name, mislead := range map[string]func(*env, *kmsg.FindCoordinatorResponse){
		"it knows none": func(_ *env, resp *kmsg.FindCoordinatorResponse) {
			resp.ErrorCode = kerr.CoordinatorNotAvailable.Code
		},
		"it names a dead one": func(_ *env, resp *kmsg.FindCoordinatorResponse) { resp.Port = 1 },
		"it names a former one": func(_ *env, resp *kmsg.FindCoordinatorResponse) {
			resp.Port += []int32{1, 1, -2}[resp.NodeID]
		},
	} {
		t.Run(name, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 1)
				dialer, stale := e.withStaleBroker()
				rewrite(stale, func(resp *kmsg.FindCoordinatorResponse) { mislead(e, resp) })
				start := time.Now()
				e.Poll(e.Subscribe(e.member(dialer), topic), 1)
				require.Less(t, time.Since(start), 10*time.Second)
			})
		})
	}
}

func TestRebootstrapRequiredClosesEveryConnectionAndDialsTheSeeds(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		e.NeedVersion("4.0")
		topic := e.filled(3, 1)
		old := newTap(t, e.link.Dial)
		var moved, resolvedAgain atomic.Bool
		dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
			if addr == "seed.test:9092" {
				addr = e.Brokers()[0]
				resolvedAgain.Store(moved.Load())
			}
			if resolvedAgain.Load() {
				return e.Dial(ctx, network, addr)
			}
			return old.dial(ctx, network, addr)
		}
		var w witness
		c := e.connect([]string{"seed.test"}, kloop.WithGroup(e.GroupID), kloop.WithProtocol(e.Protocol),
			kloop.WithDialer(dial), kloop.WithMetadataMaxAge(5*time.Second))
		r := e.read(e.Subscribe(c, topic, w.listen()))
		r.expect(topic, offsets{0: {0}, 1: {0}, 2: {0}})

		moved.Store(true)
		rewrite(old, func(resp *kmsg.MetadataResponse) { resp.ErrorCode = kerr.RebootstrapRequired.Code })
		e.Await("the old connections to close", func() bool { return e.link.Conns() == 0 })
		e.Fill(topic, 1)
		require.NoError(t, c.Commit(e.Context(), r.expect(topic, offsets{0: {1}, 1: {1}, 2: {1}})...))
		w.requireUndisturbed(t)
	})
}

func TestAConsumerThatCannotBootstrapAgainIsNotReady(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		e.NeedVersion("4.0")
		topic := e.filled(1, 1)
		c := e.member(kloop.WithMetadataMaxAge(5 * time.Second))
		r := e.read(e.Subscribe(c, topic))
		r.expect(topic, offsets{0: {0}})

		heal := rewrite(e.tap, func(resp *kmsg.MetadataResponse) { resp.ErrorCode = kerr.RebootstrapRequired.Code })
		e.AwaitStatus(c, "not to be ready", func(s kloop.Status) bool { return !s.Ready })
		e.requireCalm()
		heal()
		e.Fill(topic, 1)
		r.expect(topic, offsets{0: {1}})
	})
}

// Kafka 2.1 to 2.3 do this during a reassignment (KAFKA-9212).
func TestALeaderEpochFromOldMetadataIsNotTrusted(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.Topic(1)
		e.lead(topic, 0, 1)
		e.lead(topic, 0, 2)
		e.Fill(topic, 1)
		rewrite(e.tap, func(resp *kmsg.MetadataResponse) {
			for _, topic := range resp.Topics {
				topic.Partitions[0].LeaderEpoch = 0
			}
		})
		e.Poll(e.assignAll(e.loner(), topic), 1)
	}, cluster.Version("2.3"))
}
