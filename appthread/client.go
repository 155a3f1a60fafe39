// Package appthread is the side of a consumer that runs on the application's
// goroutines. It posts events and waits for their answers, decodes and delivers
// records, and runs listener callbacks and Run's workers. The loop owns the
// assignment, the fetch positions and the commits. This side owns how far
// delivery has come, and records what is done in each partition's lease.
//
// It is not API: it may change in any release.
package appthread

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

// Config is what the readers of a consumer share.
type Config struct {
	PollRecords     int
	PollGrace       time.Duration
	MaxBatch        int
	Budget          int
	ReadCommitted   bool
	Group           string
	MaxPollInterval time.Duration
}

// Client is the application's handle on one loop.
type Client struct {
	id      uint64
	port    *events.Port
	cfg     Config
	closing atomic.Bool

	// mu guards who is reading or calling back, here and in each Subscription. It
	// is taken once for a read or a callback, never for a record.
	mu     sync.Mutex
	subs   []*Subscription
	frames map[goroutine.ID][]*frame // outermost first
	closed closeResult
}

// lastID numbers clients and subscriptions, so that a record can name its own.
var lastID atomic.Uint64

// NewClient returns a client of the loop behind port.
func NewClient(port *events.Port, cfg Config) *Client {
	return &Client{id: lastID.Add(1), port: port, cfg: cfg, frames: map[goroutine.ID][]*frame{}}
}

// checkOpen fails a call that should not start.
func (c *Client) checkOpen(ctx context.Context) error {
	if c.port.Result.IsSet() {
		return fault.ErrClosed
	}
	return ctx.Err()
}

// post sends an event and waits for its answer, for ctx or for the loop's end.
func post[T any](ctx context.Context, c *Client, e events.Event, reply events.Reply[T]) (value T, err error) {
	c.port.Post(e)
	select {
	case r := <-reply.C:
		return r.Value, r.Err
	case <-ctx.Done():
		err = ctx.Err()
	case <-c.port.Result.Done():
		err = fault.ErrClosed
	}
	select {
	case r := <-reply.C:
		return r.Value, r.Err
	default:
		return value, err
	}
}

// ask makes a call that may have to wait for a broker.
func ask[T any](ctx context.Context, c *Client, event func(events.Reply[T]) events.Event) (value T, err error) {
	if err := c.checkOpen(ctx); err != nil {
		return value, err
	}
	reply := events.NewReply[T](ctx.Done())
	return post(ctx, c, event(reply), reply)
}

// tell makes a call that the loop answers at once. It takes no context, so its
// result always says whether it took effect.
func tell[T any](c *Client, event func(events.Reply[T]) events.Event) (T, error) {
	return ask(context.Background(), c, event)
}

// tellUnless makes a call that the loop answers at once, unless ctx has ended.
func tellUnless[T any](ctx context.Context, c *Client, event func(events.Reply[T]) events.Event) (value T, err error) {
	if err := c.checkOpen(ctx); err != nil {
		return value, err
	}
	return tell(c, event)
}

type none = events.Reply[events.None]

// Seek moves a partition.
func (c *Client) Seek(ctx context.Context, tp kafka.TopicPartition, to kafka.Position) error {
	_, err := tellUnless(ctx, c, func(r none) events.Event { return events.Seek{Reply: r, Partition: tp, To: to} })
	return err
}

// Pause pauses or resumes partitions.
func (c *Client) Pause(ctx context.Context, tps []kafka.TopicPartition, paused bool) error {
	_, err := tellUnless(ctx, c, func(r none) events.Event { return events.Pause{Reply: r, Partitions: tps, Paused: paused} })
	return err
}

// Leases returns the leases of tps, or of all owned partitions in order.
func (c *Client) Leases(ctx context.Context, tps []kafka.TopicPartition) ([]*lease.Lease, error) {
	return tellUnless(ctx, c, func(r events.Reply[[]*lease.Lease]) events.Event {
		return events.Leases{Reply: r, Partitions: tps}
	})
}

// GroupMetadata returns the member's standing.
func (c *Client) GroupMetadata(ctx context.Context) (*sarama.ConsumerGroupMetadata, error) {
	return c.groupMetadata(ctx, nil)
}

func (c *Client) groupMetadata(ctx context.Context, leases []*lease.Lease) (*sarama.ConsumerGroupMetadata, error) {
	return tellUnless(ctx, c, func(r events.Reply[*sarama.ConsumerGroupMetadata]) events.Event {
		return events.GroupMetadata{Reply: r, Leases: leases}
	})
}

// Partitions lists a topic's partitions.
func (c *Client) Partitions(ctx context.Context, topic string) ([]kafka.TopicPartition, error) {
	return ask(ctx, c, func(r events.Reply[[]kafka.TopicPartition]) events.Event {
		return events.Partitions{Reply: r, Topic: topic}
	})
}

// Offsets looks up a timestamp.
func (c *Client) Offsets(ctx context.Context, timestamp int64, tps []kafka.TopicPartition) (map[kafka.TopicPartition]int64, error) {
	return ask(ctx, c, func(r events.Reply[map[kafka.TopicPartition]int64]) events.Event {
		return events.Offsets{Reply: r, Partitions: tps, Timestamp: timestamp}
	})
}

// Committed looks up committed offsets.
func (c *Client) Committed(ctx context.Context, tps []kafka.TopicPartition) (map[kafka.TopicPartition]kafka.Checkpoint, error) {
	return ask(ctx, c, func(r events.Reply[map[kafka.TopicPartition]kafka.Checkpoint]) events.Event {
		return events.Committed{Reply: r, Partitions: tps}
	})
}

// CommitOffsets replaces what is done and commits it.
func (c *Client) CommitOffsets(ctx context.Context, offsets map[kafka.TopicPartition]kafka.Checkpoint) error {
	_, err := ask(ctx, c, func(r none) events.Event { return events.CommitOffsets{Reply: r, Offsets: offsets} })
	return err
}
