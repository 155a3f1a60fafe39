package reading

import (
	"context"
	"encoding/binary"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// filter stands between a consumer and its brokers. Each function may be nil.
type filter struct {
	next dialFunc
	// request sees each request before it is sent.
	request func(key kmsg.Key, version int16)
	// received is called after each read, of 4 KiB at most.
	received func(n int)
}

func (f filter) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	conn, err := f.next(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	return filteredConn{conn, f}, nil
}

type filteredConn struct {
	net.Conn
	filter
}

func (c filteredConn) Write(p []byte) (int, error) {
	if c.request != nil {
		c.request(kmsg.Key(binary.BigEndian.Uint16(p[4:])), int16(binary.BigEndian.Uint16(p[6:])))
	}
	return c.Conn.Write(p)
}

func (c filteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p[:min(len(p), 4<<10)])
	if c.received != nil {
		c.received(n)
	}
	return n, err
}

// slowLink returns a dialer whose connections share one link of that speed.
func slowLink(next dialFunc, bytesPerSecond int) dialFunc {
	var mu sync.Mutex
	var freeAt time.Time
	return filter{next: next, received: func(n int) {
		mu.Lock()
		wait := max(time.Until(freeAt), 0) + time.Duration(n)*time.Second/time.Duration(bytesPerSecond)
		freeAt = time.Now().Add(wait)
		mu.Unlock()
		time.Sleep(wait)
	}}.dial
}

func TestAReplyThatIsSlowButSteadyIsReadAndTheMemberStays(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.Topic(2)
		for partition := range int32(2) {
			e.Produce(topic, cluster.Record{Partition: partition, Value: make([]byte, 900_000)})
		}
		var w witness
		c := e.member(kloop.WithDialer(slowLink(e.Dial, 16_000))) // each record takes longer than a session
		require.NoError(t, c.Commit(e.Context(), e.Poll(e.Subscribe(c, topic, w.listen()), 2)...))
		w.requireUndisturbed(t)
		require.Empty(t, e.logs.all())
	}, cluster.Nodes(1))
}

func withLogin() []cluster.Option {
	return []cluster.Option{cluster.Nodes(1), cluster.SASL(), cluster.Kfake(kfake.Superuser("PLAIN", "reader", "secret"))}
}

func TestOnceALoginHasWorkedAHangUpIsNotAWrongPassword(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.Topic(1)
		var resets atomic.Int32
		flaky := filter{next: e.link.Dial, request: func(key kmsg.Key, _ int16) {
			if key == kmsg.SASLAuthenticate && resets.Add(-1) >= 0 {
				e.link.DropReply(key)
			}
		}}
		c := e.loner(kloop.WithDialer(flaky.dial), kloop.WithSASLPlain("reader", "secret"))
		sub := e.assignAll(c, topic)
		e.Fill(topic, 1)
		e.Poll(sub, 1)

		resets.Store(10)
		e.link.Cut()
		e.Fill(topic, 1)
		e.Poll(sub, 1)
		require.Negative(t, resets.Load())
	}, withLogin()...)
}

func TestALimitOnTheRateOfConnectionsIsNotAWrongPassword(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		limitFor := func(d time.Duration) {
			time.AfterFunc(d, rewrite(e.tap, func(resp *kmsg.SASLAuthenticateResponse) {
				resp.ErrorCode, resp.ErrorMessage = kerr.SaslAuthenticationFailed.Code, new("[7d0ab893]: Too many connects")
			}))
		}
		limitFor(3 * time.Second)
		sub := e.assignAll(e.loner(kloop.WithSASLPlain("reader", "secret")), topic)
		e.Poll(sub, 1)

		limitFor(time.Minute)
		e.link.Cut()
		e.Fill(topic, 1)
		e.Poll(sub, 1)
		e.awaitLog("Too many connects")
	}, withLogin()...)
}

func TestSilentSeedsDelayTheLiveOneByASecondEach(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		var seeds []string
		for i := range 7 {
			seeds = append(seeds, fmt.Sprintf("silent%d.test", i))
		}
		dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
			if strings.HasPrefix(addr, "silent") {
				<-ctx.Done()
				return nil, ctx.Err()
			}
			return e.Dial(ctx, network, addr)
		}
		c := e.connect(append(seeds, e.Brokers()[0]), kloop.WithGroup(e.GroupID), kloop.WithProtocol(e.Protocol), kloop.WithDialer(dial))
		start := time.Now()
		e.Poll(e.Subscribe(c, topic), 1)
		require.Less(t, time.Since(start), 9*time.Second)
	})
}

