package interop_test

import (
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// heartbeat keeps classic rebalances short.
const heartbeat = 200 * time.Millisecond

// group is a consumer group on a topic of its own.
type group struct {
	*cluster.Cluster
	t          *testing.T
	id, topic  string
	partitions int32
	ledger     *ledger
	inspect    func(kloop.Record) // if set, sees each record that kloop reads
	stopFlow   func()
}

func newGroup(t *testing.T, c *cluster.Cluster, partitions int32) *group {
	return &group{Cluster: c, t: t, id: c.Name("group"), topic: c.Topic(partitions), partitions: partitions, ledger: newLedger()}
}

// flowingGroup returns a group whose six partitions get records until finish.
func flowingGroup(t *testing.T, c *cluster.Cluster) *group {
	g := newGroup(t, c, 6)
	records := make([]cluster.Record, 3*g.partitions)
	for i := range records {
		records[i] = cluster.Record{Partition: int32(i) % g.partitions, Value: []byte("value")}
	}
	producer := c.Producer()
	g.stopFlow = repeat(t, func() error {
		_, err := producer.TryProduce(g.topic, records...)
		return err
	})
	return g
}

// settle waits until the group consists of the named members, each has a share
// of the partitions, and each partition has been read by its owner.
func (g *group) settle(names ...string) cluster.Group {
	g.t.Helper()
	return g.AwaitGroup(g.id, func(d cluster.Group) bool {
		owners := map[int32]string{}
		for _, m := range d.Members {
			if !slices.Contains(names, m.ClientID) || len(m.Assignment) == 0 {
				return false
			}
			for _, partition := range m.Assignment[g.topic] {
				owners[partition] = m.ClientID
			}
		}
		return g.t.Failed() || d.State == "Stable" && len(d.Members) == len(names) &&
			len(owners) == int(g.partitions) && maps.Equal(owners, g.ledger.readers())
	})
}

// finish stops the flow, waits for the last record, and checks the ledger.
func (g *group) finish() {
	g.t.Helper()
	g.stopFlow()
	ends := g.EndOffsets(g.topic)
	g.Await("the last record to be read", func() bool { return maps.Equal(ends, g.ledger.ends()) })
	var total int64
	for _, end := range ends {
		total += end
	}
	g.ledger.mu.Lock()
	defer g.ledger.mu.Unlock()
	require.Empty(g.t, g.ledger.faults)
	g.t.Logf("%d records, none missed, %d repeated; partitions changed readers %d times", total, g.ledger.repeats, g.ledger.moves)
}

// member is a kloop consumer with a reader.
type member struct {
	*kloop.Consumer
	g     *group
	leave func()
}

func (g *group) consumer(name string, opts ...kloop.Option) (*kloop.Consumer, *kloop.Subscription) {
	g.t.Helper()
	c, err := kloop.NewConsumer(g.Brokers(), append(opts,
		kloop.WithGroup(g.id), kloop.WithClientID(name), kloop.WithHeartbeatInterval(heartbeat),
		kloop.WithLogger(slog.New(slog.NewTextHandler(g.t.Output(), nil)).With("member", name)))...)
	require.NoError(g.t, err)
	g.t.Cleanup(func() { _ = c.Close() })
	sub, err := c.Subscribe(g.Context(), []string{g.topic})
	require.NoError(g.t, err)
	return c, sub
}

// joinKloop starts a member. Any error that it meets fails the test.
func (g *group) joinKloop(name string, opts ...kloop.Option) *member {
	g.t.Helper()
	c, sub := g.consumer(name, opts...)
	var reading sync.WaitGroup
	reading.Go(func() {
		for rec, err := range sub.Records(g.Context()) {
			// A member may be closed before this goroutine has begun its loop.
			if errors.Is(err, kloop.ErrClosed) || !assert.NoError(g.t, err, name) {
				return
			}
			if g.inspect != nil {
				g.inspect(rec)
			}
			g.ledger.note(name, rec.Partition, rec.Offset)
		}
	})
	m := &member{Consumer: c, g: g, leave: sync.OnceFunc(func() {
		assert.NoError(g.t, c.Close(), name)
		reading.Wait()
	})}
	g.t.Cleanup(m.leave)
	return m
}

func (m *member) status() kloop.Status {
	m.g.t.Helper()
	status, err := m.Status(m.g.Context())
	require.NoError(m.g.t, err)
	return status
}
