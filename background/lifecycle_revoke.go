package background

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/notify"
)

// halt stops fetching and delivering for good. Marks still work.
func (l *lifecycle) halt(p *partition) {
	p.offerRanges()
	p.lease.SetGate(lease.Halted, true)
	p.sub.Feed.DropChunks(p.lease)
	p.fetch.Halt()
	p.withdrawGapCall()
	if p.phase == phaseOnAssigned {
		l.withdrawCall(p.call)
	}
}

// revoke starts a partition's revocation, or brings its deadlines forward. The
// steps are the same for a rebalance, Unsubscribe and Close: halt; OnRevoked,
// which the reader runs once it has finished what it holds; end the lease;
// commit; release.
func (l *lifecycle) revoke(p *partition, by deadlines) {
	if p.revocation != nil {
		p.revocation.deadlines = p.revocation.capped(by)
		return
	}
	p.revocation = &revocation{deadlines: by}
	l.noteRebalance()
	l.rebalance.Revoked++
	l.halt(p)
	switch {
	case p.phase == phaseOnAssigned: // it is running, and its outcome decides
		l.watch(p)
	case p.phase == phaseGranted || !l.needsReader(p):
		l.setPhase(p, phaseReleasing)
	default:
		l.setPhase(p, phaseRevokeDue)
	}
}

// revokeForRebalance is revoke with the time that the group allows. A stopped
// subscription gets less, since it may have no reader to wait for.
func (l *lifecycle) revokeForRebalance(p *partition) {
	span := l.assignment.rules().revokeWithin
	if p.sub.phase != feed.PhaseRunning {
		span = min(span, l.cfg.CloseTimeout)
	}
	l.revoke(p, within(l.now, span))
}

// revokeDeleted revokes a partition whose topic is gone, with no commit.
func (l *lifecycle) revokeDeleted(p *partition) {
	p.deleted = true
	l.commits.cancel(p, sarama.ErrUnknownTopicOrPartition)
	l.revokeForRebalance(p)
}

// needsReader reports whether a halted partition must wait for the application:
// for a listener, for a record that it holds, or for a Commit that it owes.
func (l *lifecycle) needsReader(p *partition) bool {
	sub := p.sub
	switch {
	case sub.HasRevoked || sub.Feed.HasReader():
		return true
	case sub.phase != feed.PhaseStopped && (sub.HasOnLost || sub.Feed.PollOutstanding()):
		return true
	}
	holdsRecords := p.lease.Snapshot(math.MaxInt64).Unfinished > 0
	p.collectMarks()
	return holdsRecords || l.cfg.AutoCommit == 0 && p.commit.Dirty()
}

// forceRelease stops waiting for the reader of partitions that are being revoked.
// What is done is still committed, and the reader gets OnLost when it returns.
func (l *lifecycle) forceRelease(parts []*partition) {
	parts = slices.DeleteFunc(parts, func(p *partition) bool { return p.phase >= phaseReleasing })
	if len(parts) == 0 {
		return
	}
	l.report.log.Warn("a reader has not come back in time; releasing its partitions", slog.Int("partitions", len(parts)))
	l.takeFromReader(parts, context.DeadlineExceeded)
	for _, p := range parts {
		l.startLastCommit(p)
	}
	for _, c := range newCalls(feed.OnLost, parts...) {
		c.post()
	}
}

// takeFromReader ends leases and their callbacks. Queued callbacks are withdrawn first,
// or a reader that is freed by the end of a lease could still begin one. Running ones
// are cancelled last, so that they find the leases ended.
func (l *lifecycle) takeFromReader(parts []*partition, cause error) {
	for _, p := range parts {
		if p.call != nil {
			l.withdrawCall(p.call)
		}
		p.withdrawGapCall()
	}
	for _, p := range parts {
		p.endAssignment()
		p.endLease()
	}
	for _, p := range parts {
		if p.call != nil {
			p.call.cancel(cause)
		}
		if p.gapCall != nil {
			p.gapCall.cancel(cause)
		}
		p.call, p.gapCall = nil, nil
	}
}

// startLastCommit ends the lease and commits what is done.
func (l *lifecycle) startLastCommit(p *partition) {
	p.endAssignment()
	p.endLease()
	if l.cfg.AutoCommit > 0 {
		l.commits.queueCommit(p)
	}
	p.revocation.hasLastCommit, p.revocation.leaseEndedAt = p.commit.Pending(), l.now
	l.setPhase(p, phaseCommitting)
}

// releaseIfCommitted gives a partition up once its last commit has an outcome, or
// its time is up.
func (l *lifecycle) releaseIfCommitted(p *partition) {
	r := p.revocation
	switch {
	case p.deleted:
		r.hasLastCommit = false
	case !p.commit.Pending():
		p.deleted = l.topicIsMissing(p)
	case !l.reached(l.closing.commitDeadline(r)):
		return
	case l.topicIsMissing(p):
		l.commits.cancel(p, sarama.ErrUnknownTopicOrPartition)
	default:
		l.commits.cancel(p, p.commit.Delay(l.commits.coord.Err()))
	}
	if r.hasLastCommit && p.commit.Err != nil {
		l.reportUncommitted(p, p.commit.Err)
	}
	l.reportRepeats(p)
	l.remove(p)
	l.assignment.release(p)
}

// reportUncommitted records that a partition went with work that will be repeated.
func (l *lifecycle) reportUncommitted(p *partition, cause error) {
	err := p.commit.Failure(cause)
	l.report.warn("a partition was given up without its last commit", err)
	if p.sub.phase == feed.PhaseEnding {
		p.sub.ending.errs = append(p.sub.ending.errs, err)
	}
}

// loseAll gives every partition up at once, with no commit: others may own them.
func (l *lifecycle) loseAll(cause error) {
	l.report.last = cause
	parts := l.parts.all()
	if len(parts) == 0 {
		return
	}
	l.report.log.Warn("the member is out of its group; its partitions are lost", slog.Int("partitions", len(parts)), notify.Err(cause))
	cause = fmt.Errorf("%w: %w", fault.ErrNotAssigned, cause)
	l.takeFromReader(parts, cause)
	l.noteRebalance()
	// The reader leaves out those whose OnAssigned failed, or whose OnRevoked it has begun.
	known := l.parts.filter(func(p *partition) bool { return p.phase > phaseGranted && p.phase < phaseReleasing })
	for _, p := range parts {
		if p.sub.phase == feed.PhaseEnding && (p.commit.Pending() || l.cfg.AutoCommit > 0 && p.commit.Dirty()) {
			l.reportUncommitted(p, errors.Join(cause, l.commits.coord.Err()))
		}
		l.commits.cancel(p, cause)
		l.rebalance.Lost++
		if p.revocation != nil {
			l.rebalance.Revoked--
		}
		l.remove(p)
	}
	for _, c := range newCalls(feed.OnLost, known...) {
		c.awaited = c.sub.HasOnLost
		c.post()
	}
}

// remove forgets a partition whose lease has ended and whose commits are settled.
func (l *lifecycle) remove(p *partition) {
	l.parts.remove(l.now, p)
	l.fetcher.Remove(p.fetch)
	l.setPhase(p, phaseGone)
	l.reassign, l.changedAt = true, l.now
	l.resubscribe = l.resubscribe || p.sub.owned == 0
}
