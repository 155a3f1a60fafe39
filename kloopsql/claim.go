package kloopsql

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"github.com/kloop/kloop"
)

// listener wraps the application's callbacks. The sink's own work in them ends with
// sinkCtx, which the context of a callback does not.
func (s *sink) listener(sinkCtx context.Context) kloop.Listener {
	app := s.config.listener
	return kloop.Listener{
		OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) error {
			claimCtx, cancel := untilEither(ctx, sinkCtx)
			defer cancel()
			if err := s.claimAll(claimCtx, tps); err != nil || app.OnAssigned == nil {
				return err
			}
			return app.OnAssigned(ctx, tps)
		},
		OnRevoked: func(ctx context.Context, tps []kloop.TopicPartition) error {
			s.mirrorDone(ctx)
			if app.OnRevoked == nil {
				return nil
			}
			return app.OnRevoked(ctx, tps)
		},
		OnLost: app.OnLost,
		OnGap: func(ctx context.Context, gap kloop.Gap) error {
			if app.OnGap != nil {
				if err := app.OnGap(ctx, gap); err != nil {
					return err
				}
			}
			moveCtx, cancel := untilEither(ctx, sinkCtx)
			defer cancel()
			return s.followGap(moveCtx, gap)
		},
	}
}

// untilEither returns ctx, but ending with other too.
func untilEither(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(other, cancel)
	return ctx, func() { stop(); cancel() }
}

// claimAll claims partitions that the group has just assigned.
func (s *sink) claimAll(ctx context.Context, tps []kloop.TopicPartition) error {
	if err := s.createTable(ctx); err != nil {
		return err
	}
	parts := make([]*partition, len(tps))
	for i, tp := range tps {
		claimed, err := s.table.claim(ctx, tp)
		if err := s.observe(ctx, err); err != nil {
			return err
		}
		parts[i] = s.partition(tp)
		if err := s.resume(ctx, parts[i], claimed); err != nil {
			return err
		}
	}
	s.mirrorRows(ctx, parts...)
	return nil
}

// claimAgain takes back a partition whose row has changed, and goes on from that row.
// All before offset is written, as far as this sink knows.
//
// Either this consumer is a zombie, or a zombie's late claim has fenced it. The
// coordinator tells which: it accepts no commit from a zombie.
func (s *sink) claimAgain(ctx context.Context, p *partition, offset int64) error {
	if err := s.commitOffsets(ctx, map[kloop.TopicPartition]kloop.Checkpoint{p.TopicPartition: {Offset: offset}}); err != nil {
		return transientError{fmt.Errorf("%w, and the group has not confirmed who owns it: %w", errRowChanged, err)}
	}
	claimed, err := s.table.claim(ctx, p.TopicPartition)
	if err := s.observe(ctx, err); err != nil {
		return err
	}
	if !claimed.started() {
		if err := s.consumer.Seek(ctx, p.TopicPartition, kloop.AtOffset(offset)); err != nil {
			return transientError{err}
		}
	}
	if err := s.resume(ctx, p, claimed); err != nil {
		return err
	}
	s.mirrorRows(ctx, p)
	return nil
}

// resume reads on from a row that has just been claimed. The row is adopted only once
// the position agrees with it, or records from the old position would move it.
func (s *sink) resume(ctx context.Context, p *partition, claimed row) error {
	if claimed.started() {
		if err := s.consumer.Seek(ctx, p.TopicPartition, kloop.AtBookmark(claimed.Bookmark)); err != nil {
			return transientError{err} // the partition has gone already
		}
	}
	p.row, p.failures = claimed, 0
	return nil
}

// followGap moves the row back to where reading goes on. After a gap that leads forward
// the row waits for the next batch, since earlier records may still be on their way.
func (s *sink) followGap(ctx context.Context, gap kloop.Gap) error {
	p := s.partition(gap.TopicPartition)
	to := kloop.Bookmark{Offset: gap.To, LeaderEpoch: -1, TopicID: p.row.TopicID}
	recreated := errors.Is(gap.Cause, kloop.ErrTopicRecreated)
	if recreated {
		to.TopicID = [16]byte{}
	}
	if !p.row.started() || to == p.row.Bookmark || !recreated && gap.To >= p.row.Offset {
		return nil
	}
	err := s.move(ctx, p, to, func(*sql.Tx) error { return nil })
	if errors.Is(err, errRowChanged) {
		return s.claimAgain(ctx, p, p.row.Offset)
	}
	if err == nil {
		s.mirrorRows(ctx, p)
	}
	return err
}
