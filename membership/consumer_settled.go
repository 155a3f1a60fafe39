package membership

import (
	"maps"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/wire"
)

// settleCheck asks the coordinator whether more partitions are on their way,
// which no heartbeat tells.
type settleCheck struct {
	wanted bool
	flight *Request
	retry  backoff.Timer
	// epoch and final are the member's epoch and target at the last "no".
	epoch int32
	final Set
	// blind is set when the coordinator will not say.
	blind bool
}

// Settled implements Member.
func (m *Consumer) Settled(now time.Time) bool {
	c := &m.check
	switch {
	case m.state() != StateStable:
		return false
	case c.blind:
		return now.After(m.eagerUntil.Add(m.interval))
	case c.epoch == m.epoch && maps.Equal(c.final, m.target):
		return true
	}
	c.wanted = true
	return false
}

func (m *Consumer) describe(now time.Time) *Request {
	c := &m.check
	if !c.wanted || !c.retry.Due(now) {
		return nil
	}
	req := kmsg.NewPtrConsumerGroupDescribeRequest()
	req.Groups = []string{m.cfg.Group}
	c.flight = &Request{Call: wire.Call{Req: req, MaxVersion: 1}, sent: now}
	return c.flight
}

func (m *Consumer) described(now time.Time, reply wire.Reply) {
	c := &m.check
	c.flight, c.wanted = nil, false
	c.retry.Fail(now)
	resp, answered := reply.Resp.(*kmsg.ConsumerGroupDescribeResponse)
	if !answered || len(resp.Groups) != 1 || resp.Groups[0].ErrorCode != 0 {
		c.blind = answered || wire.Permanent(reply.Err)
		return
	}
	group := &resp.Groups[0]
	for i := range group.Members {
		member := &group.Members[i]
		if member.MemberID != m.cfg.MemberID || group.AssignmentEpoch != group.Epoch || member.MemberEpoch != group.Epoch {
			continue
		}
		c.epoch, c.final = member.MemberEpoch, Set{}
		for _, topic := range member.TargetAssignment.TopicPartitions {
			for _, index := range topic.Partitions {
				c.final[Partition{TopicID: topic.TopicID, Index: index}] = struct{}{}
			}
		}
	}
}
