package kloop

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/shareapp"
)

// ErrLockLost means that a record of a share group is not locked to this consumer
// any more: its lock has run out, or went with a connection or a leader. The group
// delivers it again. It comes in a [*PartitionError], also for a record that has
// been acknowledged already, and is the cause with which a handler's context ends.
var ErrLockLost = fault.ErrLockLost

var errZeroShareConsumer = errors.New("kloop: the ShareConsumer was not made by NewShareConsumer")

// ShareConsumer reads Kafka as a work queue, as one member of a share group
// (KIP-932, Kafka 4.2). Members share partitions, so there is no order and no
// offset to commit. The broker locks each record to one member until that member
// accepts, releases or rejects it, and kloop keeps the lock alive meanwhile.
//
// Its methods are safe from any goroutine. It has one reader at a time, a Run or a
// Poll call; a second gets [ErrBusy]. It must be closed.
type ShareConsumer struct {
	client *shareapp.Client
}

// NewShareConsumer checks the options and returns a consumer. It does no I/O.
//
// It needs [WithGroup], with a name that no consumer group has. It refuses the
// options about offsets, assignors and the group protocol. Where a new group
// starts (by default at the end), its isolation level and the length of its locks
// are settings of the group, on the brokers.
func NewShareConsumer(brokers []string, opts ...Option) (*ShareConsumer, error) {
	caller, loop, err := configureShare(brokers, opts)
	if err != nil {
		return nil, fmt.Errorf("kloop: %w", err)
	}
	return &ShareConsumer{client: shareapp.Start(caller, loop)}, nil
}

func (c *ShareConsumer) check(ctx context.Context) error {
	switch {
	case c == nil || c.client == nil:
		return errZeroShareConsumer
	case ctx == nil:
		return errNilContext
	}
	return nil
}

// Subscribe joins the group for the given topics, in place of any earlier ones. It
// returns once a broker has answered, so a bad address, bad credentials or a
// broker without share groups fail here, and leave the topics as they were. A topic
// that does not exist is logged, shown in [ShareStatus], and read once it appears.
func (c *ShareConsumer) Subscribe(ctx context.Context, topics []string) error {
	if err := c.check(ctx); err != nil {
		return err
	}
	if len(topics) == 0 {
		return errors.New("kloop: topics is empty; name at least one")
	}
	for _, topic := range topics {
		if err := checkTopic(topic); err != nil {
			return err
		}
	}
	return export(c.client.Subscribe(ctx, slices.Compact(slices.Sorted(slices.Values(topics)))))
}

// Run calls handle for each record until Close, and then returns nil. It acquires
// only as many records as its workers can start, and renews their locks for up to
// [WithMaxPollInterval].
//
// A record is accepted when handle returns nil. An error is retried as [WithRetry]
// and [Permanent] say, and then goes to [WithOnFailure], whose nil accepts the
// record and whose error releases it. Without that option a Permanent error
// rejects the record and any other releases it. Run goes on in every case. Before
// a release the worker pauses for a second, doubled for each earlier delivery, so
// that a short outage does not use up the deliveries of the whole queue.
//
// [WithMaxInFlight] bounds all the records that the consumer holds. Run refuses
// [WithNotBefore], and any order but [Unordered].
//
// A handler's context ends with ctx, or when its record's lock is lost. Close does
// not end it before its deadline. When ctx ends or a read fails, Run starts no more
// handlers, waits for those that run, and returns the error. A handler's panic is
// raised again on Run's goroutine. Unfinished records are released.
func (c *ShareConsumer) Run(ctx context.Context, handle func(context.Context, Record) error, opts ...RunOption) error {
	if err := c.check(ctx); err != nil {
		return err
	}
	if handle == nil {
		return errors.New("kloop: handle is nil")
	}
	cfg, err := configureShareRun(opts)
	if err != nil {
		return err
	}
	cfg.Handle = func(ctx context.Context, r *appthread.Record) error { return handle(ctx, *exportRecord(r)) }
	return export(c.client.Run(ctx, cfg))
}

// Poll waits for records and returns up to [WithMaxPollRecords] of them, or an
// error, never both. It accepts nothing, now or at the next call. Each record stays
// locked until it is accepted, released or rejected, or [WithMaxPollInterval] has
// passed. Records are acquired ahead of a call only while the application
// acknowledges thousands a second. After Close it returns [ErrClosed].
func (c *ShareConsumer) Poll(ctx context.Context) ([]Record, error) {
	if err := c.check(ctx); err != nil {
		return nil, err
	}
	recs, err := c.client.Poll(ctx)
	return exportRecords(recs), export(err)
}

// Accept says that records are finished. It does not wait for the broker: see
// Flush. Records that are not locked any more give [ErrLockLost], and the others in
// the call are accepted all the same.
func (c *ShareConsumer) Accept(recs ...Record) error { return c.acknowledge(recs, share.Accept) }

// Release is Accept for records that should be delivered again, at once and to any
// member. The broker drops a record that has reached the group's delivery limit.
func (c *ShareConsumer) Release(recs ...Record) error { return c.acknowledge(recs, share.Release) }

// Reject is Accept for records that nobody can process. They are not delivered
// again, and go to the group's dead-letter topic if it has one (Kafka 4.4).
func (c *ShareConsumer) Reject(recs ...Record) error { return c.acknowledge(recs, share.Reject) }

func (c *ShareConsumer) acknowledge(recs []Record, ack share.AckType) error {
	if err := c.check(context.Background()); err != nil {
		return err
	}
	return export(c.client.Acknowledge(importRecords(recs), ack))
}

// Flush waits for the broker's answer to every acknowledgement so far. Its error
// names the accepts and rejects that have failed since the last Flush, whose
// records may be delivered again.
func (c *ShareConsumer) Flush(ctx context.Context) error {
	if err := c.check(ctx); err != nil {
		return err
	}
	return export(c.client.Flush(ctx))
}

// Close is CloseContext with no deadline but the close timeout.
func (c *ShareConsumer) Close() error { return c.CloseContext(context.Background()) }

// CloseContext lets running handlers finish, sends the last acknowledgements,
// releases every other record, leaves the group and ends every goroutine. Another
// goroutine that holds polled records has [WithPollGrace] to acknowledge them. The
// error names the records that were not acknowledged, and every call that waits
// gets the same one.
//
// Inside a handler it returns nil at once and Run sees the close through; a later
// call gives the result. When ctx ends, the waits are cut short: the handlers'
// contexts end, and the acknowledgements and the leave get about a second.
func (c *ShareConsumer) CloseContext(ctx context.Context) error {
	if err := c.check(ctx); err != nil {
		return err
	}
	return export(c.client.Close(ctx))
}

// Deliveries is how often the record's share group has delivered it, this time
// included. It is 0 outside a share group. A change of leader may lose a count.
func (r Record) Deliveries() int { return r.receipt.Deliveries() }
