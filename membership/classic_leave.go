package membership

import (
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

// leaveWithInstanceID is the first version of LeaveGroup that has instance ids.
const leaveWithInstanceID = 3

// Close implements Member. A leave that has already begun goes on, whatever the mode.
func (c *Classic) Close(mode kafka.LeaveMode) {
	c.health.closed = true
	switch {
	case c.phase == phaseLeaving:
	case mode == kafka.LeaveAlways, mode == kafka.LeaveDefault && !c.cfg.static():
		c.depart(phaseLeaving)
	default:
		c.depart(phaseOut)
	}
	c.joinOrLeave()
}

// depart takes the member out of the group: to phaseLeaving, which sends a leave,
// or straight to phaseOut.
func (c *Classic) depart(to phase) {
	c.leaveGeneration()
	c.strategy.round++
	c.step.retry.Reset()
	c.phase, c.step.leaveBy = to, time.Time{}
	// Only a join that asks for a member id is awaited. One with a known id cannot
	// outlive the leave: in either order, the coordinator ends up without the id.
	if to == phaseOut || c.step.inFlight != nil && !c.step.inFlight.Joining {
		c.step.inFlight = nil
	}
}

// checkLeave gives a leave up once the coordinator has ended the session by itself.
func (c *Classic) checkLeave(now time.Time) {
	switch {
	case c.phase != phaseLeaving || c.step.inFlight != nil && c.step.inFlight.Joining:
	case c.step.leaveBy.IsZero():
		c.step.leaveBy = now.Add(c.cfg.SessionTimeout)
	case !now.Before(c.step.leaveBy):
		c.step.inFlight = nil
		c.entry.forget()
		c.joinOrLeave()
	}
}

func (c *Classic) nextLeave(now time.Time) *Request {
	if c.step.inFlight != nil || !c.step.retry.Due(now) {
		return nil
	}
	reason := "the consumer has unsubscribed"
	if c.health.closed {
		reason = "the consumer is closing"
	} else if c.health.failed {
		reason = "the consumer has failed"
	}
	req := kmsg.NewPtrLeaveGroupRequest()
	req.Group, req.MemberID = c.cfg.Group, c.entry.memberID
	req.Members = []kmsg.LeaveGroupRequestMember{{MemberID: c.entry.memberID, InstanceID: nullable(c.cfg.InstanceID), Reason: &reason}}
	call := wire.Call{Req: req, MaxVersion: 5}
	if c.entry.memberID == "" {
		call.MinVersion = leaveWithInstanceID
	}
	c.step.inFlight = &Request{Call: call, sent: now}
	return c.step.inFlight
}

func (c *Classic) handleLeave(now time.Time, reply wire.Reply) {
	_, err := unpack(reply, func(r *kmsg.LeaveGroupResponse) int16 {
		if r.ErrorCode == 0 && len(r.Members) > 0 {
			return r.Members[0].ErrorCode
		}
		return r.ErrorCode
	})
	reaction := reactionTo(err)
	switch {
	case c.health.failed: // keep the error that says why
	case err == nil, reaction == reactEvicted, reaction == reactFenced: // the member is gone
		c.health.err = nil
	default:
		c.health.err = explain(&c.cfg, c.round.offer, "LeaveGroup", err)
	}
	if err != nil && reaction.onlyRetries() && !wire.Permanent(err) {
		c.out.Rediscover = c.out.Rediscover || reaction == reactRediscover
		c.step.retry.Fail(now)
		return
	}
	c.entry.forget()
}
