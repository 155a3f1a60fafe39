package membership

import (
	"errors"
	"fmt"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

const (
	// defaultInterval applies until the coordinator gives its own.
	defaultInterval = 5 * time.Second
	// After a join or a new epoch, a member may be owed partitions that another is
	// still giving up, and only a heartbeat can bring them. So for one and a
	// quarter intervals it sends fastRate times as many: 19 extra heartbeats.
	fastRate      = 16
	fastestPeriod = 25 * time.Millisecond
)

// heartbeatSchedule says when a Consumer sends its next heartbeat.
type heartbeatSchedule struct {
	inFlight     *heartbeat
	urgent       bool // one is due now, to check the membership
	interval     time.Duration
	lastSent     time.Time
	lastAccepted time.Time // when that one was sent
	fastUntil    time.Time
	retry        backoff.Timer
}

// heartbeat is a request, with the epoch and the subscription's version that it carries.
type heartbeat struct {
	Request
	epoch   int32
	version int
}

func (s *heartbeatSchedule) due(sessionTimeout time.Duration) time.Time {
	period := min(s.interval, sessionTimeout/3)
	if s.lastSent.Before(s.fastUntil) {
		period = min(period, max(s.interval/fastRate, fastestPeriod))
	}
	return s.lastSent.Add(period)
}

// emptyHeartbeat returns a request that says "nothing has changed".
func emptyHeartbeat() *kmsg.ConsumerGroupHeartbeatRequest {
	req := kmsg.NewPtrConsumerGroupHeartbeatRequest()
	req.RebalanceTimeoutMillis = -1
	return req
}

func (m *Consumer) send(now time.Time, epoch int32, req *kmsg.ConsumerGroupHeartbeatRequest) *Request {
	req.Group, req.MemberID, req.MemberEpoch = m.cfg.Group, m.cfg.MemberID, epoch
	req.InstanceID = nullable(m.cfg.InstanceID)
	call := wire.Call{Req: req, MinVersion: 1, MaxVersion: 1}
	hb := &heartbeat{Request{Call: call, Joining: epoch == epochJoin, sent: now}, epoch, m.report.version}
	m.heartbeats.inFlight, m.heartbeats.lastSent, m.heartbeats.urgent = hb, now, false
	return &hb.Request
}

// fullHeartbeat sends the settings, the subscription and the owned partitions. A
// partition that it leaves out is released at once.
func (m *Consumer) fullHeartbeat(now time.Time) *Request {
	m.registration = registered
	m.report.resend, m.report.owned = false, m.owned()
	req := emptyHeartbeat()
	req.RebalanceTimeoutMillis = millis(m.cfg.RebalanceTimeout)
	req.RackID, req.ServerAssignor = nullable(m.cfg.Rack), nullable(m.cfg.ServerAssignor)
	req.SubscribedTopicNames = append([]string{}, m.sub.Topics...)
	// Null keeps the coordinator's pattern, and "" clears it. A static member
	// that joins inherits the pattern of the process before it.
	m.report.hadPattern = m.report.hadPattern || m.sub.Pattern != ""
	if m.report.hadPattern || !m.inGroup() {
		req.SubscribedTopicRegex = new(m.sub.Pattern)
	}
	req.Topics = []kmsg.ConsumerGroupHeartbeatRequestTopic{}
	for _, p := range m.report.owned.Sorted() {
		if n := len(req.Topics); n == 0 || req.Topics[n-1].TopicID != p.TopicID {
			req.Topics = append(req.Topics, kmsg.ConsumerGroupHeartbeatRequestTopic{TopicID: p.TopicID})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, p.Index)
	}
	return m.send(now, m.epoch, req)
}

// leave returns nil if the coordinator has no entry to remove.
func (m *Consumer) leave(now time.Time) *Request {
	if m.registration == unregistered {
		return nil
	}
	epoch := int32(epochLeave)
	comesBack := m.health.closed && m.leaveMode != kafka.LeaveAlways || m.registration == blocked && !m.wantsToLeave()
	if m.cfg.static() && comesBack {
		epoch = epochStatic
	}
	if m.registration != blocked {
		m.registration = deregistering
	}
	m.dropAssignment()
	return m.send(now, epoch, emptyHeartbeat())
}

// Handle implements Member.
func (m *Consumer) Handle(now time.Time, req *Request, reply wire.Reply) {
	if req == m.check.inFlight {
		m.check.handle(now, reply, m.cfg.MemberID)
		return
	}
	hb := m.heartbeats.inFlight
	if hb == nil || req != &hb.Request {
		return
	}
	m.heartbeats.inFlight = nil
	err := reply.Err
	resp, answered := reply.Resp.(*kmsg.ConsumerGroupHeartbeatResponse)
	if answered {
		err = fault.Code(resp.ErrorCode, resp.ErrorMessage)
	}
	moved := !answered && !errors.Is(err, sarama.ErrUnsupportedVersion) ||
		fault.Is(err, sarama.ErrNotCoordinatorForConsumer, sarama.ErrConsumerCoordinatorNotAvailable)
	busy := fault.Is(err, sarama.ErrOffsetsLoadInProgress, sarama.ErrRequestTimedOut, sarama.ErrNetworkException, sarama.ErrUnknown)
	switch {
	case moved, busy:
		m.out.Rediscover = m.out.Rediscover || moved
		m.retryInFull(now, err)
	case hb.epoch < epochJoin:
		m.handleLeave(now, hb)
	case err != nil:
		m.handleRefusal(now, hb, fmt.Errorf("group %s: %w", m.cfg.Group, err))
	case resp.MemberEpoch <= epochJoin:
		m.heartbeats.retry.Fail(now)
		m.lose(fmt.Errorf("group %s: the coordinator gave the member epoch %d", m.cfg.Group, resp.MemberEpoch))
	default:
		m.handleSuccess(now, hb, resp)
	}
}

func (m *Consumer) retryInFull(now time.Time, err error) {
	m.report.resend, m.health.err = true, err
	m.heartbeats.retry.Fail(now)
}

// handleLeave takes any final answer to a leave, since there is nothing more to try.
func (m *Consumer) handleLeave(now time.Time, hb *heartbeat) {
	wasBlocked := m.registration == blocked
	m.registration = unregistered
	if !wasBlocked {
		return
	}
	m.heartbeats.retry.Fail(now)
	// A static member's entry still holds its partitions. It needs a real leave if
	// the member does not join again.
	if hb.epoch == epochStatic {
		m.registration = registered
	}
}

func (m *Consumer) handleRefusal(now time.Time, hb *heartbeat, err error) {
	m.retryInFull(now, err)
	switch {
	case errors.Is(err, sarama.ErrTopicAuthorizationFailed):
		m.out.Report = err
	case hb.Joining && fault.Is(err, sarama.ErrUnsupportedVersion, sarama.ErrGroupIDNotFound):
		m.registration, m.out.Unsupported = unregistered, true
		m.fail(err)
	case hb.Joining && fault.Is(err, sarama.ErrFencedMemberEpoch, sarama.ErrUnknownMemberId, sarama.ErrUnreleasedInstanceID):
		m.handleBlockedJoin(now, err)
	case fault.Is(err, sarama.ErrFencedMemberEpoch, sarama.ErrUnknownMemberId, sarama.ErrGroupIDNotFound, sarama.ErrUnsupportedVersion):
		m.lose(err)
	case errors.Is(err, sarama.ErrFencedInstancedId):
		m.registration = unregistered // a leave could only hurt the process that has the id now
		m.fail(err)
	default:
		m.fail(err)
	}
}

// handleBlockedJoin deals with an old entry that refuses the join. It may be the
// member's own (KAFKA-19233), or that of a process that crashed. Either is gone
// after a session, so one that lasts longer belongs to a live process.
func (m *Consumer) handleBlockedJoin(now time.Time, err error) {
	if m.refused.count == 0 {
		m.refused.since = now
	}
	m.refused.count++
	if now.Sub(m.refused.since) > m.cfg.SessionTimeout+m.heartbeats.interval {
		m.registration = unregistered
		m.fail(err)
		return
	}
	m.registration = blocked
	// The leave after the first refusal would have removed the member's own entry.
	if m.refused.count == 2 && errors.Is(err, sarama.ErrUnreleasedInstanceID) {
		m.out.InstanceTaken = err
	}
}

func (m *Consumer) handleSuccess(now time.Time, hb *heartbeat, resp *kmsg.ConsumerGroupHeartbeatResponse) {
	s := &m.heartbeats
	if resp.HeartbeatIntervalMillis > 0 {
		s.interval = time.Duration(resp.HeartbeatIntervalMillis) * time.Millisecond
	}
	if resp.MemberEpoch != m.epoch || hb.version != m.report.accepted {
		s.fastUntil = now.Add(s.interval + s.interval/4)
	}
	s.lastAccepted = hb.sent
	s.retry.Reset()
	m.epoch, m.report.accepted = resp.MemberEpoch, hb.version
	m.health.err, m.refused, m.out.Confirmed = nil, refusedJoins{}, true
	if resp.Assignment != nil {
		target := Set{}
		for _, topic := range resp.Assignment.Topics {
			target.addByID(topic.TopicID, topic.Partitions)
		}
		m.setTarget(target)
		m.report.ownedMayDiffer = true
	}
	m.health.noteState(now, m.state())
}
