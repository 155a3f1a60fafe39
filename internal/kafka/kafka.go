// Package kafka holds the plain values that every layer passes around.
package kafka

import (
	"cmp"
	"strconv"

	"github.com/kloop/kloop/internal/fault"
)

// TopicID tells a topic from an earlier one of the same name. It is zero on
// brokers before Kafka 2.8.
type TopicID = [16]byte

// TopicPartition names a partition.
type TopicPartition struct {
	Topic     string
	Partition int32
}

func (tp TopicPartition) String() string { return tp.Topic + "/" + strconv.Itoa(int(tp.Partition)) }

// Compare orders by topic, then by partition.
func (tp TopicPartition) Compare(other TopicPartition) int {
	return cmp.Or(cmp.Compare(tp.Topic, other.Topic), cmp.Compare(tp.Partition, other.Partition))
}

// Fault names the partition in an error; offset is -1 when none applies.
func (tp TopicPartition) Fault(offset int64, err error) error {
	return &fault.Partition{Topic: tp.Topic, Partition: tp.Partition, Offset: offset, Err: err}
}

// Checkpoint is an offset as it is committed.
type Checkpoint struct {
	Offset   int64 // the next one to read; -1 for none
	Epoch    int32 // the leader epoch of the offset before it; -1 if unknown
	Metadata string
}

// NoCheckpoint stands for nothing committed, or nothing done.
var NoCheckpoint = Checkpoint{Offset: -1, Epoch: -1}

// PositionKind says how a Position is given.
type PositionKind uint8

// The kinds. Zero is none.
const (
	AtOffset PositionKind = iota + 1
	AtTimestamp
	AtCommitted
	AtOffsetOrCommitted // Doubted if the group has committed just that, else Offset
)

// The timestamps by which ListOffsets names the ends of a log.
const (
	Latest   int64 = -1
	Earliest int64 = -2
)

// Position is a place in a log.
type Position struct {
	Kind      PositionKind
	Offset    int64
	Epoch     int32
	Timestamp int64
	TopicID   TopicID // of the topic that Offset is meant for; zero for any
	Doubted   int64   // what a commit whose outcome is unknown would have stored
}

// At is the position of a timestamp in milliseconds, Latest or Earliest.
func At(timestamp int64) Position { return Position{Kind: AtTimestamp, Timestamp: timestamp} }

// Gap is a jump that a position must make.
type Gap struct {
	TopicPartition
	From, To int64
	Cause    error
}

// LeaveMode says what Close tells the group.
type LeaveMode uint8

// The leave modes.
const (
	LeaveDefault LeaveMode = iota // a dynamic member leaves, a static one keeps its place
	LeaveAlways
	LeaveNever
	LeaveAbort // end at once, and tell the group nothing
)
