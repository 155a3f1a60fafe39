package sim

import (
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/history"
)

var (
	groupKeys   = []kmsg.Key{kmsg.ConsumerGroupHeartbeat, kmsg.Heartbeat, kmsg.JoinGroup, kmsg.SyncGroup, kmsg.LeaveGroup}
	beatKeys    = []kmsg.Key{kmsg.ConsumerGroupHeartbeat, kmsg.Heartbeat}
	joinKeys    = []kmsg.Key{kmsg.ConsumerGroupHeartbeat, kmsg.JoinGroup, kmsg.SyncGroup, kmsg.DescribeGroups}
	commitKeys  = []kmsg.Key{kmsg.OffsetCommit}
	lookupKeys  = []kmsg.Key{kmsg.OffsetFetch}
	fetchKeys   = []kmsg.Key{kmsg.Fetch}
	offsetsKeys = []kmsg.Key{kmsg.ListOffsets, kmsg.OffsetForLeaderEpoch}
	routingKeys = []kmsg.Key{kmsg.Metadata, kmsg.FindCoordinator}
)

// refusal is a set of requests, and the errors that a broker may give them.
type refusal struct {
	keys     []kmsg.Key
	topLevel bool
	errs     []*kerr.Error
}

var coordinatorErrors = []*kerr.Error{kerr.NotCoordinator, kerr.CoordinatorNotAvailable, kerr.CoordinatorLoadInProgress}

// curable are the refusals that a retry cures.
var curable = []refusal{
	{groupKeys, true, coordinatorErrors},
	{commitKeys, false, coordinatorErrors},
	{commitKeys, false, []*kerr.Error{kerr.UnknownTopicOrPartition}},
	{lookupKeys, false, coordinatorErrors},
	{[]kmsg.Key{kmsg.FindCoordinator}, false, []*kerr.Error{kerr.CoordinatorNotAvailable}},
	{fetchKeys, false, []*kerr.Error{kerr.NotLeaderForPartition, kerr.FencedLeaderEpoch, kerr.UnknownLeaderEpoch, kerr.KafkaStorageError}},
	{fetchKeys, true, []*kerr.Error{kerr.FetchSessionIDNotFound, kerr.InvalidFetchSessionEpoch}},
	{offsetsKeys, false, []*kerr.Error{kerr.NotLeaderForPartition, kerr.UnknownLeaderEpoch, kerr.LeaderNotAvailable}},
}

// fencing are the refusals that say that a member is out, or behind.
var fencing = []refusal{
	{beatKeys, true, []*kerr.Error{kerr.UnknownMemberID}},
	{[]kmsg.Key{kmsg.ConsumerGroupHeartbeat}, true, []*kerr.Error{kerr.FencedMemberEpoch}},
	{[]kmsg.Key{kmsg.Heartbeat, kmsg.SyncGroup}, true, []*kerr.Error{kerr.IllegalGeneration, kerr.RebalanceInProgress}},
	{commitKeys, false, []*kerr.Error{kerr.UnknownMemberID}},
}

// strike injects one fault of the seed's weather.
func (w *world) strike() {
	d, hard := w.dice, w.plan.Weather == harsh
	m := w.anyMember()
	d.choose(
		option{3, func() { w.cut(m) }},
		option{4, func() { w.setTrap(m, trap{mishap: droppedReply}) }},
		option{5, func() {
			w.setTrap(m, trap{mishap: pick(d, lateReply, lateRequest), delay: d.upTo(600 * time.Millisecond)})
		}},
		option{5, func() { w.refuse("error code", pick(d, curable...)) }},
		option{3, w.moveLeader},
		option{2, w.moveCoordinator},
		option{3, w.trim},
		option{1, w.addPartition},
		option{when(hard, 2), func() { w.setTrap(m, trap{mishap: lostReply, harmful: true}) }},
		option{when(hard, 2), func() {
			w.setTrap(m, trap{mishap: pick(d, lateReply, lateRequest), delay: d.upTo(12 * time.Second), harmful: true})
		}},
		option{when(hard, 2), func() { w.silence(m, time.Second+d.upTo(2*session)) }},
		// Under Assign, a fencing code says that the group has members, which needs a decision.
		option{when(hard && !w.plan.Assign, 2), func() { w.impair("", refusalLasts); w.refuse("fencing code", pick(d, fencing...)) }},
		option{when(hard, 1), func() { w.kill(m) }},
		option{when(w.plan.Deletes, 5), w.deleteTopic},
		option{when(w.plan.OddBrokers, 6), func() { w.strikeOddly(m) }},
	)
}

