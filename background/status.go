package background

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/coordinator"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/membership"
)

// unhealthyAfter is how long a failure that may pass can last before the consumer
// is not ready.
const unhealthyAfter = 10 * time.Second

// shownStates gives the state that a status shows for each of a member's own.
var shownStates = map[membership.State]kafka.MemberState{
	membership.StateIdle: kafka.StateIdle, membership.StateJoining: kafka.StateJoining, membership.StateReconciling: kafka.StateReconciling,
	membership.StateStable: kafka.StateStable, membership.StateLeaving: kafka.StateLeaving, membership.StateFailed: kafka.StateFailed,
	membership.StateClosed: kafka.StateLeaving,
}

// status describes the consumer. It changes nothing.
type status struct {
	*state
	report *reporter
	coord  *coordinator.Client
}

func (s status) snapshot() events.Status {
	member := s.assignment.Status()
	out := events.Status{
		Reason: cmp.Or(s.whyNotRunning(), s.whyNotInGroup(member), s.whyNotReading()), State: shownStates[member.State],
		Classic: member.Classic, Leader: member.Leader, Assignor: member.Assignor,
		MemberID: member.MemberID, Epoch: member.Epoch, Coordinator: s.coord.Addr(), LastHeartbeat: member.LastHeartbeat,
		LastError: cmp.Or(member.Err, s.coord.Err(), s.report.last), BufferedBytes: s.fetcher.Used(),
		UnreadPartitions: s.parts.unread, TopicIDs: map[string][16]byte{},
	}
	for _, sub := range s.subs.list {
		out.MissingTopics = append(out.MissingTopics, sub.missing...)
	}
	for _, p := range s.parts.filter((*partition).live) {
		out.Partitions = append(out.Partitions, s.partition(p))
		if !p.deleted && p.commit.TopicID != (kafka.TopicID{}) {
			out.TopicIDs[p.Topic] = p.commit.TopicID
		}
	}
	return out
}

func (s status) partition(p *partition) events.PartitionStatus {
	progress := p.lease.Snapshot(math.MaxInt64)
	out := events.PartitionStatus{
		TopicPartition: p.TopicPartition, Position: progress.Next, Done: p.done(progress), Committed: p.commit.Committed.Offset,
		End: p.fetch.End, Lag: -1, InFlight: progress.Unfinished, Oldest: progress.Oldest,
		Gate: p.fetch.Gate(s.now), Err: p.fetch.Failing.Err,
	}
	if from := progress.Next; from >= 0 && out.End >= 0 {
		if progress.Unfinished > 0 {
			from = min(from, progress.Oldest)
		}
		out.Lag = max(out.End-from, 0)
		if out.Lag > 0 {
			out.Behind = s.ageAt(p, from)
		}
	}
	switch {
	case p.revocation != nil:
		out.Gate = kafka.GateRevoking
	case p.sub.phase != feed.PhaseRunning:
		out.Gate = kafka.GateStopped
	case p.phase != phaseActive:
		out.Gate = kafka.GateAnnouncing
	case p.lease.BackPressured() && (out.Gate == kafka.GateOpen || out.Gate == kafka.GateBufferFull):
		out.Gate = kafka.GateBackPressure
	}
	return out
}

// ageAt estimates the age of the record at an offset.
func (s status) ageAt(p *partition, offset int64) time.Duration {
	sample, grew := p.lease.SampleAt(offset), p.fetch.Grew
	notFetched := sample.Offset < grew.Offset && grew.Offset <= offset
	if notFetched || sample.Time.IsZero() {
		sample.Time = grew.Time
	}
	if sample.Time.IsZero() {
		return 0
	}
	return max(s.now.Sub(sample.Time), 0)
}

// The next three say why the consumer is not ready, or return "".

func (s status) whyNotRunning() string {
	running := func(sub *subscription) bool { return sub.phase == feed.PhaseRunning }
	switch {
	case s.closing.called():
		return "the consumer is closing"
	case s.fatal != nil:
		return s.fatal.Error()
	case !s.subs.has(running):
		return "no subscription is running"
	case s.subs.has(func(sub *subscription) bool { return running(sub) && sub.reader.stalled }):
		return "a reader has been away for longer than the max poll interval"
	case s.report.blocker != nil && s.now.Sub(s.report.blockedAt) < repeatAfter:
		return s.report.blocker.Error()
	}
	return ""
}

func (s status) whyNotInGroup(member membership.Status) string {
	failing := member.Err != nil || s.coord.Err() != nil || s.coord.Silence(s.now) > unhealthyAfter
	sinceHeartbeat := s.now.Sub(member.LastHeartbeat)
	switch {
	case !s.assignment.rules().inGroup:
	case member.State != membership.StateStable && member.State != membership.StateReconciling:
		return "not in the group"
	case failing && sinceHeartbeat > unhealthyAfter:
		return fmt.Sprintf("no heartbeat has been accepted for %v", sinceHeartbeat.Round(time.Second))
	case s.rebalanceIsOverdue(member):
		return fmt.Sprintf("the group has been rebalancing for %v", s.now.Sub(member.ReconcilingSince).Round(time.Second))
	}
	return ""
}

// rebalanceIsOverdue allows a rebalance one session if the member has nothing to
// read meanwhile. Otherwise it also allows the time that a revocation may take.
func (s status) rebalanceIsOverdue(member membership.Status) bool {
	limit := s.assignment.rules().session
	if s.parts.count() > 0 {
		limit += s.cfg.Member.RebalanceTimeout
	}
	return member.State == membership.StateReconciling && !member.ReconcilingSince.IsZero() && s.now.Sub(member.ReconcilingSince) > limit
}

func (s status) whyNotReading() string {
	if since := s.cluster.RebootstrapSince(); !since.IsZero() && s.now.Sub(since) > unhealthyAfter {
		return "a broker has said to start again from the seeds, and no seed gives metadata"
	}
	for _, p := range s.parts.all() {
		if f := p.fetch.Failing; f.Err != nil && (f.Decision || s.now.Sub(f.Since) > unhealthyAfter) {
			return p.Fault(p.fetch.Position(), f.Err).Error()
		}
	}
	return ""
}
