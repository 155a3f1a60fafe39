package kloop

import (
	"context"
	"fmt"
	"time"

	"github.com/kloop/kloop/events"
)

// Status is a snapshot of a consumer. As JSON, it has the name of the protocol
// and the messages of the errors. Test its errors with [errors.Is] or [errors.As].
type Status struct {
	// Ready is the verdict for a readiness probe: the consumer has a running
	// subscription, is in its group, and nothing has been failing for more than
	// 10 s or needs a decision. No handler of Run has been running for longer than
	// the max poll interval, and no rebalance has overrun its time. Reason says why not.
	Ready  bool
	Reason string

	State MemberState
	// Protocol is the one in use; ProtocolAuto until the group has been joined.
	Protocol Protocol
	// Leader and Assignor are set under the classic protocol.
	Leader   bool
	Assignor string
	MemberID string
	// Epoch is the member epoch, or the classic generation.
	Epoch         int32
	Coordinator   string
	LastHeartbeat time.Time // the last one that was accepted
	// LastError is the latest failure of any kind, which may have been cured.
	LastError error

	// MissingTopics are subscribed to, but do not exist.
	MissingTopics []string
	// UnreadPartitions are assigned to this member by its group, but no reader can
	// take them: their subscription's reader has stalled, or it has just ended.
	UnreadPartitions []TopicPartition
	// BufferedBytes is the fetched data that counts against [WithBufferBytes].
	BufferedBytes int
	// Partitions are the owned partitions, in order.
	Partitions []PartitionStatus
	// TopicIDs has the id of each of their topics, which changes when a topic is deleted
	// and made again. It is empty before Kafka 2.8, and left out of JSON.
	TopicIDs map[string][16]byte `json:"-"`
}

// PartitionStatus describes an owned partition. An offset that is not known
// yet is -1.
type PartitionStatus struct {
	TopicPartition
	Position  int64 // the next offset to deliver
	Done      int64 // all before it is done; the next commit sends it
	Committed int64
	// End is the high watermark, or the last stable offset under
	// [WithReadCommitted], as last heard of. It is looked up every 2 s while the
	// partition is held back.
	End int64
	// Lag is the distance to End from the oldest record that is not done.
	Lag int64
	// InFlight counts the records that are delivered but not done. Offsets
	// without a record just before them, as in a compacted log, count too.
	InFlight int64
	// Oldest is the offset of the first of those records, or -1. Under
	// GateBackPressure it names the record that holds the partition up.
	Oldest int64
	// Gate says why the partition is not being fetched.
	Gate Gate
	// Err is the failure that the partition is retrying, if any: that of a request, or
	// else of the oldest record that Run tries again.
	Err error
	// Behind is the age, by its timestamp, of the oldest record that is not done, and 0
	// when there is none. Without a Blocker it is an estimate, from the timestamp of a
	// record shortly before, or from when the broker first told of the record.
	Behind time.Duration
	// Blocker is the oldest record that is not done, while it is in a handler or
	// waits for one under Run or RunBatches. Otherwise it is nil.
	Blocker *Blocker
}

// Blocker is the record that a partition's commits wait for. [Consumer.Skip] gets past it.
type Blocker struct {
	Offset int64
	Key    []byte
	// Timestamp is the record's. Since is when its turn came: when the record before
	// it in its order was finished, or else when it was read.
	Timestamp, Since time.Time
	// Attempts counts the calls of the handler, a running one included.
	Attempts int
	// Err is the error of the last attempt that failed, if any has.
	Err error
}

// String gives the offsets, the gate and the error on one line.
func (p PartitionStatus) String() string {
	return fmt.Sprintf("{%v position=%d done=%d committed=%d end=%d lag=%d in-flight=%d oldest=%d gate=%q err=%v}",
		p.TopicPartition, p.Position, p.Done, p.Committed, p.End, p.Lag, p.InFlight, p.Oldest, p.Gate, p.Err)
}

// MemberState is a consumer's place in its group.
type MemberState string

// The member states.
const (
	StateIdle        MemberState = "idle"        // not in a group: no subscription, or Assign
	StateJoining     MemberState = "joining"     // not in the group yet, or no longer
	StateReconciling MemberState = "reconciling" // in the group, and partitions are moving
	StateStable      MemberState = "stable"
	StateLeaving     MemberState = "leaving"
	StateFailed      MemberState = "failed" // for good; LastError says why
)

// Gate is a reason for not fetching a partition.
type Gate string

// The gates.
const (
	GateOpen         Gate = ""              // it is being fetched
	GateAnnouncing   Gate = "announcing"    // OnAssigned has not returned nil, or there is no reader
	GatePositioning  Gate = "positioning"   // its offset is being looked up or validated
	GateGap          Gate = "gap"           // OnGap has not returned nil
	GateNoLeader     Gate = "no-leader"     // metadata names no leader
	GateError        Gate = "error"         // see Err
	GatePaused       Gate = "paused"        // by Pause
	GateBackPressure Gate = "back-pressure" // Run has too many of its records in flight
	GateBufferFull   Gate = "buffer-full"   // the reader has yet to take what was fetched
	GateThrottled    Gate = "throttled"     // the broker has asked for a pause, as the client is over its quota
	GateAtEnd        Gate = "at-end"        // WithReadToEnd has reached the end
	GateStopped      Gate = "stopped"       // by Stop
	GateRevoking     Gate = "revoking"
)

// Status describes the consumer. It makes no request, so it answers at once
// even when every broker is gone.
func (c *Consumer) Status(ctx context.Context) (Status, error) {
	if err := c.check(ctx); err != nil {
		return Status{}, err
	}
	s, err := c.client.Status(ctx)
	if err != nil {
		return Status{}, export(err)
	}
	status := Status{
		Ready: s.Reason == "", Reason: s.Reason,
		State: MemberState(s.State.String()), Leader: s.Leader, Assignor: s.Assignor,
		MemberID: s.MemberID, Epoch: s.Epoch, Coordinator: s.Coordinator,
		LastHeartbeat: s.LastHeartbeat, LastError: statusError(s.LastError),
		UnreadPartitions: exportPartitions(s.UnreadPartitions),
		MissingTopics:    s.MissingTopics, BufferedBytes: s.BufferedBytes,
		Partitions: make([]PartitionStatus, len(s.Partitions)), TopicIDs: s.TopicIDs,
	}
	switch {
	case s.Classic:
		status.Protocol = ProtocolClassic
	case !s.LastHeartbeat.IsZero():
		status.Protocol = ProtocolConsumer
	}
	for i, p := range s.Partitions {
		status.Partitions[i] = exportPartitionStatus(p)
	}
	return status, nil
}

func exportPartitionStatus(p events.PartitionStatus) PartitionStatus {
	var blocker *Blocker
	if p.Blocker != nil {
		blocker = new(Blocker(*p.Blocker))
		blocker.Err = statusError(blocker.Err)
	}
	return PartitionStatus{
		TopicPartition: TopicPartition(p.TopicPartition), Behind: p.Behind, Blocker: blocker,
		Position: p.Position, Done: p.Done, Committed: p.Committed, End: p.End, Lag: p.Lag,
		InFlight: p.InFlight, Oldest: p.Oldest, Gate: Gate(p.Gate.String()), Err: statusError(p.Err),
	}
}
