package group_test

import (
	"context"
	"io"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// promptly is more than any step takes that waits for no timeout, even on a busy
// machine, and less than the default close and session timeouts.
const promptly = 15 * time.Second

// offsets are committed offsets by partition.
type offsets = map[int32]int64

// setup describes a member.
type setup struct {
	opts   []kloop.Option
	on     kloop.Listener
	manual bool
	link   *cluster.Link // a new one if nil
	deaf   bool          // no listener at all, so the journal stays empty
}

func with(opts ...kloop.Option) []kloop.Option { return opts }

// cooperative makes the classic protocol move only what must move, as KIP-848 does.
func cooperative() kloop.Option {
	return kloop.WithStrategies(sarama.NewBalanceStrategyCooperativeSticky())
}

// noTimedCommit leaves the commits at revocation and Close as the only automatic ones.
func noTimedCommit() kloop.Option { return kloop.WithAutoCommit(time.Hour) }

// session sets the session timeout under either protocol, before members join.
func session(e *kit.Env, d time.Duration) kloop.Option {
	if !e.Classic() {
		e.SetSessionTimeout(e.GroupID, d)
	}
	return kloop.WithSessionTimeout(d)
}

// filled returns a new topic with n records in each partition.
func filled(e *kit.Env, partitions int32, n int) string {
	topic := e.Topic(partitions)
	e.Fill(topic, n)
	return topic
}

// member is a consumer with one subscription, watched from all sides.
type member struct {
	*kloop.Consumer
	*journal
	e       *kit.Env
	topic   string
	sub     *kloop.Subscription
	link    *cluster.Link
	logs    *logLines          // info level and above
	records list[kloop.Record] // from read
	errs    list[error]        // from read
}

type logLines struct{ list[string] }

func (l *logLines) Write(p []byte) (int, error) {
	l.add(string(p))
	return len(p), nil
}

// join subscribes a new consumer. The test fails if its callbacks break a rule.
func join(e *kit.Env, topic string, s setup) *member {
	e.T.Helper()
	m := newMember(e, s)
	return m.also(topic, s)
}

// newMember is join without the subscription.
func newMember(e *kit.Env, s setup) *member {
	e.T.Helper()
	m := &member{e: e, link: s.link, logs: &logLines{}}
	if m.link == nil {
		m.link = e.Link()
	}
	logger := slog.New(slog.NewTextHandler(io.MultiWriter(m.logs, e.T.Output()), nil))
	m.Consumer = e.Consumer(append(with(kloop.WithDialer(m.link.Dial), kloop.WithLogger(logger)), s.opts...)...)
	return m
}

// also returns another subscription of the same consumer.
func (m *member) also(topic string, s setup) *member {
	e := m.e
	e.T.Helper()
	next := &member{Consumer: m.Consumer, journal: newJournal(), e: e, topic: topic, link: m.link, logs: m.logs}
	var opts []kloop.SubscribeOption
	if !s.deaf {
		opts = append(opts, kloop.WithListener(next.listener(s.on)))
	}
	if s.manual {
		opts = append(opts, kloop.WithManualMarks())
	}
	next.sub = e.Subscribe(m.Consumer, topic, opts...)
	e.T.Cleanup(func() {
		_ = m.Close()
		assert.Empty(e.T, next.breaches.all(), "the callbacks broke a rule")
	})
	return next
}

// read runs a loop on a new goroutine. It goes on past errors, and its result is
// the first. body may be nil.
func (m *member) read(body func(kloop.Record)) *task {
	return start(m.e, func() error { return m.loop(m.e.Context(), body) })
}

func (m *member) loop(ctx context.Context, body func(kloop.Record)) (first error) {
	for rec, err := range m.sub.Records(ctx) {
		if err != nil {
			m.errs.add(err)
			if first == nil {
				first = err
			}
			continue
		}
		release := m.hold(rec)
		m.records.add(rec)
		if body != nil {
			body(rec)
		}
		release()
	}
	return first
}

// readUpTo reads until the body has the record at offset, and holds it there.
func (m *member) readUpTo(offset int64) (*task, *barrier) {
	m.e.T.Helper()
	b := newBarrier(m.e)
	reader := m.read(func(rec kloop.Record) {
		if rec.Offset == offset {
			b.hold()
		}
	})
	b.await()
	return reader, b
}

// breakAt reads on the test's goroutine, and breaks at the record at offset.
func (m *member) breakAt(offset int64) kloop.Record {
	m.e.T.Helper()
	for rec, err := range m.sub.Records(m.e.Context()) {
		require.NoError(m.e.T, err)
		if rec.Offset == offset {
			return rec
		}
	}
	require.FailNow(m.e.T, "the loop ended early")
	return kloop.Record{}
}

func (m *member) awaitRecords(n int) []kloop.Record {
	m.e.T.Helper()
	m.e.Await("records", func() bool { return m.records.len() >= n })
	return m.records.all()
}

// awaitDone waits until n records are done, in all the consumer's partitions.
func (m *member) awaitDone(n int64) {
	m.e.T.Helper()
	m.e.AwaitStatus(m.Consumer, "records to be done", func(s kloop.Status) bool {
		var done int64
		for _, p := range s.Partitions {
			done += max(p.Done, 0)
		}
		return done == n
	})
}

func (m *member) awaitOwned(n int) []kloop.TopicPartition {
	m.e.T.Helper()
	var owned []kloop.TopicPartition
	m.e.Await("partitions to be announced", func() bool {
		owned = m.owns()
		return len(owned) == n
	})
	return owned
}

func (m *member) awaitCall(k kind, n int) call {
	m.e.T.Helper()
	m.e.Await("the callback for "+string(k), func() bool { return len(m.of(k)) >= n })
	return m.of(k)[n-1]
}

// awaitAssignment is awaitOwned for a member that has no reader.
func (m *member) awaitAssignment(n int) {
	m.e.T.Helper()
	m.e.AwaitStatus(m.Consumer, "the assignment", func(s kloop.Status) bool { return len(s.Partitions) == n })
}

func (m *member) awaitRevoking() {
	m.e.T.Helper()
	m.e.AwaitStatus(m.Consumer, "a revocation", func(s kloop.Status) bool {
		return slices.ContainsFunc(s.Partitions, func(p kloop.PartitionStatus) bool { return p.Gate == kloop.GateRevoking })
	})
}

func (m *member) status() kloop.Status {
	m.e.T.Helper()
	s, err := m.Status(m.e.Context())
	require.NoError(m.e.T, err)
	return s
}

func (m *member) tp(partition int32) kloop.TopicPartition {
	return kloop.TopicPartition{Topic: m.topic, Partition: partition}
}

// stored returns the offsets that the broker has for the member's topic.
func (m *member) stored() offsets {
	m.e.T.Helper()
	return m.e.Committed(m.e.GroupID, m.topic)
}

func (m *member) awaitStored(want offsets) {
	m.e.T.Helper()
	m.e.Await("the commit", func() bool { return assert.ObjectsAreEqual(want, m.stored()) })
}

// requireLeft checks that the group's only member has committed and left, once.
func (m *member) requireLeft(want offsets) {
	m.e.T.Helper()
	require.Equal(m.e.T, want, m.stored(), "committed offsets")
	require.Empty(m.e.T, m.e.Group(m.e.GroupID).Members)
	require.Equal(m.e.T, 1, m.sent(isLeave), "leave requests")
	require.Empty(m.e.T, m.owns(), "partitions that were neither revoked nor lost")
}

func offsetsOf(recs []kloop.Record) []int64 {
	out := make([]int64, len(recs))
	for i, rec := range recs {
		out[i] = rec.Offset
	}
	return out
}

// span returns from, from+1, ..., to-1.
func span(from, to int64) []int64 {
	var out []int64
	for n := from; n < to; n++ {
		out = append(out, n)
	}
	return out
}

// ending is one of the two calls that give partitions up.
type ending struct {
	call    func(context.Context, *member) error
	pollErr error
}

var endings = map[string]ending{
	"Close":       {func(ctx context.Context, m *member) error { return m.CloseContext(ctx) }, kloop.ErrClosed},
	"Unsubscribe": {func(ctx context.Context, m *member) error { return m.sub.Unsubscribe(ctx) }, kloop.ErrStopped},
}

func (end ending) start(m *member) *task {
	return start(m.e, func() error { return end.call(m.e.Context(), m) })
}

type runner func(*testing.T, func(*testing.T, *kit.Env), ...cluster.Option)

// each runs test for every case under both protocols.
func each[C any](t *testing.T, run runner, cases map[string]C, test func(*testing.T, *kit.Env, C)) {
	t.Helper()
	t.Parallel()
	for name, c := range cases {
		t.Run(name, func(t *testing.T) { run(t, func(t *testing.T, e *kit.Env) { test(t, e, c) }) })
	}
}

// only is a runner for one protocol.
func only(protocol kloop.Protocol, run func(*testing.T, func(*testing.T, *cluster.Cluster), ...cluster.Option)) runner {
	return func(t *testing.T, test func(*testing.T, *kit.Env), opts ...cluster.Option) {
		t.Helper()
		t.Parallel()
		run(t, func(t *testing.T, c *cluster.Cluster) {
			test(t, kit.NewEnv(t, c, protocol))
		}, opts...)
	}
}

var (
	runClassic      = only(kloop.ProtocolClassic, cluster.Run)
	runClassicFake  = only(kloop.ProtocolClassic, cluster.RunFake)
	runConsumer     = only(kloop.ProtocolConsumer, cluster.Run)
	runConsumerFake = only(kloop.ProtocolConsumer, cluster.RunFake)
)
