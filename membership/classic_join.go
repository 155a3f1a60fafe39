package membership

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/assign"
	"github.com/kloop/kloop/internal/wire"
)

const (
	protocolType = "consumer"

	joinWithInstanceID     = 5 // versions of JoinGroup
	joinWithSkipAssignment = 9

	reasonSubscription = "the subscription has changed"
)

// urgency says whether a cooperative member joins while it is still revoking.
type urgency bool

const (
	afterRevoking urgency = false
	atOnce        urgency = true // the group may be waiting
)

// joinRound is what a member sends in a round, and what it keeps for the next.
type joinRound struct {
	offer          *assign.Offer
	offerIsCurrent bool // it was made for the coming join
	urgent         urgency
	reason         string // for the broker's log (KIP-800)
	// rejectedAssignment means that the member has joined again because it could
	// not accept its assignment. It does so only once, so that a faulty leader
	// cannot keep the group rebalancing.
	rejectedAssignment bool

	sentTopics     []string // in the last join
	sentOwned      Set
	acceptedTopics []string // in the last join that succeeded
	strategy       assign.Strategy

	previous           assign.Assignment
	previousGeneration int32
}

func (r *joinRound) cooperative() bool { return r.offer != nil && r.offer.Cooperative }

func (r *joinRound) joinRequest(now time.Time, cfg *Config, entry groupEntry, topics []string, owned Set) *Request {
	r.sentTopics, r.sentOwned, r.urgent = topics, owned, afterRevoking
	subscription := assign.Subscription{
		Topics: topics, Rack: cfg.Rack, UserData: cfg.UserData,
		Owned: assign.Partitions{}, Generation: assign.NoGeneration,
		Previous: r.previous, PreviousGeneration: r.previousGeneration,
	}
	for p := range owned {
		subscription.Owned[p.Topic] = append(subscription.Owned[p.Topic], p.Index)
	}
	// A follower's join starts a rebalance only if its metadata has changed. An
	// eager member owns nothing, so it leaves the generation out, and a restart then
	// sends the same bytes. A member that rejects its assignment needs different ones.
	if r.cooperative() || r.rejectedAssignment {
		subscription.Generation = entry.generation
	}

	req := kmsg.NewPtrJoinGroupRequest()
	req.Group, req.MemberID, req.InstanceID = cfg.Group, entry.memberID, nullable(cfg.InstanceID)
	req.SessionTimeoutMillis, req.RebalanceTimeoutMillis = millis(cfg.SessionTimeout), millis(cfg.RebalanceTimeout)
	req.ProtocolType, req.Protocols, req.Reason = protocolType, r.offer.Protocols(subscription), new(r.reason)
	call := wire.Call{Req: req, MinVersion: 1, MaxVersion: joinWithSkipAssignment, Wait: cfg.roundTimeout()}
	if cfg.static() {
		call.MinVersion = joinWithInstanceID
	}
	return &Request{Call: call, Joining: entry.memberID == "", sent: now}
}

// syncRequest gets no extra time to wait for the leader. If it times out, it is sent again.
func (r *joinRound) syncRequest(now time.Time, cfg *Config, entry groupEntry, watch *topicWatch) *Request {
	req := kmsg.NewPtrSyncGroupRequest()
	req.Group, req.InstanceID = cfg.Group, nullable(cfg.InstanceID)
	req.MemberID, req.Generation = entry.memberID, entry.generation
	req.ProtocolType, req.Protocol = new(protocolType), new(r.strategy.Name())
	if watch != nil && watch.plan != nil {
		req.GroupAssignment = watch.plan.Assignments
	}
	return &Request{Call: wire.Call{Req: req, MaxVersion: 5}, sent: now}
}

// rejoin drops the round that is under way, and asks for a join.
func (c *Classic) rejoin(reason string, when urgency) {
	c.phase, c.step.inFlight = phasePreparing, nil
	c.round.offerIsCurrent, c.round.reason, c.round.urgent = false, reason, c.round.urgent || when
	c.strategy.round++
	if !c.round.cooperative() {
		c.setTarget(nil)
	}
}

func (c *Classic) mayJoin(now time.Time) bool {
	if c.phase != phasePreparing || !c.subscribed || !c.step.retry.Due(now) {
		return false
	}
	return c.round.cooperative() && c.round.urgent == atOnce || c.held.subsetOf(c.target)
}

func (c *Classic) handleJoin(now time.Time, req *Request, reply wire.Reply) {
	resp, err := unpack(reply, func(r *kmsg.JoinGroupResponse) int16 { return r.ErrorCode })
	gotID := (err == nil || errors.Is(err, sarama.ErrMemberIdRequired)) && resp.MemberID != ""
	switch {
	case c.phase == phaseLeaving:
		if gotID {
			c.entry.memberID = resp.MemberID
		}
	case err == nil && gotID && resp.Generation >= 0:
		c.enterGeneration(now, req, resp, reply.Version)
	case err == nil:
		c.failRound(now, "JoinGroup", errBadReply)
	case gotID && req.Joining:
		c.entry.memberID = resp.MemberID
		c.phase, c.round.urgent = phasePreparing, atOnce
		if !slices.Equal(c.round.sentTopics, c.topics) {
			c.rejoin(reasonSubscription, atOnce)
		}
	default:
		c.failRound(now, "JoinGroup", err)
	}
}

