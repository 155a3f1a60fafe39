package background

import (
	"maps"
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/offsets"
	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/membership"
)

// ask queues a commit of what is done in a partition.
func (l *Loop) ask(p *partition) {
	if p.collect(); !p.deleted && l.cfg.Member.Group != "" {
		l.commits.Ask(p.commit)
	}
}

// refresh is ask, for a commit that also heals one that arrived out of order.
func (l *Loop) refresh(p *partition) {
	if l.ask(p); p.live() && !p.deleted {
		l.commits.Repair(l.now, p.commit)
	}
}

// commitSoon commits a done that no record will bring back after a crash.
func (l *Loop) commitSoon(p *partition) {
	if l.cfg.AutoCommit > 0 {
		l.ask(p)
		l.again = true
	}
}

func (l *Loop) autoCommit() {
	switch {
	case l.cfg.AutoCommit == 0 || l.cfg.Member.Group == "" || len(l.parts) == 0:
		l.nextCommit = time.Time{}
		return
	case l.nextCommit.IsZero():
	case l.now.Before(l.nextCommit):
		return
	default:
		for _, p := range l.partitions() {
			if p.live() {
				l.refresh(p)
			}
		}
	}
	l.nextCommit = l.now.Add(l.cfg.AutoCommit)
}

func (l *Loop) onCommit(e events.Commit) {
	if l.cfg.Member.Group == "" {
		e.Done(fault.ErrNoGroup)
		return
	}
	var refused error
	for _, lease := range e.Leases {
		if p := l.tenant(lease); p == nil || p.deleted {
			refused = lease.Fault(-1, fault.ErrNotAssigned)
		}
	}
	entries := make([]*offsets.Entry, 0, len(l.parts))
	for _, p := range l.partitions() {
		l.refresh(p)
		entries = append(entries, p.commit)
	}
	l.commits.Wait(entries, l.now.Add(patience), func(err error) {
		if err == nil {
			err = refused
		}
		e.Done(err)
	})
}

func (l *Loop) onCommitOffsets(e events.CommitOffsets) {
	if l.cfg.Member.Group == "" {
		e.Done(fault.ErrNoGroup)
		return
	}
	parts, err := l.owned(slices.SortedFunc(maps.Keys(e.Offsets), kafka.TopicPartition.Compare)...)
	if i := slices.IndexFunc(parts, func(p *partition) bool { return p.deleted }); i >= 0 {
		err = parts[i].Fault(-1, sarama.ErrUnknownTopicOrPartition)
	}
	if err != nil {
		e.Done(err)
		return
	}
	entries := make([]*offsets.Entry, len(parts))
	for i, p := range parts {
		point := e.Offsets[p.TopicPartition]
		if point.Offset <= p.fetch.Position() {
			point.Epoch = p.fetch.EpochBefore(point.Offset)
		}
		p.lease.Replace(point.Offset)
		p.seen, p.commit.Done, entries[i] = point.Offset, point, p.commit
		l.commits.Force(p.commit)
	}
	l.commits.Wait(entries, l.now.Add(patience), e.Done)
}

// stamp is who commits; false while a member is out of its group. Only owned
// partitions have entries in the queue, and a loss abandons them.
func (l *Loop) stamp() (offsets.Stamp, bool) {
	stamp := offsets.Stamp{Group: l.cfg.Member.Group, Epoch: -1}
	if l.member == nil {
		return stamp, true
	}
	id, in := l.member.Identity()
	stamp.MemberID, stamp.InstanceID, stamp.Epoch = id.MemberID, id.InstanceID, id.Epoch
	return stamp, in
}

func (l *Loop) sendCommit() bool {
	stamp, in := l.stamp()
	if !in {
		return false
	}
	commit := l.commits.Next(l.now, stamp)
	if commit != nil {
		l.sendCoordinator(wire.LaneCoordinator, commit.Call, false, func(reply wire.Reply) { l.onCommitReply(commit, reply) })
		l.coord.main.commit = true
	}
	return commit != nil
}

// recall abandons the commits of a partition that is deleted or no longer owned. A
// request that waits for its connection must not go out afterwards.
func (l *Loop) recall(p *partition, cause error) {
	if f := l.coord.main; f != nil && f.commit && !f.dropped && p.commit.Pending() {
		f.dropped = true
		l.io.Drop(wire.Endpoint{Addr: f.addr, Lane: wire.LaneCoordinator})
	}
	l.commits.Abandon(p.commit, cause)
}

func (l *Loop) onCommitReply(commit *offsets.Commit, reply wire.Reply) {
	out := l.commits.Handle(l.now, commit, reply)
	l.log.Commit(l.now.Sub(commit.Sent), out.Err)
	l.coord.stale = l.coord.stale || out.Rediscover
	if out.Stale {
		stamp := commit.Stamp
		l.member.Doubt(membership.Identity{MemberID: stamp.MemberID, InstanceID: stamp.InstanceID, Epoch: stamp.Epoch})
	} else if out.Err != nil && reply.Err == nil {
		l.warn("commit", "a commit failed", out.Err)
	}
	if len(out.Unknown) > 0 {
		l.cluster.Refresh()
	}
	for _, e := range out.Refused {
		if p := l.parts[e.TopicPartition]; p != nil && p.commit == e && reply.Err == nil {
			l.report(p.sub, nil, "commit "+p.Topic, e.Failure(fault.DeniedBy(l.coord.addr, e.Err)))
		}
	}
}

// sendLookup asks for the committed offsets that partitions and callers wait for.
func (l *Loop) sendLookup() bool {
	asked := l.fetcher.WantsCommitted(l.now)
	var tps []kafka.TopicPartition
	for _, a := range asked {
		tps = append(tps, a.Partition.TopicPartition)
	}
	var queries []*query
	for _, q := range l.queries {
		if q.onCommitted != nil && q.retry.Due(l.now) {
			queries, tps = append(queries, q), append(tps, q.partitions...)
		}
	}
	if len(tps) == 0 {
		return false
	}
	lookup := offsets.NewLookup(l.cfg.Member.Group, tps)
	l.sendCoordinator(wire.LaneCoordinator, lookup.Call, false, func(reply wire.Reply) {
		found, rediscover := lookup.Read(reply)
		l.coord.stale = l.coord.stale || rediscover
		for _, a := range asked {
			f := found[a.Partition.TopicPartition]
			if a.Stands() && f.Err == nil && a.Partition.Former == nil {
				l.parts[a.Partition.TopicPartition].learn(f.Checkpoint)
			}
			f.Err = fault.DeniedBy(l.coord.addr, f.Err)
			l.fetcher.Committed(l.now, a, f)
		}
		for _, q := range queries {
			if !q.answered {
				q.onCommitted(found)
			}
		}
	})
	return true
}

// learn takes the offset that the group has committed.
func (p *partition) learn(committed kafka.Checkpoint) {
	if p.commit.Committed = committed; p.commit.Done.Offset < 0 {
		p.commit.Done = committed
	}
}
