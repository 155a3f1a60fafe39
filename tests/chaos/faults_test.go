//go:build unix

package chaos

import (
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/history"
)

// afterEffects is how long after a fault a member may still lose its partitions.
const afterEffects = 2 * session

func (w *world) count(fault string) {
	w.faults[fault]++
	w.t.Logf("%s %s", time.Now().UTC().Format(time.TimeOnly), fault)
}

// impair tells the histories of a fault, for one member or with "" for all. The
// returned function says that it is over.
func (w *world) impair(member string, groups ...*group) (over func()) {
	for _, g := range groups {
		g.log.Record(history.Event{Kind: history.Impaired, Member: member})
	}
	return func() {
		w.recovering.Add(1)
		time.AfterFunc(afterEffects, func() {
			defer w.recovering.Done()
			for _, g := range groups {
				g.log.Record(history.Event{Kind: history.Recovered, Member: member})
			}
		})
	}
}

// pass lets a fault last for a random time.
func (w *world) pass(least, most time.Duration) {
	<-time.After(least + time.Duration(w.rand.Int64N(int64(most-least)+1)))
}

// disturbMembers does one thing to a member of each group.
func (w *world) disturbMembers() {
	var resume []func()
	for _, g := range w.groups {
		i := 1 + w.rand.IntN(len(g.members)-1)
		switch w.rand.IntN(3) {
		case 0:
			w.count("kill -9 a consumer")
			g.kill(i)
			g.start()
		case 1:
			w.count("SIGSTOP a consumer")
			p := g.members[w.rand.IntN(len(g.members))]
			over := w.impair(p.name, g)
			g.signal(syscall.SIGSTOP, p)
			resume = append(resume, func() { g.signal(syscall.SIGCONT, p); over() })
		default:
			w.count("close a consumer during a fault")
			g.close(i)
			g.start()
		}
	}
	if w.rand.IntN(4) == 0 {
		w.pass(session, session*3/2)
	} else {
		w.pass(time.Second, 3*time.Second)
	}
	for _, f := range resume {
		f()
	}
}

func (w *world) anyNode() string { return w.Brokers()[w.rand.IntN(len(w.Brokers()))] }

func (w *world) anyCoordinator() string {
	return w.Coordinator(w.groups[w.rand.IntN(len(w.groups))].name)
}

func (w *world) killNode(what, addr string) {
	w.count("kill -9 " + what)
	w.Node(addr).Signal(syscall.SIGKILL)
	w.disturbMembers()
	w.Node(addr).Start()
}

func (w *world) suspendNode(what, addr string) {
	w.count("SIGSTOP " + what)
	w.Node(addr).Signal(syscall.SIGSTOP)
	w.pass(0, session)
	w.disturbMembers()
	w.Node(addr).Signal(syscall.SIGCONT)
}

func (w *world) rollingRestart() {
	for _, addr := range w.Brokers() {
		w.count("restart a node in turn")
		w.Node(addr).Signal(syscall.SIGTERM)
		w.Node(addr).Start()
		w.awaitInSync()
	}
}

func (w *world) cutConnections() {
	for range 4 {
		w.count("cut every connection")
		w.proxy.cut()
		w.pass(0, 2*time.Second)
	}
	w.disturbMembers()
}

// deleteUnread removes records that the suspended members have yet to read.
func (w *world) deleteUnread() {
	w.count("delete unread records")
	for _, g := range w.groups {
		g.signal(syscall.SIGSTOP, g.members...)
	}
	w.pass(2*time.Second, 3*time.Second)
	for index, end := range w.EndOffsets(mainTopic) {
		w.record(history.Event{Kind: history.Trimmed, Partition: history.Partition{Topic: mainTopic, Index: index}, Offset: end})
		w.DeleteRecords(mainTopic, index, end)
	}
	for _, g := range w.groups {
		g.signal(syscall.SIGCONT, g.members...)
	}
	w.pass(2*time.Second, 3*time.Second)
}

func (w *world) addPartition() {
	w.count("add a partition")
	w.AddPartitions(mainTopic, 1)
	w.partitions.Add(1)
	w.disturbMembers()
}

// truncate has the leader of the fragile topic take records alone, waits until
// both groups have committed them, and then elects the replica that lacks them.
// More records follow than were lost, so that only the leader epoch can tell.
func (w *world) truncate() {
	w.count("unclean leader election")
	state := w.describe(fragileTopic)[0]
	behind := state.Replicas[slices.IndexFunc(state.Replicas, func(node int32) bool { return node != state.Leader })]
	leader, follower := w.Node(w.Brokers()[state.Leader-1]), w.Node(w.Brokers()[behind-1])
	shared := w.EndOffsets(fragileTopic)[0]

	follower.Signal(syscall.SIGKILL)
	w.Await("the follower to drop out", func() bool {
		parts := w.describe(fragileTopic)
		return len(parts) == 1 && len(parts[0].ISR) == 1
	})
	w.writeFragile(20)
	for _, g := range w.groups {
		w.Await("the doomed records to be committed", func() bool { return w.committed(g)[fragile] == shared+20 })
	}
	w.record(history.Event{Kind: history.Truncated, Partition: fragile, Offset: shared})
	leader.Signal(syscall.SIGKILL)
	follower.Start()
	w.Await("the unclean election", func() bool {
		parts := w.describe(fragileTopic)
		return len(parts) == 1 && parts[0].Leader == behind
	})
	require.Equal(w.t, shared, w.writeFragile(30), "the log was not truncated")
	leader.Start()
}

// writeFragile returns the offset of the first record.
func (w *world) writeFragile(n int) int64 {
	// A producer of its own, whose sequence numbers no truncation has cut into.
	producer := w.newProducer()
	defer producer.Close()
	records := make([]*kgo.Record, n)
	for i := range records {
		records[i] = &kgo.Record{Topic: fragileTopic, Value: []byte(strconv.Itoa(i))}
	}
	require.NoError(w.t, producer.ProduceSync(w.Context(), records...).FirstErr())
	for _, r := range records {
		w.record(history.Event{Kind: history.Produced, Partition: fragile, Offset: r.Offset})
	}
	return records[0].Offset
}

// describe returns nothing while the cluster cannot answer.
func (w *world) describe(topic string) []kmsg.MetadataResponseTopicPartition {
	req := kmsg.NewPtrMetadataRequest()
	req.Topics = []kmsg.MetadataRequestTopic{{Topic: &topic}}
	resp, err := req.RequestWith(w.Context(), w.Admin())
	if err != nil || len(resp.Topics) != 1 {
		return nil
	}
	return resp.Topics[0].Partitions
}

// awaitInSync keeps one fault from meeting the last, which could lose records in
// Kafka itself.
func (w *world) awaitInSync() {
	for _, topic := range []string{mainTopic, fragileTopic, "__consumer_offsets"} {
		w.Await("the replicas of "+topic, func() bool {
			parts := w.describe(topic)
			return len(parts) > 0 && !slices.ContainsFunc(parts, func(p kmsg.MetadataResponseTopicPartition) bool {
				return p.Leader < 0 || len(p.ISR) < len(p.Replicas)
			})
		})
	}
}

// handOver makes graceful changes on a healthy cluster, where the checker allows
// no repeat and no overlap.
func (w *world) handOver() {
	w.recovering.Wait()
	for range 3 {
		for _, g := range w.groups {
			g.start()
		}
		w.pass(2*time.Second, 4*time.Second)
		for _, g := range w.groups {
			g.close(1 + w.rand.IntN(len(g.members)-1))
		}
		w.pass(time.Second, 2*time.Second)
	}
}
