package appthread

import (
	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/await"
)

// CaughtUp returns the channel that the loop closes. It has the loop look first,
// so that a caller who does not wait gets a current answer.
func (s *Subscription) CaughtUp() <-chan struct{} {
	if !await.IsClosed(s.caughtUp) {
		// This fails only when the loop has ended, and then the answer is final.
		_, _ = tell(s.client, func(r none) events.Event { return events.WatchCatchUp{Reply: r, Feed: &s.feed.Feed} })
	}
	return s.caughtUp
}
