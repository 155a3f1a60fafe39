package reading

import (
	"context"
	"net"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// requireCalm lets a minute of virtual time pass, in which the consumer may not
// send, dial or log much more than a healthy one does. A loop that spins without
// waiting stops that clock, and so fails the test by its timeout.
func (e *env) requireCalm() {
	e.T.Helper()
	requests, dials, logs := len(e.link.Requests()), e.link.Dials(), len(e.logs.all())
	time.Sleep(time.Minute)
	counts := map[string]int{}
	for _, r := range e.link.Requests()[requests:] {
		counts[r.Key().Name()+" to "+r.Broker]++
	}
	for what, n := range counts {
		require.LessOrEqual(e.T, n, 200, "%s in a minute", what)
	}
	require.LessOrEqual(e.T, e.link.Dials()-dials, 200, "dials in a minute")
	require.LessOrEqual(e.T, len(e.logs.all())-logs, 60, "log lines in a minute")
}

func TestWhatCannotActDoesNotSpin(t *testing.T) {
	failAll := func(key kmsg.Key, cause *kerr.Error) func(*env, *kloop.Consumer, string) func() {
		return func(e *env, c *kloop.Consumer, topic string) func() {
			fault := e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{key}, Err: cause, Count: -1})
			e.link.Cut()
			require.NoError(e.T, c.Seek(e.Context(), part(topic, 0), kloop.AtTime(time.Now())))
			return fault.Remove
		}
	}
	for name, obstruct := range map[string]func(*env, *kloop.Consumer, string) (heal func()){
		"nothing to read": func(*env, *kloop.Consumer, string) func() { return func() {} },
		"all paused": func(e *env, c *kloop.Consumer, topic string) func() {
			require.NoError(e.T, c.Pause(e.Context(), part(topic, 0)))
			return func() { require.NoError(e.T, c.Resume(e.Context(), part(topic, 0))) }
		},
		"no broker": func(e *env, _ *kloop.Consumer, _ string) func() {
			e.link.Refuse()
			return e.link.Heal
		},
		"no leader": func(e *env, _ *kloop.Consumer, _ string) func() {
			defer e.link.Cut()
			return e.hideLeader(0)
		},
		"no coordinator": func(e *env, _ *kloop.Consumer, _ string) func() {
			defer e.link.Cut()
			return e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.FindCoordinator}, Err: kerr.CoordinatorNotAvailable, Count: -1}).Remove
		},
		"failing lookups": failAll(kmsg.ListOffsets, kerr.NotLeaderForPartition),
		"failing fetches": failAll(kmsg.Fetch, kerr.UnknownServerError),
	} {
		t.Run(name, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 2)
				c := e.member()
				r := e.readPastErrors(e.Subscribe(c, topic))
				require.NoError(t, c.Commit(e.Context(), r.expect(topic, offsets{0: {0, 1}})...))

				heal := obstruct(e, c, topic)
				e.requireCalm()
				heal()
				e.Fill(topic, 1)
				r.expect(topic, offsets{0: {2}})
			})
		})
	}
}

func TestEmptyRepliesThatComeAtOnceAreNoHotLoop(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 2)
		heal := e.tap.rewriteFetched(func(_ *fetch, _ kloop.TopicPartition, p *fetchedPartition) { p.RecordBatches = nil })
		r := e.read(e.assignAll(e.loner(), topic))
		e.requireCalm()
		heal()
		r.expect(topic, offsets{0: {0, 1}})
	})
}

func TestAnOffsetThatIsRefusedThoughInRangeIsNeitherResetNorAHotLoop(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 10)
		e.hideLogBounds()
		fault := e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Fetch}, Err: kerr.OffsetOutOfRange, Count: -1})
		var w witness
		r := e.read(e.assign(e.loner(kloop.WithOffsetReset(kloop.ResetLatest)), topic, at(kloop.AtOffset(4)), w.listen()))
		e.requireCalm()
		fault.Remove()
		r.expect(topic, offsets{0: span(4, 10)})
		w.requireGaps(t)
	})
}

func TestASilentBrokerCostsOneTimeoutAndHoldsUpNoOther(t *testing.T) {
	for node := range int32(3) {
		t.Run("node "+string('0'+node), func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				const timeout = 10 * time.Second
				topic := e.Topic(2)
				silent := e.lead(topic, 0, node)
				e.lead(topic, 1, (node+1)%3)
				e.Fill(topic, 1)
				c := e.loner(kloop.WithTimeouts(timeout, timeout))
				r := e.read(e.assignAll(c, topic))
				r.expect(topic, offsets{0: {0}, 1: {0}})

				e.link.BlackHole(silent)
				start := time.Now()
				e.Fill(topic, 1)
				r.expect(topic, offsets{1: {1}})
				require.Less(t, time.Since(start), time.Second)

				const calls = 5
				results := make(chan error, calls)
				for range calls {
					go func() {
						_, err := c.Offsets(e.Context(), kloop.AtEnd(), part(topic, 0))
						results <- err
					}()
				}
				time.Sleep(time.Second)
				e.lead(topic, 0, (node+2)%3)
				r.expect(topic, offsets{0: {1}})
				for range calls {
					require.NoError(t, <-results)
				}
				require.Less(t, time.Since(start), 2*timeout+5*time.Second, "one timeout for the queue, and at most one for metadata")
			})
		})
	}
}

