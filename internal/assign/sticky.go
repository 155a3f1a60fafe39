package assign

import (
	"slices"

	"github.com/IBM/sarama"
)

// balanceSticky runs sarama's sticky algorithm for either sticky strategy. It
// is given claims that are already settled, since it fails on data that it cannot
// read. It keeps state while it plans, so each plan gets an instance of its own.
func (g *Group) balanceSticky(topics Partitions, k kind) (owners, error) {
	before := g.claims(k)
	shares := before.byMember()
	next, err := g.run(sarama.NewBalanceStrategySticky(), topics, stableIDOf, func(m *Member) sarama.ConsumerGroupMemberMetadata {
		return sarama.ConsumerGroupMemberMetadata{Topics: slices.Clone(m.Topics), UserData: encodeSticky(shares[m], 0)}
	})
	if err != nil {
		return nil, err
	}
	g.assignLeftovers(next, before, topics)
	return next, nil
}

// claims finds where each partition would best stay: with the member that had
// it in the latest generation, or else where the last plan put it. Members that
// rebalance eagerly under cooperative-sticky claim nothing, and rely on the latter.
func (g *Group) claims(k kind) owners {
	best, since := owners{}, map[partition]int32{}
	byStableID := map[string]*Member{}
	for i := range g.Members {
		m := &g.Members[i]
		byStableID[m.stableID] = m
		claimed, generation := m.owned, m.ownedSince()
		if k == kindSticky {
			claimed, generation = decodeSticky(m.userData)
		}
		for topic, indexes := range claimed {
			for _, index := range indexes {
				p := partition{topic, index}
				if g.exists(p) && m.Wants(topic) && (best[p] == nil || generation > since[p]) {
					best[p], since[p] = m, generation
				}
			}
		}
	}
	if g.Last == nil {
		return best
	}
	for p, stableID := range g.Last.stableIDs {
		if m := byStableID[stableID]; best[p] == nil && m != nil && g.exists(p) && m.Wants(p.topic) {
			best[p] = m
		}
	}
	return best
}

// assignLeftovers gives out what the algorithm left over. When it undoes a reshuffle
// that did not help, it forgets the members whose share could not change.
func (g *Group) assignLeftovers(next, before owners, topics Partitions) {
	load := map[*Member]int{}
	for _, m := range next {
		load[m]++
	}
	for topic, indexes := range topics.sorted() {
		for _, index := range indexes {
			p := partition{topic, index}
			if next[p] != nil {
				continue
			}
			next[p] = before[p]
			if next[p] == nil {
				next[p] = g.leastLoaded(topic, load)
			}
			load[next[p]]++
		}
	}
}

// leastLoaded is the subscriber of a wanted topic that has the fewest partitions.
func (g *Group) leastLoaded(topic string, load map[*Member]int) (best *Member) {
	for i := range g.Members {
		if m := &g.Members[i]; m.Wants(topic) && (best == nil || load[m] < load[best]) {
			best = m
		}
	}
	return best
}
