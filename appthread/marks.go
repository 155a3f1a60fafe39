package appthread

import (
	"context"
	"errors"
	"fmt"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

var (
	errZeroRecord  = errors.New("kloop: recs has a Record that no subscription delivered; for a bare offset use CommitOffsets")
	errChanged     = errors.New("the Record's Offset was changed; for a bare offset use CommitOffsets")
	errDrainInBody = errors.New("kloop: Drain would wait for a record that its caller holds; call it in OnRevoked, or use WithManualMarks")
	errClosedLease = fmt.Errorf("%w: %w", fault.ErrClosed, fault.ErrNotAssigned)
)

// Mark finishes each record and all before it.
func (c *Client) Mark(recs []Record) error { return c.finish(recs, false) }

// Ack finishes each record alone.
func (c *Client) Ack(recs []Record) error { return c.finish(recs, true) }

// Owns reports whether the record's lease is live.
func (c *Client) Owns(r *Record) bool { return c.checkRecord(r) == nil && r.lease.Err() == nil }

// checkRecord refuses a record that this consumer did not deliver.
func (c *Client) checkRecord(r *Record) error {
	switch {
	case r.lease == nil:
		return errZeroRecord
	case r.lease.Owner.Consumer != c.id:
		return r.lease.Fault(r.Offset, fault.ErrNotAssigned)
	case r.Offset < r.from || r.Offset >= r.lease.Taken():
		return r.lease.Fault(r.Offset, errChanged)
	}
	return nil
}

// finish marks or acks the records that it can, and reports the others.
func (c *Client) finish(recs []Record, ack bool) error {
	if len(recs) == 0 {
		return c.checkOpen(context.Background())
	}
	var refused refusals
	for i := range recs {
		r := &recs[i]
		err := c.checkRecord(r)
		switch {
		case err != nil:
			refused.misuse = err
		case ack && !r.lease.Manual:
			refused.misuse = fault.ErrAutoMarks
		case ack || r.ackOnly:
			if !r.lease.Ack(r.from, r.end()) {
				refused.add(r)
			}
		case !r.lease.Mark(r.end()):
			refused.add(r)
		}
	}
	return c.refusalError(&refused)
}

// refusals gathers what a call could not mark, so that the error names each
// lease once however many records it had.
type refusals struct {
	misuse error
	first  []Record
	counts map[*lease.Progress]int
}

func (f *refusals) add(r *Record) {
	if f.counts == nil {
		f.counts = map[*lease.Progress]int{}
	}
	f.counts[r.lease]++
	if f.counts[r.lease] == 1 {
		f.first = append(f.first, *r)
	}
}

// refusalError returns the error for what was refused, or nil, and tells the hooks.
func (c *Client) refusalError(f *refusals) error {
	if len(f.first) == 0 {
		if f.misuse != nil && c.port.Result.IsSet() {
			return join(fault.ErrClosed, f.misuse)
		}
		return f.misuse
	}
	errs := []error{f.misuse}
	for _, r := range f.first {
		cause := r.lease.Err()
		if c.port.Result.IsSet() {
			cause = errClosedLease
		}
		errs = append(errs, r.lease.Fault(r.Offset, cause))
		c.port.Notifier.RefusedMark(r.lease.TopicPartition, f.counts[r.lease])
	}
	return join(errs...)
}

// join is errors.Join, except that a lone error stays as it is.
func join(errs ...error) error {
	var only error
	for _, err := range errs {
		if err != nil && only != nil {
			return errors.Join(errs...)
		}
		if err != nil {
			only = err
		}
	}
	return only
}

// Commit marks recs and commits all that is done.
func (c *Client) Commit(ctx context.Context, recs []Record) error {
	// The leases that were live before the marks go along, because one may be
	// lost between its mark and the loop's turn.
	var leases []*lease.Lease
	for i := range recs {
		if r := &recs[i]; c.Owns(r) && (len(leases) == 0 || leases[len(leases)-1] != &r.lease.Lease) {
			leases = append(leases, &r.lease.Lease)
		}
	}
	refused := c.Mark(recs)
	if errors.Is(refused, fault.ErrClosed) {
		return refused
	}
	_, err := ask(ctx, c, func(r none) events.Event { return events.Commit{Reply: r, Leases: leases} })
	return join(refused, err)
}

// Drain waits until all that tps have delivered so far is done.
func (c *Client) Drain(ctx context.Context, tps []kafka.TopicPartition) error {
	leases, err := c.Leases(ctx, tps)
	if err != nil {
		return err
	}
	targets := make([]int64, len(leases))
	for i, ls := range leases {
		targets[i] = ls.Taken()
	}
	id := goroutine.Current()
	defer c.setAside(id)()
	for i, ls := range leases {
		if err := c.drain(ctx, id, ls, targets[i]); err != nil {
			return err
		}
	}
	return nil
}

func (c *Client) drain(ctx context.Context, id goroutine.ID, ls *lease.Lease, upTo int64) error {
	defer ls.Watch()()
	for {
		changed := ls.Changed()
		oldest := ls.Oldest(upTo)
		switch {
		case oldest < 0:
			return nil
		case ls.Err() != nil:
			return ls.Fault(oldest, ls.Err())
		case !ls.Manual && c.holds(id, ls.Owner):
			return errDrainInBody
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// holds reports whether a goroutine holds records of a subscription. They cannot
// become done while that goroutine waits.
func (c *Client) holds(id goroutine.ID, owner lease.Owner) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.subs {
		if s.feed.Owner == owner {
			return s.pollHolder == id || s.inCallback != id && c.frameOf(id, s) != nil
		}
	}
	return false
}
