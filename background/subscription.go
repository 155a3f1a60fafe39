package background

import (
	"slices"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
)

// subscription is the loop's end of a feed.
type subscription struct {
	events.Subscribe
	phase feed.Phase
	share *fetcher.Share
	// baseline is each topic as it was at Subscribe. Partitions that came later are
	// read from their start.
	baseline map[string]topicShape
	owned    int      // partitions
	missing  []string // topics and partitions that do not exist
	calls    []*call  // queued or running
	reader   readerState
	buffers  bufferState
	ending   ending
	// catchUpWatched is set once the application has called CaughtUp.
	catchUpWatched bool
}

type topicShape struct {
	id         kafka.TopicID
	partitions int
}

// ending is the state of a subscription from Unsubscribe or Close on.
type ending struct {
	deadlines
	releasedAt time.Time // when its last partition went
	errs       []error
}

func (s *subscription) wantsPartitions() bool { return s.phase < feed.PhaseEnding && !s.reader.stalled }

// topicsIn lists the topics that the subscription names or matches.
func (s *subscription) topicsIn(cluster *metadata.Cluster) []string {
	if s.Match == nil {
		return s.Topics
	}
	return slices.DeleteFunc(cluster.Names(), func(name string) bool { return !s.Match.MatchString(name) })
}

// subscriptions says which subscription gets a topic.
type subscriptions struct {
	// list is oldest first. It is never changed in place, so a loop over it may
	// add and remove.
	list []*subscription
}

func (s *subscriptions) add(sub *subscription) { s.list = append(slices.Clip(s.list), sub) }

func (s *subscriptions) remove(sub *subscription) {
	s.list = slices.DeleteFunc(slices.Clone(s.list), func(other *subscription) bool { return other == sub })
}

func (s *subscriptions) has(is func(*subscription) bool) bool { return slices.ContainsFunc(s.list, is) }

// ofFeed returns a feed's subscription, or nil.
func (s *subscriptions) ofFeed(f *feed.Feed) *subscription {
	if i := slices.IndexFunc(s.list, func(sub *subscription) bool { return sub.Feed.Feed == f }); i >= 0 {
		return s.list[i]
	}
	return nil
}

// owner is the subscription that names a topic, or else the oldest that matches it.
func (s *subscriptions) owner(topic string) (owner *subscription) {
	for _, sub := range s.list {
		switch {
		case !sub.wantsPartitions():
		case sub.names(topic):
			return sub
		case owner == nil && sub.Match != nil && sub.Match.MatchString(topic):
			owner = sub
		}
	}
	return owner
}

func (s *subscription) names(topic string) bool {
	_, found := slices.BinarySearch(s.Topics, topic)
	return found
}

func sortedSet(names []string) []string {
	slices.Sort(names)
	return slices.Compact(names)
}
