package membership

import (
	"errors"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/assign"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/wire"
)

const (
	classicDescribeMax = 5
	classicAuditTries  = 8
)

// classicAudit checks a plan that a static member may have inherited. A restart
// starts no rebalance, so the plan can lack a topic that the member has added, or
// partitions that were made while the leader was down. A member is shown only its
// own share; DescribeGroups has the rest.
type classicAudit struct {
	// tries is how many requests may still be made; 0 when no audit is due.
	tries      int
	generation int32
	call       *Request
	retry      backoff.Timer
}

// planAudit follows a join. One that repeats the generation leaves an audit due.
func (c *Classic) planAudit(req *Request, resp *kmsg.JoinGroupResponse, version int16) {
	inherits := req.Joining && c.static() || c.audit.tries > 0 && resp.Generation == c.audit.generation
	// A broker without SkipAssignment may ask for a plan, and then keep the old one.
	plans := resp.LeaderID == resp.MemberID && !resp.SkipAssignment && version >= classicJoinSkip
	c.audit = classicAudit{generation: resp.Generation}
	// With no leader, the broker makes the plan and watches the topics.
	if inherits && !plans && resp.LeaderID != "" {
		c.audit.tries = classicAuditTries
	}
}

func (c *Classic) mayAudit() bool {
	return c.audit.tries > 0 && c.audit.call == nil && c.phase == classicStable && c.lead.counts != nil
}

func (c *Classic) nextAudit(now time.Time) *Request {
	if !c.mayAudit() || !c.audit.retry.Due(now) {
		return nil
	}
	req := kmsg.NewPtrDescribeGroupsRequest()
	req.Groups = []string{c.cfg.Group}
	c.audit.call = &Request{Call: wire.Call{Req: req, MaxVersion: classicDescribeMax}, sent: now}
	return c.audit.call
}

// handleAudit asks for a rebalance if a partition has no reader. A broker that
// will not say is no error, since the member works without the answer.
func (c *Classic) handleAudit(now time.Time, reply wire.Reply) {
	c.audit.call = nil
	if c.phase != classicStable {
		return
	}
	resp, err := classicResponse(reply, func(r *kmsg.DescribeGroupsResponse) int16 {
		if len(r.Groups) != 1 {
			return int16(sarama.ErrUnknown)
		}
		return r.Groups[0].ErrorCode
	})
	if c.audit.tries--; c.audit.tries > 0 && classicPasses(err) {
		c.audit.retry.Fail(now)
		return
	}
	c.audit.tries = 0
	// In any other state a new plan is on its way.
	if err == nil && resp.Groups[0].State == "Stable" && !assign.Covers(resp.Groups[0].Members, c.lead.counts) {
		c.join.objected = !c.lead.elected // a leader's join is enough
		c.rejoin()
	}
	if !c.lead.lasting {
		c.lead = nil
	}
}

// classicPasses reports whether an error is one that time cures.
func classicPasses(err error) bool {
	if err == nil || errors.Is(err, errClassicReply) {
		return false
	}
	reaction := classicReactionTo(err)
	return reaction == classicRetry || reaction == classicRediscover
}
