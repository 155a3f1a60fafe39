package kloop

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/fetcher"
)

// Option configures a consumer. Of two that set the same thing, the later wins.
type Option struct {
	apply func(*config) error
}

// Protocol is a way to belong to a group.
type Protocol int

const (
	// ProtocolAuto is KIP-848 where the broker and the group allow it, else
	// classic. On Kafka 4 the first KIP-848 member converts a live classic group.
	ProtocolAuto Protocol = iota
	// ProtocolConsumer is KIP-848, which needs Kafka 4.0.
	ProtocolConsumer
	// ProtocolClassic is JoinGroup and SyncGroup, with assignors in the clients.
	ProtocolClassic
)

// String returns auto, consumer or classic.
func (p Protocol) String() string {
	if p < ProtocolAuto || p > ProtocolClassic {
		return fmt.Sprintf("Protocol(%d)", int(p))
	}
	return [...]string{"auto", "consumer", "classic"}[p]
}

// OffsetReset says where to start in a partition with nothing committed.
type OffsetReset int

const (
	// ResetEarliest starts at the oldest record.
	ResetEarliest OffsetReset = iota
	// ResetLatest starts at the end. A partition or topic that is made after
	// Subscribe is read from its start.
	ResetLatest
	// ResetNone gives the reader an error, also when a position is out of range,
	// until the application seeks.
	ResetNone
)

// WithGroup sets the consumer group. Only Assign works without one.
func WithGroup(id string) Option {
	return Option{func(c *config) error { return setName("WithGroup", &c.loop.Member.Group, id) }}
}

// WithProtocol sets the group protocol. The default is ProtocolAuto.
func WithProtocol(p Protocol) Option {
	return consumerOnly("WithProtocol", noAssignors, func(c *config) error {
		if p < ProtocolAuto || p > ProtocolClassic {
			return fmt.Errorf("WithProtocol: %d is not ProtocolAuto, ProtocolConsumer or ProtocolClassic", int(p))
		}
		c.protocol = p
		return nil
	})
}

// WithInstanceID makes the member static: Close keeps its partitions reserved,
// so a restart within the session timeout moves none. Each process needs its own.
func WithInstanceID(id string) Option {
	return consumerOnly("WithInstanceID", "it has no static members", func(c *config) error {
		return setName("WithInstanceID", &c.loop.Member.InstanceID, id)
	})
}

// WithServerAssignor asks the broker for a KIP-848 assignor, such as "uniform"
// or "range". The default is the broker's.
func WithServerAssignor(name string) Option {
	return consumerOnly("WithServerAssignor", noAssignors, func(c *config) error {
		return setName("WithServerAssignor", &c.loop.Member.ServerAssignor, name)
	})
}

// WithStrategies sets the classic protocol's assignors, in order of preference.
// The default is cooperative-sticky, then range. Rebalancing is cooperative only
// if every strategy is. Under ProtocolAuto, range as the first choice asks for
// the broker's "range", and a strategy of your own means classic.
func WithStrategies(strategies ...sarama.BalanceStrategy) Option {
	strategies = slices.Clone(strategies)
	return consumerOnly("WithStrategies", noAssignors, func(c *config) error {
		if len(strategies) == 0 {
			return errors.New("WithStrategies: pass at least one")
		}
		c.loop.Member.Strategies = strategies
		return nil
	})
}

// WithOffsetReset sets the reset policy. The default is ResetEarliest.
func WithOffsetReset(reset OffsetReset) Option {
	return consumerOnly("WithOffsetReset", groupsOwn+"share.auto.offset.reset", func(c *config) error {
		switch reset {
		case ResetEarliest:
			c.loop.Fetch.Reset = fetcher.ResetEarliest
		case ResetLatest:
			c.loop.Fetch.Reset = fetcher.ResetLatest
		case ResetNone:
			c.loop.Fetch.Reset = fetcher.ResetNone
		default:
			return fmt.Errorf("WithOffsetReset: %d is not ResetEarliest, ResetLatest or ResetNone", reset)
		}
		return nil
	})
}

