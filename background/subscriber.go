package background

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/coordinator"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/membership"
)

var (
	errMixed = errors.New("kloop: Assign cannot share a consumer with Subscribe or SubscribePattern; use a second consumer")
	errTaken = errors.New("another subscription has it; read that one, or Unsubscribe it first")
)

// subscriber starts, stops and ends subscriptions, and tells the group what they want.
type subscriber struct {
	*state
	coord     *coordinator.Client
	commits   *committer
	lifecycle *lifecycle
	lookups   *lookups
	topics    *topicWatch
	fetching  *fetching
}

// onSubscribe waits for a broker's answer before it starts the subscription.
func (s *subscriber) onSubscribe(e events.Subscribe) {
	if err := s.check(e.Selection); err != nil {
		e.Done(err)
		return
	}
	c := s.lookups.addCaller(e.Abandoned, e.Done)
	s.lookups.awaitMetadata(&metadataLookup{caller: c, topics: e.Topics, allTopics: e.Match != nil, feed: e.Feed.Feed, then: func() {
		err := errors.Join(s.check(e.Selection), s.refusedTopic(e.Topics))
		if err == nil {
			s.start(e)
		}
		s.lookups.answer(c, err)
	}})
}

// check says why a selection cannot be subscribed to.
func (s *subscriber) check(sel events.Selection) error {
	noGroup := s.cfg.Member.Group == ""
	switch {
	case s.closing.called():
		return fault.ErrClosed
	case s.fatal != nil:
		return s.fatal
	case !s.assignment.accepts(sel):
		return errMixed
	case sel.From == nil && noGroup:
		return fmt.Errorf("%w, or use Assign", fault.ErrNoGroup)
	}
	positions := slices.Collect(maps.Values(sel.From))
	if sel.WholeTopic != nil {
		positions = append(positions, *sel.WholeTopic)
	}
	for _, pos := range positions {
		if pos.Kind == kafka.AtCommitted && noGroup {
			return fmt.Errorf("AtCommitted: %w", fault.ErrNoGroup)
		}
	}
	for _, sub := range s.subs.list {
		if err := overlap(sel, sub); err != nil && sub.phase < feed.PhaseEnding {
			return err
		}
	}
	return nil
}

// overlap returns an error if sel asks for something that sub has. Two Assign calls
// may share a topic, but not a partition.
func overlap(sel events.Selection, sub *subscription) error {
	if sel.From == nil || sel.WholeTopic != nil || sub.WholeTopic != nil {
		if i := slices.IndexFunc(sel.Topics, sub.names); i >= 0 {
			return &fault.Topic{Topic: sel.Topics[i], Err: errTaken}
		}
	}
	for tp := range sel.From {
		if _, taken := sub.From[tp]; taken {
			return &fault.Topic{Topic: tp.Topic, Err: fmt.Errorf("partition %d: %w", tp.Partition, errTaken)}
		}
	}
	return nil
}

// refusedTopic returns the error of a topic that may not be read.
func (s *subscriber) refusedTopic(topics []string) error {
	for _, name := range topics {
		if t := s.cluster.Topic(name); t != nil && fault.Is(t.Err, sarama.ErrTopicAuthorizationFailed, sarama.ErrInvalidTopic) {
			return &fault.Topic{Topic: name, Err: t.Err}
		}
	}
	return nil
}

func (s *subscriber) start(e events.Subscribe) {
	sub := &subscription{Subscribe: e, quota: s.fetcher.AddQuota(), baseline: map[string]topicShape{}, reader: readerState{probeAt: s.now}}
	for _, name := range sub.topicsIn(s.cluster) {
		if t := s.cluster.Topic(name); t.Exists() {
			sub.baseline[name] = topicShape{t.ID, len(t.Leaders)}
		}
	}
	s.fetching.dropOverdrawnBuffers()
	s.subs.add(sub)
	if _, first := s.assignment.(*unchosen); first {
		s.assignment = newAssignment(s.state, e.Selection)
	}
	s.subscriptionsChanged()
}

func (s *subscriber) onStop(e events.Stop) {
	sub := s.subs.ofFeed(e.Feed)
	if sub == nil || sub.phase != feed.PhaseRunning {
		return
	}
	for _, p := range s.parts.of(sub) {
		s.lifecycle.halt(p)
		if p.revocation != nil {
			s.lifecycle.revoke(p, within(s.now, s.cfg.CloseTimeout))
		}
	}
	s.setPhase(sub, feed.PhaseStopped)
}

// setPhase moves a subscription on. Its leases must have been halted.
func (s *subscriber) setPhase(sub *subscription, phase feed.Phase) {
	sub.phase = phase
	s.fetcher.RemoveQuota(sub.quota)
	sub.Feed.SetPhase(phase)
}

// onUnsubscribe returns the time until which the reader is waited for.
func (s *subscriber) onUnsubscribe(e events.Unsubscribe) time.Time {
	s.lookups.failSubscribes(e.Feed, fault.ErrStopped)
	sub := s.subs.ofFeed(e.Feed)
	if sub == nil {
		return s.now
	}
	s.end(sub, within(s.now, s.cfg.CloseTimeout))
	return sub.ending.readersBy
}

