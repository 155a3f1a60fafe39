package share

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

const (
	// defaultInterval stands until the coordinator gives its own.
	defaultInterval = 5 * time.Second
	// firstPeriod is the time to the heartbeat after a new epoch. It doubles up to
	// the interval. The coordinator assigns a topic only once it has set up the
	// topic's state, and only a heartbeat can bring that assignment.
	firstPeriod = 50 * time.Millisecond

	epochJoin  = 0
	epochLeave = -1
)

// ErrUnsupported says what a broker without share groups lacks. Kafka 4.1 has a
// preview of them, which can neither renew a lock nor limit a fetch.
var ErrUnsupported = errors.New("share groups need Kafka 4.2 or later, with the feature share.version at 1 or more")

// Identity names a member.
type Identity struct{ Group, MemberID, Rack string }

// PartitionID names a partition as the protocol does.
type PartitionID struct {
	TopicID kafka.TopicID
	Index   int32
}

// Member keeps a place in a share group while it has topics. An assignment only
// says what to fetch: nothing is confirmed, and no lock depends on it.
type Member struct {
	id     Identity
	topics []string
	// accepted is the topics that the coordinator is known to have.
	accepted   []string
	assignment []PartitionID

	epoch int32
	// present is set while the coordinator may have the member.
	present bool
	flight  *kmsg.ShareGroupHeartbeatRequest

	interval, period time.Duration
	lastSent, lastOK time.Time
	retry            backoff.Timer
	failure          Failure
	failed           bool
}

// NewMember returns a member with no topics.
func NewMember(id Identity) *Member { return &Member{id: id, interval: defaultInterval} }

// Subscribe replaces the topics, which are sorted. With none the member leaves.
// A member that has failed tries again.
func (m *Member) Subscribe(topics []string) {
	m.topics, m.failed = topics, false
	m.retry.Reset()
}

// Joined reports whether the member is in the group with its present topics.
func (m *Member) Joined() bool { return m.epoch > epochJoin && slices.Equal(m.accepted, m.topics) }

// Active reports whether the member has anything to say to the coordinator.
func (m *Member) Active() bool { return m.present || !m.wantsOut() }

func (m *Member) wantsOut() bool { return m.failed || len(m.topics) == 0 }

// Assignment returns the partitions to fetch.
func (m *Member) Assignment() []PartitionID { return m.assignment }

// Next returns the heartbeat that is due, or nil.
func (m *Member) Next(now time.Time) *wire.Call {
	if m.flight != nil || !m.Active() || !m.retry.Due(now) {
		return nil
	}
	req := kmsg.NewPtrShareGroupHeartbeatRequest()
	req.GroupID, req.MemberID, req.MemberEpoch = m.id.Group, m.id.MemberID, m.epoch
	switch {
	case m.wantsOut():
		req.MemberEpoch = epochLeave
		m.reset()
	case !m.Joined() || m.failure.Err != nil:
		// Only a full request is answered with the assignment that a lost reply held.
		req.SubscribedTopicNames = m.topics
		if m.id.Rack != "" {
			req.RackID = &m.id.Rack
		}
	case now.Before(m.lastSent.Add(m.period)):
		return nil
	}
	m.flight, m.present, m.lastSent = req, true, now
	return &wire.Call{Req: req, MinVersion: 1, MaxVersion: 1}
}

func (m *Member) reset() { m.epoch, m.accepted, m.assignment = epochJoin, nil, nil }

// Verdict is what a heartbeat's reply asks of the loop.
type Verdict uint8

// The verdicts. With each but Accepted, [MemberStatus] has the error.
const (
	Accepted   Verdict = iota
	Retrying           // nothing to do
	Rediscover         // find the coordinator again
	Refused            // tell the application; the member keeps trying
	Failed             // tell the application; the member has given up
)

