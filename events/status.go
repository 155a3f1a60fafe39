package events

import (
	"time"

	"github.com/kloop/kloop/internal/kafka"
)

// Status is the loop's snapshot. The root package documents the fields.
type Status struct {
	Reason           string // empty when ready
	State            kafka.MemberState
	Classic, Leader  bool
	Assignor         string
	MemberID         string
	Epoch            int32
	Coordinator      string
	LastHeartbeat    time.Time
	LastError        error
	MissingTopics    []string
	UnreadPartitions []kafka.TopicPartition
	BufferedBytes    int
	Partitions       []PartitionStatus
	TopicIDs         map[string][16]byte
}

// PartitionStatus is the snapshot of one partition.
type PartitionStatus struct {
	kafka.TopicPartition
	Position, Done, Committed, End, Lag, InFlight, Oldest int64

	Gate   kafka.Gate
	Err    error
	Behind time.Duration
	// Blocker is added by the application's side.
	Blocker *Blocker
}

// Blocker is the oldest record that is not done, while Run holds it.
type Blocker struct {
	Offset           int64
	Key              []byte
	Timestamp, Since time.Time
	Attempts         int
	Err              error
}
