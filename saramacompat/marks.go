package saramacompat

import (
	"sync"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// mark is the offset that a claim wants committed. It follows sarama's rules: it
// starts at the committed offset, or -1; marking only raises it, and resetting
// only lowers it. A negative offset stands for Consumer.Offsets.Initial.
type mark struct {
	mu    sync.Mutex
	point kloop.Checkpoint
	// writable is whether the handler may change point.
	writable bool
	// edits counts the changes. The first saved of them are committed or discarded.
	edits, saved uint64
}

// load starts the mark at the partition's committed offset.
func (m *mark) load(tp kloop.TopicPartition, committed map[kloop.TopicPartition]kloop.Checkpoint) {
	point, ok := committed[tp]
	if !ok {
		point.Offset = -1
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.point, m.writable = point, true
}

// move changes the mark, but only in the given direction.
func (m *mark) move(to kloop.Checkpoint, forward bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.writable && (to.Offset > m.point.Offset) == forward {
		m.point = to
		m.edits++
	}
}

// rewind lowers the mark to offset, unless it is lower already, and returns the result.
// A mark that was never set counts as being at start. If final is true, the handler
// cannot change the mark afterwards.
func (m *mark) rewind(offset, start int64, final bool) int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.point.Offset < 0 {
		m.point.Offset = start
	}
	if offset < m.point.Offset {
		m.point = kloop.Checkpoint{Offset: offset}
	}
	m.writable = m.writable && !final
	m.edits++
	return m.point.Offset
}

// resolve replaces a negative offset from ResetOffset with the real one.
func (m *mark) resolve(offset int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.point.Offset < 0 && m.edits > m.saved {
		m.point.Offset = offset
	}
}

// discard drops what is not committed, and all later changes.
func (m *mark) discard() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.writable, m.saved = false, m.edits
}

// save records that the changes up to the given count are committed.
func (m *mark) save(edits uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.saved = max(m.saved, edits)
}

// markSnapshot is a mark at one moment.
type markSnapshot struct {
	kloop.Checkpoint
	edits    uint64
	writable bool
	dirty    bool // it has changes that are not committed
}

func (m *mark) snapshot() markSnapshot {
	m.mu.Lock()
	defer m.mu.Unlock()
	return markSnapshot{m.point, m.edits, m.writable, m.edits > m.saved}
}

// MarkMessage implements sarama.ConsumerGroupSession.
func (s *session) MarkMessage(msg *sarama.ConsumerMessage, metadata string) {
	if msg != nil {
		s.MarkOffset(msg.Topic, msg.Partition, msg.Offset+1, metadata)
	}
}

// MarkOffset implements sarama.ConsumerGroupSession.
func (s *session) MarkOffset(topic string, partition int32, offset int64, metadata string) {
	if c := s.claim(kloop.TopicPartition{Topic: topic, Partition: partition}); c != nil {
		c.mark.move(kloop.Checkpoint{Offset: offset, Metadata: metadata}, true)
	}
}

// ResetOffset implements sarama.ConsumerGroupSession.
func (s *session) ResetOffset(topic string, partition int32, offset int64, metadata string) {
	if c := s.claim(kloop.TopicPartition{Topic: topic, Partition: partition}); c != nil {
		c.mark.move(kloop.Checkpoint{Offset: offset, Metadata: metadata}, false)
	}
}
