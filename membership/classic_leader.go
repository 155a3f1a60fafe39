package membership

import (
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/assign"
	"github.com/kloop/kloop/internal/backoff"
)

// classicRefreshEvery is how often a leader asks again for metadata that has not come.
const classicRefreshEvery = time.Second

// classicLead is what a leader knows in one generation.
type classicLead struct {
	// elected is false for a member that only watches: for good (lasting) in case
	// it is the leader, or else until its audit is over.
	elected, lasting bool

	members []assign.Member
	topics  []string // of the whole group, sorted

	// counts is what the assignment rests on; nil until fresh metadata comes.
	counts map[string]int32
	// since is the time before which metadata is too old to count.
	since     time.Time
	refreshAt time.Time
	// changed: the topics are no longer as counts has them.
	changed bool

	planBy     time.Time
	last, plan *assign.Plan
	// followUp is when the second round of a cooperative rebalance is overdue.
	followUp time.Time
}

func (l *classicLead) withholding() bool { return l.plan != nil && l.plan.Withheld }

// content reports whether the leader expects no further rebalance.
func (l *classicLead) content() bool { return l.counts != nil && !l.changed && !l.withholding() }

// takeRole starts the leader's work after a join. Brokers without SkipAssignment
// tell a static leader that restarts that it is a follower, and then nobody
// watches the topics; so a member that is unsure watches its own.
func (c *Classic) takeRole(now time.Time, resp *kmsg.JoinGroupResponse, unsure bool) {
	before := c.lead
	c.lead = nil
	elected := resp.LeaderID == resp.MemberID
	if !elected && !unsure && c.audit.tries == 0 {
		return
	}
	l := &classicLead{elected: elected, lasting: elected || unsure, since: now, planBy: now.Add(c.roundTime())}
	topics := slices.Clone(c.join.topics)
	if elected {
		l.members = assign.DecodeMembers(resp.Members)
	}
	for _, m := range l.members {
		topics = append(topics, m.Topics...)
	}
	if l.topics = classicUnion(topics, nil); len(l.topics) == 0 {
		l.counts = map[string]int32{}
	}
	if before != nil {
		if l.last = before.plan; l.last == nil {
			l.last = before.last
		}
	}
	c.lead = l
	if elected && !resp.SkipAssignment {
		c.phase = classicPlanning
	}
}

// Watched implements Leader.
func (c *Classic) Watched() []string {
	if c.lead == nil {
		return c.topics
	}
	if slices.Equal(c.join.topics, c.topics) {
		return c.lead.topics
	}
	return classicUnion(c.lead.topics, c.topics)
}

// Metadata implements Leader.
func (c *Classic) Metadata(asked time.Time, covered []string, partitions map[string]int32) {
	l := c.lead
	if l == nil || asked.Before(l.since) {
		return
	}
	counts := make(map[string]int32, len(l.topics))
	for _, topic := range covered {
		if _, watched := slices.BinarySearch(l.topics, topic); watched {
			counts[topic] = max(partitions[topic], 0)
		}
	}
	if l.counts == nil {
		if len(counts) == len(l.topics) {
			l.counts, l.since = counts, asked
		}
		return
	}
	for topic, count := range counts {
		l.changed = l.changed || count != l.counts[topic]
	}
}

func (c *Classic) checkLead(now time.Time) {
	l := c.lead
	if l == nil {
		return
	}
	if l.counts == nil && !now.Before(l.refreshAt) {
		l.refreshAt, c.news.Refresh = now.Add(classicRefreshEvery), true
	}
	switch {
	case c.phase == classicPlanning && l.counts == nil && !now.Before(l.planBy):
		c.rejoinNow() // the coordinator has given this round up
	case c.phase != classicStable:
	case l.changed:
		c.rejoin()
	case l.withholding() && !now.Before(l.followUp):
		// The owner has not come back, as when its claim was left by a dead process.
		c.rejoin()
	}
}

func (c *Classic) wakeLead(alarm *backoff.Alarm) {
	l := c.lead
	if l == nil {
		return
	}
	if l.counts == nil {
		alarm.Add(l.refreshAt)
	}
	if c.phase == classicPlanning {
		alarm.Add(l.planBy)
	}
	if c.phase == classicStable && l.withholding() {
		alarm.Add(l.followUp)
	}
}
