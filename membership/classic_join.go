package membership

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/assign"
	"github.com/kloop/kloop/internal/wire"
)

const (
	classicProtocolType = "consumer"

	classicJoinStatic = 5 // the JoinGroup version that has instance ids
	classicJoinSkip   = 9 // the one that has SkipAssignment, and the highest in use
	classicSyncMax    = 5
)

// classicJoin is what a member keeps from one round to the next.
type classicJoin struct {
	offer *assign.Offer
	// offered: the offer was made for the coming join.
	offered bool
	// urgent: the group may be waiting, so a cooperative join does not wait for
	// revocations.
	urgent bool
	// unanswered: a join was sent and none has succeeded since, so the
	// coordinator may have moved on to a generation that is not known here.
	unanswered bool
	// objected: the member has joined again over an assignment that it could not
	// accept. It does so once, lest a faulty leader keep the group rebalancing.
	objected bool

	topics    []string // sent with the last join
	claimed   Set      // the same
	announced []string // sent with the last join that succeeded
	strategy  assign.Strategy

	previous           assign.Assignment
	previousGeneration int32
}

func (c *Classic) cooperative() bool { return c.join.offer != nil && c.join.offer.Cooperative }

// rejoin drops the round that is under way, and asks for a join once nothing is
// being revoked.
func (c *Classic) rejoin() {
	c.phase, c.call = classicPreparing, nil
	c.join.offered = false
	c.work.round++
	if !c.cooperative() {
		c.setTarget(nil)
	}
}

func (c *Classic) rejoinNow() {
	c.rejoin()
	c.join.urgent = true
}

func (c *Classic) mayJoin(now time.Time) bool {
	if c.phase != classicPreparing || !c.subscribed || !c.retry.Due(now) {
		return false
	}
	return c.cooperative() && c.join.urgent || classicSubset(c.held, c.target)
}

func (c *Classic) nextJoin(now time.Time) *Request {
	// The target counts as owned: the driver may take it up while the join waits.
	claimed := Set{}
	maps.Copy(claimed, c.held)
	maps.Copy(claimed, c.target)

	req := kmsg.NewPtrJoinGroupRequest()
	req.Group, req.MemberID, req.InstanceID = c.cfg.Group, c.memberID, c.instanceID()
	req.SessionTimeoutMillis = classicMillis(c.cfg.SessionTimeout)
	req.RebalanceTimeoutMillis = classicMillis(c.cfg.RebalanceTimeout)
	req.ProtocolType = classicProtocolType
	req.Protocols = c.join.offer.Protocols(c.standing(claimed))

	call := wire.Call{Req: req, MinVersion: 1, MaxVersion: classicJoinSkip, Wait: c.roundTime()}
	if c.static() {
		call.MinVersion = classicJoinStatic
	}
	c.phase = classicJoining
	c.join.topics, c.join.claimed = c.topics, claimed
	c.join.urgent, c.join.unanswered = false, true
	c.call = &Request{Call: call, Joining: c.memberID == "", sent: now}
	return c.call
}

func (c *Classic) standing(claimed Set) assign.Standing {
	standing := assign.Standing{
		Topics: c.topics, Rack: c.cfg.Rack, UserData: c.cfg.UserData,
		Owned: assign.Partitions{}, Generation: assign.NoGeneration,
		Previous: c.join.previous, PreviousGeneration: c.join.previousGeneration,
	}
	for p := range claimed {
		standing.Owned[p.Topic] = append(standing.Owned[p.Topic], p.Index)
	}
	// A follower's join starts a rebalance only if its metadata has changed. An
	// eager member owns nothing to date, so it leaves the generation out, and a
	// restart then sends the same bytes; an objection has to send different ones.
	if c.cooperative() || c.join.objected {
		standing.Generation = c.generation
	}
	return standing
}

// roundTime is how long the coordinator may wait for the other members.
func (c *Classic) roundTime() time.Duration { return max(c.cfg.RebalanceTimeout, c.cfg.SessionTimeout) }

func (c *Classic) handleJoin(now time.Time, req *Request, reply wire.Reply) {
	resp, err := classicResponse(reply, func(r *kmsg.JoinGroupResponse) int16 { return r.ErrorCode })
	issued := (err == nil || errors.Is(err, sarama.ErrMemberIdRequired)) && resp.MemberID != ""
	switch {
	case c.phase == classicLeaving:
		if issued {
			c.memberID = resp.MemberID
		}
	case err == nil && issued && resp.Generation >= 0:
		c.joined(now, req, resp, reply.Version)
	case err == nil:
		c.roundFailed(now, "JoinGroup", errClassicReply)
	case issued && req.Joining:
		c.memberID = resp.MemberID
		c.phase, c.join.urgent = classicPreparing, true
		if !slices.Equal(c.join.topics, c.topics) {
			c.rejoin()
		}
	default:
		c.roundFailed(now, "JoinGroup", err)
	}
}

