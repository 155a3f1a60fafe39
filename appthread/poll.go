package appthread

import (
	"context"
	"time"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/lease"
)

// Poll makes the last batch done, and waits for the next.
func (s *Subscription) Poll(ctx context.Context) ([]Record, error) {
	r, err := s.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer r.exit()
	src := &s.source
	src.complete(s.cfg.ManualMarks)
	for {
		if r.interrupted() {
			end, err := r.handleControlAndWait()
			switch {
			case err != nil:
				return nil, err
			case end && s.client.closing.Load():
				return nil, fault.ErrClosed
			case end:
				return nil, fault.ErrStopped
			}
		}
		src.gather(s.client.cfg.PollRecords)
		if len(src.held.recs) == 0 {
			r.idle()
			continue
		}
		recs := src.lend(0)
		if recs != nil {
			r.holding = true
			return recs, nil
		}
	}
}

// Batches is the loop behind the root package's Batches. yield gets each batch and
// fail each error; either ends the loop by returning false.
func (s *Subscription) Batches(ctx context.Context, size int, linger time.Duration, yield func([]Record) bool, fail func(error) bool) {
	r, err := s.enter(ctx)
	if err != nil {
		fail(err)
		return
	}
	defer r.exit()
	src := &s.source
	src.abandonPoll(s.cfg.ManualMarks)
	defer src.giveBack()
	for {
		if r.interrupted() && !r.keepLooping(fail) {
			return
		}
		full := src.gather(size)
		if len(src.held.recs) == 0 {
			r.idle()
			continue
		}
		if !full {
			r.linger(size, linger)
		}
		if ctx.Err() != nil {
			src.giveBack()
			continue
		}
		// A batch that a revocation or a stop has cut short is still finished.
		recs := src.lend(lease.Halted)
		if recs != nil && !yield(recs) {
			return
		}
		src.complete(s.cfg.ManualMarks)
	}
}

// linger fills the batch until the time is up or something else needs the reader.
func (r *reader) linger(size int, linger time.Duration) {
	if linger == 0 {
		return
	}
	deadline := time.Now().Add(linger)
	timer := time.NewTimer(linger)
	defer timer.Stop()
	for time.Now().Before(deadline) && !r.feed.Exhausted() {
		if r.feed.HasControlEvent() {
			r.takeState() // a probe alone is no reason to stop
		}
		if r.interrupted() {
			return
		}
		r.sleep(timer.C, nil)
		if r.source.gather(size) {
			return
		}
	}
}
