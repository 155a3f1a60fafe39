package sim

import (
	"context"
	"slices"
	"strings"

	"github.com/kloop/kloop"
)

// reserve returns the topics of a selection that no other subscription has assigned to
// itself, and keeps them for s. It does what a deployment must do where no group does.
func (w *world) reserve(s *subscription, selection string) (topics []string) {
	w.assignMu.Lock()
	defer w.assignMu.Unlock()
	for _, topic := range topicNames {
		if strings.Contains(selection, topic) && w.assigned[topic].hasLeft() {
			w.assigned[topic], topics = s, append(topics, topic)
		}
	}
	return topics
}

// hasLeft reports whether a subscription, which may be nil, can commit no more.
func (s *subscription) hasLeft() bool {
	return s == nil || (s.ended.Load() || s.m.gone.Load()) && !s.m.link.delayed()
}

// assignFreeTopics finds a reader for each topic that has none.
func (w *world) assignFreeTopics() {
	w.assignMu.Lock()
	free := slices.ContainsFunc(topicNames, func(topic string) bool { return w.assigned[topic].hasLeft() })
	w.assignMu.Unlock()
	if live := w.live(); free && len(live) > 0 {
		w.spawn(func() { live[0].subscribe("a,b") })
	} else if free {
		w.join()
	}
}

func (s *subscription) assign(topics []string, opts []kloop.SubscribeOption) (*kloop.Subscription, error) {
	c, w := s.m.c, s.m.w
	if len(topics) == 1 && s.dice.chance(0.5) {
		w.reach("call AssignTopic")
		return c.AssignTopic(context.Background(), topics[0], kloop.AtCommitted(), opts...)
	}
	w.reach("call Assign")
	from := map[kloop.TopicPartition]kloop.Position{}
	for _, topic := range topics {
		count := int32(maxPartitions)
		if s.toEnd { // it would wait for those that do not exist
			w.topics.change(func() { count = int32(len(w.topics.byName[topic].logs)) })
		}
		for i := range count {
			from[kloop.TopicPartition{Topic: topic, Partition: i}] = kloop.AtCommitted()
		}
	}
	return c.Assign(context.Background(), from, opts...)
}
