package kloopsql

import (
	"context"
	"sync"
	"time"

	"github.com/kloop/kloop"
)

// Kafka's committed offsets only mirror the rows, for lag tools. So a commit that fails
// holds nothing up; the consumer logs it, and a later one makes up for it.

const (
	mirrorEvery = 5 * time.Second
	// commitWait is how long a handler or callback waits for the coordinator. The
	// commit goes on afterwards.
	commitWait = 2 * time.Second
)

// mirrorRows commits the offsets of rows that no mark has led to, as after a crash.
func (s *sink) mirrorRows(ctx context.Context, parts ...*partition) {
	offsets := map[kloop.TopicPartition]kloop.Checkpoint{}
	for _, p := range parts {
		if p.row.started() {
			offsets[p.TopicPartition] = kloop.Checkpoint{Offset: p.row.Offset}
		}
	}
	if len(offsets) > 0 {
		_ = s.commitOffsets(ctx, offsets)
	}
}

func (s *sink) commitOffsets(ctx context.Context, offsets map[kloop.TopicPartition]kloop.Checkpoint) error {
	ctx, cancel := context.WithTimeout(ctx, commitWait)
	defer cancel()
	return s.consumer.CommitOffsets(ctx, offsets)
}

// mirrorDone commits what is marked, in case the consumer has no auto-commit.
func (s *sink) mirrorDone(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, commitWait)
	defer cancel()
	_ = s.consumer.Commit(ctx)
}

func (s *sink) mirrorPeriodically(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		tick := time.NewTicker(mirrorEvery)
		defer tick.Stop()
		for {
			select {
			case <-ctx.Done():
				return
			case <-tick.C:
				s.mirrorDone(ctx)
			}
		}
	})
	return func() {
		cancel()
		wg.Wait()
	}
}
