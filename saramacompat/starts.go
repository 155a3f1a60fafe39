package saramacompat

import (
	"maps"

	"github.com/kloop/kloop"
)

// startOffsets decides what OffsetNewest means in a partition with nothing committed.
// The group's mutex guards it.
type startOffsets struct {
	// chosen holds where each partition's first claim began. A later claim begins there
	// too, since taking the newest offset again would skip messages.
	chosen map[kloop.TopicPartition]int64
	// newTopics were created after Consume asked for them, so all their messages are new.
	newTopics map[string]bool
	// topicIDs holds the id that each topic had when it was last assigned.
	topicIDs map[string][16]byte
}

func newStartOffsets() startOffsets {
	return startOffsets{chosen: map[kloop.TopicPartition]int64{}, newTopics: map[string]bool{}, topicIDs: map[string][16]byte{}}
}

// choose returns where a claim begins, given the two ends of the partition's log.
func (s startOffsets) choose(tp kloop.TopicPartition, oldest, newest int64) int64 {
	if offset, known := s.chosen[tp]; known {
		return offset
	}
	s.chosen[tp] = newest
	if s.newTopics[tp.Topic] {
		s.chosen[tp] = oldest
	}
	return s.chosen[tp]
}

// addNewTopic records that a topic is missing, or has been deleted and created again.
func (s startOffsets) addNewTopic(topic string) {
	s.newTopics[topic] = true
	s.forget(func(tp kloop.TopicPartition) bool { return tp.Topic == topic })
}

func (s startOffsets) forget(matches func(kloop.TopicPartition) bool) {
	maps.DeleteFunc(s.chosen, func(tp kloop.TopicPartition, _ int64) bool { return matches(tp) })
}

func (g *group) addNewTopics(topics ...string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, topic := range topics {
		g.starts.addNewTopic(topic)
	}
}

// findRecreatedTopics notes the topics whose id has changed. OnGap reports them too, but
// not if a claim's Seek comes first.
func (g *group) findRecreatedTopics(ids map[string][16]byte) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for topic, id := range ids {
		if last, known := g.starts.topicIDs[topic]; known && last != id {
			g.starts.addNewTopic(topic)
		}
		g.starts.topicIDs[topic] = id
	}
}
