package appthread

import (
	"context"
	"errors"
	"log/slog"
	"slices"

	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

var (
	errSkipped     = errors.New("kloop: the record was skipped")
	errSkipNoRun   = errors.New("only a record under Run or RunBatches can be skipped; use Seek")
	errSkipUnknown = errors.New("no record with this offset is in a handler or waits for one; Status names the oldest in Blocker")
	errSkipInTxn   = errors.New("a record cannot be skipped while its partition is in a transaction")
)

// Skip makes one record that Run holds done.
func (c *Client) Skip(ctx context.Context, tp kafka.TopicPartition, offset int64) error {
	leases, err := c.Leases(ctx, []kafka.TopicPartition{tp})
	if err != nil {
		return err
	}
	ls := leases[0]
	pools := c.pools()
	i := slices.IndexFunc(pools, func(p *pool) bool { return p.reader.feed.Owner == ls.Owner })
	switch {
	case i < 0:
		err = errSkipNoRun
	case pools[i].cfg.RefuseSkip != nil:
		err = pools[i].cfg.RefuseSkip
	case c.inTransaction(ls):
		err = errSkipInTxn
	default:
		err = pools[i].skip(tp, offset)
	}
	if err != nil {
		return ls.Fault(offset, err)
	}
	c.port.Notifier.Warn("a record was skipped on request", slog.String("partition", tp.String()), slog.Int64("offset", offset))
	return nil
}

func (c *Client) inTransaction(ls *lease.Lease) bool {
	covers := func(f *frame) bool {
		return slices.Contains(f.transaction, ls)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, frames := range c.frames {
		if slices.ContainsFunc(frames, covers) {
			return true
		}
	}
	return false
}

func (p *pool) skip(tp kafka.TopicPartition, offset int64) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.followGates()
	part := p.partitions.byName[tp]
	if part == nil {
		return errSkipUnknown
	}
	holder, index := p.workers.holderOf(part, offset)
	inHandler := false
	if holder != nil {
		position := holder.interrupt()
		if index < position {
			return errSkipUnknown // it is finished, though its claim is not
		}
		inHandler = index == position || p.cfg.HandleBatch != nil
	}
	now := p.now()
	t, found := p.sched.Skip(part.work, offset, now)
	if !found {
		return errSkipUnknown
	}
	live := t.lease.Ack(t.from, t.end())
	if inHandler {
		holder.skipped = true
		holder.ctx.cancel(errSkipped)
	}
	p.resume(now)
	p.wakeDispatcher()
	if !live {
		return t.lease.Err()
	}
	return nil
}

// holderOf returns the worker whose claim has a record, and the record's index in it.
func (ws *workers) holderOf(part *partition, offset int64) (*worker, int) {
	for _, w := range ws.all {
		if w.partition != part {
			continue
		}
		for i := range w.claim.Entries {
			if e := &w.claim.Entries[i]; e.Offset == offset && e.Task.lease == part.lease {
				return w, i
			}
		}
	}
	return nil, 0
}
