package kloop

import (
	"time"

	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/notify"
)

// Hooks observe a consumer, for metrics. A nil field costs nothing.
//
// They run one at a time, shortly after the fact, on a goroutine of their
// own, so a slow hook stalls no reader and no heartbeat. Meanwhile the counts
// for OnRecords, OnRefusedMark and OnShareOutcome are added up, and none is lost.
// Calls of the other hooks are dropped, with a warning, when more than 4,096 are
// waiting. A [ShareConsumer] calls OnRecords, OnShareOutcome and OnRequest.
// For gauges such as lag and buffer use, call [Consumer.Status].
type Hooks struct {
	// OnRecords counts records that a reader has taken from a partition, and the
	// bytes of their keys and values.
	OnRecords func(tp TopicPartition, records, bytes int)
	// OnCommit follows each commit request. err is its first failure, which may
	// be retried.
	OnCommit func(took time.Duration, err error)
	// OnRebalance follows each change of the assignment, once it is complete.
	OnRebalance func(Rebalance)
	// OnRefusedMark follows a Mark, Ack or Commit of records whose lease had ended.
	OnRefusedMark func(tp TopicPartition, records int)
	// OnGap follows each jump of a position.
	OnGap func(Gap)
	// OnRequest follows each request to a broker, other than those that set up a connection.
	OnRequest func(Request)
	// OnShareOutcome counts what has become of a share consumer's records.
	OnShareOutcome func(tp TopicPartition, outcome ShareOutcome, records int)
}

// ShareOutcome is how one delivery of a record in a share group has ended.
type ShareOutcome string

// The outcomes. The broker has confirmed all but the last.
const (
	ShareAccepted ShareOutcome = "accepted"
	ShareReleased ShareOutcome = "released"
	ShareRejected ShareOutcome = "rejected"
	ShareLost     ShareOutcome = "lost" // see [ErrLockLost]
)

// Request is a request that a broker has answered, or that has failed.
type Request struct {
	APIKey int16 // Kafka's number for the kind of request, such as 1 for Fetch
	Broker int32 // the node id, or -1 for a bootstrap address that metadata does not list
	// Took includes any wait for the connection, and the time for which the broker held
	// the request, as it does with a fetch that finds no records.
	Took time.Duration
	// Err is a [*BrokerError] if no reply came. For JoinGroup, SyncGroup and
	// ConsumerGroupHeartbeat it is otherwise the reply's error code.
	Err error
	// JoinsGroup is set for JoinGroup, and for the KIP-848 heartbeat with which a member joins.
	JoinsGroup bool
	// Topics are those that a fetch asked for, and Fetched is what it brought.
	Topics  []string
	Fetched []Fetched
}

// Fetched is what one fetch brought for one partition.
type Fetched struct {
	TopicPartition
	From, To int64 // the first offset, and the one after the last
	Bytes    int   // as sent, before decompression
}

func exportRequest(r notify.Request) Request {
	out := Request{APIKey: r.APIKey, Broker: r.Broker, Took: r.Took, Err: export(r.Err), JoinsGroup: r.JoinsGroup, Topics: r.Topics}
	for _, f := range r.Fetched {
		out.Fetched = append(out.Fetched, Fetched{TopicPartition(f.TopicPartition), f.From, f.To, f.Bytes})
	}
	return out
}

// Rebalance is a completed change of a consumer's assignment.
type Rebalance struct {
	Assigned, Revoked, Lost int // numbers of partitions
	// Took runs from the news of the change until the new partitions were
	// announced and the old ones released.
	Took time.Duration
}

// WithHooks adds hooks. It may be given more than once, and all are called.
func WithHooks(h Hooks) Option {
	hooks := notify.Hooks{}
	if h.OnRecords != nil {
		hooks.Records = func(tp kafka.TopicPartition, n, bytes int) { h.OnRecords(TopicPartition(tp), n, bytes) }
	}
	if h.OnCommit != nil {
		hooks.Commit = func(took time.Duration, err error) { h.OnCommit(took, export(err)) }
	}
	if h.OnRebalance != nil {
		hooks.Rebalance = func(r notify.Rebalance) { h.OnRebalance(Rebalance(r)) }
	}
	if h.OnRefusedMark != nil {
		hooks.RefusedMark = func(tp kafka.TopicPartition, n int) { h.OnRefusedMark(TopicPartition(tp), n) }
	}
	if h.OnGap != nil {
		hooks.Gap = func(g kafka.Gap) { h.OnGap(exportGap(g)) }
	}
	if h.OnRequest != nil {
		hooks.Request = func(r notify.Request) { h.OnRequest(exportRequest(r)) }
	}
	if h.OnShareOutcome != nil {
		hooks.ShareOutcome = func(tp kafka.TopicPartition, outcome notify.Outcome, n int) {
			h.OnShareOutcome(TopicPartition(tp), ShareOutcome(outcome.String()), n)
		}
	}
	return Option{func(c *config) error {
		c.loop.Hooks = append(c.loop.Hooks, hooks)
		return nil
	}}
}