func (c *Classic) joined(now time.Time, req *Request, resp *kmsg.JoinGroupResponse, version int16) {
	if c.owning() && c.missed(resp) {
		c.lose(fmt.Errorf("%w: it went from generation %d to %d", errClassicMissed, c.generation, resp.Generation))
	}
	c.memberID, c.generation = resp.MemberID, resp.Generation
	var name string
	if resp.Protocol != nil {
		name = *resp.Protocol
	}
	strategy, ok := c.join.offer.Strategy(name)
	if !ok {
		c.fail(fmt.Errorf("%w: the group chose strategy %q, and this member offers %q",
			sarama.ErrInconsistentGroupProtocol, name, c.join.offer.Names()))
		return
	}
	c.join.strategy, c.join.announced, c.join.unanswered = strategy, c.join.topics, false
	c.pulse.restart(req.sent)
	if !c.owning() {
		c.pulse.due = now.Add(c.cfg.HeartbeatInterval)
	}
	c.phase = classicSyncing
	c.planAudit(req, resp, version)
	c.takeRole(now, resp, req.Joining && c.static() && version < classicJoinSkip)
}

// missed reports whether the group has been through a generation that may have
// given this member's partitions to others.
func (c *Classic) missed(resp *kmsg.JoinGroupResponse) bool {
	if resp.MemberID != c.memberID {
		return true
	}
	// A group with no leader is run by the broker under KIP-848. Its generations
	// are member epochs, which skip, and it moves nothing that is still claimed.
	step := resp.Generation - c.generation
	return resp.LeaderID != "" && step != 0 && step != 1
}

func (c *Classic) nextSync(now time.Time) *Request {
	req := kmsg.NewPtrSyncGroupRequest()
	req.Group, req.MemberID, req.InstanceID = c.cfg.Group, c.memberID, c.instanceID()
	req.Generation = c.generation
	req.ProtocolType, req.Protocol = new(classicProtocolType), new(c.join.strategy.Name())
	if c.lead != nil && c.lead.plan != nil {
		req.GroupAssignment = c.lead.plan.Assignments
	}
	c.call = &Request{Call: wire.Call{Req: req, MaxVersion: classicSyncMax, Wait: c.roundTime()}, sent: now}
	return c.call
}

func (c *Classic) handleSync(now time.Time, req *Request, reply wire.Reply) {
	resp, err := classicResponse(reply, func(r *kmsg.SyncGroupResponse) int16 { return r.ErrorCode })
	if err != nil {
		c.roundFailed(now, "SyncGroup", err)
		return
	}
	c.phase, c.lastErr, c.news.Confirmed = classicStable, nil, true
	c.retry.Reset()
	c.pulse.restart(req.sent)
	c.pulse.synced(now, c.cfg.HeartbeatInterval)
	if c.lead != nil {
		c.lead.followUp = now.Add(c.cfg.SessionTimeout)
	}

	assignment, err := assign.DecodeAssignment(resp.MemberAssignment)
	c.join.previous, c.join.previousGeneration = assignment, c.generation
	if err != nil {
		c.report(c.explain("SyncGroup", err))
	} else if c.join.strategy.Listens() {
		c.work.notice = classicNotice(c.join.strategy, assignment, c.generation)
	}
	c.adopt(assignment.Partitions, err == nil)
}

// adopt makes an assignment the target, and decides whether another round is needed.
func (c *Classic) adopt(partitions assign.Partitions, readable bool) {
	given := Set{}
	for topic, indexes := range partitions {
		for _, index := range indexes {
			given[Partition{Topic: topic, Index: index}] = struct{}{}
		}
	}
	target := c.wanted(given)
	again := !slices.Equal(c.join.topics, c.topics) || !classicSubset(c.join.claimed, given)
	switch {
	case readable && len(target) == len(given):
		c.join.objected = false
	case !again && !c.join.objected:
		// A static member that restarts with fewer topics is handed its old share.
		c.join.objected, again = true, true
	}
	if again {
		c.rejoin()
	}
	if !again || c.cooperative() {
		c.setTarget(target)
	}
}

// roundFailed deals with a join or a sync that did not succeed.
func (c *Classic) roundFailed(now time.Time, request string, err error) {
	c.retry.Fail(now)
	c.rejoinNow()
	c.refused(request, err)
}

func classicMillis(d time.Duration) int32 {
	return int32(min(d.Milliseconds(), math.MaxInt32)) //nolint:gosec // capped
}
