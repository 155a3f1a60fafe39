package membership

import (
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

const (
	classicLeaveStatic = 3 // the LeaveGroup version that has instance ids
	classicLeaveMax    = 5
)

// Close implements Member. A leave that has already begun goes on, whatever the mode.
func (c *Classic) Close(mode kafka.LeaveMode) {
	c.closed = true
	if c.phase != classicLeaving {
		c.depart(mode == kafka.LeaveAlways || mode == kafka.LeaveDefault && !c.static())
	}
	c.reconcile()
}

// depart takes the member out of the group, by a leave or in silence.
func (c *Classic) depart(leave bool) {
	c.standDown()
	c.work.round++
	c.retry.Reset()
	c.phase, c.leaveBy = classicOut, time.Time{}
	if leave {
		c.phase = classicLeaving
	}
	// A join with a known id cannot outlive the leave: in either order the
	// coordinator ends up without the id. One that asks for an id is awaited.
	if !leave || c.call != nil && !c.call.Joining {
		c.call = nil
	}
}

// registered reports whether a leave has anything to name. A static member
// whose join went unanswered has its instance id.
func (c *Classic) registered() bool { return c.memberID != "" || c.static() && c.join.unanswered }

// checkLeave gives a leave up once the coordinator has ended the session by itself.
func (c *Classic) checkLeave(now time.Time) {
	c.reconcile()
	switch {
	case c.phase != classicLeaving || c.call != nil && c.call.Joining:
	case c.leaveBy.IsZero():
		c.leaveBy = now.Add(c.cfg.SessionTimeout)
	case !now.Before(c.leaveBy):
		c.call = nil
		c.forget()
	}
}

func (c *Classic) nextLeave(now time.Time) *Request {
	if c.call != nil || !c.retry.Due(now) {
		return nil
	}
	req := kmsg.NewPtrLeaveGroupRequest()
	req.Group, req.MemberID = c.cfg.Group, c.memberID
	req.Members = []kmsg.LeaveGroupRequestMember{{MemberID: c.memberID, InstanceID: c.instanceID()}}
	call := wire.Call{Req: req, MaxVersion: classicLeaveMax}
	if c.memberID == "" {
		call.MinVersion = classicLeaveStatic
	}
	c.call = &Request{Call: call, sent: now}
	return c.call
}

func (c *Classic) handleLeave(now time.Time, reply wire.Reply) {
	_, err := classicResponse(reply, func(r *kmsg.LeaveGroupResponse) int16 {
		if r.ErrorCode == 0 && len(r.Members) > 0 {
			return r.Members[0].ErrorCode
		}
		return r.ErrorCode
	})
	if err != nil {
		switch reaction := classicReactionTo(err); {
		case reaction == classicEvicted || reaction == classicFenced:
			err = nil // the member is gone already
		case (reaction == classicRetry || reaction == classicRediscover) && !wire.Permanent(err):
			c.news.Rediscover = c.news.Rediscover || reaction == classicRediscover
			c.retry.Fail(now)
			c.noteLeave(err)
			return
		}
	}
	c.noteLeave(err)
	c.forget()
}

// noteLeave shows how the leave went, unless that would hide why the member failed.
func (c *Classic) noteLeave(err error) {
	switch {
	case c.failed:
	case err == nil:
		c.lastErr = nil
	default:
		c.lastErr = c.explain("LeaveGroup", err)
	}
}
