package klooptest

import (
	"context"
	"log/slog"
	"maps"
	"slices"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

// peerID is the client id of the members that Rebalance adds.
const peerID = "klooptest-peer"

// Rebalance adds a member to a group, and returns the partitions that the
// assignor moved to it once their owners have given them up. The member reads
// and commits nothing. giveBack makes it leave, and waits until the broker has
// assigned its partitions again.
//
// The group needs more partitions than members. Its consumers must be reading
// on other goroutines, since that is where their OnRevoked runs.
func (c *Cluster) Rebalance(group string) (taken []kloop.TopicPartition, giveBack func()) {
	c.t.Helper()
	before := c.settled(group, "have a member with partitions", func(g *kfake.GroupInfo) bool { return g.NumAssigned() > 0 })
	topics := map[string]bool{}
	for _, m := range before.Members {
		for topic := range m.Assignment {
			topics[topic] = true
		}
	}
	opts := []kloop.Option{
		kloop.WithGroup(group), kloop.WithClientID(peerID), kloop.WithProtocol(kloop.ProtocolConsumer),
		kloop.WithAutoCommit(0), kloop.WithLogger(slog.New(slog.DiscardHandler)),
	}
	if assignor, classic := c.classicAssignor(group); classic {
		opts = append(opts, kloop.WithProtocol(kloop.ProtocolClassic), kloop.WithStrategies(strategy(assignor)))
	}
	peer := c.Consumer(opts...)
	c.idle(peer, slices.Collect(maps.Keys(topics)))

	var id string
	after := c.settled(group, "take in a member; is every consumer being read?", func(g *kfake.GroupInfo) bool {
		if status, err := peer.Status(context.Background()); err == nil {
			id = status.MemberID
		}
		return member(g, id) != nil
	})
	assignment := member(after, id).Assignment
	for _, topic := range slices.Sorted(maps.Keys(assignment)) {
		for _, partition := range slices.Sorted(slices.Values(assignment[topic])) {
			taken = append(taken, kloop.TopicPartition{Topic: topic, Partition: partition})
		}
	}
	if len(taken) == 0 {
		c.t.Fatalf("klooptest: no partition of group %q moved; give a topic more partitions than the group has members (%d)",
			group, len(before.Members))
	}
	return taken, func() {
		c.t.Helper()
		c.must(peer.Close(), "close the added member")
		c.settled(group, "take its partitions back", func(g *kfake.GroupInfo) bool { return member(g, id) == nil })
	}
}

// idle keeps peer in its group, with every partition paused, until it is closed.
func (c *Cluster) idle(peer *kloop.Consumer, topics []string) {
	c.t.Helper()
	ctx, cancel := c.context()
	defer cancel()
	sub, err := peer.Subscribe(ctx, topics, kloop.WithManualMarks(), kloop.WithListener(kloop.Listener{
		OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) error { return peer.Pause(ctx, tps...) },
	}))
	c.must(err, "add a member")
	go func() {
		for _, err := range sub.Records(context.Background()) {
			_ = err // a member that fails shows as a group that does not settle
		}
	}()
}

// Evict removes every member from a group, as the broker does when a session
// times out. From then on their commits are refused. Each learns of it at its
// next heartbeat, gets OnLost, joins again and reads from the committed offsets.
func (c *Cluster) Evict(group string) {
	c.t.Helper()
	info := c.settled(group, "have a member", func(g *kfake.GroupInfo) bool { return len(g.Members) > 0 })
	ctx, cancel := c.context()
	defer cancel()
	if _, classic := c.classicAssignor(group); classic {
		req := kmsg.NewPtrLeaveGroupRequest()
		req.Group = group
		for _, m := range info.Members {
			req.Members = append(req.Members, kmsg.LeaveGroupRequestMember{MemberID: m.MemberID})
		}
		resp, err := req.RequestWith(ctx, c.client)
		c.must(err, "evict the members")
		c.must(kerr.ErrorForCode(resp.ErrorCode), "evict the members")
		return
	}
	for _, m := range info.Members {
		req := kmsg.NewPtrConsumerGroupHeartbeatRequest()
		req.Group, req.MemberID, req.MemberEpoch = group, m.MemberID, -1
		resp, err := req.RequestWith(ctx, c.client)
		c.must(err, "evict a member")
		if resp.ErrorCode != kerr.UnknownMemberID.Code { // it has just left
			c.must(kerr.ErrorForCode(resp.ErrorCode), "evict a member")
		}
	}
}

