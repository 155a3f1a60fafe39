package background

import (
	"context"
	"errors"
	"slices"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
)

// call is a callback that has been posted and has not ended.
type call struct {
	*feed.Callback
	sub    *subscription
	parts  []*partition
	cancel context.CancelCauseFunc
	// awaited is set for an OnLost that its subscription's end waits for.
	awaited bool
	// asked is the fetcher's token for an OnGap.
	asked fetcher.Asked
}

func (l *Loop) newCall(kind feed.CallbackKind, parts []*partition) *call {
	c := &call{Callback: &feed.Callback{Kind: kind}, sub: parts[0].sub, parts: parts}
	c.Ctx, c.cancel = context.WithCancelCause(context.Background())
	for _, p := range parts {
		c.Partitions = append(c.Partitions, p.TopicPartition)
	}
	l.calls[c.Callback] = c
	return c
}

// bySubscription yields the partitions of each subscription, sorted.
func (l *Loop) bySubscription(parts []*partition, each func([]*partition)) {
	if len(parts) == 0 {
		return
	}
	for _, sub := range l.subs {
		own := slices.DeleteFunc(slices.Clone(parts), func(p *partition) bool { return p.sub != sub })
		if len(own) > 0 {
			slices.SortFunc(own, func(a, b *partition) int { return a.Compare(b.TopicPartition) })
			each(own)
		}
	}
}

// postCalls posts OnAssigned or OnRevoked.
func (l *Loop) postCalls(kind feed.CallbackKind, parts []*partition) {
	l.bySubscription(parts, func(own []*partition) {
		c := l.newCall(kind, own)
		for _, p := range own {
			if p.call = c; kind == feed.OnAssigned {
				l.setStage(p, phaseAnnouncing)
				continue
			}
			c.Deadline = earlier(c.Deadline, l.effective(p.limits).readersBy)
			l.setStage(p, phaseRevoking)
		}
		c.sub.Feed.PostCallback(c.Callback)
	})
}

// postLost posts OnLost. The reader leaves out the partitions whose OnAssigned
// failed or whose OnRevoked it had begun.
func (l *Loop) postLost(parts []*partition, awaited bool) {
	l.bySubscription(parts, func(own []*partition) {
		c := l.newCall(feed.OnLost, own)
		if c.awaited = awaited && c.sub.HasOnLost; c.awaited {
			c.sub.awaited++
		}
		c.sub.Feed.PostCallback(c.Callback)
	})
}

// withdrawCall takes a callback back, unless the reader has begun it.
func (l *Loop) withdrawCall(c *call) {
	if !c.sub.Feed.Withdraw(c.Callback) {
		return
	}
	l.forgetCall(c)
	for _, p := range c.parts {
		switch {
		case p.gapCall == c:
			p.gapCall = nil
		case p.call != c:
		case c.Kind == feed.OnAssigned:
			p.call = nil
			l.setStage(p, phaseGranted)
		default:
			p.call = nil
			l.setStage(p, phaseRevokeDue)
		}
	}
}

func (l *Loop) forgetCall(c *call) {
	c.cancel(nil)
	delete(l.calls, c.Callback)
	if c.awaited {
		c.sub.awaited--
	}
}

// abortCalls withdraws or cancels the callbacks of partitions whose leases end now.
func (l *Loop) abortCalls(parts []*partition, cause error) {
	for _, p := range parts {
		for _, c := range []*call{p.call, p.gapCall} {
			if c != nil {
				l.withdrawCall(c)
				c.cancel(cause)
			}
		}
		p.call, p.gapCall = nil, nil
	}
}

func (l *Loop) dropGapCall(p *partition) {
	if c := p.gapCall; c != nil {
		l.withdrawCall(c)
	}
}

// isRunning reports whether the subscription's reader has begun a callback of a kind.
func (l *Loop) isRunning(sub *subscription, kind feed.CallbackKind) bool {
	for _, c := range l.calls {
		if c.sub == sub && c.Kind == kind && !slices.Contains(sub.Feed.Callbacks(), c.Callback) {
			return true
		}
	}
	return false
}

func (l *Loop) onCallbackDone(e events.CallbackDone) {
	c := l.calls[e.Callback]
	if c == nil {
		return
	}
	l.forgetCall(c)
	if e.Err != nil {
		l.warn("callback", "a listener's callback failed", e.Err)
	}
	for _, p := range c.parts {
		switch {
		case p.gapCall == c:
			p.gapCall = nil
			l.gapAnswered(p, c, e.Err)
		case p.call != c:
		case c.Kind == feed.OnAssigned:
			p.call = nil
			l.announced(p, e.Err)
		default:
			p.call = nil
			l.setStage(p, phaseReleasing) // even if it failed
		}
	}
}

func (l *Loop) announced(p *partition, err error) {
	switch {
	case err != nil && p.leaving:
		l.setStage(p, phaseReleasing)
	case err != nil:
		p.announce.Fail(l.now)
		l.setStage(p, phaseGranted)
	case p.leaving:
		l.setStage(p, phaseRevokeDue)
	default:
		l.setStage(p, phaseActive)
		l.fetcher.Start(p.fetch)
	}
}

func (l *Loop) postGap(p *partition) {
	c := l.newCall(feed.OnGap, []*partition{p})
	c.Gap, c.asked = p.fetch.Gap()
	p.gapCall = c
	p.sub.Feed.PostCallback(c.Callback)
}

func (l *Loop) gapAnswered(p *partition, c *call, err error) {
	switch {
	case !c.asked.Stands(): // it has been moved or halted meanwhile
	case err != nil:
		l.fetcher.RefuseGap(l.now, p.fetch, err)
	case errors.Is(c.Gap.Cause, fault.ErrRetention):
		l.log.Gap(c.Gap)
		l.fetcher.AcceptGap(p.fetch)
	default:
		l.log.Gap(c.Gap)
		p.outsideTxn(func() {
			if c.asked.Stands() {
				l.restart(p, c.Gap)
			}
		})
	}
}

// restart follows a gap that leads back, on a new lease.
func (l *Loop) restart(p *partition, gap kafka.Gap) {
	to := p.endLeaseAt(gap.To)
	quiet := p.quiet
	l.seek(p, kafka.Position{Kind: kafka.AtOffset, Offset: to, Epoch: -1}, quiet)
	if done := p.commit.Done.Offset; !quiet && (done < 0 || done > to) {
		p.commit.Done = kafka.Checkpoint{Offset: to, Epoch: -1}
		l.commitSoon(p)
	}
}
