package shareapp

import (
	"context"
	"time"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/shareloop"
)

// Poll waits for records.
func (c *Client) Poll(ctx context.Context) ([]appthread.Record, error) {
	if err := c.admit(ctx); err != nil {
		return nil, err
	}
	caller, b := goroutine.Current(), c.inbox
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.run != nil || b.poll.waiting {
		return nil, fault.ErrBusy
	}
	if b.poll.holder != 0 && b.poll.settled > 0 {
		b.news.progress.Finished += b.poll.settled
		b.news.progress.Busy += time.Since(b.poll.returned)
	}
	b.poll.waiting, b.poll.holder, b.ran = true, 0, false
	defer func() { b.poll.waiting = false }()
	for {
		if b.closed {
			b.wakeLoop() // which may be waiting for the records of the last call
			return nil, fault.ErrClosed
		}
		if err := b.readErr(); err != nil {
			return nil, err
		}
		if b.queue.len > 0 {
			return b.takePolled(caller), nil
		}
		b.wakeLoop()
		changed := b.poll.changed.Next()
		b.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		b.mu.Lock()
		if err := ctx.Err(); err != nil {
			return nil, err
		}
	}
}

func (b *inbox) takePolled(caller goroutine.ID) []appthread.Record {
	b.poll.holder, b.poll.returned, b.poll.settled = caller, time.Now(), 0
	late := b.poll.returned.Sub(b.queue.chunks[0].arrived) > lateStart
	recs := b.queue.take(b.pollRecords)
	for len(recs) < b.pollRecords && b.queue.len > 0 {
		recs = append(recs, b.queue.take(b.pollRecords-len(recs))...)
	}
	b.news.progress.Started += len(recs)
	if late {
		for i := range recs {
			b.news.started = appendSpan(b.news.started, shareloop.SpanOf(&recs[i]))
		}
	}
	if late || b.queue.len < b.wakeAt {
		b.wakeLoop()
	}
	return recs
}
