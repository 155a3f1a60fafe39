package background

import (
	"context"
	"slices"

	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/feed"
)

// call is a callback that has been made for a reader and has not ended.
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

// newCalls makes one callback for each subscription that has some of parts.
func newCalls(kind feed.CallbackKind, parts ...*partition) (calls []*call) {
	bySubscription := map[*subscription]*call{}
	slices.SortFunc(parts, comparePartitions)
	for _, p := range parts {
		c := bySubscription[p.sub]
		if c == nil {
			c = &call{Callback: &feed.Callback{Kind: kind}, sub: p.sub}
			c.Ctx, c.cancel = context.WithCancelCause(context.Background())
			bySubscription[p.sub], calls = c, append(calls, c)
		}
		c.parts, c.Partitions = append(c.parts, p), append(c.Partitions, p.TopicPartition)
	}
	return calls
}

// post queues the callback for the reader.
func (c *call) post() {
	c.sub.calls = append(c.sub.calls, c)
	c.sub.Feed.PostCallback(c.Callback)
}

// withdraw takes the callback back. It reports false if the reader has begun it.
func (c *call) withdraw() bool {
	withdrawn := c.sub.Feed.Withdraw(c.Callback)
	if withdrawn {
		c.forget()
	}
	return withdrawn
}

func (c *call) forget() {
	c.cancel(nil)
	c.sub.calls = slices.DeleteFunc(c.sub.calls, func(other *call) bool { return other == c })
}

// withdrawGapCall takes back the partition's OnGap, unless the reader has begun it.
func (p *partition) withdrawGapCall() {
	if p.gapCall != nil && p.gapCall.withdraw() {
		p.gapCall = nil
	}
}

// isRunning reports whether the reader has begun a callback of a kind.
func (s *subscription) isRunning(kind feed.CallbackKind) bool {
	return slices.ContainsFunc(s.calls, func(c *call) bool {
		return c.Kind == kind && !slices.Contains(s.Feed.Callbacks(), c.Callback)
	})
}

// isLossPending reports whether an OnLost for an earlier ownership of the partition is
// queued or running. Until it ends, the application may take this ownership for that one.
func (p *partition) isLossPending() bool {
	return slices.ContainsFunc(p.sub.calls, func(c *call) bool {
		return c.Kind == feed.OnLost && slices.Contains(c.Partitions, p.TopicPartition)
	})
}

func (s *subscriptions) findCall(cb *feed.Callback) *call {
	for _, sub := range s.list {
		if i := slices.IndexFunc(sub.calls, func(c *call) bool { return c.Callback == cb }); i >= 0 {
			return sub.calls[i]
		}
	}
	return nil
}
