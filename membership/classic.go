package membership

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/assign"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/wire"
)

// phase is a classic member's place in the round of join and sync.
type phase uint8

const (
	phaseOut       phase = iota // not in the group, and not trying to be
	phasePreparing              // a join is wanted
	phaseJoining                // JoinGroup is in flight
	phasePlanning               // the leader waits for metadata, then for its strategy
	phaseSyncing                // SyncGroup is due or in flight
	phaseStable
	phaseLeaving
)

// completing is the time between join and sync, when the coordinator accepts
// heartbeats but no commits.
func (p phase) completing() bool { return p == phasePlanning || p == phaseSyncing }

// Classic is a member under the classic protocol, in which the members join in
// rounds and one of them, the leader, assigns the partitions.
type Classic struct {
	cfg Config
	out Output
	ownership

	subscribed bool
	topics     []string // named and matched, sorted; replaced, never changed

	phase     phase
	entry     groupEntry
	step      step
	round     joinRound
	session   session
	watch     *topicWatch // nil for a follower that has no plan to check
	planCheck planCheck
	strategy  strategyRunner
	health    health
}

// step is the join, sync or leave that the phase calls for.
type step struct {
	inFlight *Request
	retry    backoff.Timer
	leaveBy  time.Time // when an unanswered leave is given up
}

// groupEntry is what the member knows of its entry at the coordinator.
type groupEntry struct {
	memberID string
	// generation is that of the last join, or assign.NoGeneration once lost.
	generation int32
	// joinUnanswered means that a join was sent and none has succeeded since. The
	// coordinator may have moved on to a generation that is not known here.
	joinUnanswered bool
}

func (e *groupEntry) inGroup() bool { return e.generation != assign.NoGeneration }

// exists reports whether a leave has anything to name. A static member whose
// join went unanswered has its instance id.
func (e *groupEntry) exists(static bool) bool { return e.memberID != "" || static && e.joinUnanswered }

// forget notes that the coordinator has no entry for this member.
func (e *groupEntry) forget() { e.memberID, e.joinUnanswered = "", false }

// missedGeneration reports whether a join's reply shows that the group has been
// through a generation that may have given this member's partitions to others.
func (e *groupEntry) missedGeneration(resp *kmsg.JoinGroupResponse) bool {
	if resp.MemberID != e.memberID {
		return true
	}
	// A group with no leader is run by the broker under KIP-848. Its generations
	// are member epochs, which skip, and it moves nothing that is still claimed.
	advance := resp.Generation - e.generation
	return resp.LeaderID != "" && advance != 0 && advance != 1
}

var (
	_ Member = (*Classic)(nil)
	_ Leader = (*Classic)(nil)
)

// NewClassic returns an idle member. Timeouts that are zero get Kafka's
// defaults, and at least three heartbeats are fitted into a session.
func NewClassic(cfg Config) *Classic {
	cfg.SessionTimeout = cmp.Or(cfg.SessionTimeout, 45*time.Second)
	cfg.RebalanceTimeout = cmp.Or(cfg.RebalanceTimeout, 5*time.Minute)
	cfg.HeartbeatInterval = min(cmp.Or(cfg.HeartbeatInterval, 3*time.Second), cfg.SessionTimeout/3)
	cfg.UserData, cfg.Strategies = bytes.Clone(cfg.UserData), slices.Clone(cfg.Strategies)
	if len(cfg.Strategies) == 0 {
		cfg.Strategies = assign.Default()
	}
	return &Classic{
		cfg: cfg, ownership: ownership{held: Set{}},
		entry: groupEntry{generation: assign.NoGeneration}, round: joinRound{previousGeneration: assign.NoGeneration},
	}
}

// Subscribe implements Member.
func (c *Classic) Subscribe(s Subscription) {
	var topics []string
	if !s.Empty() {
		topics = sortedUnion(s.Topics, s.Matched)
	}
	if c.health.closed || c.subscribed != s.Empty() && slices.Equal(c.topics, topics) {
		return
	}
	c.subscribed, c.topics = !s.Empty(), topics
	c.round.rejectedAssignment = false
	c.setTarget(c.target.inTopics(topics))
	// A round that is under way runs to its end, where the change is noticed.
	if c.phase == phaseStable || c.phase == phasePreparing {
		c.rejoin(reasonSubscription, afterRevoking)
	}
	c.joinOrLeave()
}

// Announced implements Member.
func (c *Classic) Announced() bool {
	if !c.subscribed {
		return c.phase == phaseOut
	}
	return c.entry.inGroup() && slices.Equal(c.round.acceptedTopics, c.topics) && slices.Equal(c.round.sentTopics, c.topics)
}

// Release implements Member.
func (c *Classic) Release(p Partition) {
	delete(c.held, p)
	c.joinOrLeave()
}

// Tick implements Member.
func (c *Classic) Tick(now time.Time) {
	c.checkSession(now)
	if c.watch.takeRefresh(now) {
		c.out.Refresh = true
	}
	if reason, when := c.watch.needsRebalance(now, c.phase); reason != "" {
		c.rejoin(reason, when)
	}
	c.joinOrLeave()
	c.checkLeave(now)
	c.runStrategy(now)
	c.health.noteState(now, c.state())
}

