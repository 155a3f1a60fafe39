package background

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/offsets"
)

// lifecycle takes each partition through its phases. This file has the way in,
// and lifecycle_revoke.go the way out. The scripts in testdata show both.
type lifecycle struct {
	*state
	report  *reporter
	commits *committer
	// moving lists the partitions whose phase tick must look at.
	moving   []*partition
	isMoving map[*partition]bool
	// inOnAssigned counts the partitions in that phase, which are not listed while
	// they only wait for the callback.
	inOnAssigned int
	// rebalance counts the partitions that have moved since rebalanceStart, for the hooks.
	rebalance      notify.Rebalance
	rebalanceStart time.Time
}

func newLifecycle(s *state, report *reporter, commits *committer) *lifecycle {
	return &lifecycle{state: s, report: report, commits: commits, isMoving: map[*partition]bool{}}
}

func (l *lifecycle) setPhase(p *partition, to phase) {
	if p.phase == phaseOnAssigned {
		l.inOnAssigned--
	}
	if to == phaseOnAssigned {
		l.inOnAssigned++
	}
	p.phase, l.again = to, true
	l.watch(p)
}

// watch makes tick look at a partition.
func (l *lifecycle) watch(p *partition) {
	if !l.isMoving[p] {
		l.isMoving[p] = true
		l.moving = append(l.moving, p)
	}
}

// grant begins to own a partition. It is not fetched until OnAssigned has returned nil.
func (l *lifecycle) grant(g grant) {
	spec := l.fetchSpec(g)
	start := startByGroup
	if g.from.Kind != kafka.AtCommitted && spec.PreviousTopic == nil {
		start = startByApplication
	}
	ctx, cancel := context.WithCancel(context.Background())
	p := &partition{
		TopicPartition: g.TopicPartition, sub: g.sub, endAssignment: cancel,
		fetch: l.fetcher.Add(spec), commit: offsets.NewEntry(g.TopicPartition, spec.TopicID),
		ranges: newRangeState(l.cfg, g.sub.Subscribe, spec.TopicID),
	}
	p.startLease(ctx, start)
	l.parts.add(p)
	l.assignment.hold(p)
	// A pattern's topic must be asked for by name, or its deletion would not show.
	if g.sub.Match != nil {
		l.resubscribe = true
		l.report.patternTopic(g.sub.Pattern, g.Topic)
	}
	l.setPhase(p, phaseGranted)
	l.noteRebalance()
	l.rebalance.Assigned++
	if g.sub.phase != feed.PhaseRunning {
		l.halt(p)
	}
}

func (l *lifecycle) fetchSpec(g grant) fetcher.Spec {
	id, base := l.cluster.Topic(g.Topic).ID, g.sub.baseline[g.Topic]
	spec := fetcher.Spec{
		TopicPartition: g.TopicPartition, TopicID: id, Quota: g.sub.quota, From: g.from, ToEnd: g.sub.ToEnd,
		Fresh: int(g.Partition) >= base.partitions || metadata.Differ(base.id, id),
	}
	if spec.Fresh && g.from == kafka.At(kafka.Latest) {
		// The partition did not exist when Assign asked for its end, so every record is new.
		spec.From = kafka.At(kafka.Earliest)
	}
	last, wasRead := l.parts.released[g.TopicPartition]
	recreated := wasRead && (metadata.Differ(last.id, id) || last.deleted && id == kafka.TopicID{})
	// A position that a new Assign has chosen is meant for the new topic.
	if recreated && (spec.Fresh || last.owner == g.sub.Feed.Owner || g.from.Kind == kafka.AtCommitted) {
		spec.PreviousTopic = &last.PreviousTopic
	}
	return spec
}