func (w *world) cut(m *member) {
	all := w.dice.chance(0.5)
	for _, c := range m.link.open() {
		if all || m.dice.chance(0.5) {
			w.fault("cut connection", "of %s to %s", m.name, c.broker)
			c.cut()
		}
	}
}

func (w *world) setTrap(m *member, t trap) {
	t.keys = pick(w.dice, groupKeys, joinKeys, commitKeys, commitKeys, lookupKeys, fetchKeys, offsetsKeys, routingKeys)
	m.link.change(func() { m.link.traps = append(m.link.traps, t) })
}

// refusalLasts is how long a refusal waits for its requests.
const refusalLasts = 3 * time.Second

func (w *world) refuse(fault string, r refusal) {
	err := pick(w.dice, r.errs...)
	w.note("%s is set to answer %s", r.keys[0].Name(), err.Message)
	h := w.fake.Fault(kfake.Fault{Keys: r.keys, TopLevel: r.topLevel, Err: err, Count: 1 + w.dice.n(2)})
	w.later(refusalLasts, func() {
		h.Remove()
		w.reached.add("fault "+fault, h.Hits())
	})
}

func (w *world) moveLeader() {
	p, node := pick(w.dice, w.topics.all()...), w.dice.n(w.plan.Brokers)
	if w.fake.MoveTopicPartition(p.Topic, p.Index, int32(node)) == nil {
		w.fault("moved leader", "of %v to %s", p, w.brokers[node])
	}
}

// truncate moves a leader, and has it tell the members that its log parts from
// theirs. kfake cannot truncate, so they find the same records there again.
func (w *world) truncate() {
	for _, m := range w.live() {
		t := trap{keys: []kmsg.Key{kmsg.OffsetForLeaderEpoch}, mishap: shortLog, cut: int64(1 + w.dice.n(5))}
		m.link.change(func() { m.link.traps = append(m.link.traps, t) })
	}
	w.moveLeader()
}

// shorten takes records off each log in an OffsetForLeaderEpoch reply.
func shorten(req kmsg.Request, data []byte, cut int64) []byte {
	return rewrite(req, data, func(resp *kmsg.OffsetForLeaderEpochResponse) {
		for _, rt := range resp.Topics {
			for i := range rt.Partitions {
				if p := &rt.Partitions[i]; p.EndOffset > 0 {
					p.EndOffset = max(p.EndOffset-cut, 0)
				}
			}
		}
	})
}

func (w *world) moveCoordinator() {
	before := w.fake.CoordinatorFor(group)
	w.fake.RehashCoordinators()
	if now := w.fake.CoordinatorFor(group); now != before {
		w.fault("moved coordinator", "to %s", w.brokers[now])
	}
}

// silence holds back all that a member sends or is sent, for a while.
func (w *world) silence(m *member, lasts time.Duration) {
	w.fault("silence", "around %s for %v", m.name, lasts)
	w.impair(m.name, lasts)
	until := time.Now().Add(lasts)
	m.link.change(func() {
		if until.After(m.link.silentUntil) {
			m.link.silentUntil = until
		}
	})
}

// kill cuts a member off for good, and ignores all that it does from then on.
func (w *world) kill(m *member) {
	w.fault("killed member", "%s", m.name)
	m.link.change(func() { m.link.dead = true })
	m.mu.Lock()
	m.killed = true
	w.log.Record(history.Event{Kind: history.Killed, Member: m.name})
	m.mu.Unlock()
	for _, c := range m.link.open() {
		c.cut()
	}
	m.closing.Store(true)
	w.spawn(func() { m.close(newScope(outside, nil)) })
}
