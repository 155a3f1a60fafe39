package saramacompat

import (
	"context"
	"errors"
	"math"
	"sync"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// mark is the offset that a claim wants committed. It follows sarama's rules: it
// starts at the committed offset, or -1; marking only raises it, and resetting
// only lowers it. A negative offset stands for Consumer.Offsets.Initial.
type mark struct {
	mu    sync.Mutex
	point kloop.Checkpoint
	// open is whether the handler may change point.
	open bool
	// edits counts the changes, and saved those that need no commit.
	edits, saved uint64
}

func (m *mark) load(tp kloop.TopicPartition, committed map[kloop.TopicPartition]kloop.Checkpoint) {
	point, ok := committed[tp]
	if !ok {
		point.Offset = -1
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.point, m.open = point, true
}

func (m *mark) move(to kloop.Checkpoint, forward bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.open && (to.Offset > m.point.Offset) == forward {
		m.point = to
		m.edits++
	}
}

// rewind takes the mark back to offset, and returns where it then is. One that is
// lower stays, and start stands in for none. If final, nothing changes it again.
func (m *mark) rewind(offset, start int64, final bool) int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.point.Offset < 0 {
		m.point.Offset = start
	}
	if offset < m.point.Offset {
		m.point = kloop.Checkpoint{Offset: offset}
	}
	m.open = m.open && !final
	m.edits++
	return m.point.Offset
}

// resolve gives a reset to a negative offset its real one.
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
	m.open, m.saved = false, m.edits
}

func (m *mark) save(edits uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.saved = max(m.saved, edits)
}

// markState is a mark at one moment.
type markState struct {
	kloop.Checkpoint
	edits       uint64
	open, dirty bool
}

func (m *mark) state() markState {
	m.mu.Lock()
	defer m.mu.Unlock()
	return markState{m.point, m.edits, m.open, m.edits > m.saved}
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

// Commit implements sarama.ConsumerGroupSession.
func (s *session) Commit() { s.group.errors.report(s.commitPatiently()) }

func (s *session) autoCommit() {
	ticker := time.NewTicker(s.cfg.Consumer.Offsets.AutoCommit.Interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			// Once the session has ended, the last commit tries again and reports.
			if err := s.commit(s.ctx); s.ctx.Err() == nil {
				s.group.errors.report(err)
			}
		case <-s.ctx.Done():
			return
		}
	}
}

// commitLast is auto-commit's turn before partitions are given up.
func (s *session) commitLast() {
	if !s.cfg.Consumer.Offsets.AutoCommit.Enable {
		return
	}
	g, err := s.group, s.commitPatiently()
	g.errors.report(err)
	if g.life.Err() != nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.lastCommit = join(g.lastCommit, err)
	}
}

// commitPatiently gives up only when the session has ended and brokerWait has passed.
func (s *session) commitPatiently() error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	timer := time.AfterFunc(brokerWait, func() {
		select {
		case <-s.ctx.Done():
			cancel()
		case <-ctx.Done():
		}
	})
	defer timer.Stop()
	return s.commit(ctx)
}

// commit sends the marks that have changed. Each failure names its partition.
func (s *session) commit(ctx context.Context) error {
	select {
	case s.committing <- struct{}{}:
		defer func() { <-s.committing }()
	case <-ctx.Done():
		return sarama.ErrRequestTimedOut
	}
	return s.commitHeld(ctx)
}

// commitHeld is commit for a caller that holds s.committing.
func (s *session) commitHeld(ctx context.Context) error {
	var errs []error
	var held map[*claim]bool
	states := map[*claim]markState{}
	for _, c := range s.allClaims() {
		state := c.mark.state()
		if !state.dirty {
			continue
		}
		if held == nil {
			held = s.refresh()
		}
		var err error
		switch {
		case !held[c]:
			c.mark.discard()
			err = kloop.ErrNotAssigned
		case len(state.Metadata) > math.MaxInt16:
			err = sarama.ErrOffsetMetadataTooLarge
		case state.Offset < 0:
			state.Offset, err = c.lookUp(ctx, s.cfg.initial)
		}
		if err != nil {
			errs = append(errs, &kloop.PartitionError{TopicPartition: c.tp, Offset: state.Offset, Err: err})
			continue
		}
		states[c] = state
	}
	return join(append(errs, s.send(ctx, states)...)...)
}

// send commits marks. CommitOffsets refuses them all for the sake of a partition
// that has just gone or been deleted, so that one is dropped and the rest sent again.
func (s *session) send(ctx context.Context, states map[*claim]markState) (errs []error) {
	if len(states) == 0 {
		return nil
	}
	points := make(map[kloop.TopicPartition]kloop.Checkpoint, len(states))
	for c, state := range states {
		points[c.tp] = state.Checkpoint
	}
	err := s.consumer.CommitOffsets(ctx, points)
	if pe, named := errors.AsType[*kloop.PartitionError](err); named {
		c := s.claim(pe.TopicPartition)
		if _, sent := states[c]; sent && (errors.Is(pe, kloop.ErrNotAssigned) || errors.Is(pe, sarama.ErrUnknownTopicOrPartition)) {
			c.mark.discard()
			return []error{pe, s.commitHeld(ctx)}
		}
		return []error{err}
	}
	if err != nil && ctx.Err() != nil {
		err = sarama.ErrRequestTimedOut
	}
	for c, state := range states {
		if err == nil {
			c.mark.save(state.edits)
		} else {
			errs = append(errs, &kloop.PartitionError{TopicPartition: c.tp, Offset: state.Offset, Err: err})
		}
	}
	return errs
}
