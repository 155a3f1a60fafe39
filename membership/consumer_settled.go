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
	wanted   bool
	inFlight *Request
	retry    backoff.Timer
	// final is all that the member will get in epoch, according to the last answer.
	epoch int32
	final Set
	// refused is set when the coordinator will not answer.
	refused bool
}

// Settled implements Member.
func (m *Consumer) Settled(now time.Time) bool {
	c := &m.check
	switch {
	case m.state() != StateStable:
		return false
	case c.refused:
		return now.After(m.heartbeats.fastUntil.Add(m.heartbeats.interval))
	case c.epoch == m.epoch && maps.Equal(c.final, m.target):
		return true
	}
	c.wanted = true
	return false
}

func (c *settleCheck) next(now time.Time, group string) *Request {
	if !c.wanted || !c.retry.Due(now) {
		return nil
	}
	req := kmsg.NewPtrConsumerGroupDescribeRequest()
	req.Groups = []string{group}
	c.inFlight = &Request{Call: wire.Call{Req: req, MaxVersion: 1}, sent: now}
	return c.inFlight
}

func (c *settleCheck) handle(now time.Time, reply wire.Reply, memberID string) {
	c.inFlight, c.wanted = nil, false
	c.retry.Fail(now)
	resp, answered := reply.Resp.(*kmsg.ConsumerGroupDescribeResponse)
	if !answered || len(resp.Groups) != 1 || resp.Groups[0].ErrorCode != 0 {
		c.refused = answered || wire.Permanent(reply.Err)
		return
	}
	group := &resp.Groups[0]
	for i := range group.Members {
		member := &group.Members[i]
		if member.MemberID != memberID || group.AssignmentEpoch != group.Epoch || member.MemberEpoch != group.Epoch {
			continue
		}
		c.epoch, c.final = member.MemberEpoch, Set{}
		for _, topic := range member.TargetAssignment.TopicPartitions {
			c.final.addByID(topic.TopicID, topic.Partitions)
		}
	}
}
