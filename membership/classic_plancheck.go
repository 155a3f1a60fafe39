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

const planCheckTries = 8

// planCheck checks a plan that a static member may have inherited. A restart
// starts no rebalance, so the plan can lack a topic that the member has added, or
// partitions that were made while the leader was down. A member is shown only its
// own share, so it asks DescribeGroups for the rest.
type planCheck struct {
	triesLeft  int // 0 when no check is due
	generation int32
	inFlight   *Request
	retry      backoff.Timer
}

// schedule follows a join. A check that is due stays so if the generation is the same.
func (p *planCheck) schedule(resp *kmsg.JoinGroupResponse, version int16, restarted bool) {
	inherits := restarted || p.triesLeft > 0 && resp.Generation == p.generation
	// A broker without SkipAssignment may ask for a plan, and then keep the old one.
	plans := resp.LeaderID == resp.MemberID && !resp.SkipAssignment && version >= joinWithSkipAssignment
	*p = planCheck{generation: resp.Generation}
	// With no leader, the broker makes the plan and watches the topics.
	if inherits && !plans && resp.LeaderID != "" {
		p.triesLeft = planCheckTries
	}
}

func (p *planCheck) next(now time.Time, group string) *Request {
	if p.triesLeft == 0 || p.inFlight != nil || !p.retry.Due(now) {
		return nil
	}
	req := kmsg.NewPtrDescribeGroupsRequest()
	req.Groups = []string{group}
	p.inFlight = &Request{Call: wire.Call{Req: req, MaxVersion: 5}, sent: now}
	return p.inFlight
}

// handlePlanCheck asks for a rebalance if a partition has no reader. A broker
// that refuses to answer is no error, since the member works without the answer.
func (c *Classic) handlePlanCheck(now time.Time, reply wire.Reply) {
	p := &c.planCheck
	p.inFlight = nil
	if c.phase != phaseStable {
		return
	}
	resp, err := unpack(reply, func(r *kmsg.DescribeGroupsResponse) int16 {
		if len(r.Groups) != 1 {
			return int16(sarama.ErrUnknown)
		}
		return r.Groups[0].ErrorCode
	})
	p.triesLeft--
	if p.triesLeft > 0 && err != nil && !errors.Is(err, errBadReply) && reactionTo(err).onlyRetries() {
		p.retry.Fail(now)
		return
	}
	p.triesLeft = 0
	// In any other state a new plan is on its way.
	if err == nil && resp.Groups[0].State == "Stable" && !assign.Covers(resp.Groups[0].Members, c.watch.counts) {
		c.round.rejectedAssignment = c.watch.role != roleLeader // any join by the leader starts a rebalance
		c.rejoin("a partition has no reader", afterRevoking)
	}
	if c.watch.role == roleChecker {
		c.watch = nil
	}
}
