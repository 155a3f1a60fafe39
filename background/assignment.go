package background

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/offsets"
	"github.com/kloop/kloop/membership"
)

// former is where reading stood when a partition was last released. It tells a
// topic that was made again from the one that it replaced.
type former struct {
	fetcher.Former
	id      kafka.TopicID
	deleted bool
	share   *fetcher.Share // stands for the subscription, without keeping it in memory
}

// change is a rebalance that is under way, for the hooks.
type change struct {
	notify.Rebalance
	since time.Time
}

func (l *Loop) changing() *notify.Rebalance {
	if l.changedAt = l.now; l.change.since.IsZero() {
		l.change.since = l.now
	}
	return &l.change.Rebalance
}

// reconcile makes the partitions those that should be owned. Each comes and goes
// by itself; none waits for another.
func (l *Loop) reconcile() {
	if !l.reassign {
		return
	}
	l.reassign = false
	switch {
	case l.assigns:
		l.reconcileAssigned()
	case l.member != nil:
		l.reconcileGroup()
	}
}

func (l *Loop) reconcileAssigned() {
	for _, sub := range l.subs {
		if !sub.wants() || sub.owned == len(sub.From) {
			continue
		}
		for _, tp := range slices.SortedFunc(maps.Keys(sub.From), kafka.TopicPartition.Compare) {
			if t := l.cluster.Topic(tp.Topic); l.parts[tp] == nil && t.Exists() && int(tp.Partition) < len(t.Leaders) {
				l.grant(sub, tp, membership.Partition{}, sub.From[tp])
			}
		}
	}
}

func (l *Loop) reconcileGroup() {
	target := l.member.Target()
	owners := map[string]*subscription{}
	owner := func(topic string) *subscription {
		sub, known := owners[topic]
		if !known {
			sub = l.owner(topic)
			owners[topic] = sub
		}
		return sub
	}
	kept := map[kafka.TopicID]bool{}
	for key := range target {
		kept[key.TopicID] = true
	}

	for _, p := range l.partitions() {
		if _, stays := target[p.key]; p.leaving || stays && owner(p.Topic) == p.sub {
			continue
		}
		if !l.classic && !kept[p.key.TopicID] {
			l.doubt(p.Topic) // this is also how a deletion shows
		}
		l.revoke(p, l.rebalanceLimits(p.sub))
	}

	l.unresolved = false
	for _, key := range target.Sorted() {
		tp := kafka.TopicPartition{Topic: key.Topic, Partition: key.Index}
		if !l.classic {
			tp.Topic = l.cluster.Name(key.TopicID)
		}
		if !l.cluster.Topic(tp.Topic).Exists() {
			l.unresolved = true
		} else if sub := owner(tp.Topic); sub != nil && l.parts[tp] == nil {
			l.grant(sub, tp, key, kafka.Position{Kind: kafka.AtCommitted})
			l.member.Hold(key)
		}
	}
	if l.unresolved {
		l.cluster.Refresh()
	}
}

// rebalanceLimits bounds a revocation that the group has asked for. A stopped
// subscription may have no reader to wait for.
func (l *Loop) rebalanceLimits(sub *subscription) limits {
	span := min(l.cfg.Member.RebalanceTimeout, l.cfg.MaxPollInterval)
	if l.classic {
		// The coordinator's clock may have started a heartbeat before the member heard.
		span -= min(l.cfg.Member.HeartbeatInterval, span/2)
	}
	if sub.phase != feed.PhaseRunning {
		span = min(span, l.cfg.CloseTimeout)
	}
	return within(l.now, span)
}

// grant begins a tenure. The topic must exist.
func (l *Loop) grant(sub *subscription, tp kafka.TopicPartition, key membership.Partition, from kafka.Position) {
	id := l.cluster.Topic(tp.Topic).ID
	base := sub.baseline[tp.Topic]
	spec := fetcher.Spec{
		TopicPartition: tp, TopicID: id, Share: sub.share, From: from, ToEnd: sub.ToEnd,
		Fresh: int(tp.Partition) >= base.partitions || metadata.Differ(base.id, id),
	}
	if was, ok := l.former[tp]; ok && (metadata.Differ(was.id, id) || was.deleted && id == kafka.TopicID{}) {
		// A position that a new Assign has chosen is meant for the new topic.
		if spec.Fresh || was.share == sub.share || from.Kind == kafka.AtCommitted {
			spec.Former = &was.Former
		}
	}
	p := &partition{
		TopicPartition: tp, sub: sub, key: key, quiet: from.Kind != kafka.AtCommitted && spec.Former == nil,
		fetch: l.fetcher.Add(spec), commit: offsets.NewEntry(tp, id),
	}
	var tenure context.Context
	tenure, p.endTenure = context.WithCancel(context.Background())
	p.lease = sub.Feed.NewLease(tenure, tp, sub.ManualMarks, p.quiet)
	l.parts[tp], l.ordered = p, nil
	sub.owned++
	// A pattern's topic must be asked for by name, or its deletion would not show.
	l.resubscribe = l.resubscribe || sub.Match != nil
	sub.Feed.SetExhausted(false)
	l.setStage(p, phaseGranted)
	l.changing().Assigned++
	if sub.phase != feed.PhaseRunning {
		l.halt(p)
	}
}

// remove ends a tenure whose lease has ended and whose commits are settled.
func (l *Loop) remove(p *partition) {
	if reached := p.lease.Snapshot(0).Reached; reached >= 0 {
		was := fetcher.Former{Position: reached, Committed: p.commit.Committed.Offset}
		l.former[p.TopicPartition] = former{was, p.fetch.TopicID, p.deleted, p.sub.share}
	}
	if done := p.commit.Done; l.assigns && done.Offset >= 0 {
		// Should the topic turn out to be there after all, reading goes on from here.
		p.sub.From[p.TopicPartition] = kafka.Position{Kind: kafka.AtOffset, Offset: done.Offset, Epoch: done.Epoch}
	}
	l.fetcher.Remove(p.fetch)
	delete(l.parts, p.TopicPartition)
	l.ordered, l.reassign, l.changedAt = nil, true, l.now
	l.setStage(p, phaseGone)
	if p.sub.owned--; p.sub.owned == 0 {
		l.resubscribe = true
	}
}

// reportChange ends a rebalance once nothing is moving.
func (l *Loop) reportChange() {
	if c := l.change; !c.since.IsZero() && len(l.moving) == 0 {
		c.Took, l.change = l.now.Sub(c.since), change{}
		l.log.Debug("the assignment has changed",
			slog.Int("assigned", c.Assigned), slog.Int("revoked", c.Revoked), slog.Int("lost", c.Lost), slog.Int("owned", len(l.parts)))
		l.log.Rebalance(c.Rebalance)
	}
}