// Handle takes the reply to the last heartbeat.
func (m *Member) Handle(now time.Time, reply wire.Reply) Verdict {
	req := m.flight
	m.flight = nil
	err := reply.Err
	resp, answered := reply.Resp.(*kmsg.ShareGroupHeartbeatResponse)
	if answered {
		err = fault.Code(resp.ErrorCode, resp.ErrorMessage)
	}
	if err == nil && req.MemberEpoch != epochLeave && resp.MemberEpoch <= epochJoin {
		err = sarama.ErrFencedMemberEpoch
	}
	verdict := classify(err, answered)
	switch {
	case req.MemberEpoch == epochLeave && verdict != Rediscover && !errors.Is(err, sarama.ErrOffsetsLoadInProgress):
		m.present = false // whatever else the answer is, a leave has nothing more to try
		return Accepted
	case verdict == Accepted:
		m.accept(req, resp)
		return Accepted
	}

	m.failure.set(now, fmt.Errorf("share group %s: %w", m.id.Group, explain(err)))
	m.retry.Fail(now)
	if verdict == Failed {
		m.failed, m.present = true, req.MemberEpoch != epochJoin
	}
	if verdict == Failed || fault.Is(err, sarama.ErrFencedMemberEpoch, sarama.ErrUnknownMemberId) {
		m.reset()
	}
	return verdict
}

func classify(err error, answered bool) Verdict {
	switch {
	case err == nil:
		return Accepted
	case errors.Is(err, sarama.ErrUnsupportedVersion):
		return Failed
	case !answered, fault.Is(err, sarama.ErrNotCoordinatorForConsumer, sarama.ErrConsumerCoordinatorNotAvailable):
		return Rediscover
	case fault.Is(err, sarama.ErrFencedMemberEpoch, sarama.ErrUnknownMemberId, sarama.ErrOffsetsLoadInProgress,
		sarama.ErrRequestTimedOut, sarama.ErrNetworkException, sarama.ErrUnknown):
		return Retrying
	case errors.Is(err, sarama.ErrTopicAuthorizationFailed):
		return Refused
	}
	return Failed
}

// explain adds the likely cause to the codes that do not name it.
func explain(err error) error {
	switch {
	case errors.Is(err, sarama.ErrUnsupportedVersion):
		return fmt.Errorf("%w: %w", ErrUnsupported, err)
	case errors.Is(err, sarama.ErrGroupIDNotFound):
		return fmt.Errorf("the name may belong to a consumer group, which a share group cannot reuse: %w", err)
	}
	return err
}

func (m *Member) accept(req *kmsg.ShareGroupHeartbeatRequest, resp *kmsg.ShareGroupHeartbeatResponse) {
	if resp.HeartbeatIntervalMillis > 0 {
		m.interval = time.Duration(resp.HeartbeatIntervalMillis) * time.Millisecond
	}
	m.period = min(2*m.period, m.interval)
	if resp.MemberEpoch != m.epoch || req.SubscribedTopicNames != nil {
		m.period = min(firstPeriod, m.interval)
	}
	if req.SubscribedTopicNames != nil {
		m.accepted = req.SubscribedTopicNames
	}
	m.epoch, m.lastOK, m.failure = resp.MemberEpoch, m.lastSent, Failure{}
	m.retry.Reset()
	if resp.Assignment == nil {
		return
	}
	m.assignment = nil
	for _, topic := range resp.Assignment.TopicPartitions {
		for _, index := range topic.Partitions {
			if index >= 0 {
				m.assignment = append(m.assignment, PartitionID{topic.TopicID, index})
			}
		}
	}
}

// Wake adds the time of the next heartbeat.
func (m *Member) Wake(alarm *backoff.Alarm) {
	alarm.Add(m.retry.At())
	if m.epoch > epochJoin {
		alarm.Add(m.lastSent.Add(m.period))
	}
}

// MemberStatus is a snapshot of a [Member].
type MemberStatus struct {
	Epoch         int32
	LastHeartbeat time.Time
	// Failure is that of the last heartbeat. Failed says that the member has given up.
	Failure
	Failed bool
}

// Status describes the member.
func (m *Member) Status() MemberStatus {
	return MemberStatus{Epoch: m.epoch, LastHeartbeat: m.lastOK, Failure: m.failure, Failed: m.failed}
}
