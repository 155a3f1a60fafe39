package background

import (
	"errors"
	"fmt"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/wire"
)

// coordinator is the way to the group's coordinator.
type coordinator struct {
	// addr stays in use while a stale one is being looked up again: it is often
	// still right, and the broker that is asked may be the one that is stuck.
	addr           string
	stale, finding bool
	retry          backoff.Timer
	err            error // why it cannot be found or reached

	// One request is in flight on each lane. So a commit is stamped only when no
	// heartbeat can change the epoch under it, and no leave overtakes a join.
	main, join *flight
	joinedAt   time.Time // when a Joining request last ended
	// committed is set if the last request was a commit, so that lookups get a turn.
	committed bool
	// yields is set when a heartbeat has been answered. From a slow coordinator the
	// next is due by then, so a commit or a lookup would never get a turn.
	yields bool
	stuck  stuck
}

type flight struct {
	addr             string
	sent             time.Time
	joining, dropped bool
	commit           bool
}

// stuck says when a connection is replaced because a subscription is ending.
type stuck struct {
	after  time.Duration
	joinBy time.Time
	// spare allows one replacement, so that a slow network is not cut again and again.
	spare bool
}

func (c *coordinator) joining() bool {
	return c.main != nil && c.main.joining || c.join != nil && c.join.joining
}

// press makes the coordinator's connection fit a deadline.
func (c *coordinator) press(now time.Time, by limits) {
	after := min(max(by.finishBy.Sub(now)/4, 200*time.Millisecond), 3*time.Second)
	if c.stuck.after == 0 || after < c.stuck.after {
		c.stuck.after, c.stuck.spare = after, true
	}
	c.stuck.joinBy = earlier(c.stuck.joinBy, by.finishBy.Add(-briefLeave))
	c.retry.Reset()
}

func (c *coordinator) relax() { c.stuck = stuck{} }

// dropTime is when the request in flight is given up, or zero. It is soon enough
// to try another connection within the session.
func (l *Loop) dropTime() time.Time {
	c := &l.coord
	f := c.main
	if f == nil || f.dropped {
		return time.Time{}
	}
	session := l.cfg.ConsumerSession
	if l.classic {
		session = l.cfg.Member.SessionTimeout
	}
	switch at := f.sent.Add(session / 2); {
	case !c.stuck.spare || c.stuck.after == 0:
		return at
	case f.joining:
		return earlier(at, c.stuck.joinBy)
	default:
		return earlier(at, f.sent.Add(c.stuck.after))
	}
}

func (l *Loop) unstick() {
	c := &l.coord
	if at := l.dropTime(); at.IsZero() || l.now.Before(at) {
		return
	}
	c.main.dropped, c.stuck.spare = true, false
	c.err = &fault.Broker{Addr: c.main.addr, Err: fmt.Errorf("no reply for %v", l.now.Sub(c.main.sent).Round(time.Millisecond))}
	l.warn("coordinator", "the coordinator is silent; trying a new connection", c.err)
	l.io.Drop(wire.Endpoint{Addr: c.main.addr, Lane: wire.LaneCoordinator})
	// It would be asked next for the coordinator, and is likely to be as silent.
	if via := l.cluster.Via(); via == c.main.addr || c.finding {
		l.io.Drop(wire.Endpoint{Addr: via, Lane: wire.LaneControl})
		l.cluster.Suspect(c.main.addr)
	}
}

func (l *Loop) talkToCoordinator() {
	c := &l.coord
	l.unstick()
	l.commits.Tick(l.now, c.err)
	if l.needsCoordinator() && !c.finding && c.retry.Due(l.now) {
		l.findCoordinator()
	}
	if c.addr == "" {
		return
	}
	if c.join == nil {
		l.sendMember(wire.LaneJoin)
	}
	if c.main != nil {
		return
	}
	yields := c.yields
	c.yields = false
	if sent := yields && l.sendOffsets() || l.sendMember(wire.LaneCoordinator); !sent {
		l.sendOffsets()
	}
}

