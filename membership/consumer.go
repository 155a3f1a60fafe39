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
	epochJoin   = 0
	epochLeave  = -1
	epochStatic = -2 // leave, but keep the partitions reserved
)

var errSessionLapsed = errors.New("no heartbeat was accepted for a whole session timeout")

// registration says whether the coordinator has an entry for the member.
type registration uint8

const (
	unregistered  registration = iota
	registered                 // or may be, since a join was sent
	blocked                    // an old entry refuses the join, so a leave comes first
	deregistering              // a leave has been tried, and not answered yet
)

// Consumer is a member under KIP-848, where the broker assigns.
type Consumer struct {
	cfg Config
	out Output
	ownership

	sub          Subscription
	epoch        int32
	registration registration
	heartbeats   heartbeatSchedule
	report       report
	refused      refusedJoins
	check        settleCheck
	leaveMode    kafka.LeaveMode
	health       health
}

// report is what the coordinator has been told. A heartbeat repeats it only when
// something has changed.
type report struct {
	// version counts subscriptions, and accepted is the last that the coordinator took.
	version, accepted int
	hadPattern        bool
	owned             Set
	ownedMayDiffer    bool
	// resend is set after any failure. Only a full request gets an assignment
	// again whose reply was lost.
	resend bool
}

// refusedJoins counts the joins in a row that an old entry has refused.
type refusedJoins struct {
	count int
	since time.Time
}

// NewConsumer returns a member with no subscription.
func NewConsumer(cfg Config) *Consumer {
	return &Consumer{cfg: cfg, ownership: ownership{held: Set{}}, heartbeats: heartbeatSchedule{interval: defaultInterval}}
}

// Subscribe implements Member.
func (m *Consumer) Subscribe(sub Subscription) {
	if !slices.Equal(sub.Topics, m.sub.Topics) || sub.Pattern != m.sub.Pattern {
		m.sub = sub
		m.report.version++
		m.heartbeats.retry.Reset()
	}
}

// Announced implements Member.
func (m *Consumer) Announced() bool {
	if m.wantsToLeave() {
		return m.registration == unregistered
	}
	return m.inGroup() && m.report.accepted == m.report.version
}

func (m *Consumer) inGroup() bool { return m.epoch > epochJoin }

func (m *Consumer) wantsToLeave() bool { return m.health.closed || m.health.failed || m.sub.Empty() }

// Release implements Member.
func (m *Consumer) Release(p Partition) {
	delete(m.held, p)
	m.report.ownedMayDiffer = true
}

// Tick implements Member.
func (m *Consumer) Tick(now time.Time) {
	if m.inGroup() && !now.Before(m.heartbeats.lastAccepted.Add(m.cfg.SessionTimeout)) {
		m.lose(errSessionLapsed)
		m.heartbeats.inFlight = nil // its answer would be about a membership that has ended
	}
}

// lose takes the member out of the group. It joins again with the same id.
func (m *Consumer) lose(cause error) {
	if m.inGroup() {
		m.out.Lost = cause
	}
	m.health.err = cause
	m.dropAssignment()
}

func (m *Consumer) dropAssignment() {
	m.disown()
	m.epoch, m.report.owned, m.check = epochJoin, nil, settleCheck{}
}

func (m *Consumer) fail(err error) {
	m.dropAssignment()
	m.health.failed, m.health.err, m.out.Fatal = true, err, err
}

// Next implements Member.
func (m *Consumer) Next(now time.Time, conn wire.ConnKind) *Request {
	if conn != wire.ConnCoordinator || m.heartbeats.inFlight != nil || !m.heartbeats.retry.Due(now) {
		return nil
	}
	switch {
	case m.registration == blocked, m.registration == deregistering, m.wantsToLeave() && len(m.held) == 0:
		return m.leave(now)
	case !m.inGroup():
		return m.fullHeartbeat(now)
	}
	r := &m.report
	if r.ownedMayDiffer {
		r.ownedMayDiffer = false
		r.resend = r.resend || !maps.Equal(m.owned(), r.owned)
	}
	switch {
	case r.resend, r.accepted != r.version:
		return m.fullHeartbeat(now)
	case m.heartbeats.urgent, !now.Before(m.heartbeats.due(m.cfg.SessionTimeout)):
		return m.send(now, m.epoch, emptyHeartbeat())
	default:
		return m.check.next(now, m.cfg.Group)
	}
}

// Wake implements Member.
func (m *Consumer) Wake(alarm *backoff.Alarm) {
	alarm.Add(m.heartbeats.retry.At())
	if m.inGroup() {
		alarm.Add(m.heartbeats.due(m.cfg.SessionTimeout))
		alarm.Add(m.heartbeats.lastAccepted.Add(m.cfg.SessionTimeout))
		if m.check.wanted {
			alarm.Add(m.check.retry.At())
		}
	}
}

// TakeOutput implements Member.
func (m *Consumer) TakeOutput() Output { return m.out.take(&m.ownership) }

// Identity implements Member.
func (m *Consumer) Identity() (Identity, bool) {
	return Identity{MemberID: m.cfg.MemberID, InstanceID: m.cfg.InstanceID, Epoch: m.epoch}, m.inGroup()
}

// CheckMembership implements Member.
func (m *Consumer) CheckMembership(id Identity) {
	if m.inGroup() && id.Epoch != m.epoch {
		m.out.Confirmed = true // a heartbeat has brought a newer epoch
	} else {
		m.heartbeats.urgent = true
	}
}

// Close implements Member.
func (m *Consumer) Close(mode kafka.LeaveMode) {
	m.health.closed, m.leaveMode = true, mode
	m.heartbeats.retry.Reset()
	switch {
	case mode == kafka.LeaveNever && !m.cfg.static():
		m.registration, m.heartbeats.inFlight = unregistered, nil
	case m.registration == blocked:
		m.registration = registered
	}
}

// Status implements Member.
func (m *Consumer) Status() Status {
	return Status{
		State: m.state(), ReconcilingSince: m.health.reconcilingSince, MemberID: m.cfg.MemberID, Epoch: m.epoch,
		LastHeartbeat: m.heartbeats.lastAccepted, Err: m.health.err,
	}
}

func (m *Consumer) state() State {
	switch {
	case m.health.closed && m.registration == unregistered:
		return StateClosed
	case m.health.failed && !m.health.closed:
		return StateFailed
	case m.wantsToLeave() && m.registration != unregistered:
		return StateLeaving
	case m.wantsToLeave():
		return StateIdle
	case !m.inGroup():
		return StateJoining
	case m.report.accepted != m.report.version || !maps.Equal(m.target, m.held) || !maps.Equal(m.target, m.report.owned):
		return StateReconciling
	}
	return StateStable
}
