package background

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/membership"
)

var errMixed = errors.New("kloop: Assign cannot share a consumer with Subscribe or SubscribePattern; use a second consumer")

// subscription is the loop's end of a feed.
type subscription struct {
	events.Subscribe
	phase feed.Phase
	share *fetcher.Share
	// baseline is each topic as it was at Subscribe; what came later is fresh.
	baseline map[string]topicShape
	owned    int
	missing  []string

	// The reader is probed at probeAt, and was last probed in vain at probedAt.
	probeAt, probedAt time.Time
	withdrawn         bool
	// shedAt is when buffers that nobody reads are next looked for.
	shedAt    time.Time
	hasPaused bool // since the last look
	fed       bool // by the reply that is being delivered

	// For its end.
	limits     limits
	releasedAt time.Time
	awaited    int // OnLost calls that should run first
	errs       []error
}

type topicShape struct {
	id         kafka.TopicID
	partitions int
}

// wants reports whether the subscription takes new partitions.
func (s *subscription) wants() bool { return s.phase < feed.PhaseEnding && !s.withdrawn }

func (s *subscription) names(topic string) bool {
	_, found := slices.BinarySearch(s.Topics, topic)
	return found
}

func (l *Loop) subscription(f *feed.Feed) *subscription {
	if i := slices.IndexFunc(l.subs, func(s *subscription) bool { return s.Feed.Feed == f }); i >= 0 {
		return l.subs[i]
	}
	return nil
}

// owner is the subscription that names a topic, or else the oldest that matches it.
func (l *Loop) owner(topic string) (owner *subscription) {
	for _, sub := range l.subs {
		switch {
		case !sub.wants():
		case sub.names(topic):
			return sub
		case owner == nil && sub.Match != nil && sub.Match.MatchString(topic):
			owner = sub
		}
	}
	return owner
}

// onSubscribe waits for a broker's answer before it starts the subscription.
func (l *Loop) onSubscribe(e events.Subscribe) {
	if err := l.admit(e.Selection); err != nil {
		e.Done(err)
		return
	}
	q := l.newQuery(e.Topics, e.Abandoned, e.Done)
	q.all, q.feed = e.Match != nil, e.Feed.Feed
	q.onMetadata = func() {
		err := errors.Join(l.admit(e.Selection), l.refusedTopic(e.Topics))
		if err == nil {
			l.activate(e)
		}
		l.answer(q, err)
	}
}

func (l *Loop) admit(sel events.Selection) error {
	assign := sel.From != nil
	switch {
	case l.closing != nil:
		return fault.ErrClosed
	case l.fatal != nil:
		return l.fatal
	case assign && l.member != nil || !assign && l.assigns:
		return errMixed
	case !assign && l.cfg.Member.Group == "":
		return fmt.Errorf("%w, or use Assign", fault.ErrNoGroup)
	}
	for _, pos := range sel.From {
		if pos.Kind == kafka.AtCommitted && l.cfg.Member.Group == "" {
			return fmt.Errorf("AtCommitted: %w", fault.ErrNoGroup)
		}
	}
	for _, sub := range l.subs {
		if i := slices.IndexFunc(sel.Topics, sub.names); i >= 0 && sub.phase < feed.PhaseEnding {
			return &fault.Topic{Topic: sel.Topics[i], Err: errors.New("another subscription has it; read that one, or Unsubscribe it first")}
		}
	}
	return nil
}

func (l *Loop) activate(e events.Subscribe) {
	sub := &subscription{Subscribe: e, share: l.fetcher.AddShare(), baseline: map[string]topicShape{}, probeAt: l.now}
	for _, name := range l.topicsOf(sub) {
		t := l.cluster.Topic(name)
		if t.Exists() {
			sub.baseline[name] = topicShape{t.ID, len(t.Leaders)}
		}
	}
	for _, other := range l.subs {
		if l.fetcher.Overdrawn(other.share) {
			l.shed(other, func(*partition) bool { return true })
		}
	}
	l.subs = append(l.subs, sub)
	if l.assigns = e.From != nil; !l.assigns && l.member == nil {
		l.newMember()
	}
	l.subscriptionsChanged()
}

// topicsOf lists the topics that a subscription names or matches.
func (l *Loop) topicsOf(sub *subscription) []string {
	if sub.Match == nil {
		return sub.Topics
	}
	return slices.DeleteFunc(l.cluster.Names(), func(name string) bool { return !sub.Match.MatchString(name) })
}

func (l *Loop) subscriptionsChanged() {
	l.resubscribe, l.reassign, l.again, l.changedAt = true, true, true, l.now
}

// announce tells the member and the metadata what is wanted. A subscription that
// is going counts until its partitions are released, so that its last commit is
// made while the broker still has them with this member.
func (l *Loop) announce() {
	if !l.resubscribe {
		return
	}
	l.resubscribe = false
	var union membership.Subscription
	var patterns []string
	for _, sub := range l.subs {
		switch {
		case !sub.wants() && sub.owned == 0:
		case sub.Match == nil:
			union.Topics = append(union.Topics, sub.Topics...)
		default:
			patterns = append(patterns, sub.Pattern)
			union.Matched = append(union.Matched, l.topicsOf(sub)...)
			for _, p := range l.partitions() {
				if p.sub == sub && l.vanishing(p) {
					union.Matched = append(union.Matched, p.Topic)
				}
			}
		}
	}
	union.Topics, union.Matched = sortedSet(union.Topics), sortedSet(union.Matched)
	if union.Pattern = strings.Join(patterns, ")|(?:"); len(patterns) > 1 {
		union.Pattern = "(?:" + union.Pattern + ")"
	}
	if l.member != nil && l.closing == nil {
		l.member.Subscribe(union)
		l.again = true
	}
	l.wantMetadata()
}

