package shareapp

import (
	"context"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/shareloop"
)

// Poll waits for records. The loop acquires them only while a call is waiting.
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
	b.poll.waiting, b.poll.holder, b.ran = true, 0, false
	defer func() { b.poll.waiting = false }()
	b.wakeLoop()
	for {
		if b.closed {
			return nil, fault.ErrClosed
		}
		if err := b.readErr(); err != nil {
			return nil, err
		}
		if b.queue.len > 0 {
			b.poll.holder = caller
			return b.takePolled(), nil
		}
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

func (b *inbox) takePolled() []appthread.Record {
	recs := b.queue.take(b.pollRecords)
	for len(recs) < b.pollRecords && b.queue.len > 0 {
		recs = append(recs, b.queue.take(b.pollRecords-len(recs))...)
	}
	for i := range recs {
		b.news.started = appendSpan(b.news.started, shareloop.SpanOf(&recs[i]))
	}
	b.news.progress.Started += len(recs)
	b.wakeLoop()
	return recs
}
