package background

import (
	"cmp"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/membership"
)

// settleTime is how long after a change a subscription that reads to the end
// waits before it believes that no more partitions will come.
const settleTime = time.Second

// group is the assignment that a group's coordinator gives, under either protocol.
type group struct {
	membership.Member
	state    *state
	protocol rules
	// key names a partition as the protocol does.
	key func(*partition) membership.Partition
	// unresolved is set while the target has topics that the metadata lacks.
	unresolved bool
}

func newConsumerGroup(s *state) *group {
	cfg := s.cfg.Member
	cfg.SessionTimeout = s.cfg.ConsumerSession
	return &group{
		Member: membership.NewConsumer(cfg), state: s,
		protocol: rules{inGroup: true, session: cfg.SessionTimeout, metadataAge: defaultMetadataAge, revokeWithin: revokeWithin(&s.cfg)},
		key: func(p *partition) membership.Partition {
			return membership.Partition{TopicID: p.commit.TopicID, Index: p.Partition}
		},
	}
}

func newClassicGroup(s *state) *group {
	cfg, span := s.cfg.Member, revokeWithin(&s.cfg)
	member := membership.NewClassic(cfg)
	return &group{
		Member: member, state: s,
		protocol: rules{
			inGroup: true, leader: member, eachChangeRebalances: true, session: cfg.SessionTimeout, metadataAge: classicMetadataAge,
			// The coordinator's clock may have started a heartbeat before the member heard.
			revokeWithin: span - min(cfg.HeartbeatInterval, span/2),
		},
		key: func(p *partition) membership.Partition {
			return membership.Partition{Topic: p.Topic, Index: p.Partition}
		},
	}
}

func (g *group) rules() rules                    { return g.protocol }
func (*group) accepts(sel events.Selection) bool { return sel.From == nil }
func (g *group) hold(p *partition)               { g.Hold(g.key(p)) }
func (g *group) release(p *partition)            { g.Release(g.key(p)) }

func (g *group) plan() (todo plan) {
	s, target := g.state, g.Target()
	keptTopics := map[kafka.TopicID]bool{}
	for key := range target {
		keptTopics[key.TopicID] = true
	}
	for _, p := range s.parts.all() {
		key := g.key(p)
		_, assigned := target[key]
		if p.revocation != nil || assigned && s.subs.owner(p.Topic) == p.sub {
			continue
		}
		todo.revoke = append(todo.revoke, p)
		if key.TopicID != (kafka.TopicID{}) && !keptTopics[key.TopicID] {
			todo.maybeDeleted = append(todo.maybeDeleted, p.Topic)
		}
	}

	g.unresolved = false
	for _, key := range target.Sorted() {
		tp := kafka.TopicPartition{Topic: cmp.Or(key.Topic, s.cluster.Name(key.TopicID)), Partition: key.Index}
		switch sub := s.subs.owner(tp.Topic); {
		case !s.cluster.Topic(tp.Topic).Exists():
			g.unresolved = true
			s.cluster.Refresh()
		case s.parts.get(tp) != nil:
		case sub != nil && sub.wantsPartitions():
			todo.grant = append(todo.grant, grant{tp, sub, kafka.Position{Kind: kafka.AtCommitted}})
		default:
			todo.unread = append(todo.unread, tp)
		}
	}
	return todo
}

func (g *group) isComplete(sub *subscription) bool {
	s, total := g.state, 0
	for _, name := range sub.topicsIn(s.cluster) {
		t := s.cluster.Topic(name)
		if !t.Exists() {
			return false
		}
		if s.subs.owner(name) == sub {
			total += len(t.Leaders)
		}
	}
	return sub.owned >= total || !g.unresolved && s.reached(s.changedAt.Add(settleTime)) && g.Settled(s.now)
}
