package background

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/coordinator"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/offsets"
	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/membership"
)

// committer decides what is committed and when, and sends it.
type committer struct {
	*state
	report  *reporter
	coord   *coordinator.Client
	refresh *offsetRefresh
	queue   offsets.Queue
	// nextPeriodic is when auto-commit is due, or zero.
	nextPeriodic time.Time
	// inFlight is the commit that has no reply yet, or nil.
	inFlight *offsets.Commit
	// afterRefresh holds the calls of GroupMetadata that wait for a refresh in flight.
	afterRefresh []events.GroupMetadata
}

// queueCommit queues a commit of what is done in a partition.
func (c *committer) queueCommit(p *partition) {
	p.collectMarks()
	if !p.deleted && c.cfg.Member.Group != "" {
		c.queue.Ask(p.commit)
	}
}

// queueCommitWithRepair also sends an unchanged offset if an earlier request timed
// out, because that request may still reach the broker and undo a later one.
func (c *committer) queueCommitWithRepair(p *partition) {
	c.queueCommit(p)
	if p.canCommit() {
		c.queue.Repair(c.now, p.commit)
	}
}

// commitStartOffset commits an offset that the reset policy or a gap chose, so that
// a restart does not choose again.
func (c *committer) commitStartOffset(p *partition) {
	if c.cfg.AutoCommit > 0 {
		c.queueCommit(p)
		c.again = true
	}
}

// tick makes the periodic commits.
func (c *committer) tick() {
	c.refresh.tick()
	switch {
	case c.cfg.AutoCommit == 0 || c.cfg.Member.Group == "" || c.parts.count() == 0:
		c.nextPeriodic = time.Time{}
	case c.nextPeriodic.IsZero():
		c.nextPeriodic = c.now.Add(c.cfg.AutoCommit)
	case c.reached(c.nextPeriodic):
		c.nextPeriodic = c.now.Add(c.cfg.AutoCommit)
		for _, p := range c.parts.filter((*partition).live) {
			c.queueCommitWithRepair(p)
		}
	}
}

func (c *committer) wake(alarm *backoff.Alarm) {
	c.queue.Wake(alarm)
	alarm.Add(c.nextPeriodic)
	alarm.Add(c.refresh.next)
}

// setDeadline makes the last commits fit into the time that is left.
func (c *committer) setDeadline(by deadlines) {
	c.coord.SetDeadline(c.now, by.finishBy.Add(-minLeaveWait), by.finishBy)
	c.queue.Hurry()
}

func (c *committer) onCommit(e events.Commit) {
	if c.cfg.Member.Group == "" {
		e.Done(fault.ErrNoGroup)
		return
	}
	var refused error
	for _, l := range e.Leases {
		if p := c.parts.ofAssignment(l); p == nil || p.deleted {
			refused = l.Fault(-1, fault.ErrNotAssigned)
		}
	}
	entries := make([]*offsets.Entry, 0, c.parts.count())
	for _, p := range c.parts.all() {
		c.queueCommitWithRepair(p)
		entries = append(entries, p.commit)
	}
	c.queue.Wait(entries, c.now.Add(requestTimeout), func(err error) { e.Done(cmp.Or(err, refused)) })
}

func (c *committer) onCommitOffsets(e events.CommitOffsets) {
	if c.cfg.Member.Group == "" {
		e.Done(fault.ErrNoGroup)
		return
	}
	parts, err := c.parts.owned(slices.SortedFunc(maps.Keys(e.Offsets), kafka.TopicPartition.Compare)...)
	if i := slices.IndexFunc(parts, func(p *partition) bool { return p.deleted }); i >= 0 {
		err = parts[i].Fault(-1, sarama.ErrUnknownTopicOrPartition)
	}
	if i := slices.IndexFunc(parts, (*partition).isLossPending); i >= 0 {
		err = parts[i].Fault(-1, fault.ErrNotAssigned)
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
		p.dropRanges()
		p.collected, p.commit.Done, entries[i] = point.Offset, point, p.commit
		c.queue.Force(p.commit)
		p.lease.SetRangesLimit(0) // if the partition is halted, Run must fill its holes after all
	}
	c.queue.Wait(entries, c.now.Add(requestTimeout), e.Done)
}

// send sends the commit that is due, and reports whether there was one. Nothing is
// committed while a member is out of its group.
func (c *committer) send() bool {
	id, inGroup := c.assignment.Identity()
	if !inGroup {
		return false
	}
	stamp := offsets.Stamp{Group: c.cfg.Member.Group, MemberID: id.MemberID, InstanceID: id.InstanceID, Epoch: id.Epoch}
	commit := c.queue.Next(c.now, stamp)
	if commit == nil {
		commit = c.refresh.Next(c.now, stamp)
	}
	if commit == nil {
		return false
	}
	c.inFlight = commit
	c.coord.Send(c.now, coordinator.Request{Call: commit.Call, Kind: wire.ConnCoordinator}, func(_ time.Time, reply wire.Reply) {
		c.inFlight = nil
		if commit.Refresh && reply.Err != nil {
			c.refresh.strayUntil = c.now.Add(offsets.StrayLife)
		}
		c.onReply(commit, id, reply)
		for _, e := range c.afterRefresh {
			e.Send(c.groupMetadata(e.Leases))
		}
		c.afterRefresh = nil
	})
	return true
}

func (c *committer) onReply(commit *offsets.Commit, id membership.Identity, reply wire.Reply) {
	out := c.queue.Handle(c.now, commit, reply)
	if !commit.Refresh {
		c.report.log.Commit(c.now.Sub(commit.Sent), out.Err)
	}
	if out.Rediscover {
		c.coord.Rediscover()
	}
	if out.Stale {
		c.assignment.CheckMembership(id)
	} else if out.Err != nil && reply.Err == nil {
		c.report.warn("a commit failed", out.Err)
	}
	if len(out.Unknown) > 0 {
		c.cluster.Refresh()
	}
	for _, e := range out.Refused {
		if p := c.parts.get(e.TopicPartition); p != nil && p.commit == e && reply.Err == nil {
			c.report.toReader(p.sub, nil, "commit "+p.Topic, e.Failure(fault.DeniedBy(c.coord.Addr(), e.Err)))
		}
	}
}

// cancel abandons the commits of a partition that is deleted or no longer owned. A
// request that still waits for its connection must not go out afterwards.
func (c *committer) cancel(p *partition, cause error) {
	if c.inFlight != nil && (c.inFlight.Refresh || p.commit.Pending()) {
		c.coord.Abort()
	}
	c.queue.Abandon(p.commit, cause)
}