func (c *Classic) enterGeneration(now time.Time, req *Request, resp *kmsg.JoinGroupResponse, version int16) {
	if c.ownsAny() && c.entry.missedGeneration(resp) {
		c.lose(fmt.Errorf("%w: it went from generation %d to %d", errMissedRebalance, c.entry.generation, resp.Generation))
	}
	c.entry = groupEntry{memberID: resp.MemberID, generation: resp.Generation}
	var name string
	if resp.Protocol != nil {
		name = *resp.Protocol
	}
	strategy, ok := c.round.offer.Strategy(name)
	if !ok {
		c.fail(fmt.Errorf("%w: the group chose strategy %q, and this member offers %q",
			sarama.ErrInconsistentGroupProtocol, name, c.round.offer.Names()))
		return
	}
	c.round.strategy, c.round.acceptedTopics = strategy, c.round.sentTopics
	c.session.restart(req.sent)
	if !c.ownsAny() {
		c.session.due = now.Add(c.cfg.HeartbeatInterval)
	}

	restarted := req.Joining && c.cfg.static()
	c.planCheck.schedule(resp, version, restarted)
	c.phase = phaseSyncing
	switch {
	case resp.LeaderID == resp.MemberID:
		c.watch = newLeaderWatch(now, &c.cfg, c.round.sentTopics, resp, c.watch)
		if !resp.SkipAssignment {
			c.phase = phasePlanning
		}
	case restarted && version < joinWithSkipAssignment:
		c.watch = newTopicWatch(now, roleMaybeLeader, c.round.sentTopics, c.watch)
	case c.planCheck.triesLeft > 0:
		c.watch = newTopicWatch(now, roleChecker, c.round.sentTopics, c.watch)
	default:
		c.watch = nil
	}
}

func (c *Classic) handleSync(now time.Time, req *Request, reply wire.Reply) {
	resp, err := unpack(reply, func(r *kmsg.SyncGroupResponse) int16 { return r.ErrorCode })
	if errors.Is(err, os.ErrDeadlineExceeded) && c.session.lastAccepted.After(req.sent) {
		return // The coordinator is alive, so the request was lost or the leader is slow. Next repeats it.
	}
	if err != nil {
		c.failRound(now, "SyncGroup", err)
		return
	}
	c.phase, c.health.err, c.out.Confirmed = phaseStable, nil, true
	c.step.retry.Reset()
	c.session.restart(req.sent)
	c.session.synced(now, c.cfg.HeartbeatInterval)
	if c.watch != nil {
		c.watch.secondRoundBy = now.Add(c.cfg.SessionTimeout)
	}

	assignment, err := assign.DecodeAssignment(resp.MemberAssignment)
	c.round.previous, c.round.previousGeneration = assignment, c.entry.generation
	if err != nil {
		c.report(explain(&c.cfg, c.round.offer, "SyncGroup", err))
	} else {
		c.strategy.queueOnAssignment(c.round.strategy, assignment, c.entry.generation)
	}
	target, reason := c.round.accept(assignment.Partitions, err == nil, c.topics)
	if reason != "" {
		c.rejoin(reason, afterRevoking)
	}
	if reason == "" || c.round.cooperative() {
		c.setTarget(target)
	}
}

// accept returns the part of an assignment that the topics cover, and the reason
// for another round if one is needed.
func (r *joinRound) accept(partitions assign.Partitions, readable bool, topics []string) (target Set, reason string) {
	given := Set{}
	for topic, indexes := range partitions {
		for _, index := range indexes {
			given[Partition{Topic: topic, Index: index}] = struct{}{}
		}
	}
	target = given.inTopics(topics)
	if readable && len(target) == len(given) {
		r.rejectedAssignment = false
	}
	switch {
	case !slices.Equal(r.sentTopics, topics):
		return target, reasonSubscription
	case !r.sentOwned.subsetOf(given):
		return target, "partitions have been revoked, and need a new owner"
	case (!readable || len(target) < len(given)) && !r.rejectedAssignment:
		// A static member that restarts with fewer topics is handed its old share.
		r.rejectedAssignment = true
		return target, "the assignment does not fit the subscription"
	default:
		return target, ""
	}
}

// failRound deals with a join or a sync that did not succeed.
func (c *Classic) failRound(now time.Time, request string, err error) {
	c.step.retry.Fail(now)
	c.rejoin(failureReason(request, err), atOnce)
	c.handleError(request, err)
}

// failureReason keeps within the 255 characters that a reason may have.
func failureReason(request string, err error) string {
	return fmt.Sprintf("%s failed: %.200s", request, err)
}
