package background

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/membership"
)

// unhealthyAfter is how long a failure that may pass is borne before the
// consumer is not ready.
const unhealthyAfter = 10 * time.Second

// stateNames are those of the root package's MemberState.
var stateNames = map[membership.State]string{
	membership.StateIdle: "idle", membership.StateJoining: "joining", membership.StateReconciling: "reconciling",
	membership.StateStable: "stable", membership.StateLeaving: "leaving", membership.StateFailed: "failed",
	membership.StateClosed: "leaving",
}

func (l *Loop) status() events.Status {
	// What came earlier in this turn should show.
	l.reconcile()
	l.announce()
	var member membership.Status
	if l.member != nil {
		member = l.member.Status()
	}
	s := events.Status{
		Reason: l.notReady(member), State: stateNames[member.State],
		Classic: member.Classic, Leader: member.Leader, Assignor: member.Assignor,
		MemberID: member.MemberID, Epoch: member.Epoch, Coordinator: l.coord.addr, LastHeartbeat: member.LastHeartbeat,
		LastError: l.reports.last, BufferedBytes: l.fetcher.Used(),
	}
	if member.Err != nil {
		s.LastError = member.Err
	} else if l.coord.err != nil {
		s.LastError = l.coord.err
	}
	for _, sub := range l.subs {
		s.MissingTopics = append(s.MissingTopics, sub.missing...)
	}
	for _, p := range l.partitions() {
		if p.live() {
			s.Partitions = append(s.Partitions, l.partitionStatus(p))
		}
	}
	return s
}

func (l *Loop) partitionStatus(p *partition) events.PartitionStatus {
	p.collect()
	progress := p.lease.Snapshot(math.MaxInt64)
	s := events.PartitionStatus{
		TopicPartition: p.TopicPartition, Position: progress.Next, Done: p.commit.Done.Offset, Committed: p.commit.Committed.Offset,
		End: p.fetch.End, Lag: -1, InFlight: progress.Unfinished, Oldest: progress.Oldest,
		Gate: l.fetcher.Gate(p.fetch), Err: p.fetch.Err,
	}
	if from := progress.Next; from >= 0 && s.End >= 0 {
		if progress.Unfinished > 0 {
			from = min(from, progress.Oldest)
		}
		s.Lag = max(s.End-from, 0)
	}
	switch {
	case p.leaving:
		s.Gate = "revoking"
	case p.sub.phase != feed.PhaseRunning:
		s.Gate = "stopped"
	case p.phase != phaseActive:
		s.Gate = "announcing"
	case p.lease.BackPressured() && (s.Gate == "" || s.Gate == "buffer-full"):
		s.Gate = "back-pressure"
	}
	return s
}

// notReady says why the consumer should get no traffic, or returns "".
func (l *Loop) notReady(member membership.Status) string {
	running := func(sub *subscription) bool { return sub.phase == feed.PhaseRunning }
	switch {
	case l.closing != nil:
		return "the consumer is closing"
	case l.fatal != nil:
		return l.fatal.Error()
	case !slices.ContainsFunc(l.subs, running):
		return "no subscription is running"
	case slices.ContainsFunc(l.subs, func(sub *subscription) bool { return running(sub) && sub.withdrawn }):
		return "a reader has been away for longer than the max poll interval"
	case l.reports.blocker != nil && l.now.Sub(l.reports.blockedAt) < repeatAfter:
		return l.reports.blocker.Error()
	case l.member == nil:
	case member.State != membership.StateStable && member.State != membership.StateReconciling:
		return "not in the group"
	case (member.Err != nil || l.coord.err != nil || l.coord.main != nil && l.now.Sub(l.coord.main.sent) > unhealthyAfter) &&
		l.now.Sub(member.LastHeartbeat) > unhealthyAfter:
		return fmt.Sprintf("no heartbeat has been accepted for %v", l.now.Sub(member.LastHeartbeat).Round(time.Second))
	}
	for _, p := range l.partitions() {
		if f := p.fetch; f.Err != nil && (f.Decision || l.now.Sub(f.FailingSince) > unhealthyAfter) {
			return p.Fault(f.Position(), f.Err).Error()
		}
	}
	return ""
}
