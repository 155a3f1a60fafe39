//go:build unix

package chaos

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/history"
)

const (
	mainTopic    = "main"
	fragileTopic = "fragile" // two replicas, and unclean elections
	settleWithin = 90 * time.Second
)

var fragile = history.Partition{Topic: fragileTopic}

type world struct {
	*cluster.Cluster
	t          *testing.T
	rand       *rand.Rand
	proxy      *proxy
	groups     []*group
	partitions atomic.Int32
	faults     map[string]int
	recovering sync.WaitGroup
}

func TestFaultsOnARealClusterLoseNothing(t *testing.T) {
	if os.Getenv("KLOOP_CHAOS") == "" {
		t.Skip("needs a cluster of its own: run tests/chaos/run")
	}
	length, err := time.ParseDuration(os.Getenv("KLOOP_CHAOS"))
	require.NoError(t, err)
	seed, err := strconv.ParseUint(os.Getenv("KLOOP_CHAOS_SEED"), 10, 64)
	require.NoError(t, err)
	w := newWorld(t, seed, length)

	stopLoad := w.background(w.produce)
	stopWatch := w.background(w.watchCommits)
	defer stopLoad()
	defer stopWatch()
	w.inflict(time.Now().Add(length))
	w.awaitInSync()
	w.handOver()
	stopLoad()
	stopWatch()
	w.settle()

	total := 0
	for _, n := range w.faults {
		total += n
	}
	t.Logf("%d faults: %v", total, w.faults)
	for _, g := range w.groups {
		veteran := g.members[0].name
		for len(g.members) > 0 {
			g.close(0)
		}
		g.check(veteran)
	}
}

func newWorld(t *testing.T, seed uint64, length time.Duration) *world {
	w := &world{
		Cluster: cluster.Real(t, cluster.Patience(length+10*time.Minute)), t: t,
		rand: rand.New(rand.NewPCG(seed, 0)), proxy: startProxy(t), faults: map[string]int{},
	}
	dir, err := os.MkdirTemp("", "kloop-chaos-")
	require.NoError(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the histories and logs are in %s", dir)
		} else {
			require.NoError(t, os.RemoveAll(dir))
		}
	})
	w.partitions.Store(6)
	w.createTopic(mainTopic, w.partitions.Load(), 3, "min.insync.replicas", "2")
	w.createTopic(fragileTopic, 1, 2, "unclean.leader.election.enable", "true")
	for _, protocol := range []kloop.Protocol{kloop.ProtocolConsumer, kloop.ProtocolClassic} {
		w.groups = append(w.groups, newGroup(t, dir, protocol.String(), mainTopic, fragileTopic))
	}
	w.writeFragile(10)
	for _, g := range w.groups {
		over := w.impair("", g) // the cluster is still starting
		for range 3 {
			g.start()
		}
		w.AwaitStable(g.name, 3)
		over()
	}
	return w
}

func (w *world) createTopic(name string, partitions int32, replicas int16, key, value string) {
	req := kmsg.NewPtrCreateTopicsRequest()
	req.Topics = []kmsg.CreateTopicsRequestTopic{{
		Topic: name, NumPartitions: partitions, ReplicationFactor: replicas,
		Configs: []kmsg.CreateTopicsRequestTopicConfig{{Name: key, Value: &value}},
	}}
	resp, err := req.RequestWith(w.Context(), w.Admin())
	require.NoError(w.t, err)
	require.Zero(w.t, resp.Topics[0].ErrorCode)
}

// inflict goes through every kind of fault in a random order, again and again.
func (w *world) inflict(until time.Time) {
	faults := []func(){
		func() { w.killNode("a broker", w.anyNode()) },
		func() { w.killNode("a coordinator", w.anyCoordinator()) },
		func() { w.suspendNode("a broker", w.anyNode()) },
		func() { w.suspendNode("a coordinator", w.anyCoordinator()) },
		w.rollingRestart, w.cutConnections, w.deleteUnread, w.addPartition, w.truncate,
	}
	for {
		for _, i := range w.rand.Perm(len(faults)) {
			if !time.Now().Before(until) {
				return
			}
			w.awaitInSync()
			over := w.impair("", w.groups...)
			faults[i]()
			over()
			for range 3 {
				w.disturbMembers()
			}
		}
		w.awaitInSync()
		w.handOver()
	}
}

