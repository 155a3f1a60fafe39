// Package fault holds the errors that every layer shares. The root package
// exports the sentinels as they are and the typed errors as its own types.
package fault

import (
	"errors"
	"fmt"
)

// The root package documents these.
var (
	ErrClosed      = errors.New("kloop: the consumer is closed")
	ErrStopped     = errors.New("kloop: the subscription has stopped")
	ErrBusy        = errors.New("kloop: the subscription already has a reader; use one loop, or Run with WithWorkers")
	ErrNotAssigned = errors.New("the partition is not assigned to this consumer")
	ErrSeeked      = errors.New("the partition has moved to another position since the record was read")
	ErrAutoMarks   = errors.New("kloop: Ack needs a subscription made with WithManualMarks")
	ErrNoGroup     = errors.New("kloop: this needs a consumer group; pass WithGroup to NewConsumer")

	ErrNoOffset       = errors.New("no committed offset, and the reset policy is ResetNone; Seek to a position")
	ErrRetention      = errors.New("the records were deleted before they were read")
	ErrTruncated      = errors.New("the log was truncated at a leader change")
	ErrPastEnd        = errors.New("the position lies past the end of the log")
	ErrTopicRecreated = errors.New("the topic was deleted and made again")

	ErrCorrupt       = errors.New("corrupt record batch")
	ErrBatchTooLarge = errors.New("record batch too large")

	ErrAuthentication = errors.New("authentication failed")
	ErrTLS            = errors.New("TLS setup failed")
	ErrNotKafka       = errors.New("the peer does not speak the Kafka protocol")
	ErrWrongCluster   = errors.New("the broker belongs to another cluster")
)

// ErrTokenEndpointBusy marks an OAuth token endpoint's answer that may be different next time.
var ErrTokenEndpointBusy = errors.New("the token endpoint is busy or failing")

// ErrOmitted stands in for the result of a partition that a reply lacks.
var ErrOmitted = errors.New("the broker's reply left the partition out")

// Broker is a failure to talk to one broker.
type Broker struct {
	Addr string
	Err  error
}

func (e *Broker) Error() string { return fmt.Sprintf("broker %s: %v", e.Addr, e.Err) }
func (e *Broker) Unwrap() error { return e.Err }

// Topic is a failure that concerns a whole topic.
type Topic struct {
	Topic string
	Err   error
}

func (e *Topic) Error() string { return fmt.Sprintf("topic %s: %v", e.Topic, e.Err) }
func (e *Topic) Unwrap() error { return e.Err }

// Partition is a failure that concerns one partition. Offset is -1 when none applies.
type Partition struct {
	Topic     string
	Partition int32
	Offset    int64
	Err       error
}

func (e *Partition) Error() string {
	if e.Offset < 0 {
		return fmt.Sprintf("partition %s/%d: %v", e.Topic, e.Partition, e.Err)
	}
	return fmt.Sprintf("partition %s/%d at offset %d: %v", e.Topic, e.Partition, e.Offset, e.Err)
}

func (e *Partition) Unwrap() error { return e.Err }
