package saramacompat_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/saramacompat"
	"github.com/kloop/kloop/tests/cluster"
)

func TestMain(m *testing.M) {
	// sarama's own consumer, which these tests run too, starts a meter that never ends.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/rcrowley/go-metrics.(*meterArbiter).tick"))
}

type (
	session = sarama.ConsumerGroupSession
	claim   = sarama.ConsumerGroupClaim
	message = sarama.ConsumerMessage
	offsets = map[int32]int64
)

// env is one implementation and one kind of strategy, on a cluster.
type env struct {
	*cluster.Cluster
	t           *testing.T
	impl        string // "sarama", or kloop's protocol
	cooperative bool
	groupID     string
	config      *sarama.Config
}

// compare runs one program, with one set of expectations, on sarama itself and on
// kloop under both protocols, each with an eager and a cooperative strategy.
func compare(t *testing.T, program func(*testing.T, *env)) {
	matrix(t, cluster.Run, program, "sarama", "classic", "consumer")
}

// ours is compare for what differs from sarama.
func ours(t *testing.T, program func(*testing.T, *env)) {
	matrix(t, cluster.Run, program, "classic", "consumer")
}

// oursInVirtualTime is ours for a program that sleeps or injects faults.
func oursInVirtualTime(t *testing.T, program func(*testing.T, *env)) {
	matrix(t, cluster.RunFake, program, "classic", "consumer")
}

type runner func(*testing.T, func(*testing.T, *cluster.Cluster), ...cluster.Option)

// inRealTime is for sarama, which waits on mutexes and so would stop virtual time.
func inRealTime(t *testing.T, test func(*testing.T, *cluster.Cluster), opts ...cluster.Option) {
	test(t, cluster.New(t, opts...))
}

func matrix(t *testing.T, run runner, program func(*testing.T, *env), impls ...string) {
	t.Parallel()
	for _, impl := range impls {
		for _, kind := range []string{"eager", "cooperative"} {
			t.Run(impl+"/"+kind, func(t *testing.T) {
				t.Parallel()
				run := run
				if impl == "sarama" {
					run = inRealTime
				}
				run(t, func(t *testing.T, c *cluster.Cluster) { program(t, newEnv(t, c, impl, kind == "cooperative")) })
			})
		}
	}
}

func newEnv(t *testing.T, c *cluster.Cluster, impl string, cooperative bool) *env {
	if impl == "consumer" {
		c.NeedVersion("4.0")
	}
	if cooperative {
		c.NeedVersion("2.8")
	}
	cfg := c.SaramaConfig()
	cfg.ClientID = "compat"
	cfg.Consumer.Return.Errors = true
	cfg.Consumer.Offsets.Initial = sarama.OffsetOldest
	cfg.Consumer.MaxWaitTime = 50 * time.Millisecond
	cfg.Consumer.Group.Heartbeat.Interval = 100 * time.Millisecond
	cfg.Consumer.Group.Rebalance.Retry.Backoff = 100 * time.Millisecond
	return &env{Cluster: c, t: t, impl: impl, cooperative: cooperative, groupID: c.Name("group"), config: cfg}
}

// group makes a member from the config as it is now, with a strategy of its own.
func (e *env) group(opts ...kloop.Option) sarama.ConsumerGroup {
	e.t.Helper()
	cfg := *e.config
	if e.cooperative {
		cfg.Consumer.Group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{sarama.NewBalanceStrategyCooperativeSticky()}
	}
	opts = append(opts, kloop.WithLogger(slog.New(slog.NewTextHandler(e.t.Output(), nil))))
	if e.impl == "classic" {
		opts = append(opts, kloop.WithProtocol(kloop.ProtocolClassic))
	}
	var g sarama.ConsumerGroup
	var err error
	if e.impl == "sarama" {
		g, err = sarama.NewConsumerGroup(e.Brokers(), e.groupID, &cfg)
	} else {
		g, err = saramacompat.NewConsumerGroupWith(e.Brokers(), e.groupID, &cfg, opts...)
	}
	require.NoError(e.t, err)
	e.t.Cleanup(func() { _ = g.Close() })
	return g
}

// filled returns a topic with n records in each partition.
func (e *env) filled(partitions int32, n int) string {
	topic := e.Topic(partitions)
	e.Fill(topic, n)
	return topic
}

// running is a loop of Consume calls, as sarama's documentation has it.
type running struct {
	sarama.ConsumerGroup
	cancel context.CancelFunc
	ended  chan error
}