// record adds an event to the history of each group.
func (w *world) record(e history.Event) {
	for _, g := range w.groups {
		g.log.Record(e)
	}
}

// background runs job until the returned function is called.
func (w *world) background(job func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(w.Context())
	var wg sync.WaitGroup
	wg.Go(func() { job(ctx) })
	return func() {
		cancel()
		wg.Wait()
	}
}

func (w *world) newProducer() *kgo.Client {
	client, err := kgo.NewClient(kgo.SeedBrokers(w.Brokers()...), kgo.RecordPartitioner(kgo.ManualPartitioner()),
		kgo.UnknownTopicRetries(-1), kgo.MetadataMinAge(200*time.Millisecond), kgo.MetadataMaxAge(2*time.Second), kgo.DisableClientMetrics())
	if err != nil {
		panic(err) // only for bad options
	}
	return client
}

// produce writes five records to each partition, four times a second.
func (w *world) produce(ctx context.Context) {
	producer := w.newProducer()
	defer producer.Close()
	acknowledged := func(r *kgo.Record, err error) {
		if err == nil {
			w.record(history.Event{Kind: history.Produced, Partition: history.Partition{Topic: r.Topic, Index: r.Partition}, Offset: r.Offset})
		}
	}
	every(ctx, 250*time.Millisecond, func() {
		for i := range 5 * w.partitions.Load() {
			producer.Produce(w.Context(), &kgo.Record{Topic: mainTopic, Partition: i / 5, Key: []byte{byte('a' + i%5)}, Value: make([]byte, 100)}, acknowledged)
		}
	})
	if err := producer.Flush(w.Context()); err != nil {
		w.t.Errorf("flush the producer: %v", err)
	}
}

func (w *world) watchCommits(ctx context.Context) {
	every(ctx, time.Second, func() {
		for _, g := range w.groups {
			w.committed(g)
		}
	})
}

func every(ctx context.Context, period time.Duration, f func()) {
	tick := time.NewTicker(period)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
			f()
		}
	}
}

// committed looks up and records a group's offsets. It returns none while the
// coordinator cannot answer.
func (w *world) committed(g *group) map[history.Partition]int64 {
	ctx, cancel := context.WithTimeout(w.Context(), 5*time.Second)
	defer cancel()
	req := kmsg.NewPtrOffsetFetchRequest()
	req.Group = g.name
	resp, err := req.RequestWith(ctx, w.Admin())
	if err != nil {
		return nil
	}
	offsets := map[history.Partition]int64{}
	for _, topic := range resp.Topics {
		for _, p := range topic.Partitions {
			if name := (history.Partition{Topic: topic.Topic, Index: p.Partition}); p.ErrorCode == 0 && p.Offset >= 0 {
				offsets[name] = p.Offset
				g.log.Record(history.Event{Kind: history.Stored, Partition: name, Offset: p.Offset, Metadata: *cmp.Or(p.Metadata, new(string))})
			}
		}
	}
	return offsets
}

// settle waits until no lag is left. If that takes too long, the checker says why.
func (w *world) settle() {
	w.record(history.Event{Kind: history.Calm})
	deadline := time.Now().Add(settleWithin)
	w.recovering.Wait()
	ends := map[history.Partition]int64{}
	for _, topic := range []string{mainTopic, fragileTopic} {
		for index, end := range w.EndOffsets(topic) {
			if end > 0 {
				ends[history.Partition{Topic: topic, Index: index}] = end
			}
		}
	}
	for _, g := range w.groups {
		w.Await("no lag", func() bool {
			committed := w.committed(g)
			maps.DeleteFunc(committed, func(_ history.Partition, offset int64) bool { return offset == 0 })
			return maps.Equal(committed, ends) || time.Now().After(deadline)
		})
		g.log.Record(history.Event{Kind: history.Settled})
	}
}