func TestWhenEveryKnownAddressIsGoneTheSeedsAreResolvedAgain(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(3, 1)
		var host atomic.Pointer[string] // the only name, besides the seed's, that resolves
		host.Store(new("old.test"))
		rewrite(e.tap, func(resp *kmsg.MetadataResponse) {
			for i := range resp.Brokers {
				resp.Brokers[i].Host = *host.Load()
			}
		})
		rewrite(e.tap, func(resp *kmsg.FindCoordinatorResponse) {
			resp.Host = *host.Load()
			for i := range resp.Coordinators {
				resp.Coordinators[i].Host = *host.Load()
			}
		})
		dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
			if addr == "seed.test:9092" {
				return e.tap.dial(ctx, network, e.Brokers()[0])
			}
			if port, ok := strings.CutPrefix(addr, *host.Load()); ok {
				return e.tap.dial(ctx, network, "localhost"+port)
			}
			return nil, &net.DNSError{Err: "no such host", Name: addr, IsNotFound: true}
		}
		var w witness
		c := e.connect([]string{"seed.test"}, kloop.WithGroup(e.GroupID), kloop.WithProtocol(e.Protocol), kloop.WithDialer(dial))
		r := e.read(e.Subscribe(c, topic, w.listen()))
		r.expect(topic, offsets{0: {0}, 1: {0}, 2: {0}})

		host.Store(new("new.test"))
		e.link.Cut()
		e.Fill(topic, 1)
		require.NoError(t, c.Commit(e.Context(), r.expect(topic, offsets{0: {1}, 1: {1}, 2: {1}})...))
		w.requireUndisturbed(t)
	})
}

func TestOneLiveSeedIsEnough(t *testing.T) {
	for name, tc := range map[string]struct {
		dead  func(context.Context) error
		limit time.Duration
	}{
		"the others refuse":     {func(context.Context) error { return syscall.ECONNREFUSED }, 2 * time.Second},
		"the others are silent": {func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }, 45 * time.Second},
	} {
		t.Run(name, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 1)
				dial := func(ctx context.Context, network, addr string) (net.Conn, error) {
					if strings.HasPrefix(addr, "dead") {
						return nil, tc.dead(ctx)
					}
					return e.Dial(ctx, network, addr)
				}
				c := e.connect([]string{"dead1.test", "dead2.test", e.Brokers()[0], "dead3.test"},
					kloop.WithGroup(e.GroupID), kloop.WithProtocol(e.Protocol), kloop.WithDialer(dial))
				start := time.Now()
				e.read(e.Subscribe(c, topic)).expect(topic, offsets{0: {0}})
				require.Less(t, time.Since(start), tc.limit)
			})
		})
	}
}

func TestSubscribeFailsWhenNoBrokerAnswersAndMayBeTriedAgain(t *testing.T) {
	for name, fail := range map[string]func(*cluster.Link, ...string){"refused": (*cluster.Link).Refuse, "silent": (*cluster.Link).BlackHole} {
		t.Run(name, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 1)
				fail(e.link)
				c := e.member()
				start := time.Now()
				_, err := c.Subscribe(e.Context(), []string{topic})
				var typed *kloop.BrokerError
				require.ErrorAs(t, err, &typed)
				require.Contains(t, e.Brokers(), typed.Addr)
				require.Less(t, time.Since(start), time.Minute)
				_, err = c.Partitions(e.Context(), topic)
				require.ErrorAs(t, err, &typed)

				e.link.Heal()
				e.read(e.Subscribe(c, topic)).expect(topic, offsets{0: {0}})
			})
		})
	}
}

func TestABrokerOlderThanSupportedIsNamedWithTheVersionNeeded(t *testing.T) {
	for _, release := range []string{"2.0", "1.0"} {
		t.Run(release, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				_, err := e.member().Subscribe(e.within(10*time.Second), []string{"orders"})
				require.ErrorIs(t, err, sarama.ErrUnsupportedVersion)
				require.ErrorContains(t, err, "Kafka 2.1")
				var typed *kloop.BrokerError
				require.ErrorAs(t, err, &typed)
			}, cluster.Version(release))
		})
	}
}

func TestAHealthyConsumerLogsNothing(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(3, 1)
		c := e.member()
		e.read(e.Subscribe(c, topic)).expect(topic, offsets{0: {0}, 1: {0}, 2: {0}})
		e.requireCalm()
		require.NoError(t, c.Close())
		require.Empty(t, e.logs.all())
		e.Await("the connections to close", func() bool { return e.link.Conns() == 0 })
	})
}