// WithResetByAge sets the reset policy to the first record that is no older
// than age, or the end if there is none (KIP-1106).
func WithResetByAge(age time.Duration) Option {
	return consumerOnly("WithResetByAge", groupsOwn+"share.auto.offset.reset", func(c *config) error {
		c.loop.Fetch.Reset, c.loop.Fetch.ResetAge = fetcher.ResetByAge, age
		return atLeast("WithResetByAge", age, 0)
	})
}

// WithAutoCommit sets how often what is done gets committed. The default is 5 s.
// With 0 nothing is committed unless asked, not even at a revocation or Close.
func WithAutoCommit(every time.Duration) Option {
	return consumerOnly("WithAutoCommit", noOffsets, func(c *config) error {
		if every == 0 {
			c.loop.AutoCommit = 0
			return nil
		}
		return setDuration("WithAutoCommit", &c.loop.AutoCommit, every)
	})
}

// WithReadCommitted leaves out the records of aborted and open transactions.
func WithReadCommitted() Option {
	return Option{func(c *config) error {
		c.loop.Fetch.ReadCommitted = true
		return nil
	}}
}

// WithMaxPollInterval sets how long a reader may stay away, in a loop body or
// between reads, before its partitions go to other members; it gets OnLost and
// joins again when it returns. It also bounds a revocation. The default is 5 min.
func WithMaxPollInterval(d time.Duration) Option {
	return Option{func(c *config) error {
		err := setDuration("WithMaxPollInterval", &c.loop.MaxPollInterval, d)
		c.loop.Member.RebalanceTimeout = c.loop.MaxPollInterval
		return err
	}}
}

// WithSessionTimeout sets how long the member may be cut off from its
// coordinator before it counts its partitions as lost. The default is 45 s.
// Under KIP-848 the broker has its own, which it does not tell: set this one no
// higher than group.consumer.session.timeout.ms.
func WithSessionTimeout(d time.Duration) Option {
	return consumerOnly("WithSessionTimeout", groupsOwn+"share.session.timeout.ms", func(c *config) error {
		c.loop.ConsumerSession = d
		return setDuration("WithSessionTimeout", &c.loop.Member.SessionTimeout, d)
	})
}

// WithHeartbeatInterval sets the classic protocol's heartbeat interval. The
// default is 3 s; a third of the session timeout is used if that is less.
func WithHeartbeatInterval(d time.Duration) Option {
	return consumerOnly("WithHeartbeatInterval", groupsOwn+"share.heartbeat.interval.ms", func(c *config) error {
		return setDuration("WithHeartbeatInterval", &c.loop.Member.HeartbeatInterval, d)
	})
}

// WithCloseTimeout bounds Close and Unsubscribe. The default is 25 s, inside the
// usual 30 s grace of an orchestrator. Less than a second counts as a second.
func WithCloseTimeout(d time.Duration) Option {
	return Option{func(c *config) error {
		c.loop.CloseTimeout = d
		return atLeast("WithCloseTimeout", d, 0)
	}}
}

// WithPollGrace sets how long Close and Unsubscribe wait for another goroutine
// that holds a polled batch to poll again, before they run the callbacks
// themselves. The default is 2 s.
func WithPollGrace(d time.Duration) Option {
	return Option{func(c *config) error {
		c.caller.PollGrace = d
		return atLeast("WithPollGrace", d, 0)
	}}
}

// WithMaxPollRecords sets the most records that Poll returns. The default is 500.
func WithMaxPollRecords(n int) Option {
	return Option{func(c *config) error { return setSize("WithMaxPollRecords", &c.caller.PollRecords, n) }}
}

// WithBufferBytes bounds the fetched data that waits for readers, for the whole
// consumer. The default is 64 MiB. A batch that is larger is still delivered.
func WithBufferBytes(n int) Option {
	return Option{func(c *config) error {
		c.loop.Fetch.Budget = n
		return atLeast("WithBufferBytes", n, 1)
	}}
}

// WithMaxBatchBytes sets the most that one batch may decompress to; a larger one
// gives [ErrBatchTooLarge]. The default is 128 MiB.
func WithMaxBatchBytes(n int) Option {
	return Option{func(c *config) error { return setSize("WithMaxBatchBytes", &c.caller.MaxBatch, n) }}
}

