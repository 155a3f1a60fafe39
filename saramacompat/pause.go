package saramacompat

import "github.com/kloop/kloop"

// As in sarama, only a running claim can be paused, and the pause then holds for
// its partition in every later claim until it is resumed.

// Pause implements sarama.ConsumerGroup.
func (g *group) Pause(partitions map[string][]int32) { g.setPaused(among(partitions), true) }

// Resume implements sarama.ConsumerGroup.
func (g *group) Resume(partitions map[string][]int32) { g.setPaused(among(partitions), false) }

// PauseAll implements sarama.ConsumerGroup.
func (g *group) PauseAll() { g.setPaused(every, true) }

// ResumeAll implements sarama.ConsumerGroup.
func (g *group) ResumeAll() { g.setPaused(every, false) }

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
	for tp := range g.paused {
		if !paused && chosen(tp) {
			delete(g.paused, tp)
		}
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
