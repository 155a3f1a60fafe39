package membership

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

const (
	// defaultInterval stands until the coordinator gives its own.
	defaultInterval = 5 * time.Second
	// After a join or a new epoch a member may be owed partitions that another is
	// still giving up, and only a heartbeat can bring them. So for one and a
	// quarter intervals it asks eagerRate times as often: 19 extra heartbeats.
	eagerRate  = 16
	eagerFloor = 25 * time.Millisecond

	epochJoin   = 0
	epochLeave  = -1
	epochStatic = -2 // leave, but keep the partitions reserved
)

var errSessionLapsed = errors.New("no heartbeat was accepted for a whole session timeout")

// Consumer is a member under KIP-848, where the broker assigns.
type Consumer struct {
	cfg Config

	sub Subscription
	// version counts subscriptions; announced is the last one that was accepted.
	version, announced int
	hadPattern         bool

	epoch        int32
	target, held Set
	reported     Set // owned, as the last request that said so had it
	ownedChanged bool

	// present is set while the coordinator may have the member.
	present bool
	// evict asks for a leave before the next join, which the member's own old
	// entry has refused since refusedSince.
	evict        bool
	refusedSince time.Time
	// leaving is set from the first try at a leave until it is answered.
	leaving bool

	flight *heartbeat
	// full is set after any failure: only a full request is forgiven a lost reply.
	full       bool
	doubted    bool
	interval   time.Duration
	lastSent   time.Time
	lastOK     time.Time // when the last accepted heartbeat was sent
	eagerUntil time.Time
	retry      backoff.Timer
	check      settleCheck

	closing bool
	mode    kafka.LeaveMode
	failed  bool
	err     error
	news    News
}

// NewConsumer returns a member with no subscription.
func NewConsumer(cfg Config) *Consumer {
	return &Consumer{cfg: cfg, held: Set{}, interval: defaultInterval}
}

// Subscribe implements Member.
func (m *Consumer) Subscribe(sub Subscription) {
	if !slices.Equal(sub.Topics, m.sub.Topics) || sub.Pattern != m.sub.Pattern {
		m.sub = sub
		m.version++
		m.retry.Reset()
	}
}

// Announced implements Member.
func (m *Consumer) Announced() bool {
	if m.wantsOut() {
		return !m.present
	}
	return m.epoch > epochJoin && m.announced == m.version
}

func (m *Consumer) wantsOut() bool { return m.closing || m.failed || m.sub.Empty() }

// Target implements Member.
func (m *Consumer) Target() Set { return m.target }

// Hold implements Member.
func (m *Consumer) Hold(p Partition) { m.held[p] = struct{}{} }

// Release implements Member.
func (m *Consumer) Release(p Partition) {
	delete(m.held, p)
	m.ownedChanged = true
}

// owned is the target and all that is still being given up. A partition that is
// left out is released at once.
func (m *Consumer) owned() Set {
	owned := make(Set, len(m.target))
	maps.Copy(owned, m.target)
	maps.Copy(owned, m.held)
	return owned
}

// Tick implements Member.
func (m *Consumer) Tick(now time.Time) {
	if m.epoch > epochJoin && !now.Before(m.lastOK.Add(m.cfg.SessionTimeout)) {
		m.lose(errSessionLapsed)
		m.flight = nil // its answer would be about a membership that has ended
	}
}

// lose takes the member out of the group. It joins again with the same id.
func (m *Consumer) lose(cause error) {
	if m.epoch > epochJoin {
		m.news.Lost = cause
	}
	m.err = cause
	m.reset()
}

func (m *Consumer) reset() {
	m.news.Retarget = m.news.Retarget || len(m.target) > 0
	m.epoch, m.target, m.reported, m.check = epochJoin, nil, nil, settleCheck{}
	clear(m.held)
}

func (m *Consumer) fail(err error) {
	m.reset()
	m.failed, m.err, m.news.Fatal = true, err, err
}

// Next implements Member.
func (m *Consumer) Next(now time.Time, lane wire.Lane) *Request {
	if lane != wire.LaneCoordinator || m.flight != nil || !m.retry.Due(now) {
		return nil
	}
	switch {
	case m.leaving || m.evict || m.wantsOut() && len(m.held) == 0:
		if !m.present {
			return nil
		}
		return m.leave(now)
	case m.epoch == epochJoin:
		return m.beat(now, true)
	}
	if m.ownedChanged {
		m.ownedChanged = false
		m.full = m.full || !maps.Equal(m.owned(), m.reported)
	}
	full := m.full || m.announced != m.version
	if full || m.doubted || !now.Before(m.nextBeat()) {
		return m.beat(now, full)
	}
	return m.describe(now)
}

func (m *Consumer) nextBeat() time.Time {
	period := min(m.interval, m.cfg.SessionTimeout/3)
	if m.lastSent.Before(m.eagerUntil) {
		period = min(period, max(m.interval/eagerRate, eagerFloor))
	}
	return m.lastSent.Add(period)
}

// Wake implements Member.
func (m *Consumer) Wake(alarm *backoff.Alarm) {
	alarm.Add(m.retry.At())
	if m.epoch > epochJoin {
		alarm.Add(m.nextBeat())
		alarm.Add(m.lastOK.Add(m.cfg.SessionTimeout))
		if m.check.wanted {
			alarm.Add(m.check.retry.At())
		}
	}
}

// TakeNews implements Member.
func (m *Consumer) TakeNews() News {
	news := m.news
	m.news = News{}
	return news
}

// Identity implements Member.
func (m *Consumer) Identity() (Identity, bool) {
	return Identity{MemberID: m.cfg.MemberID, InstanceID: m.cfg.InstanceID, Epoch: m.epoch}, m.epoch > epochJoin
}

// Doubt implements Member.
func (m *Consumer) Doubt(id Identity) {
	if m.epoch > epochJoin && id.Epoch != m.epoch {
		m.news.Confirmed = true // a heartbeat has brought a newer one
	} else {
		m.doubted = true
	}
}

// Close implements Member.
func (m *Consumer) Close(mode kafka.LeaveMode) {
	m.closing, m.mode, m.evict = true, mode, false
	m.retry.Reset()
	if mode == kafka.LeaveNever && m.cfg.InstanceID == "" {
		m.present, m.flight = false, nil
	}
}

// Status implements Member.
func (m *Consumer) Status() Status {
	return Status{State: m.state(), MemberID: m.cfg.MemberID, Epoch: m.epoch, LastHeartbeat: m.lastOK, Err: m.err}
}

func (m *Consumer) state() State {
	switch {
	case m.closing && !m.present:
		return StateClosed
	case m.failed && !m.closing:
		return StateFailed
	case m.wantsOut() && m.present:
		return StateLeaving
	case m.wantsOut():
		return StateIdle
	case m.epoch == epochJoin:
		return StateJoining
	case m.announced != m.version || !maps.Equal(m.target, m.held) || !maps.Equal(m.target, m.reported):
		return StateReconciling
	}
	return StateStable
}