// sendOffsets sends a commit or a lookup, in turns if both are due.
func (l *Loop) sendOffsets() bool {
	c := &l.coord
	if c.committed && l.sendLookup() {
		c.committed = false
		return true
	}
	c.committed = l.sendCommit()
	return c.committed || l.sendLookup()
}

func (l *Loop) needsCoordinator() bool {
	c := &l.coord
	inUse := len(l.subs) > 0 && l.fatal == nil || l.member != nil && !l.member.Announced() || l.wantsCommitted()
	return (c.addr == "" || c.stale) && l.cfg.Member.Group != "" && inUse
}

// sendMember sends the member's request for a lane, if it has one.
func (l *Loop) sendMember(lane wire.Lane) bool {
	member := l.member
	if member == nil {
		return false
	}
	req := member.Next(l.now, lane)
	if req != nil {
		l.sendCoordinator(lane, req.Call, req.Joining, func(reply wire.Reply) {
			l.coord.yields = lane == wire.LaneCoordinator && reply.Err == nil
			member.Handle(l.now, req, reply)
		})
	}
	l.hearMember()
	return req != nil
}

func (l *Loop) sendCoordinator(lane wire.Lane, call wire.Call, joining bool, handle func(wire.Reply)) {
	c := &l.coord
	slot := &c.main
	if lane == wire.LaneJoin {
		slot = &c.join
	}
	*slot = &flight{addr: c.addr, sent: l.now, joining: joining}
	l.send(wire.Endpoint{Addr: c.addr, Lane: lane}, call, func(reply wire.Reply) {
		if *slot = nil; joining {
			c.joinedAt = l.now
		}
		if !errors.Is(reply.Err, wire.ErrDropped) {
			c.err = reply.Err
		}
		handle(reply)
	})
}

func (l *Loop) findCoordinator() {
	c := &l.coord
	c.finding, c.stale = true, false
	req := kmsg.NewPtrFindCoordinatorRequest()
	req.CoordinatorKey = l.cfg.Member.Group
	via := l.cluster.Via()
	l.send(wire.Endpoint{Addr: via, Lane: wire.LaneControl}, wire.Call{Req: req, MaxVersion: 3}, func(reply wire.Reply) {
		c.finding = false
		addr, err := "", reply.Err
		if resp, ok := reply.Resp.(*kmsg.FindCoordinatorResponse); ok {
			addr, err = metadata.Address(resp.Host, resp.Port), fault.Code(resp.ErrorCode, resp.ErrorMessage)
			if err == nil && addr == "" {
				err = sarama.ErrConsumerCoordinatorNotAvailable
			}
		} else {
			l.cluster.Suspect(via)
		}
		if err != nil {
			l.notFound(fmt.Errorf("find the coordinator of group %s: %w", l.cfg.Member.Group, fault.DeniedBy(via, err)))
			return
		}
		c.retry.Reset()
		if c.addr != addr && c.addr != "" {
			l.io.Drop(wire.Endpoint{Addr: c.addr, Lane: wire.LaneCoordinator})
			l.io.Drop(wire.Endpoint{Addr: c.addr, Lane: wire.LaneJoin})
		}
		if c.addr != addr {
			c.addr, c.err = addr, nil
		}
	})
}

func (l *Loop) notFound(err error) {
	c := &l.coord
	c.stale, c.err = true, err
	c.retry.Fail(l.now)
	switch {
	case errors.Is(err, sarama.ErrGroupAuthorizationFailed):
		l.reportAll("group", err)
		l.failCommitted(err)
	case wire.Permanent(err):
		l.failCommitted(err)
	case c.addr != "": // a new cluster has no coordinator until it is first asked for one
		l.warn("coordinator", "the coordinator cannot be found; retrying", err)
	}
}

func (l *Loop) wakeCoordinator(alarm *backoff.Alarm) {
	alarm.Add(l.dropTime())
	alarm.Add(l.coord.retry.At())
}