// Crash ends a consumer as the death of its process would: with no OnRevoked, no
// commit and no leave. Its reader gets OnLost and ends. The group keeps its partitions
// for it until its session times out, 45 s by default. To skip that wait, call
// [Cluster.Evict] before the next consumer subscribes.
func (c *Cluster) Crash(consumer *kloop.Consumer) {
	c.t.Helper()
	ctx, cancel := c.context()
	defer cancel()
	c.must(consumer.CloseContext(ctx, kloop.Abort()), "crash a consumer")
}

// settled waits until no partition of a group is on the move and accept agrees.
func (c *Cluster) settled(group, goal string, accept func(*kfake.GroupInfo) bool) (info *kfake.GroupInfo) {
	c.t.Helper()
	if !c.await(func() bool {
		info = c.fake.GroupInfo(group)
		return info != nil && c.atRest(info) && accept(info)
	}) {
		c.t.Fatalf("klooptest: waited %v for group %q to %s", c.patience, group, goal)
	}
	return info
}

// atRest also counts partitions, because a cooperative group is stable between
// its two rounds, while some have no owner.
func (c *Cluster) atRest(g *kfake.GroupInfo) bool {
	topics := map[string]bool{}
	for _, m := range g.Members {
		for _, topic := range slices.AppendSeq(m.SubscribedTopics, maps.Keys(m.Assignment)) {
			topics[topic] = true
		}
	}
	partitions := 0
	for topic := range topics {
		partitions += len(c.fake.PartitionInfos(topic))
	}
	return len(g.Members) == 0 || g.State == "Stable" && g.NumAssigned() == partitions
}

func member(g *kfake.GroupInfo, id string) *kfake.GroupMember {
	if i := slices.IndexFunc(g.Members, func(m kfake.GroupMember) bool { return m.MemberID == id }); i >= 0 {
		return &g.Members[i]
	}
	return nil
}

// classicAssignor reports whether a group is a classic one, and its assignor if so.
func (c *Cluster) classicAssignor(group string) (name string, classic bool) {
	c.t.Helper()
	ctx, cancel := c.context()
	defer cancel()
	modern := kmsg.NewPtrConsumerGroupDescribeRequest()
	modern.Groups = []string{group}
	described, err := modern.RequestWith(ctx, c.client)
	c.must(err, "describe group "+group)
	if described.Groups[0].ErrorCode == 0 {
		return "", false
	}
	req := kmsg.NewPtrDescribeGroupsRequest()
	req.Groups = []string{group}
	resp, err := req.RequestWith(ctx, c.client)
	c.must(err, "describe group "+group)
	return resp.Groups[0].Protocol, true
}

// strategy returns an assignor that lets a member into a group that uses name.
func strategy(name string) sarama.BalanceStrategy {
	for _, s := range []sarama.BalanceStrategy{
		sarama.NewBalanceStrategyCooperativeSticky(), sarama.NewBalanceStrategySticky(),
		sarama.NewBalanceStrategyRange(), sarama.NewBalanceStrategyRoundRobin(),
	} {
		if s.Name() == name {
			return s
		}
	}
	return renamed{sarama.NewBalanceStrategyRange(), name}
}

// renamed stands in for an application's own assignor. The group's leader, which
// joined earlier, runs the real one.
type renamed struct {
	sarama.BalanceStrategy
	name string
}

func (r renamed) Name() string { return r.name }
