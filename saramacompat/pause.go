package saramacompat

import (
	"maps"

	"github.com/kloop/kloop"
)

// As in sarama, only a partition that is being read can be paused. The pause then also
// applies to each later claim or partition consumer, until the partition is resumed.

// Pause implements sarama.ConsumerGroup.
func (g *group) Pause(partitions map[string][]int32) { g.setPaused(among(partitions), true) }

// Resume implements sarama.ConsumerGroup.
func (g *group) Resume(partitions map[string][]int32) { g.setPaused(among(partitions), false) }

// PauseAll implements sarama.ConsumerGroup.
func (g *group) PauseAll() { g.setPaused(every, true) }

// ResumeAll implements sarama.ConsumerGroup.
func (g *group) ResumeAll() { g.setPaused(every, false) }

// Pause implements sarama.Consumer.
func (c *consumer) Pause(partitions map[string][]int32) { c.setPaused(among(partitions), true) }

// Resume implements sarama.Consumer.
func (c *consumer) Resume(partitions map[string][]int32) { c.setPaused(among(partitions), false) }

// PauseAll implements sarama.Consumer.
func (c *consumer) PauseAll() { c.setPaused(every, true) }

// ResumeAll implements sarama.Consumer.
func (c *consumer) ResumeAll() { c.setPaused(every, false) }

func every(kloop.TopicPartition) bool { return true }

func among(partitions map[string][]int32) func(kloop.TopicPartition) bool {
	set := map[kloop.TopicPartition]bool{}
	for topic, numbers := range partitions {
		for _, partition := range numbers {
			set[kloop.TopicPartition{Topic: topic, Partition: partition}] = true
		}
	}
	return func(tp kloop.TopicPartition) bool { return set[tp] }
}

func (g *group) setPaused(chosen func(kloop.TopicPartition) bool, paused bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !paused {
		maps.DeleteFunc(g.paused, func(tp kloop.TopicPartition, _ bool) bool { return chosen(tp) })
	}
	if g.session == nil {
		return
	}
	for _, c := range g.session.allClaims() {
		if !chosen(c.tp) {
			continue
		}
		running := c.setPaused(paused)
		if running && paused {
			g.paused[c.tp] = true
		}
	}
}

func (c *consumer) setPaused(chosen func(kloop.TopicPartition) bool, paused bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !paused {
		maps.DeleteFunc(c.paused, func(tp kloop.TopicPartition, _ bool) bool { return chosen(tp) })
	}
	for tp, p := range c.partitions {
		if !chosen(tp) {
			continue
		}
		p.setPaused(paused)
		if paused {
			c.paused[tp] = true
		}
	}
}