// WithFetchBytes caps what a fetch asks for from one partition and in all. It is
// rarely needed. By default a fetch starts at 1 MiB for each partition, and grows
// or shrinks with the link and the reader, within the buffer budget.
func WithFetchBytes(partition, total int) Option {
	return Option{func(c *config) error {
		return errors.Join(
			setSize("WithFetchBytes: partition", &c.loop.Fetch.PartitionBytes, partition),
			setSize("WithFetchBytes: total", &c.loop.Fetch.MaxBytes, total))
	}}
}

// WithFetchWait lets a broker hold a fetch for up to wait until it has minBytes.
// The defaults are 500 ms and 1 byte.
func WithFetchWait(wait time.Duration, minBytes int) Option {
	return Option{func(c *config) error {
		return errors.Join(
			setDuration("WithFetchWait: wait", &c.loop.Fetch.MaxWait, wait),
			setSize("WithFetchWait: minBytes", &c.loop.Fetch.MinBytes, minBytes))
	}}
}

// WithMetadataMaxAge sets how often metadata is refreshed with no other cause,
// which is how the classic protocol and [Consumer.AssignTopic] find new partitions
// and topics. The default is 15 s for those, and 5 min otherwise.
func WithMetadataMaxAge(d time.Duration) Option {
	return Option{func(c *config) error { return setDuration("WithMetadataMaxAge", &c.loop.MetadataMaxAge, d) }}
}

// WithTimeouts sets how long a broker may be silent: while a connection is made,
// TLS and SASL included, and while a reply is due. A reply that keeps arriving may
// take longer. The defaults are 10 s and 30 s.
func WithTimeouts(dial, request time.Duration) Option {
	return Option{func(c *config) error {
		return errors.Join(
			setDuration("WithTimeouts: dial", &c.loop.Wire.DialTimeout, dial),
			setDuration("WithTimeouts: request", &c.loop.Wire.RequestTimeout, request))
	}}
}

// WithClientID sets the name that brokers log and apply quotas to. The default
// is "kloop".
func WithClientID(id string) Option {
	return Option{func(c *config) error { return setName("WithClientID", &c.loop.Wire.ClientID, id) }}
}

// WithRack says where the consumer runs, so that a cluster with a replica
// selector can serve it from the nearest replica (KIP-392).
func WithRack(rack string) Option {
	return Option{func(c *config) error { return setName("WithRack", &c.loop.Member.Rack, rack) }}
}

// WithDialer sets how connections are made. TLS and SASL go on top of them.
func WithDialer(dial func(ctx context.Context, network, addr string) (net.Conn, error)) Option {
	return Option{func(c *config) error {
		if dial == nil {
			return errors.New("WithDialer: the function is nil")
		}
		c.loop.Wire.Dial = dial
		return nil
	}}
}

// WithLogger sets the logger. The default is slog.Default(). While all is well,
// nothing is logged at info level or above.
func WithLogger(logger *slog.Logger) Option {
	return Option{func(c *config) error {
		if logger == nil {
			return errors.New("WithLogger: the logger is nil; for silence pass slog.New(slog.DiscardHandler)")
		}
		c.loop.Logger = logger
		return nil
	}}
}

func atLeast[T cmp.Ordered](name string, got, least T) error {
	if got < least {
		return fmt.Errorf("%s is %v; pass at least %v", name, got, least)
	}
	return nil
}

// setDuration keeps a duration within the protocol's 32 bits of milliseconds.
func setDuration(name string, field *time.Duration, d time.Duration) error {
	*field = min(d, math.MaxInt32*time.Millisecond)
	return atLeast(name, d, time.Millisecond)
}

// setSize keeps a size within the protocol's 32 bits.
func setSize(name string, field *int, n int) error {
	*field = min(n, math.MaxInt32)
	return atLeast(name, n, 1)
}

func setName(name string, field *string, value string) error {
	switch {
	case strings.TrimSpace(value) == "":
		return fmt.Errorf("%s: the name is empty", name)
	case len(value) > maxStringLength:
		return fmt.Errorf("%s: the name is longer than %d bytes", name, maxStringLength)
	}
	*field = value
	return nil
}
