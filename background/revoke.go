package background

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/notify"
)

// halt stops fetching and delivering for good. Marks still work.
func (l *Loop) halt(p *partition) {
	p.lease.SetGate(lease.Halted, true)
	p.sub.Feed.DropChunks(p.lease)
	l.fetcher.Halt(p.fetch)
	l.dropGapCall(p)
	if p.phase == phaseAnnouncing {
		l.withdrawCall(p.call)
	}
}

// revoke starts a partition's revocation, or brings its deadlines forward. The
// steps are the same for a rebalance, Unsubscribe and Close: halt; OnRevoked,
// which the reader runs once it has finished what it holds; end the lease;
// commit; release.
func (l *Loop) revoke(p *partition, by limits) {
	if p.limits.shorten(by); p.leaving {
		return
	}
	p.leaving = true
	l.changing().Revoked++
	l.halt(p)
	switch {
	case p.phase == phaseAnnouncing: // OnAssigned is running; its outcome decides
	case p.phase == phaseGranted || l.needsNoReader(p):
		l.setStage(p, phaseReleasing)
	default:
		l.setStage(p, phaseRevokeDue)
	}
}

// needsNoReader reports whether a halted partition has nothing to wait for: no
// record is out, no Commit is owed, and nobody listens for its going.
func (l *Loop) needsNoReader(p *partition) bool {
	sub := p.sub
	if sub.HasRevoked || sub.Feed.HasReader() || sub.phase != feed.PhaseStopped && (sub.HasOnLost || sub.Feed.PollOutstanding()) {
		return false
	}
	idle := p.lease.Snapshot(math.MaxInt64).Unfinished == 0
	p.collect()
	return idle && (l.cfg.AutoCommit > 0 || !p.commit.Dirty())
}

// txnDeadline ends the wait for a partition's open transaction.
func (l *Loop) txnDeadline(p *partition) time.Time {
	at := l.effective(p.limits).readersBy
	if l.closing != nil {
		at = earlier(at, l.closing.patience)
	}
	return at
}

// movePartitions takes each partition that is coming or going one step on.
func (l *Loop) movePartitions() {
	var announce, revoke, overdue []*partition
	for _, p := range l.moving {
		switch p.phase {
		case phaseGranted:
			if p.sub.phase == feed.PhaseRunning && p.announce.Due(l.now) {
				announce = append(announce, p)
			}
		case phaseRevokeDue:
			revoke = append(revoke, p)
		case phaseAnnouncing, phaseRevoking:
			if p.leaving && !l.now.Before(l.cutTime(p.sub, p.limits)) {
				overdue = append(overdue, p)
			} else if p.leaving && !l.now.Before(l.effective(p.limits).readersBy) {
				p.call.cancel(context.DeadlineExceeded)
			}
		case phaseReleasing:
			if !p.inTxn || !l.now.Before(l.txnDeadline(p)) {
				l.lastCommit(p)
			}
		case phaseCommitting:
			l.release(p)
		case phaseActive, phaseGone:
		}
	}
	l.postCalls(feed.OnRevoked, revoke)
	l.postCalls(feed.OnAssigned, announce)
	l.cut(overdue)
	l.moving = slices.DeleteFunc(l.moving, func(p *partition) bool {
		resting := p.phase == phaseActive || p.phase == phaseGone || p.phase == phaseGranted && p.sub.phase != feed.PhaseRunning
		p.listed = !resting
		return resting
	})
	l.reportChange()
}

// cut stops waiting for the reader of partitions that are leaving. What is done
// is still committed, and the reader gets OnLost when it returns.
func (l *Loop) cut(parts []*partition) {
	parts = slices.DeleteFunc(parts, func(p *partition) bool { return p.phase >= phaseReleasing })
	if len(parts) == 0 {
		return
	}
	l.log.Warn("a reader has not come back in time; releasing its partitions", slog.Int("partitions", len(parts)))
	l.interrupt(parts, context.DeadlineExceeded)
	for _, p := range parts {
		l.lastCommit(p)
	}
	l.postLost(parts, false)
}

// interrupt takes partitions from their reader. The leases end first, so that a
// callback that is cancelled finds them ended.
func (l *Loop) interrupt(parts []*partition, cause error) {
	for _, p := range parts {
		p.endTenure()
		p.endLease()
	}
	l.abortCalls(parts, cause)
}

// lastCommit ends the lease and commits what is done.
func (l *Loop) lastCommit(p *partition) {
	p.endTenure()
	p.endLease()
	if l.cfg.AutoCommit > 0 {
		l.ask(p)
	}
	p.final, p.endedAt = p.commit.Pending(), l.now
	l.setStage(p, phaseCommitting)
}

// release gives a partition up once its last commit has an outcome.
func (l *Loop) release(p *partition) {
	switch {
	case p.deleted:
		p.final = false
	case !p.commit.Pending():
		p.deleted = l.vanishing(p)
	case l.now.Before(l.commitDeadline(p)):
		return
	case l.vanishing(p):
		l.recall(p, sarama.ErrUnknownTopicOrPartition)
	default:
		l.recall(p, p.commit.Delay(l.coord.err))
	}
	if p.final && p.commit.Err != nil {
		l.notCommitted(p, p.commit.Err)
	}
	l.remove(p)
	if l.member != nil {
		l.member.Release(p.key)
	}
}

// notCommitted records that a partition went with work that will be repeated.
func (l *Loop) notCommitted(p *partition, cause error) {
	err := p.commit.Failure(cause)
	l.warn("last commit", "a partition was given up without its last commit", err)
	if p.sub.phase == feed.PhaseEnding {
		p.sub.errs = append(p.sub.errs, err)
	}
}

// lose ends every tenure at once, with no commit: others may own the partitions.
func (l *Loop) lose(cause error) {
	l.reports.last = cause
	parts := l.partitions()
	if len(parts) == 0 {
		return
	}
	l.log.Warn("the member is out of its group; its partitions are lost", slog.Int("partitions", len(parts)), notify.Err(cause))
	cause = fmt.Errorf("%w: %w", fault.ErrNotAssigned, cause)
	l.interrupt(parts, cause)
	var told []*partition
	for _, p := range parts {
		if p.phase > phaseGranted && p.phase < phaseReleasing {
			told = append(told, p)
		}
		if p.sub.phase == feed.PhaseEnding && (p.commit.Pending() || l.cfg.AutoCommit > 0 && p.commit.Dirty()) {
			l.notCommitted(p, errors.Join(cause, l.coord.err))
		}
		l.recall(p, cause)
		change := l.changing()
		if change.Lost++; p.leaving {
			change.Revoked--
		}
		l.remove(p)
	}
	l.postLost(told, true)
}

func (l *Loop) wakePartitions(alarm *backoff.Alarm) {
	for _, p := range l.moving {
		switch {
		case p.phase == phaseCommitting:
			alarm.Add(l.commitDeadline(p))
		case p.phase == phaseReleasing:
			alarm.Add(l.txnDeadline(p))
		case p.leaving:
			alarm.Add(l.cutTime(p.sub, p.limits))
			alarm.Add(l.effective(p.limits).readersBy)
		default:
			alarm.Add(p.announce.At())
		}
	}
}
