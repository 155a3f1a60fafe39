package saramacompat

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// Commit implements sarama.ConsumerGroupSession.
func (s *session) Commit() { s.group.errors.report(s.commitWithGrace()) }

func (s *session) autoCommit() {
	ticker := time.NewTicker(s.cfg.Consumer.Offsets.AutoCommit.Interval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			// If the session has ended, its last commit tries again and reports any failure.
			err := s.commit(s.ctx)
			if s.ctx.Err() == nil {
				s.group.errors.report(err)
			}
		case <-s.ctx.Done():
			return
		}
	}
}

// commitBeforeRelease commits the marks before partitions are given up, if auto-commit is on.
func (s *session) commitBeforeRelease() {
	if !s.cfg.Consumer.Offsets.AutoCommit.Enable {
		return
	}
	g, err := s.group, s.commitWithGrace()
	g.errors.report(err)
	if g.closing() {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.lastCommitErr = joinErrors(g.lastCommitErr, err)
	}
}

// commitWithGrace commits. It gives up only when the session has ended and brokerWait has passed.
func (s *session) commitWithGrace() error {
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
	return s.commitLocked(ctx)
}

// commitLocked sends the marks that have changed. The caller holds s.committing.
func (s *session) commitLocked(ctx context.Context) error {
	var errs []error
	var owned map[*claim]bool
	marks := map[*claim]markSnapshot{}
	for _, c := range s.allClaims() {
		mark := c.mark.snapshot()
		if !mark.dirty {
			continue
		}
		if owned == nil {
			owned = s.updateFromStatus()
		}
		var err error
		switch {
		case !owned[c]:
			c.mark.discard()
			err = kloop.ErrNotAssigned
		case len(mark.Metadata) > math.MaxInt16:
			err = sarama.ErrOffsetMetadataTooLarge
		case mark.Offset < 0:
			mark.Offset, err = c.lookUp(ctx, s.cfg.initial())
		}
		if err != nil {
			errs = append(errs, &kloop.PartitionError{TopicPartition: c.tp, Offset: mark.Offset, Err: err})
			continue
		}
		marks[c] = mark
	}
	return joinErrors(append(errs, s.send(ctx, marks)...)...)
}

// send commits marks. CommitOffsets refuses them all if one partition has just been
// lost or deleted. Then that partition's mark is dropped, and the rest are sent again.
func (s *session) send(ctx context.Context, marks map[*claim]markSnapshot) (errs []error) {
	if len(marks) == 0 {
		return nil
	}
	points := make(map[kloop.TopicPartition]kloop.Checkpoint, len(marks))
	for c, mark := range marks {
		points[c.tp] = mark.Checkpoint
	}
	err := s.consumer.CommitOffsets(ctx, points)
	if pe, named := errors.AsType[*kloop.PartitionError](err); named {
		c := s.claim(pe.TopicPartition)
		_, sent := marks[c]
		if sent && (errors.Is(pe, kloop.ErrNotAssigned) || errors.Is(pe, sarama.ErrUnknownTopicOrPartition)) {
			c.mark.discard()
			return []error{pe, s.commitLocked(ctx)}
		}
		return []error{err}
	}
	if err != nil && ctx.Err() != nil {
		err = sarama.ErrRequestTimedOut
	}
	for c, mark := range marks {
		if err == nil {
			c.mark.save(mark.edits)
		} else {
			errs = append(errs, &kloop.PartitionError{TopicPartition: c.tp, Offset: mark.Offset, Err: err})
		}
	}
	return errs
}
