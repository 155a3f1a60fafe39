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

const classicHeartbeatMax = 4

// classicPulse is the state of the heartbeats and of the session that they keep.
type classicPulse struct {
	call  *Request // the heartbeat whose reply is awaited
	due   time.Time
	retry backoff.Timer
	// contact is when the last request that renewed the session was sent. The
	// coordinator got it later, so the session here never outlasts the one there.
	contact  time.Time
	accepted time.Time

	// calm: a heartbeat sent at calmFrom or later found no rebalance.
	calm     bool
	calmFrom time.Time

	// doubted: a refused commit waits for Confirmed.
	doubted bool
	// probe: no heartbeat has been sent since the doubt. Probes back off, so that
	// a commit that is refused again and again does not spin.
	probe  bool
	probes backoff.Timer
}

// restart follows a join or sync that succeeded. A heartbeat still in flight
// asks about the time before it.
func (p *classicPulse) restart(sent time.Time) {
	p.call = nil
	p.retry.Reset()
	p.touch(sent)
}

func (p *classicPulse) touch(sent time.Time) {
	if sent.After(p.contact) {
		p.contact = sent
	}
}

func (p *classicPulse) synced(now time.Time, interval time.Duration) {
	p.accepted, p.due = now, now.Add(interval) // a sync stands for the first heartbeat
	p.calm, p.calmFrom = false, p.due
	p.doubted, p.probe = false, false
	p.probes.Reset()
}

// Doubt implements Member.
func (c *Classic) Doubt(id Identity) {
	current, ok := c.Identity()
	switch {
	case !ok: // Lost has been reported, and the next sync confirms
	case id != current && !c.completing():
		c.news.Confirmed = true
	default:
		c.pulse.doubted, c.pulse.probe = true, true
	}
}

// completing is the time between join and sync, when the coordinator takes
// heartbeats but no commit.
func (c *Classic) completing() bool { return c.phase == classicPlanning || c.phase == classicSyncing }

// beating reports whether heartbeats are needed. A join that waits keeps the
// member alive, but tells it nothing, which matters only if it has partitions.
func (c *Classic) beating() bool {
	return c.inGroup() && (c.phase != classicJoining || c.owning() || c.pulse.doubted)
}

func (c *Classic) probing() bool { return c.pulse.probe && !c.completing() }

// sessionEnd is when the member must take its partitions for lost; zero if it
// has none to lose and is joining anyway.
func (c *Classic) sessionEnd() time.Time {
	if !c.inGroup() || c.phase != classicStable && !c.owning() {
		return time.Time{}
	}
	return c.pulse.contact.Add(c.cfg.SessionTimeout)
}

func (c *Classic) checkSession(now time.Time) {
	if end := c.sessionEnd(); end.IsZero() || now.Before(end) {
		return
	}
	// The id is kept. With it the coordinator replaces no twin and keeps no ghost.
	c.lose(fmt.Errorf("%w for %v", errClassicSilence, c.cfg.SessionTimeout))
	c.news.Rediscover = true
	if c.phase != classicJoining {
		c.rejoinNow()
	}
}

func (c *Classic) wakePulse(alarm *backoff.Alarm) {
	alarm.Add(c.sessionEnd())
	if !c.beating() || c.pulse.call != nil {
		return
	}
	alarm.Add(c.pulse.due)
	if c.probing() {
		alarm.Add(c.pulse.probes.At())
	}
}

func (c *Classic) nextHeartbeat(now time.Time) *Request {
	p := &c.pulse
	early := c.probing() && p.probes.Due(now)
	if !c.beating() || p.call != nil || now.Before(p.due) && !early {
		return nil
	}
	if c.probing() {
		p.probe = false
		p.probes.Fail(now)
	}
	req := kmsg.NewPtrHeartbeatRequest()
	req.Group, req.MemberID, req.InstanceID = c.cfg.Group, c.memberID, c.instanceID()
	req.Generation = c.generation
	p.due = now.Add(c.cfg.HeartbeatInterval)
	p.call = &Request{Call: wire.Call{Req: req, MaxVersion: classicHeartbeatMax}, sent: now}
	return p.call
}

func (c *Classic) handleHeartbeat(now time.Time, req *Request, reply wire.Reply) {
	p := &c.pulse
	_, err := classicResponse(reply, func(r *kmsg.HeartbeatResponse) int16 { return r.ErrorCode })
	switch {
	case err == nil:
		c.heartbeatAccepted(now, req)
		p.calm = p.calm || !req.sent.Before(p.calmFrom)
	case errors.Is(err, sarama.ErrRebalanceInProgress):
		c.heartbeatAccepted(now, req)
		// In the other phases this is the rebalance that the member is part of.
		if c.phase == classicStable {
			c.rejoin()
		}
		c.join.urgent = c.phase == classicPreparing
	case errors.Is(err, sarama.ErrIllegalGeneration) && c.join.unanswered:
		// The join has completed, and its reply is on the way or was lost. This
		// renews no session, so a member that never learns the generation times out.
	default:
		p.retry.Fail(now)
		if p.retry.At().Before(p.due) || !p.due.After(now) {
			p.due = p.retry.At()
		}
		c.refused("Heartbeat", err)
	}
}

func (c *Classic) heartbeatAccepted(now time.Time, req *Request) {
	p := &c.pulse
	p.touch(req.sent)
	p.retry.Reset()
	p.accepted = now
	if !c.join.unanswered {
		c.lastErr = nil
	}
	if p.doubted && !p.probe && !c.completing() {
		p.doubted, c.news.Confirmed = false, true
	}
}
