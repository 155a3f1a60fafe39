package background

import (
	"maps"
	"math"
	"slices"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/membership"
)

const (
	// Under the classic protocol and AssignTopic, only metadata shows new partitions and topics.
	classicMetadataAge = 15 * time.Second
	defaultMetadataAge = 5 * time.Minute
)

// assignment is a way to get partitions: Assign, a classic group or a KIP-848 group.
type assignment interface {
	// Member is the group protocol. Under Assign it does nothing.
	membership.Member
	rules() rules
	// accepts reports whether a selection can be read in this way.
	accepts(events.Selection) bool
	// plan compares what is owned with what should be.
	plan() plan
	// hold and release mark the two ends of a partition's ownership.
	hold(*partition)
	release(*partition)
	// isComplete reports whether a subscription has all the partitions that it will get.
	isComplete(*subscription) bool
}

// rules are the settings in which the ways differ.
type rules struct {
	inGroup bool
	// leader is set if the member may have to compute the group's assignment.
	leader membership.Leader
	// eachChangeRebalances is set if a change of topics needs a rebalance.
	eachChangeRebalances bool
	session, metadataAge time.Duration
	// revokeWithin is how long the group waits for a revocation.
	revokeWithin time.Duration
}

// plan is the work that makes the owned partitions the right ones.
type plan struct {
	revoke []*partition
	grant  []grant
	// maybeDeleted lists the topics whose partitions were all taken away, which is
	// also how a deletion shows.
	maybeDeleted []string
	// unread lists the partitions that the group has assigned and no reader can take.
	unread []kafka.TopicPartition
}

// grant is a partition to be owned. Its topic exists.
type grant struct {
	kafka.TopicPartition
	sub  *subscription
	from kafka.Position
}

// newAssignment chooses the way for a consumer's first subscription.
func newAssignment(s *state, sel events.Selection) assignment {
	switch {
	case sel.From != nil:
		return &manual{state: s}
	case s.cfg.Classic:
		return newClassicGroup(s)
	}
	return newConsumerGroup(s)
}

// unchosen is the assignment before the first subscription.
type unchosen struct{ manual }

func (*unchosen) accepts(events.Selection) bool         { return true }
func (*unchosen) plan() plan                            { return plan{} }
func (*unchosen) Identity() (membership.Identity, bool) { return membership.Identity{}, false }

// manual gives each subscription the partitions that Assign named, or all of AssignTopic's topic.
type manual struct {
	membership.None
	state *state
}

func (m *manual) rules() rules {
	cfg := &m.state.cfg
	session := cfg.ConsumerSession
	if cfg.Classic {
		session = cfg.Member.SessionTimeout
	}
	return rules{session: session, metadataAge: defaultMetadataAge, revokeWithin: revokeWithin(cfg)}
}

func revokeWithin(cfg *Config) time.Duration {
	return min(cfg.Member.RebalanceTimeout, cfg.MaxPollInterval)
}

func (*manual) accepts(sel events.Selection) bool { return sel.From != nil }
func (*manual) isComplete(sub *subscription) bool { return sub.owned > 0 && sub.owned == len(sub.From) }
func (*manual) hold(*partition)                   {}

// release remembers the first record that is not done. If a topic that seemed deleted
// is there after all, reading goes on from there.
func (*manual) release(p *partition) {
	next := p.commit.Done // for a lease that never got a position
	if offset := p.resumeAt(math.MaxInt64); offset < math.MaxInt64 {
		next = kafka.Checkpoint{Offset: offset, Epoch: p.fetch.EpochBefore(offset)}
	}
	if next.Offset >= 0 {
		p.sub.From[p.TopicPartition] = kafka.Position{Kind: kafka.AtOffset, Offset: next.Offset, Epoch: next.Epoch}
	}
}

// followTopic makes an AssignTopic subscription name the partitions that its topic has
// now. Those made since the call are read from their start.
func (m *manual) followTopic(sub *subscription) {
	name := sub.Topics[0]
	t := m.state.cluster.Topic(name)
	if !t.Exists() {
		return
	}
	maps.DeleteFunc(sub.From, func(tp kafka.TopicPartition, _ kafka.Position) bool { return int(tp.Partition) >= len(t.Leaders) })
	for i := range t.Leaders {
		tp := kafka.TopicPartition{Topic: name, Partition: int32(i)}
		_, named := sub.From[tp]
		switch {
		case named:
		case i < sub.baseline[name].partitions:
			sub.From[tp] = *sub.WholeTopic
		default:
			sub.From[tp] = kafka.At(kafka.Earliest)
		}
	}
}

func (m *manual) plan() (todo plan) {
	for _, sub := range m.state.subs.list {
		if sub.WholeTopic != nil {
			m.followTopic(sub)
		}
		if !sub.wantsPartitions() || m.isComplete(sub) {
			continue
		}
		for _, tp := range slices.SortedFunc(maps.Keys(sub.From), kafka.TopicPartition.Compare) {
			t := m.state.cluster.Topic(tp.Topic)
			if m.state.parts.get(tp) == nil && t.Exists() && int(tp.Partition) < len(t.Leaders) {
				todo.grant = append(todo.grant, grant{tp, sub, sub.From[tp]})
			}
		}
	}
	return todo
}
