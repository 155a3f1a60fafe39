package membership

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/assign"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/wire"
)

// classicPhase is a member's place in the round of join and sync.
type classicPhase uint8

const (
	classicOut       classicPhase = iota // not in the group, and not trying to be
	classicPreparing                     // a join is wanted
	classicJoining                       // JoinGroup is in flight
	classicPlanning                      // the leader waits for metadata, then for its strategy
	classicSyncing                       // SyncGroup is due or in flight
	classicStable
	classicLeaving
)

// Classic is a member under the classic protocol, in which the members join in
// rounds and one of them, the leader, assigns the partitions.
type Classic struct {
	cfg   Config
	phase classicPhase
	news  News

	subscribed bool
	topics     []string // named and matched, sorted; replaced, never changed
	target     Set      // replaced, never changed
	held       Set

	memberID string
	// generation is that of the last join, or assign.NoGeneration once lost.
	generation int32
	// call is the join, sync or leave whose reply is awaited.
	call  *Request
	retry backoff.Timer

	join  classicJoin
	pulse classicPulse
	lead  *classicLead // nil for a follower that has no audit due
	audit classicAudit
	work  classicWork

	leaveBy time.Time // when an unanswered leave is given up
	closed  bool
	failed  bool
	lastErr error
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
	cfg.UserData = bytes.Clone(cfg.UserData)
	if cfg.Strategies = slices.Clone(cfg.Strategies); len(cfg.Strategies) == 0 {
		cfg.Strategies = assign.Default()
	}
	return &Classic{
		cfg: cfg, held: Set{}, generation: assign.NoGeneration,
		join: classicJoin{previousGeneration: assign.NoGeneration},
	}
}

// Subscribe implements Member.
func (c *Classic) Subscribe(s Subscription) {
	var topics []string
	if !s.Empty() {
		topics = classicUnion(s.Topics, s.Matched)
	}
	if c.closed || c.subscribed != s.Empty() && slices.Equal(c.topics, topics) {
		return
	}
	c.subscribed, c.topics = !s.Empty(), topics
	c.join.objected = false
	c.setTarget(c.wanted(c.target))
	// A round that is under way runs to its end, where the change is noticed.
	if c.phase == classicStable || c.phase == classicPreparing {
		c.rejoin()
	}
	c.reconcile()
}

// Announced implements Member.
func (c *Classic) Announced() bool {
	if !c.subscribed {
		return c.phase == classicOut
	}
	return c.inGroup() && slices.Equal(c.join.announced, c.topics) && slices.Equal(c.join.topics, c.topics)
}

// Target implements Member.
func (c *Classic) Target() Set { return c.target }

// Hold implements Member.
func (c *Classic) Hold(p Partition) { c.held[p] = struct{}{} }

// Release implements Member.
func (c *Classic) Release(p Partition) {
	delete(c.held, p)
	c.reconcile()
}

// Tick implements Member.
func (c *Classic) Tick(now time.Time) {
	c.checkSession(now)
	c.checkLead(now)
	c.checkLeave(now)
	c.reconcile()
	c.dispatch(now)
}

// Next implements Member.
func (c *Classic) Next(now time.Time, lane wire.Lane) *Request {
	c.Tick(now)
	switch {
	case lane == wire.LaneCoordinator && c.phase == classicLeaving:
		return c.nextLeave(now)
	case lane == wire.LaneCoordinator:
		if req := c.nextHeartbeat(now); req != nil {
			return req
		}
		return c.nextAudit(now)
	case lane == wire.LaneJoin && c.mayJoin(now) && c.join.offered:
		return c.nextJoin(now)
	case lane == wire.LaneJoin && c.phase == classicSyncing && c.call == nil:
		return c.nextSync(now)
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
	case c.pulse.call:
		c.pulse.call = nil
		c.handleHeartbeat(now, req, reply)
	case c.audit.call:
		c.handleAudit(now, reply)
	case c.call:
		c.call = nil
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
	if c.phase == classicPreparing || c.phase == classicLeaving {
		alarm.Add(c.retry.At())
	}
	if c.phase == classicLeaving {
		alarm.Add(c.leaveBy)
	}
	if c.work.running && !c.failed {
		alarm.Add(c.work.deadline)
	}
	if c.mayAudit() {
		alarm.Add(c.audit.retry.At())
	}
	c.wakePulse(alarm)
	c.wakeLead(alarm)
}

// TakeNews implements Member.
func (c *Classic) TakeNews() News {
	news := c.news
	c.news = News{}
	return news
}

// Identity implements Member. Until a rejoin is answered it keeps the old
// generation, at which the coordinator still takes commits.
func (c *Classic) Identity() (Identity, bool) {
	if !c.inGroup() {
		return Identity{}, false
	}
	return Identity{MemberID: c.memberID, InstanceID: c.cfg.InstanceID, Epoch: c.generation}, true
}

// Settled implements Member. A member hears of a cooperative rebalance's second
// round only by heartbeat, so it waits for one.
func (c *Classic) Settled(time.Time) bool {
	return c.phase == classicStable && c.pulse.calm && c.audit.tries == 0 && (c.lead == nil || c.lead.content())
}

// Status implements Member.
func (c *Classic) Status() Status {
	status := Status{
		State: c.state(), Classic: true, MemberID: c.memberID, Epoch: c.generation,
		LastHeartbeat: c.pulse.accepted, Err: c.lastErr,
	}
	if c.inGroup() {
		status.Leader = c.lead != nil && c.lead.elected
		status.Assignor = c.join.strategy.Name()
	}
	return status
}

func (c *Classic) state() State {
	switch {
	case c.closed && c.phase == classicOut:
		return StateClosed
	case c.failed && !c.closed:
		return StateFailed
	case c.phase == classicOut:
		return StateIdle
	case c.phase == classicLeaving:
		return StateLeaving
	case !c.inGroup():
		return StateJoining
	case c.phase == classicStable:
		return StateStable
	default:
		return StateReconciling
	}
}

// reconcile starts a join or a leave when what is wanted calls for one.
func (c *Classic) reconcile() {
	if c.phase != classicOut && c.phase != classicLeaving && !c.subscribed && len(c.held) == 0 {
		c.depart(true)
	}
	if c.phase == classicLeaving && c.call == nil && !c.registered() {
		c.phase = classicOut
		c.retry.Reset()
	}
	if c.phase == classicOut && c.subscribed && !c.closed && !c.failed {
		c.rejoinNow()
	}
}

func (c *Classic) inGroup() bool { return c.generation != assign.NoGeneration }

func (c *Classic) owning() bool { return len(c.held) > 0 || len(c.target) > 0 }

func (c *Classic) static() bool { return c.cfg.InstanceID != "" }

func (c *Classic) instanceID() *string {
	if !c.static() {
		return nil
	}
	return new(c.cfg.InstanceID)
}

func (c *Classic) setTarget(target Set) {
	if !maps.Equal(c.target, target) {
		c.target, c.news.Retarget = target, true
	}
}

// wanted is the part of a set that the subscription covers.
func (c *Classic) wanted(set Set) Set {
	kept := Set{}
	for p := range set {
		if _, found := slices.BinarySearch(c.topics, p.Topic); found {
			kept[p] = struct{}{}
		}
	}
	return kept
}

func classicUnion(a, b []string) []string {
	union := slices.Concat(a, b)
	slices.Sort(union)
	return slices.Compact(union)
}

func classicSubset(part, whole Set) bool {
	for p := range part {
		if _, ok := whole[p]; !ok {
			return false
		}
	}
	return true
}
