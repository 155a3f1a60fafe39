package background

import (
	"slices"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/flow"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
)

// subscription is the loop's end of a feed.
type subscription struct {
	events.Subscribe
	phase feed.Phase
	quota *flow.Quota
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

func (s *subscription) names(topic string) bool {
	_, found := slices.BinarySearch(s.Topics, topic)
	return found
}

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
	// named has the latest subscription to name each topic, and patterns the others.
	named    map[string]*subscription
	patterns []*subscription
}

func newSubscriptions() subscriptions { return subscriptions{named: map[string]*subscription{}} }

func (s *subscriptions) add(sub *subscription) {
	s.list = append(slices.Clip(s.list), sub)
	for _, topic := range sub.Topics {
		s.named[topic] = sub
	}
	if sub.Match != nil {
		s.patterns = append(s.patterns, sub)
	}
}

func (s *subscriptions) remove(sub *subscription) {
	is := func(other *subscription) bool { return other == sub }
	s.list, s.patterns = slices.DeleteFunc(slices.Clone(s.list), is), slices.DeleteFunc(s.patterns, is)
	for _, topic := range sub.Topics {
		if s.named[topic] == sub {
			delete(s.named, topic)
		}
	}
}

func (s *subscriptions) has(is func(*subscription) bool) bool { return slices.ContainsFunc(s.list, is) }

// ofFeed returns a feed's subscription, or nil.
func (s *subscriptions) ofFeed(f *feed.Feed) *subscription {
	if i := slices.IndexFunc(s.list, func(sub *subscription) bool { return sub.Feed.Feed == f }); i >= 0 {
		return s.list[i]
	}
	return nil
}

// namedBy returns the subscription that names a topic and has not ended, or nil.
func (s *subscriptions) namedBy(topic string) *subscription {
	if sub := s.named[topic]; sub != nil && sub.phase < feed.PhaseEnding {
		return sub
	}
	return nil
}

// owner is the subscription that names a topic, or else the oldest that matches it.
// A subscription keeps its topics until it ends, also while its reader is stalled:
// another would commit records that were not meant for it.
func (s *subscriptions) owner(topic string) *subscription {
	if sub := s.namedBy(topic); sub != nil {
		return sub
	}
	for _, sub := range s.patterns {
		if sub.phase < feed.PhaseEnding && sub.Match.MatchString(topic) {
			return sub
		}
	}
	return nil
}

func sortedSet(names []string) []string {
	slices.Sort(names)
	return slices.Compact(names)
}

// isStalled reports whether a topic's subscription has given all its partitions up
// because its reader is away.
func (s *subscriptions) isStalled(topic string) bool {
	sub := s.owner(topic)
	return sub != nil && sub.reader.stalled && sub.owned == 0
}
