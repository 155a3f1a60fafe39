package kloop

import (
	"errors"

	"github.com/kloop/kloop/internal/fault"
)

// Errors from calls. Test for them with [errors.Is].
var (
	// ErrClosed comes from Poll once Close has begun, and from every call but
	// Close once it has finished.
	ErrClosed = fault.ErrClosed
	// ErrStopped comes from Poll after Stop or Unsubscribe.
	ErrStopped = fault.ErrStopped
	// ErrBusy means that the subscription has another reader.
	ErrBusy = fault.ErrBusy
	// ErrNotAssigned means that the partition is not owned, or that the record's
	// lease has ended. Its next owner reads the record again.
	ErrNotAssigned = fault.ErrNotAssigned
	// ErrSeeked means that the partition was moved back or forth since the
	// record was read.
	ErrSeeked = fault.ErrSeeked
	// ErrAutoMarks comes from Ack without [WithManualMarks].
	ErrAutoMarks = fault.ErrAutoMarks
	// ErrNoGroup means that the call needs [WithGroup].
	ErrNoGroup = fault.ErrNoGroup
)

// Causes of a [Gap] or a [*PartitionError].
var (
	// ErrRetention means that records were deleted before they were read.
	ErrRetention = fault.ErrRetention
	// ErrTruncated means that a new leader lacks records that the old one had.
	ErrTruncated = fault.ErrTruncated
	// ErrPastEnd means that the position lies beyond the end of the log.
	ErrPastEnd = fault.ErrPastEnd
	// ErrTopicRecreated means that the topic is a new one with the old name.
	ErrTopicRecreated = fault.ErrTopicRecreated
	// ErrNoOffset means that nothing is committed and the policy is [ResetNone].
	ErrNoOffset = fault.ErrNoOffset
	// ErrCorrupt means that a batch fails its CRC or cannot be decoded. It is
	// fetched again, and never skipped unless the application seeks past it.
	ErrCorrupt = fault.ErrCorrupt
	// ErrBatchTooLarge means that a batch inflates past [WithMaxBatchBytes], or
	// has a record with more than 65,536 headers.
	ErrBatchTooLarge = fault.ErrBatchTooLarge
)

// Causes of a [*BrokerError].
var (
	// ErrAuthentication means that the SASL exchange failed.
	ErrAuthentication = fault.ErrAuthentication
	// ErrTLS means that the two sides disagree about TLS or its certificates.
	ErrTLS = fault.ErrTLS
	// ErrNotKafka means that something else answers at the address.
	ErrNotKafka = fault.ErrNotKafka
	// ErrWrongCluster means that an address now leads to a cluster other than the
	// one that the consumer first reached. Nothing is read from it or committed to it.
	ErrWrongCluster = fault.ErrWrongCluster
)

// PartitionError is a failure that concerns one partition.
type PartitionError struct {
	TopicPartition
	Offset int64 // -1 when none applies
	Err    error
}

func (e *PartitionError) Error() string {
	return (&fault.Partition{Topic: e.Topic, Partition: e.Partition, Offset: e.Offset, Err: e.Err}).Error()
}

// Unwrap returns Err.
func (e *PartitionError) Unwrap() error { return e.Err }

// TopicError is a failure that concerns a whole topic.
type TopicError struct {
	Topic string
	Err   error
}

func (e *TopicError) Error() string { return (*fault.Topic)(e).Error() }

// Unwrap returns Err.
func (e *TopicError) Unwrap() error { return e.Err }

// BrokerError is a failure to talk to one broker, or its refusal for lack of
// permission.
type BrokerError struct {
	Addr string
	Err  error
}

func (e *BrokerError) Error() string { return (*fault.Broker)(e).Error() }

// Unwrap returns Err.
func (e *BrokerError) Unwrap() error { return e.Err }

// export gives an error from the implementation this package's types. An error
// that holds none of them, such as a sentinel, is returned as it is.
func export(err error) error {
	switch e := err.(type) { //nolint:errorlint // Rebuilds the chain link by link.
	case nil:
		return nil
	case *fault.Partition:
		return &PartitionError{TopicPartition{e.Topic, e.Partition}, e.Offset, export(e.Err)}
	case *fault.Topic:
		return &TopicError{e.Topic, export(e.Err)}
	case *fault.Broker:
		return &BrokerError{e.Addr, export(e.Err)}
	}
	if !holds[*fault.Partition](err) && !holds[*fault.Topic](err) && !holds[*fault.Broker](err) {
		return err
	}
	out := &exportedError{text: err.Error()}
	switch e := err.(type) { //nolint:errorlint // As above.
	case interface{ Unwrap() error }:
		out.causes = []error{export(e.Unwrap())}
	case interface{ Unwrap() []error }:
		for _, cause := range e.Unwrap() {
			out.causes = append(out.causes, export(cause))
		}
	}
	return out
}

func holds[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

// exportedError stands in for a wrapper whose causes had to be rebuilt.
type exportedError struct {
	text   string
	causes []error
}

func (e *exportedError) Error() string   { return e.text }
func (e *exportedError) Unwrap() []error { return e.causes }
