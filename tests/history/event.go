package history

import (
	"fmt"
	"strings"
	"time"
)

// Kind says what happened, and which of an [Event]'s fields matter. A range is
// Partition, Offset and End.
type Kind string

// What happens to the log.
const (
	// Produced says that each offset of a range holds a record. It may be late.
	Produced Kind = "produced"
	// Trimmed comes before retention removes a Partition's records below Offset.
	Trimmed Kind = "trimmed"
	// Truncated comes before a Partition loses its records from Offset on.
	Truncated Kind = "truncated"
	// Deleted comes before a Partition's topic is deleted. Era is that of the next
	// topic with the name; records and commits of earlier eras stop counting.
	Deleted Kind = "deleted"
)

// What an application sees. Each names its Member.
const (
	// Call comes before an Op starts on goroutine G, and at the top of a callback.
	Call Kind = "call"
	// Return follows the latest Call on G that is still open, with its Err. For a
	// callback it is the last thing that the callback does.
	Return Kind = "return"
	// DelayOver comes before the release of an OnRevoked whose Return was Delayed. It
	// names the Partitions, Began is the time of the Call, and it may be Overdue.
	DelayOver Kind = "delay over"
	// NoListener comes first for a member whose callbacks do not name Partitions. Its
	// grants must be recorded, and each of its deliveries must have a Lease.
	NoListener Kind = "no listener"
	// Cancelled comes before the context of a Sub's read is cancelled.
	Cancelled Kind = "cancelled"
	// Deliver hands a range to the application, with its Order, Key and Lease.
	Deliver Kind = "deliver"
	// Done lets go of a delivered range, just before that makes it done.
	Done Kind = "done"
	// Undone lets go of a delivered range that may now be delivered again.
	Undone Kind = "undone"
	// Kept lets go of a delivered range that only a mark will make done.
	Kept Kind = "kept"
	// Mark comes before a mark or ack of a range, which starts at 0 for "and all
	// before it". Lease is that of the record's delivery.
	Mark Kind = "mark"
	// Marked follows a Mark that returned nil. Began is the Mark's time, and
	// Delivered that of the record's Deliver.
	Marked Kind = "marked"
	// Transacted follows the commit of a transaction that covers a range. A Mark
	// comes before the attempt.
	Transacted Kind = "transacted"
	// Closed follows a Close that waited for the end. Remain says that no leave
	// was due.
	Closed Kind = "closed"
)

// What passes between a Member and the brokers. A request is recorded when it is
// sent, and a reply before the member can read it.
const (
	// Joined is a reply that admits the member to the group.
	Joined Kind = "joined"
	// Left is a reply that accepts the member's leave.
	Left Kind = "left"
	// Granted is a reply that gives the member a Partition.
	Granted Kind = "granted"
	// Released is a request that gives a granted Partition up.
	Released Kind = "released"
	// Fetch is a request for a Partition from Offset, by name or by session.
	Fetch Kind = "fetch"
	// Commit is a request to commit Offset and Metadata in a Partition.
	Commit Kind = "commit"
	// Stored says that the broker holds Offset and Metadata as a Partition's commit.
	// Member is empty if the offset was found by polling.
	Stored Kind = "stored"
	// EpochEnd is a leader's answer that an epoch of a Partition ends at Offset. That
	// is -1 for an error, or for an answer about another epoch.
	EpochEnd Kind = "epoch end"
)

// What the test does.
const (
	// Impaired comes before anything that may cost Member its partitions or its
	// last commit: a cut, a suspension, a failing coordinator, a stalled reader or
	// a hurried Close. An empty Member stands for all. Spells may overlap.
	Impaired Kind = "impaired"
	// Recovered ends one spell, once the member has had time to learn its effects.
	Recovered Kind = "recovered"
	// Killed comes before Member's process is killed.
	Killed Kind = "killed"
	// Calm says that faults have stopped.
	Calm Kind = "calm"
	// Settled follows Calm when the test sees no lag, or gives up waiting.
	Settled Kind = "settled"
	// Leaked reports goroutines that outlived Close, in Text.
	Leaked Kind = "leaked"
	// Note is Text for the reader of a history.
	Note Kind = "note"
)

// Op names a call or a callback. Any other name may be used for a call that only
// has to return.
type Op string

// The calls and callbacks that the checker knows. Callbacks, Read, Poll, Stop and
// Unsubscribe name their Sub.
const (
	Read        Op = "Read" // a Records or Batches loop, or a Run
	Poll        Op = "Poll" // record its Deliver events before its Return
	Stop        Op = "Stop"
	Unsubscribe Op = "Unsubscribe"
	Close       Op = "Close"
	Pause       Op = "Pause"  // of Partitions
	Resume      Op = "Resume" // of Partitions
	// Seek moves Partition to Offset, which is -1 when a lookup decides it.
	Seek Op = "Seek"
	// CommitOffsets commits Offset in Partition.
	CommitOffsets Op = "CommitOffsets"
	// Skip makes the record at Offset in Partition done.
	Skip Op = "Skip"

	// OnAssigned names Partitions. Its Call says whether the subscription has Ranges.
	OnAssigned Op = "OnAssigned"
	// OnRevoked names Partitions. Its Return is Overdue if its context has ended.
	OnRevoked Op = "OnRevoked"
	OnLost    Op = "OnLost" // of Partitions
	// OnGap reports a jump of Partition from Offset to End.
	OnGap Op = "OnGap"
)