// Next implements Member.
func (c *Classic) Next(now time.Time, conn wire.ConnKind) *Request {
	c.Tick(now)
	switch {
	case conn == wire.ConnCoordinator && c.phase == phaseLeaving:
		return c.nextLeave(now)
	case conn == wire.ConnCoordinator && c.entry.inGroup() && c.session.isDue(now, c.phase):
		return c.session.nextHeartbeat(now, &c.cfg, c.entry, c.phase)
	case conn == wire.ConnCoordinator && c.phase == phaseStable && c.watch.hasCounts():
		return c.planCheck.next(now, c.cfg.Group)
	case conn == wire.ConnJoin && c.mayJoin(now) && c.round.offerIsCurrent:
		c.step.inFlight = c.round.joinRequest(now, &c.cfg, c.entry, c.topics, c.owned())
		c.phase, c.entry.joinUnanswered = phaseJoining, true
		return c.step.inFlight
	case conn == wire.ConnJoin && c.phase == phaseSyncing && c.step.inFlight == nil:
		c.step.inFlight = c.round.syncRequest(now, &c.cfg, c.entry, c.watch)
		return c.step.inFlight
	default:
		return nil
	}
}

// Handle implements Member.
func (c *Classic) Handle(now time.Time, req *Request, reply wire.Reply) {
	if req == nil {
		return
	}
	// A reply that sat unread while the process was paused must not revive the session.
	c.checkSession(now)
	switch req {
	case c.session.inFlight:
		c.handleHeartbeat(now, req, reply)
	case c.planCheck.inFlight:
		c.handlePlanCheck(now, reply)
	case c.step.inFlight:
		c.step.inFlight = nil
		switch req.Req.(type) {
		case *kmsg.JoinGroupRequest:
			c.handleJoin(now, req, reply)
		case *kmsg.SyncGroupRequest:
			c.handleSync(now, req, reply)
		default:
			c.handleLeave(now, reply)
		}
	}
	c.Tick(now)
}

// Wake implements Member.
func (c *Classic) Wake(alarm *backoff.Alarm) {
	if c.phase == phasePreparing || c.phase == phaseLeaving {
		alarm.Add(c.step.retry.At())
	}
	if c.phase == phaseLeaving {
		alarm.Add(c.step.leaveBy)
	}
	if c.strategy.running && !c.health.failed {
		alarm.Add(c.strategy.deadline)
	}
	if c.planCheck.triesLeft > 0 && c.phase == phaseStable {
		alarm.Add(c.planCheck.retry.At())
	}
	if c.entry.inGroup() {
		alarm.Add(c.sessionEnd())
		c.session.wake(alarm, c.phase)
	}
	c.watch.wake(alarm, c.phase)
}

// TakeOutput implements Member.
func (c *Classic) TakeOutput() Output { return c.out.take(&c.ownership) }

// Identity implements Member. Until a rejoin is answered it keeps the old
// generation, at which the coordinator still accepts commits.
func (c *Classic) Identity() (Identity, bool) {
	if !c.entry.inGroup() {
		return Identity{}, false
	}
	return Identity{MemberID: c.entry.memberID, InstanceID: c.cfg.InstanceID, Epoch: c.entry.generation}, true
}

// Settled implements Member. A member hears of a cooperative rebalance's second
// round only by heartbeat, so it waits for one.
func (c *Classic) Settled(time.Time) bool {
	return c.phase == phaseStable && c.session.sawStableGroup && c.planCheck.triesLeft == 0 && c.watch.expectsNoRebalance()
}

// Status implements Member.
func (c *Classic) Status() Status {
	status := Status{
		State: c.state(), ReconcilingSince: c.health.reconcilingSince, Classic: true,
		MemberID: c.entry.memberID, Epoch: c.entry.generation, LastHeartbeat: c.session.lastAccepted, Err: c.health.err,
	}
	if c.entry.inGroup() {
		status.Leader = c.watch != nil && c.watch.role == roleLeader
		status.Assignor = c.round.strategy.Name()
	}
	return status
}

func (c *Classic) state() State {
	switch {
	case c.health.closed && c.phase == phaseOut:
		return StateClosed
	case c.health.failed && !c.health.closed:
		return StateFailed
	case c.phase == phaseOut:
		return StateIdle
	case c.phase == phaseLeaving:
		return StateLeaving
	case !c.entry.inGroup():
		return StateJoining
	case c.phase == phaseStable:
		return StateStable
	default:
		return StateReconciling
	}
}

// joinOrLeave starts a join or a leave if the subscription calls for one.
func (c *Classic) joinOrLeave() {
	if c.phase != phaseOut && c.phase != phaseLeaving && !c.subscribed && len(c.held) == 0 {
		c.depart(phaseLeaving)
	}
	if c.phase == phaseLeaving && c.step.inFlight == nil && !c.entry.exists(c.cfg.static()) {
		c.phase = phaseOut
		c.step.retry.Reset()
	}
	if c.phase == phaseOut && c.subscribed && !c.health.closed && !c.health.failed {
		c.rejoin("the consumer has subscribed", atOnce)
	}
}

func sortedUnion(a, b []string) []string {
	union := slices.Concat(a, b)
	slices.Sort(union)
	return slices.Compact(union)
}