// halfOpen is a network that can forget its connections without a word, as a
// NAT does. What is written to them is lost, and new ones work.
type halfOpen struct {
	e     *env
	mu    sync.Mutex
	links []*cluster.Link
}

func (h *halfOpen) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	h.mu.Lock()
	link := h.links[len(h.links)-1]
	h.mu.Unlock()
	return link.Dial(ctx, network, addr)
}

// forget returns the link that carries the connections from now on.
func (h *halfOpen) forget() *cluster.Link {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, link := range h.links {
		link.BlackHole()
	}
	h.links = append(h.links, h.e.Link())
	return h.links[len(h.links)-1]
}

func TestAMemberWhoseConnectionsAreHalfOpenIsBackWithinAMinute(t *testing.T) {
	for name, holdJoin := range map[string]bool{"before the join": false, "during the join": true} {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				e.Protocol = kloop.ProtocolClassic
				topic := e.filled(2, 1)
				network := &halfOpen{e: e}
				link := network.forget()
				r := e.read(e.Subscribe(e.member(kloop.WithDialer(network.dial)), topic))
				r.expect(topic, offsets{0: {0}, 1: {0}})

				join := link.HoldRequest(kmsg.JoinGroup)
				if !holdJoin {
					network.forget()
				}
				e.read(e.Subscribe(e.Consumer(), topic))
				if holdJoin {
					join.Wait()
					network.forget()
				}
				start := time.Now()
				e.AwaitGroup(e.GroupID, func(g cluster.Group) bool { return g.State == "Stable" && len(g.Members) == 2 })
				// At worst, the leader waits for metadata that it asked for after 15 s to time out.
				require.Less(t, time.Since(start), time.Minute)
			})
		})
	}
}

func TestALostSyncGroupIsSentAgain(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		e.Protocol = kloop.ProtocolClassic
		topic := e.filled(1, 1)
		e.link.HoldRequest(kmsg.SyncGroup)
		start := time.Now()
		e.Poll(e.Subscribe(e.member(), topic), 1)
		require.Less(t, time.Since(start), 40*time.Second)
	})
}

func TestAJoinWhoseReplyIsLostIsSentAgain(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		e.Protocol = kloop.ProtocolClassic
		topic := e.filled(2, 1)
		c := e.member()
		e.read(e.Subscribe(c, topic)).expect(topic, offsets{0: {0}, 1: {0}})

		join := e.link.HoldReply(kmsg.JoinGroup)
		e.read(e.Subscribe(e.Consumer(), topic))
		join.Wait()
		start := time.Now()
		e.AwaitStatus(c, "a partition", func(s kloop.Status) bool { return len(s.Partitions) == 1 })
		require.Less(t, time.Since(start), 45*time.Second)
	})
}

func TestAMemberThatARebalanceLeavesIdleForASessionIsNotReady(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		e.Protocol = kloop.ProtocolClassic
		topic := e.filled(2, 1)
		c := e.member()
		e.read(e.Subscribe(c, topic)).expect(topic, offsets{0: {0}, 1: {0}})
		var once sync.Once
		slow := kloop.Listener{OnRevoked: func(context.Context, []kloop.TopicPartition) error {
			once.Do(func() { time.Sleep(2 * time.Minute) })
			return nil
		}}
		other := e.Consumer()
		e.read(e.Subscribe(other, topic, kloop.WithListener(slow)))
		e.AwaitStatus(other, "a partition", func(s kloop.Status) bool { return len(s.Partitions) == 1 })

		e.read(e.Subscribe(e.Consumer(), topic))
		start := time.Now()
		status := e.AwaitStatus(c, "not to be ready", func(s kloop.Status) bool { return !s.Ready })
		require.Contains(t, status.Reason, "rebalancing")
		require.InDelta(t, 50, time.Since(start).Seconds(), 5)

		e.AwaitStatus(c, "to be ready", func(s kloop.Status) bool { return s.Ready })
	})
}