func (op Op) isCallback() bool {
	return op == OnAssigned || op == OnRevoked || op == OnLost || op == OnGap
}

// Order is the order that a delivery's reader promises.
type Order string

// The orders.
const (
	ByPartition Order = ""
	ByKey       Order = "key"
	Unordered   Order = "none"
)

// EndedLease is the Lease of a record whose lease had ended when it was delivered.
const EndedLease = -1

// Partition names a partition.
type Partition struct {
	Topic string `json:"t"`
	Index int32  `json:"i"`
}

func (p Partition) String() string { return fmt.Sprintf("%s/%d", p.Topic, p.Index) }

// Event is one line of a history.
type Event struct {
	// At is in Unix nanoseconds. A Log or Writer fills it in if it is zero.
	At   int64 `json:"at"`
	Kind Kind  `json:"kind"`
	// Member names one Consumer: a restarted process needs a new name.
	Member string `json:"member,omitempty"`
	Sub    string `json:"sub,omitempty"`
	// G tells a member's goroutines apart.
	G  int64 `json:"g,omitempty"`
	Op Op    `json:"op,omitempty"`

	Partition  Partition   `json:"p,omitzero"`
	Partitions []Partition `json:"ps,omitempty"`
	Offset     int64       `json:"offset,omitempty"`
	// End is the offset after a range. Zero stands for Offset+1, except in OnGap.
	End int64 `json:"end,omitempty"`
	// Era counts how often the topic had been deleted when a record was written,
	// or when the topic that a request names was made.
	Era int `json:"era,omitempty"`

	// Lease tells apart the leases that Seek and backward gaps start: it rises with
	// each. It may stay zero in a history that has no Seek.
	Lease int64  `json:"lease,omitempty"`
	Order Order  `json:"order,omitempty"`
	Key   string `json:"key,omitempty"`
	// Polled is set on the Deliver, Done, Undone and Kept of a polled batch, which
	// does not hold callbacks back.
	Polled bool `json:"polled,omitempty"`
	// Waits is set on a Deliver by a Run whose records wait for a time or a token.
	Waits bool `json:"waits,omitempty"`
	// Delayed is set on the Return of an OnRevoked that has called DelayRelease.
	Delayed bool `json:"delayed,omitempty"`
	// Refresh is set on the Stored of a commit that only keeps an offset from expiring.
	Refresh bool `json:"refresh,omitempty"`

	// Ranges is set for a subscription that stores and skips finished ranges.
	Ranges   bool   `json:"ranges,omitempty"`
	Metadata string `json:"metadata,omitempty"`

	Began     int64 `json:"began,omitempty"`
	Delivered int64 `json:"delivered,omitempty"`
	Overdue   bool  `json:"overdue,omitempty"`
	Remain    bool  `json:"remain,omitempty"`
	// Refused is set on the Return of a call that certainly had no effect.
	Refused bool   `json:"refused,omitempty"`
	Err     string `json:"err,omitempty"`
	Text    string `json:"text,omitempty"`
}

func (e *Event) span() span {
	if e.End == 0 {
		return span{e.Offset, e.Offset + 1}
	}
	return span{e.Offset, e.End}
}

// String gives the event as one line, with the time of day in UTC.
func (e Event) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s %-4s %-9s", time.Unix(0, e.At).UTC().Format("15:04:05.000000"), e.Member, e.Kind)
	add := func(when bool, format string, args ...any) {
		if when {
			fmt.Fprintf(&b, " "+format, args...)
		}
	}
	add(e.Op != "", "%s", e.Op)
	add(e.Partition.Topic != "", "%v@%d", e.Partition, e.Offset)
	add(e.End != 0 || e.Op == OnGap && e.Kind == Call, "to %d", e.End)
	add(len(e.Partitions) > 0, "%v", e.Partitions)
	add(e.Sub != "", "sub=%s", e.Sub)
	add(e.G != 0, "g=%d", e.G)
	add(e.Era != 0, "era=%d", e.Era)
	add(e.Lease != 0, "lease=%d", e.Lease)
	add(e.Order != "", "order=%s", e.Order)
	add(e.Key != "", "key=%s", e.Key)
	add(e.Polled, "polled")
	add(e.Ranges, "ranges")
	add(e.Metadata != "", "finished=%v", listedIn(&e))
	add(e.Delayed, "delayed")
	add(e.Overdue, "overdue")
	add(e.Remain, "remain")
	add(e.Text != "", "%s", e.Text)
	add(e.Err != "", "err=%q", e.Err)
	return b.String()
}
