package assign

import (
	"bytes"
	"fmt"
	"maps"
	"slices"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Group is what a plan is made from. Planning only reads it.
type Group struct {
	Generation int32
	Members    []Member
	// Counts holds the number of partitions of each topic that exists.
	Counts map[string]int32
	// Last is the plan of the generation before, if this member made it.
	Last *Plan
}

// Plan is an assignment for a whole group. It never changes.
type Plan struct {
	// Assignments has an entry for every member, in order of id.
	Assignments []kmsg.SyncGroupRequestGroupAssignment
	// Withheld is true if a partition waits for its owner to give it up, so that
	// another rebalance has to follow.
	Withheld  bool
	stableIDs map[partition]string
}

type partition struct {
	topic string
	index int32
}

// owners gives partitions to members, each of which points into Group.Members.
type owners map[partition]*Member

// Plan runs the strategy for a group, and refuses an outcome that the group
// could not follow. It calls user code.
func (s Strategy) Plan(g Group) (*Plan, error) {
	var plan *Plan
	err := guard(fmt.Sprintf("balance strategy %q", s.name), func() error {
		next, err := s.balance(&g)
		if err != nil {
			return err
		}
		withheld := s.cooperative && g.withhold(next)
		plan, err = s.encode(&g, next, withheld)
		return err
	})
	return plan, err
}

func (s Strategy) balance(g *Group) (owners, error) {
	topics := g.topics()
	if len(topics) == 0 {
		return owners{}, nil // sarama's round-robin takes this for an error
	}
	switch s.kind {
	case kindSticky, kindCooperativeSticky:
		return g.balanceSticky(topics, s.kind)
	case kindRange, kindRoundRobin:
		return g.run(s.impl, topics, stableIDOf, (*Member).toSarama)
	case kindCustom:
	}
	return g.run(s.impl, topics, func(m *Member) string { return m.ID }, (*Member).toSarama)
}

func stableIDOf(m *Member) string { return m.stableID }

// topics lists the partitions of each existing topic that some member wants.
func (g *Group) topics() Partitions {
	topics := Partitions{}
	for _, m := range g.Members {
		for _, topic := range m.Topics {
			if topics[topic] != nil {
				continue
			}
			for index := range g.Counts[topic] {
				topics[topic] = append(topics[topic], index)
			}
		}
	}
	return topics
}

func (g *Group) exists(p partition) bool { return p.index >= 0 && p.index < g.Counts[p.topic] }

// run calls a strategy, to which each member is known by its key.
func (g *Group) run(
	impl sarama.BalanceStrategy, topics Partitions,
	key func(*Member) string, metadata func(*Member) sarama.ConsumerGroupMemberMetadata,
) (owners, error) {
	members := map[string]*Member{}
	input := map[string]sarama.ConsumerGroupMemberMetadata{}
	for i := range g.Members {
		if m := &g.Members[i]; len(m.Topics) > 0 {
			members[key(m)], input[key(m)] = m, metadata(m)
		}
	}
	output, err := impl.Plan(input, topics.normalized())
	if err != nil {
		return nil, err
	}
	next := owners{}
	for _, k := range slices.Sorted(maps.Keys(output)) {
		if members[k] == nil {
			return nil, fmt.Errorf("the plan names %q, which is not a member", k)
		}
		if err := g.give(next, members[k], output[k]); err != nil {
			return nil, err
		}
	}
	return next, nil
}

func (g *Group) give(next owners, m *Member, share Partitions) error {
	for _, topic := range slices.Sorted(maps.Keys(share)) {
		for _, index := range share[topic] {
			p := partition{topic, index}
			switch other := next[p]; {
			case !m.Wants(topic):
				return fmt.Errorf("the plan gives %s/%d to %q, which does not subscribe to it", topic, index, m.ID)
			case !g.exists(p):
				return fmt.Errorf("the plan names %s/%d, which does not exist", topic, index)
			case other != nil && other != m:
				return fmt.Errorf("the plan gives %s/%d to both %q and %q", topic, index, other.ID, m.ID)
			}
			next[p] = m
		}
	}
	return nil
}

// withhold takes out of the plan each partition that another member still owns,
// and reports whether any owned partition is left to nobody. A claim yields only
// to the planned owner's own, from a later generation; in a tie both give it up.
func (g *Group) withhold(next owners) (withheld bool) {
	for i := range g.Members {
		m := &g.Members[i]
		since := m.ownedSince()
		for topic, indexes := range m.owned {
			for _, index := range indexes {
				p := partition{topic, index}
				if to := next[p]; to != nil && to != m && !to.ownedAfter(p, since) {
					delete(next, p)
				}
				withheld = withheld || next[p] == nil && g.exists(p)
			}
		}
	}
	return withheld
}

func (m *Member) ownedAfter(p partition, generation int32) bool {
	_, owns := slices.BinarySearch(m.owned[p.topic], p.index)
	return owns && m.ownedSince() > generation
}

func (o owners) byMember() map[*Member]Partitions {
	shares := map[*Member]Partitions{}
	for p, m := range o {
		if shares[m] == nil {
			shares[m] = Partitions{}
		}
		shares[m][p.topic] = append(shares[m][p.topic], p.index)
	}
	return shares
}

func (s Strategy) encode(g *Group, next owners, withheld bool) (*Plan, error) {
	plan := &Plan{Withheld: withheld, stableIDs: make(map[partition]string, len(next))}
	for p, m := range next {
		plan.stableIDs[p] = m.stableID
	}
	shares := next.byMember()
	for i := range g.Members {
		m := &g.Members[i]
		data, err := s.assignmentData(m, shares[m], g.Generation)
		if err != nil {
			return nil, fmt.Errorf("AssignmentData: %w", err)
		}
		plan.Assignments = append(plan.Assignments, kmsg.SyncGroupRequestGroupAssignment{
			MemberID: m.ID, MemberAssignment: Assignment{Partitions: shares[m], UserData: data}.encode(),
		})
	}
	return plan, nil
}

// assignmentData is nil wherever it can be: Kafka does not convert a group to
// KIP-848 while its assignments carry user data.
func (s Strategy) assignmentData(m *Member, share Partitions, generation int32) ([]byte, error) {
	switch {
	case s.kind == kindSticky:
		// A sarama member remembers nothing itself: it sends this back.
		return encodeSticky(share, generation), nil
	case s.kind == kindCustom && len(m.Topics) > 0:
		data, err := s.impl.AssignmentData(m.ID, share.normalized(), generation)
		return bytes.Clone(data), err
	default:
		return nil, nil
	}
}
