// Package events holds the messages between the application's goroutines and
// the background loop, and the queue that carries them. What the two sides share
// besides messages is in internal/lease and internal/feed.
//
// It is not API: it may change in any release.
package events

import (
	"regexp"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/await"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

// Event is a message to the loop.
type Event interface{ event() }

// Message makes the type that embeds it an Event.
type Message struct{}

func (Message) event() {}

// Result is the answer to an event.
type Result[T any] struct {
	Value T
	Err   error
}

// Reply makes the type that embeds it an Event with an answer. The loop never
// waits for the caller to take it.
type Reply[T any] struct {
	Message
	C chan Result[T]
	// Gone is closed when the caller no longer waits.
	Gone <-chan struct{}
}

// NewReply returns a Reply with room for its one answer.
func NewReply[T any](gone <-chan struct{}) Reply[T] {
	return Reply[T]{C: make(chan Result[T], 1), Gone: gone}
}

// Send answers. Only the first answer counts.
func (r Reply[T]) Send(value T, err error) {
	select {
	case r.C <- Result[T]{value, err}:
	default:
	}
}

// Done answers with the zero value and err, which is nil for success.
func (r Reply[T]) Done(err error) {
	var zero T
	r.Send(zero, err)
}

// Abandoned reports whether the caller has left.
func (r Reply[T]) Abandoned() bool { return await.IsClosed(r.Gone) }

// None is the value of an answer that is only an error.
type None = struct{}

// Selection is what a subscription reads: Topics, a Pattern, or From.
type Selection struct {
	Topics  []string // sorted; for From, the topics in it
	Pattern string
	Match   *regexp.Regexp // Pattern, anchored
	From    map[kafka.TopicPartition]kafka.Position
	// WholeTopic is AssignTopic's position. From then starts empty, and the loop fills it.
	WholeTopic *kafka.Position
}

// Subscribe starts a subscription. It is answered once a broker has answered.
type Subscribe struct {
	Reply[None]
	Selection
	Feed                  *feed.Writer
	CaughtUp              chan struct{} // the loop closes it
	ManualMarks, ToEnd    bool
	FinishedRanges        *bool // nil for the default
	HasRevoked, HasOnLost bool  // whether the listener has these callbacks
}

// Stop ends a subscription's stream.
type Stop struct {
	Reply[None]
	Feed *feed.Feed
}

// WatchCatchUp says that the application has taken a subscription's CaughtUp channel.
type WatchCatchUp struct {
	Reply[None]
	Feed *feed.Feed
}

// Unsubscribe starts a subscription's end. It is answered at once with the time
// until which readers are waited for; Feed.Result gives the outcome.
type Unsubscribe struct {
	Reply[time.Time]
	Feed *feed.Feed
}

// LeaveOnClose starts the close sequence, or shortens it. It is answered as
// Unsubscribe is; Port.Result is set at its end.
type LeaveOnClose struct {
	Reply[time.Time]
	Leave    kafka.LeaveMode
	Deadline time.Time // zero for none
}

// Hurry says that the context of a Close has ended.
type Hurry struct{ Message }

// Commit commits all that is done. It fails if one of Leases has been taken away.
type Commit struct {
	Reply[None]
	Leases []*lease.Lease
}

// CommitOffsets replaces what is done, and commits it.
type CommitOffsets struct {
	Reply[None]
	Offsets map[kafka.TopicPartition]kafka.Checkpoint
}

// Committed looks up committed offsets; with no Partitions, those that are owned.
type Committed struct {
	Reply[map[kafka.TopicPartition]kafka.Checkpoint]
	Partitions []kafka.TopicPartition
}

// Seek moves a partition.
type Seek struct {
	Reply[None]
	Partition kafka.TopicPartition
	To        kafka.Position
}

// Pause pauses or resumes partitions.
type Pause struct {
	Reply[None]
	Partitions []kafka.TopicPartition
	Paused     bool
}

// Leases asks for the leases of owned partitions; with no Partitions, of all.
type Leases struct {
	Reply[[]*lease.Lease]
	Partitions []kafka.TopicPartition
}

// Partitions asks a broker for a topic's partitions.
type Partitions struct {
	Reply[[]kafka.TopicPartition]
	Topic string
}

// Offsets asks the leaders for the offsets at a timestamp.
type Offsets struct {
	Reply[map[kafka.TopicPartition]int64]
	Partitions []kafka.TopicPartition
	Timestamp  int64
}

// GetStatus asks for a snapshot.
type GetStatus struct{ Reply[Status] }

// GroupMetadata asks for the member's standing. It fails if one of Leases has
// been taken away.
type GroupMetadata struct {
	Reply[*sarama.ConsumerGroupMetadata]
	Leases []*lease.Lease
}

// TxnSpan is the part of a partition that a transaction covers.
type TxnSpan struct {
	Lease *lease.Lease
	First int64
	End   kafka.Checkpoint
	// Stored is the group's offset before the transaction, or -1. The loop sets it
	// at BeginTxn, if it knows it.
	Stored int64
}

// BeginTxn holds back the release of the spans' partitions until EndTxn. If it
// fails, the spans are rewound and no EndTxn follows.
type BeginTxn struct {
	Reply[None]
	Spans []TxnSpan
}

// TxnOutcome is how a transaction ended.
type TxnOutcome uint8

// The outcomes.
const (
	TxnAborted TxnOutcome = iota
	TxnInDoubt            // the commit was tried and failed, so it may have happened
	TxnCommitted
)

// EndTxn makes the spans committed, or rewinds them.
type EndTxn struct {
	Reply[None]
	Spans   []TxnSpan
	Outcome TxnOutcome
}

// CallbackDone says that a callback has ended, in whatever way.
type CallbackDone struct {
	Message
	Callback *feed.Callback
	Err      error
}

// ReaderAlive is a reader's answer to a probe.
type ReaderAlive struct {
	Message
	Feed *feed.Feed
}

// Unreadable says that a reader could not decode a chunk.
type Unreadable struct {
	Message
	Lease *lease.Lease
	Err   error
}

// CapacityAvailable says that Run has room for a lease's records again.
type CapacityAvailable struct {
	Message
	Lease *lease.Lease
}

// ChunkRead says that a reader has finished with a chunk. Its only field is a
// pointer, so posting it allocates nothing.
type ChunkRead struct{ Chunk *feed.Chunk }

func (ChunkRead) event() {}
