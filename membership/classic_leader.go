package membership

import (
	"cmp"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/assign"
	"github.com/kloop/kloop/internal/backoff"
)

// refreshEvery is how often a leader asks again for metadata that has not come.
const refreshEvery = time.Second

// role is why a member watches topics.
type role uint8

const (
	roleLeader role = iota
	// roleMaybeLeader is a static member that has restarted. A broker without
	// SkipAssignment tells even the leader that it is a follower, and then nobody
	// else watches the topics.
	roleMaybeLeader
	// roleChecker watches only until its planCheck is over.
	roleChecker
)

// topicWatch follows the partition counts of some topics for one generation. The
// leader plans from them, and a change calls for a rebalance. Its methods accept
// nil, which watches nothing.
type topicWatch struct {
	role   role
	topics []string // sorted; for the leader, those of the whole group

	// counts is what the assignment rests on. It is nil until fresh metadata comes.
	counts    map[string]int32
	freshFrom time.Time // metadata that was asked for earlier is too old
	refreshAt time.Time
	changed   bool // the topics are no longer as counts has them

	members        []assign.Member
	planBy         time.Time
	lastPlan, plan *assign.Plan
	secondRoundBy  time.Time // of a cooperative rebalance
}

func newTopicWatch(now time.Time, role role, topics []string, before *topicWatch) *topicWatch {
	w := &topicWatch{role: role, topics: topics, freshFrom: now}
	if len(topics) == 0 {
		w.counts = map[string]int32{}
	}
	if before != nil {
		w.lastPlan = cmp.Or(before.plan, before.lastPlan)
	}
	return w
}

func newLeaderWatch(now time.Time, cfg *Config, own []string, resp *kmsg.JoinGroupResponse, before *topicWatch) *topicWatch {
	members := assign.DecodeMembers(resp.Members)
	var topics []string
	for _, m := range members {
		topics = append(topics, m.Topics...)
	}
	w := newTopicWatch(now, roleLeader, sortedUnion(own, topics), before)
	w.members, w.planBy = members, now.Add(cfg.roundTimeout())
	return w
}

func (w *topicWatch) hasCounts() bool { return w != nil && w.counts != nil }

func (w *topicWatch) awaitsSecondRound() bool { return w.plan != nil && w.plan.Withheld }

func (w *topicWatch) expectsNoRebalance() bool {
	return w == nil || w.hasCounts() && !w.changed && !w.awaitsSecondRound()
}

// takeRefresh reports whether it is time to ask for metadata, and schedules the next time.
func (w *topicWatch) takeRefresh(now time.Time) bool {
	if w == nil || w.hasCounts() || now.Before(w.refreshAt) {
		return false
	}
	w.refreshAt = now.Add(refreshEvery)
	return true
}

// needsRebalance returns the reason for a new round, or "".
func (w *topicWatch) needsRebalance(now time.Time, p phase) (string, urgency) {
	switch {
	case w == nil:
	case p == phasePlanning && !w.hasCounts() && !now.Before(w.planBy):
		return "the leader got no metadata in time", atOnce
	case p == phaseStable && w.changed:
		return "the partitions of a topic have changed", afterRevoking
	case p == phaseStable && w.awaitsSecondRound() && !now.Before(w.secondRoundBy):
		// This happens when the claim was left by a process that has died.
		return "the owner of a revoked partition has not joined again", afterRevoking
	}
	return "", afterRevoking
}

func (w *topicWatch) wake(alarm *backoff.Alarm, p phase) {
	if w == nil {
		return
	}
	if !w.hasCounts() {
		alarm.Add(w.refreshAt)
	}
	if p == phasePlanning {
		alarm.Add(w.planBy)
	}
	if p == phaseStable && w.awaitsSecondRound() {
		alarm.Add(w.secondRoundBy)
	}
}

// Watched implements Leader.
func (c *Classic) Watched() []string {
	switch {
	case c.watch == nil:
		return c.topics
	case slices.Equal(c.round.sentTopics, c.topics):
		return c.watch.topics
	default:
		return sortedUnion(c.watch.topics, c.topics)
	}
}

// Metadata implements Leader.
func (c *Classic) Metadata(asked time.Time, covered []string, partitions map[string]int32) {
	w := c.watch
	if w == nil || asked.Before(w.freshFrom) {
		return
	}
	counts := make(map[string]int32, len(w.topics))
	for _, topic := range covered {
		if _, watched := slices.BinarySearch(w.topics, topic); watched {
			counts[topic] = max(partitions[topic], 0)
		}
	}
	if !w.hasCounts() {
		if len(counts) == len(w.topics) {
			w.counts, w.freshFrom = counts, asked
		}
		return
	}
	for topic, count := range counts {
		w.changed = w.changed || count != w.counts[topic]
	}
}
