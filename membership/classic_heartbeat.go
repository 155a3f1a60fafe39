package membership

import (
	"errors"
	"fmt"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/wire"
)

// memberCheck is how far a check of the membership has come. A refused commit
// starts one, and waits for its outcome.
type memberCheck uint8

const (
	checkNone   memberCheck = iota
	checkWanted             // it needs a heartbeat
	checkSent
)

// session is a classic member's heartbeats, and the session that they keep alive.
// They go on while a join waits, since only they can show that the coordinator
// has died meanwhile.
type session struct {
	inFlight *Request
	due      time.Time
	retry    backoff.Timer
	// renewed is when the last request that renewed the session was sent. The
	// coordinator got it later, so the session here never outlasts the one there.
	renewed      time.Time
	lastAccepted time.Time

	// sawStableGroup is set once a heartbeat sent from stableFrom on finds no rebalance.
	sawStableGroup bool
	stableFrom     time.Time
	// joinDoneAt is when a heartbeat first showed that the awaited join has completed.
	joinDoneAt time.Time

	check memberCheck
	// checkRetry keeps a commit that is refused again and again from spinning.
	checkRetry backoff.Timer
}

// restart follows a join or sync that succeeded, which counts as a heartbeat. A
// heartbeat that is still in flight asks about the time before it.
func (s *session) restart(sent time.Time) {
	s.inFlight, s.joinDoneAt = nil, time.Time{}
	s.renew(sent)
}

func (s *session) renew(sent time.Time) {
	s.retry.Reset()
	if sent.After(s.renewed) {
		s.renewed = sent
	}
}

func (s *session) synced(now time.Time, interval time.Duration) {
	s.lastAccepted, s.due = now, now.Add(interval)
	s.sawStableGroup, s.stableFrom = false, s.due
	s.check = checkNone
	s.checkRetry.Reset()
}

func (s *session) wantsCheck(p phase) bool { return s.check == checkWanted && !p.completing() }

func (s *session) isDue(now time.Time, p phase) bool {
	return s.inFlight == nil && (!now.Before(s.due) || s.wantsCheck(p) && s.checkRetry.Due(now))
}

func (s *session) wake(alarm *backoff.Alarm, p phase) {
	if s.inFlight != nil {
		return
	}
	alarm.Add(s.due)
	if s.wantsCheck(p) {
		alarm.Add(s.checkRetry.At())
	}
}

func (s *session) nextHeartbeat(now time.Time, cfg *Config, entry groupEntry, p phase) *Request {
	if s.wantsCheck(p) {
		s.check = checkSent
		s.checkRetry.Fail(now)
	}
	req := kmsg.NewPtrHeartbeatRequest()
	req.Group, req.InstanceID = cfg.Group, nullable(cfg.InstanceID)
	req.MemberID, req.Generation = entry.memberID, entry.generation
	s.due = now.Add(cfg.HeartbeatInterval)
	s.inFlight = &Request{Call: wire.Call{Req: req, MaxVersion: 4}, sent: now}
	return s.inFlight
}

// CheckMembership implements Member.
func (c *Classic) CheckMembership(id Identity) {
	current, inGroup := c.Identity()
	switch {
	case !inGroup: // Lost has been reported, and the next sync confirms
	case id != current && !c.phase.completing():
		c.out.Confirmed = true
	default:
		c.session.check = checkWanted
	}
}

// sessionEnd is when the member must give its partitions up as lost. It is zero
// if the member has none to lose and is joining anyway.
func (c *Classic) sessionEnd() time.Time {
	if !c.entry.inGroup() || c.phase != phaseStable && !c.ownsAny() {
		return time.Time{}
	}
	return c.session.renewed.Add(c.cfg.SessionTimeout)
}

func (c *Classic) checkSession(now time.Time) {
	if end := c.sessionEnd(); end.IsZero() || now.Before(end) {
		return
	}
	// The member id is kept. A join without it would leave a dead entry behind, or
	// fence another process that has taken over the instance id.
	c.lose(fmt.Errorf("%w for %v", errNoContact, c.cfg.SessionTimeout))
	c.out.Rediscover = true
	if c.phase != phaseJoining {
		c.rejoin("the session has timed out", atOnce)
	}
}

func (c *Classic) handleHeartbeat(now time.Time, req *Request, reply wire.Reply) {
	s := &c.session
	s.inFlight = nil
	_, err := unpack(reply, func(r *kmsg.HeartbeatResponse) int16 { return r.ErrorCode })
	switch {
	case err == nil:
		s.sawStableGroup = s.sawStableGroup || !req.sent.Before(s.stableFrom)
	case errors.Is(err, sarama.ErrRebalanceInProgress) && c.phase == phaseStable:
		c.rejoin("the group is rebalancing", atOnce)
	case errors.Is(err, sarama.ErrRebalanceInProgress): // the rebalance that the member is part of
		c.round.urgent = c.phase == phasePreparing
	case errors.Is(err, sarama.ErrIllegalGeneration) && c.entry.joinUnanswered:
		// The join has completed, and its reply is on the way or was lost. This
		// renews no session, so a member that never learns the generation times out.
		if s.joinDoneAt.IsZero() {
			s.joinDoneAt = now
		}
		if now.Sub(s.joinDoneAt) > c.cfg.SessionTimeout/2 {
			s.joinDoneAt, c.out.JoinLost = time.Time{}, true
		}
		return
	default:
		s.retry.Fail(now)
		if s.retry.At().Before(s.due) || !s.due.After(now) {
			s.due = s.retry.At()
		}
		c.handleError("Heartbeat", err)
		return
	}
	s.renew(req.sent)
	s.lastAccepted = now
	if !c.entry.joinUnanswered {
		c.health.err = nil
	}
	if s.check == checkSent && !c.phase.completing() {
		s.check, c.out.Confirmed = checkNone, true
	}
}