// end revokes a subscription's partitions, for Unsubscribe and Close alike. A
// second call joins the first.
func (s *subscriber) end(sub *subscription, by deadlines) {
	if sub.phase >= feed.PhaseEnding {
		return
	}
	sub.ending.deadlines = by
	for _, p := range s.parts.of(sub) {
		s.lifecycle.revoke(p, by)
	}
	// OnRevoked is queued before anyone can see the phase, and so is never missed
	// by a reader on its way out.
	s.lifecycle.tick()
	s.setPhase(sub, feed.PhaseEnding)
	s.commits.setDeadline(by)
	s.subscriptionsChanged()
}

// tick finishes the subscriptions whose partitions are released and whose end the
// coordinator has heard of.
func (s *subscriber) tick() {
	for _, sub := range s.subs.list {
		switch {
		case !s.isReleased(sub):
		case sub.ending.releasedAt.IsZero():
			sub.ending.releasedAt = s.now
			s.subscriptionsChanged()
		case s.mayFinish(sub):
			s.finish(sub)
		}
	}
	if s.resubscribe {
		s.resubscribe = false
		s.syncSubscription()
	}
}

// isReleased reports whether a subscription is ending, and waits for no partition
// and no OnLost.
func (s *subscriber) isReleased(sub *subscription) bool {
	if sub.phase != feed.PhaseEnding || sub.owned > 0 {
		return false
	}
	awaitsOnLost := slices.ContainsFunc(sub.calls, func(c *call) bool { return c.awaited })
	return !awaitsOnLost || s.reached(s.closing.readerDeadline(sub, sub.ending.deadlines))
}

func (s *subscriber) allReleased() bool {
	return !s.subs.has(func(sub *subscription) bool { return !s.isReleased(sub) })
}

func (s *subscriber) leaveDeadline(sub *subscription) time.Time {
	return s.closing.leaveDeadline(s.coord, sub.ending.deadlines, sub.ending.releasedAt)
}

func (s *subscriber) mayFinish(sub *subscription) bool {
	switch {
	case s.closing.called():
		// The last one ends with the loop, so that a program whose main ends with
		// its reader has left the group. An earlier Unsubscribe keeps its own deadline.
		endedBeforeClose := sub.ending.finishBy.Before(s.closing.deadlines.finishBy)
		return len(s.subs.list) > 1 || endedBeforeClose && s.reached(s.leaveDeadline(sub))
	case s.resubscribe:
		return false
	case s.assignment.rules().eachChangeRebalances && s.subs.has((*subscription).wantsPartitions):
		return true // the rebalance may need the very goroutine that is waiting
	}
	return s.assignment.Announced() || s.reached(s.leaveDeadline(sub))
}

func (s *subscriber) finish(sub *subscription) {
	s.subs.remove(sub)
	if !s.closing.called() && !s.subs.has(func(other *subscription) bool { return other.phase == feed.PhaseEnding }) {
		s.coord.ClearDeadline()
	}
	s.setPhase(sub, feed.PhaseEnded)
	sub.Feed.Result.Set(errors.Join(sub.ending.errs...))
	s.subscriptionsChanged()
}

// syncSubscription tells the member and the metadata what is wanted. A subscription
// that is ending counts until its partitions are released, so that its last commit
// is made while the broker still has them with this member.
func (s *subscriber) syncSubscription() {
	var union membership.Subscription
	var patterns []string
	for _, sub := range s.subs.list {
		switch {
		case !sub.wantsPartitions() && sub.owned == 0:
		case sub.Match == nil:
			union.Topics = append(union.Topics, sub.Topics...)
		default:
			patterns = append(patterns, sub.Pattern)
			// A classic group can give a stalled subscription's topics to other members.
			union.Matched = append(union.Matched, slices.DeleteFunc(sub.topicsIn(s.cluster), s.subs.isStalled)...)
		}
	}
	for _, p := range s.parts.all() {
		if p.sub.Match != nil && s.topicIsMissing(p) {
			union.Matched = append(union.Matched, p.Topic)
		}
	}
	union.Topics, union.Matched = sortedSet(union.Topics), sortedSet(union.Matched)
	union.Pattern = strings.Join(patterns, ")|(?:")
	if len(patterns) > 1 {
		union.Pattern = "(?:" + union.Pattern + ")"
	}
	if !s.closing.called() {
		s.assignment.Subscribe(union)
		s.again = true
	}
	s.topics.updateWanted()
}

func (s *subscriber) wake(alarm *backoff.Alarm) {
	for _, sub := range s.subs.list {
		if sub.phase != feed.PhaseEnding {
			continue
		}
		alarm.Add(s.closing.readerDeadline(sub, sub.ending.deadlines))
		if !sub.ending.releasedAt.IsZero() {
			alarm.Add(s.leaveDeadline(sub))
		}
	}
}
