package membership

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

// heartbeat is the request in flight, and what it said.
type heartbeat struct {
	Request
	epoch   int32
	version int
}

// Sorted lists a set in order.
func (s Set) Sorted() []Partition {
	return slices.SortedFunc(maps.Keys(s), func(a, b Partition) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), bytes.Compare(a.TopicID[:], b.TopicID[:]), cmp.Compare(a.Index, b.Index))
	})
}

// nullable is nil for "", which the broker would take for a name.
func nullable(s string) *string {
	if s == "" {
		return nil
	}
	return &s
}

func (m *Consumer) send(now time.Time, epoch int32, req *kmsg.ConsumerGroupHeartbeatRequest) *Request {
	req.Group, req.MemberID, req.MemberEpoch = m.cfg.Group, m.cfg.MemberID, epoch
	req.InstanceID = nullable(m.cfg.InstanceID)
	call := wire.Call{Req: req, MinVersion: 1, MaxVersion: 1}
	m.flight = &heartbeat{Request{Call: call, Joining: epoch == epochJoin, sent: now}, epoch, m.version}
	m.lastSent = now
	return &m.flight.Request
}

// beat sends a heartbeat. One that is not full says "nothing has changed".
func (m *Consumer) beat(now time.Time, full bool) *Request {
	m.present, m.full, m.doubted = true, false, false
	req := kmsg.NewPtrConsumerGroupHeartbeatRequest()
	req.RebalanceTimeoutMillis = -1
	if !full {
		return m.send(now, m.epoch, req)
	}
	req.RebalanceTimeoutMillis = int32(m.cfg.RebalanceTimeout.Milliseconds())
	req.RackID, req.ServerAssignor = nullable(m.cfg.Rack), nullable(m.cfg.ServerAssignor)
	req.SubscribedTopicNames = append([]string{}, m.sub.Topics...)
	if pattern := m.sub.Pattern; pattern != "" || m.hadPattern { // "" clears it; null would keep it
		req.SubscribedTopicRegex, m.hadPattern = &pattern, true
	}
	m.reported = m.owned()
	req.Topics = []kmsg.ConsumerGroupHeartbeatRequestTopic{}
	for _, p := range m.reported.Sorted() {
		if n := len(req.Topics); n == 0 || req.Topics[n-1].TopicID != p.TopicID {
			req.Topics = append(req.Topics, kmsg.ConsumerGroupHeartbeatRequestTopic{TopicID: p.TopicID})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, p.Index)
	}
	return m.send(now, m.epoch, req)
}

func (m *Consumer) leave(now time.Time) *Request {
	epoch := int32(epochLeave)
	keepsPlace := m.closing && m.mode != kafka.LeaveAlways || m.evict && !m.wantsOut()
	if m.cfg.InstanceID != "" && keepsPlace {
		epoch = epochStatic
	}
	m.leaving = true
	m.reset()
	req := kmsg.NewPtrConsumerGroupHeartbeatRequest()
	req.RebalanceTimeoutMillis = -1
	return m.send(now, epoch, req)
}

// Handle implements Member.
func (m *Consumer) Handle(now time.Time, req *Request, reply wire.Reply) {
	if req == m.check.flight {
		m.described(now, reply)
		return
	}
	hb := m.flight
	if hb == nil || req != &hb.Request {
		return
	}
	m.flight = nil
	err := reply.Err
	resp, answered := reply.Resp.(*kmsg.ConsumerGroupHeartbeatResponse)
	if answered {
		err = fault.Code(resp.ErrorCode, resp.ErrorMessage)
	}
	switch {
	case err != nil && m.transient(now, err, answered):
	case hb.epoch < epochJoin:
		// Whatever else the answer is, a leave has nothing more to try.
		m.present, m.leaving = false, false
		if m.evict {
			// A static member's entry still holds its partitions, and is owed a real
			// leave if the member does not join again.
			m.evict, m.present = false, hb.epoch == epochStatic
			m.retry.Fail(now)
		}
	case err != nil:
		m.refused(now, hb, fmt.Errorf("group %s: %w", m.cfg.Group, err))
	case resp.MemberEpoch <= epochJoin:
		m.retry.Fail(now)
		m.lose(fmt.Errorf("group %s: the coordinator gave the member epoch %d", m.cfg.Group, resp.MemberEpoch))
	default:
		m.accepted(now, hb, resp)
	}
}

// transient handles the failures after which the member keeps all that it has.
func (m *Consumer) transient(now time.Time, err error, answered bool) bool {
	switch {
	case errors.Is(err, sarama.ErrUnsupportedVersion):
		return false
	case !answered, fault.Is(err, sarama.ErrNotCoordinatorForConsumer, sarama.ErrConsumerCoordinatorNotAvailable):
		m.news.Rediscover = true
	case !fault.Is(err, sarama.ErrOffsetsLoadInProgress, sarama.ErrRequestTimedOut, sarama.ErrNetworkException, sarama.ErrUnknown):
		return false
	}
	m.full, m.err = true, err
	m.retry.Fail(now)
	return true
}

func (m *Consumer) refused(now time.Time, hb *heartbeat, err error) {
	m.full, m.err = true, err
	m.retry.Fail(now)
	joining := hb.epoch == epochJoin
	switch {
	case errors.Is(err, sarama.ErrTopicAuthorizationFailed):
		m.news.Report = err
	case joining && fault.Is(err, sarama.ErrUnsupportedVersion, sarama.ErrGroupIDNotFound):
		m.present, m.news.Unsupported = false, true
		m.fail(err)
	case joining && fault.Is(err, sarama.ErrFencedMemberEpoch, sarama.ErrUnknownMemberId, sarama.ErrUnreleasedInstanceID):
		// The member's own old entry may be in the way (KAFKA-19233), or that of a
		// process that crashed. Either is gone after a session; a live twin is not.
		if m.refusedSince.IsZero() {
			m.refusedSince = now
		}
		if m.evict = now.Sub(m.refusedSince) <= m.cfg.SessionTimeout+m.interval; !m.evict {
			m.present = false
			m.fail(err)
		}
	case fault.Is(err, sarama.ErrFencedMemberEpoch, sarama.ErrUnknownMemberId, sarama.ErrGroupIDNotFound, sarama.ErrUnsupportedVersion):
		m.lose(err)
	default:
		// A leave in a fenced instance's name could only hurt its successor.
		m.present = !errors.Is(err, sarama.ErrFencedInstancedId)
		m.fail(err)
	}
}

func (m *Consumer) accepted(now time.Time, hb *heartbeat, resp *kmsg.ConsumerGroupHeartbeatResponse) {
	if resp.HeartbeatIntervalMillis > 0 {
		m.interval = time.Duration(resp.HeartbeatIntervalMillis) * time.Millisecond
	}
	if resp.MemberEpoch != m.epoch || hb.version != m.announced {
		m.eagerUntil = now.Add(m.interval + m.interval/4)
	}
	m.epoch, m.announced, m.lastOK = resp.MemberEpoch, hb.version, hb.sent
	m.err, m.refusedSince, m.news.Confirmed = nil, time.Time{}, true
	m.retry.Reset()
	if resp.Assignment == nil {
		return
	}
	target := Set{}
	for _, topic := range resp.Assignment.Topics {
		for _, index := range topic.Partitions {
			if index >= 0 {
				target[Partition{TopicID: topic.TopicID, Index: index}] = struct{}{}
			}
		}
	}
	if !maps.Equal(target, m.target) {
		m.target, m.ownedChanged, m.news.Retarget = target, true, true
	}
}