func (e *env) start(h sarama.ConsumerGroupHandler, topic string, opts ...kloop.Option) *running {
	return e.startAll(h, []string{topic}, opts...)
}

func (e *env) startAll(h sarama.ConsumerGroupHandler, topics []string, opts ...kloop.Option) *running {
	ctx, cancel := context.WithCancel(e.Context())
	r := &running{ConsumerGroup: e.group(opts...), cancel: cancel, ended: make(chan error, 1)}
	e.t.Cleanup(cancel)
	go func() {
		var err error
		for err == nil && ctx.Err() == nil {
			err = r.Consume(ctx, topics, h)
		}
		r.ended <- err
	}()
	return r
}

// stop cancels the loop, waits for it and closes the group.
func (r *running) stop() error {
	r.cancel()
	err := <-r.ended
	if errors.Is(err, context.Canceled) {
		err = nil
	}
	return errors.Join(err, r.Close())
}

// handler notes what happens to it. By default it reads and marks every message.
type handler struct {
	setup, cleanup func(session) error
	// each runs in place of the mark. An error ends the claim, and errDone ends it with nil.
	each func(session, claim, *message) error

	mu       sync.Mutex
	events   []string
	sessions []session
	read     map[int32][]int64
	claims   map[int32]claim // running
}

var errDone = errors.New("done")

func (h *handler) locked(f func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.read == nil {
		h.read, h.claims = map[int32][]int64{}, map[int32]claim{}
	}
	f()
}

func (h *handler) Setup(s session) error {
	h.locked(func() { h.events, h.sessions = append(h.events, "setup"), append(h.sessions, s) })
	if h.setup == nil {
		return nil
	}
	return h.setup(s)
}

func (h *handler) Cleanup(s session) error {
	h.locked(func() { h.events = append(h.events, "cleanup") })
	if h.cleanup == nil {
		return nil
	}
	return h.cleanup(s)
}

func (h *handler) ConsumeClaim(s session, c claim) error {
	h.locked(func() {
		h.events, h.claims[c.Partition()] = append(h.events, fmt.Sprint("claim@", c.InitialOffset())), c
	})
	defer h.locked(func() {
		h.events = append(h.events, "end")
		delete(h.claims, c.Partition())
	})
	for msg := range c.Messages() {
		h.locked(func() { h.read[msg.Partition] = append(h.read[msg.Partition], msg.Offset) })
		if h.each == nil {
			s.MarkMessage(msg, "")
		} else if err := h.each(s, c, msg); errors.Is(err, errDone) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (h *handler) story() (story string) {
	h.locked(func() { story = strings.Join(h.events, " ") })
	return story
}

func (h *handler) count(event string) int { return strings.Count(h.story(), event) }

func (h *handler) session(i int) (s session) {
	h.locked(func() { s = h.sessions[i] })
	return s
}

func (h *handler) offsets(partition int32) (read []int64) {
	h.locked(func() { read = slices.Clone(h.read[partition]) })
	return read
}

func (h *handler) running() (partitions []int32) {
	h.locked(func() { partitions = slices.Sorted(maps.Keys(h.claims)) })
	return partitions
}

func (e *env) awaitRead(h *handler, partition int32, n int) {
	e.t.Helper()
	e.Await(fmt.Sprint(n, " messages from partition ", partition), func() bool { return len(h.offsets(partition)) >= n })
}

func (e *env) awaitClaims(h *handler, n int) {
	e.t.Helper()
	e.Await(fmt.Sprint(n, " running claims"), func() bool { return len(h.running()) == n })
}

func (e *env) awaitCommitted(topic string, want offsets) {
	e.t.Helper()
	e.Await(fmt.Sprint("the commit of ", want), func() bool { return maps.Equal(want, e.Committed(e.groupID, topic)) })
}

func (e *env) nextError(g sarama.ConsumerGroup) error {
	e.t.Helper()
	select {
	case err := <-g.Errors():
		return err
	case <-e.Context().Done():
		e.t.Fatal("nothing came from Errors")
		return nil
	}
}

// until marks the messages before offset, and ends the claim at that one.
func until(offset int64) func(session, claim, *message) error {
	return func(s session, _ claim, msg *message) error {
		if msg.Offset >= offset {
			return errDone
		}
		s.MarkMessage(msg, "")
		return nil
	}
}

func span(from, to int64) (all []int64) {
	for offset := from; offset < to; offset++ {
		all = append(all, offset)
	}
	return all
}