// tick takes each partition that is coming or going one step on.
func (l *lifecycle) tick() {
	var assigned, revoked, overdue []*partition
	for _, p := range l.moving {
		switch p.phase {
		case phaseGranted:
			if p.sub.phase == feed.PhaseRunning && p.onAssignedRetry.Due(l.now) {
				assigned = append(assigned, p)
			}
		case phaseRevokeDue:
			revoked = append(revoked, p)
		case phaseOnAssigned, phaseOnRevoked:
			switch r := p.revocation; {
			case r == nil:
			case l.reached(l.closing.readerDeadline(p.sub, r.deadlines)):
				overdue = append(overdue, p)
			case l.reached(r.capped(l.closing.deadlines).readersBy):
				p.call.cancel(context.DeadlineExceeded)
			}
		case phaseReleasing:
			if p.txn == nil || l.reached(l.closing.txnDeadline(p.revocation)) {
				l.startLastCommit(p)
			}
		case phaseCommitting:
			l.releaseIfCommitted(p)
		case phaseActive, phaseGone:
		}
	}
	l.postCalls(feed.OnRevoked, revoked, phaseOnRevoked)
	l.postCalls(feed.OnAssigned, assigned, phaseOnAssigned)
	l.forceRelease(overdue)
	l.moving = slices.DeleteFunc(l.moving, func(p *partition) bool {
		atRest := p.atRest()
		if atRest {
			delete(l.isMoving, p)
		}
		return atRest
	})
	l.reportRebalance()
}

// atRest reports whether only an event can take the partition further.
func (p *partition) atRest() bool {
	switch p.phase {
	case phaseGranted:
		return p.sub.phase != feed.PhaseRunning
	case phaseOnAssigned:
		return p.revocation == nil
	default:
		return p.phase == phaseActive || p.phase == phaseGone
	}
}

func (l *lifecycle) postCalls(kind feed.CallbackKind, parts []*partition, next phase) {
	for _, c := range newCalls(kind, parts...) {
		for _, p := range c.parts {
			p.call = c
			l.setPhase(p, next)
			if p.revocation != nil {
				c.Deadline = backoff.Earlier(c.Deadline, p.revocation.capped(l.closing.deadlines).readersBy)
			}
		}
		c.post()
	}
}

// withdrawCall takes OnAssigned or OnRevoked back, unless the reader has begun it.
// The callback is then due again for all its partitions.
func (l *lifecycle) withdrawCall(c *call) {
	if !c.withdraw() {
		return
	}
	due := phaseRevokeDue
	if c.Kind == feed.OnAssigned {
		due = phaseGranted
	}
	for _, p := range c.parts {
		if p.call == c {
			p.call = nil
			l.setPhase(p, due)
		}
	}
}

func (l *lifecycle) onCallbackDone(c *call, err error) {
	for _, p := range c.parts {
		if p.call != c {
			continue
		}
		p.call = nil
		switch {
		case c.Kind == feed.OnRevoked, err != nil && p.revocation != nil:
			l.setPhase(p, phaseReleasing)
		case err != nil:
			p.onAssignedRetry.Fail(l.now)
			l.setPhase(p, phaseGranted)
		case p.revocation != nil:
			l.setPhase(p, phaseRevokeDue)
		default:
			l.setPhase(p, phaseActive)
			p.ranges.ownStart = p.start == startByApplication
			p.fetch.Start()
			l.commits.refresh.onAssigned(p)
		}
	}
}

func (l *lifecycle) noteRebalance() {
	l.changedAt, l.rebalanceStart = l.now, backoff.Earlier(l.rebalanceStart, l.now)
}

// reportRebalance tells the hooks of a rebalance once nothing is moving.
func (l *lifecycle) reportRebalance() {
	if l.rebalanceStart.IsZero() || len(l.moving) > 0 || l.inOnAssigned > 0 {
		return
	}
	r := l.rebalance
	r.Took = l.now.Sub(l.rebalanceStart)
	l.rebalance, l.rebalanceStart = notify.Rebalance{}, time.Time{}
	l.report.log.Debug("the assignment has changed",
		slog.Int("assigned", r.Assigned), slog.Int("revoked", r.Revoked), slog.Int("lost", r.Lost), slog.Int("owned", l.parts.count()))
	l.report.log.Rebalance(r)
}

func (l *lifecycle) wake(alarm *backoff.Alarm) {
	for _, p := range l.moving {
		switch r := p.revocation; {
		case r == nil:
			alarm.Add(p.onAssignedRetry.At())
		case p.phase == phaseCommitting:
			alarm.Add(l.closing.commitDeadline(r))
		case p.phase == phaseReleasing:
			alarm.Add(l.closing.txnDeadline(r))
		default:
			alarm.Add(l.closing.readerDeadline(p.sub, r.deadlines))
			alarm.Add(r.capped(l.closing.deadlines).readersBy)
		}
	}
}