func sortedSet(names []string) []string {
	slices.Sort(names)
	return slices.Compact(names)
}

func (l *Loop) onStop(e events.Stop) {
	defer e.Done(nil)
	sub := l.subscription(e.Feed)
	if sub == nil || sub.phase != feed.PhaseRunning {
		return
	}
	for _, p := range l.partitionsOf(sub) {
		l.halt(p)
		if p.leaving {
			p.limits.shorten(within(l.now, l.cfg.CloseTimeout))
		}
	}
	l.setPhase(sub, feed.PhaseStopped)
}

// setPhase moves a subscription on. Its leases must have been halted.
func (l *Loop) setPhase(sub *subscription, phase feed.Phase) {
	sub.phase = phase
	l.fetcher.RemoveShare(sub.share)
	sub.Feed.SetPhase(phase)
}

func (l *Loop) onUnsubscribe(e events.Unsubscribe) {
	for _, q := range slices.Clone(l.queries) {
		if q.feed == e.Feed {
			l.answer(q, fault.ErrStopped)
		}
	}
	sub := l.subscription(e.Feed)
	if sub == nil {
		e.Send(l.now, nil)
		return
	}
	l.end(sub, within(l.now, l.cfg.CloseTimeout))
	e.Send(sub.limits.readersBy, nil)
}

// end starts a subscription's revocation, for Unsubscribe and Close alike. A
// second call joins the first.
func (l *Loop) end(sub *subscription, by limits) {
	if sub.phase >= feed.PhaseEnding {
		return
	}
	sub.limits = by
	for _, p := range l.partitionsOf(sub) {
		l.revoke(p, by)
	}
	// OnRevoked is queued before anyone can see the phase, and so is never missed
	// by a reader on its way out.
	l.movePartitions()
	l.setPhase(sub, feed.PhaseEnding)
	l.coord.press(l.now, by)
	l.commits.Hurry()
	l.subscriptionsChanged()
}

// endSubscriptions finishes those whose partitions are released and whose going
// the coordinator has heard of.
func (l *Loop) endSubscriptions() {
	for i := 0; i < len(l.subs); i++ {
		sub := l.subs[i]
		if !l.released(sub) {
			continue
		}
		if sub.releasedAt.IsZero() {
			sub.releasedAt = l.now
			l.subscriptionsChanged()
			continue
		}
		if l.mayFinish(sub) {
			l.finish(sub)
			i--
		}
	}
}

func (l *Loop) released(sub *subscription) bool {
	return sub.phase == feed.PhaseEnding && sub.owned == 0 && (sub.awaited == 0 || !l.now.Before(l.cutTime(sub, sub.limits)))
}

func (l *Loop) mayFinish(sub *subscription) bool {
	switch {
	case l.closing != nil:
		// The last one ends with the loop, so that a program whose main ends with
		// its reader has left the group.
		// An earlier Unsubscribe keeps its own deadline.
		return len(l.subs) > 1 ||
			sub.limits.finishBy.Before(l.closing.limits.finishBy) && !l.now.Before(l.leaveDeadline(sub.limits, sub.releasedAt))
	case l.member == nil:
		return true
	case l.resubscribe:
		return false
	case l.classic && slices.ContainsFunc(l.subs, (*subscription).wants):
		return true // that takes a rebalance, which may need this very goroutine
	}
	return l.member.Announced() || !l.now.Before(l.leaveDeadline(sub.limits, sub.releasedAt))
}

func (l *Loop) finish(sub *subscription) {
	l.subs = slices.DeleteFunc(l.subs, func(s *subscription) bool { return s == sub })
	if l.closing == nil && !slices.ContainsFunc(l.subs, func(s *subscription) bool { return s.phase == feed.PhaseEnding }) {
		l.coord.relax()
	}
	l.setPhase(sub, feed.PhaseEnded)
	sub.Feed.Result.Set(errors.Join(sub.errs...))
	l.subscriptionsChanged()
}

func (l *Loop) wakeSubscriptions(alarm *backoff.Alarm) {
	for _, sub := range l.subs {
		switch sub.phase {
		case feed.PhaseRunning:
			alarm.Add(l.watchAt(sub))
			alarm.Add(sub.shedAt)
			if sub.ToEnd {
				alarm.Add(l.changedAt.Add(settleTime))
			}
		case feed.PhaseEnding:
			alarm.Add(l.cutTime(sub, sub.limits))
			if !sub.releasedAt.IsZero() {
				alarm.Add(l.leaveDeadline(sub.limits, sub.releasedAt))
			}
		case feed.PhaseStopped, feed.PhaseEnded:
		}
	}
}
