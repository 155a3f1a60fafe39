// Package membership holds the group protocols, KIP-848 and classic, as state
// machines with no goroutine, lock, clock or socket.
//
// It is not API: it may change in any release.
package membership

import (
	"math"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/assign"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

// Member is one consumer's side of a group protocol. Its driver calls Tick,
// Next and TakeOutput on every turn, and finds the coordinator for it.
type Member interface {
	// Subscribe replaces the subscription; an equal one changes nothing. An
	// empty one leaves the group for good, static or not, once nothing is held.
	// A later one joins again.
	Subscribe(Subscription)
	// Announced reports whether the coordinator has the current subscription;
	// for an empty one, whether the member is out of the group.
	Announced() bool

	// Target is what the member may use now. The caller must not change it.
	Target() Set
	// Hold says that the driver has begun to use a partition of the target. It
	// counts as owned until Release, whatever the target becomes.
	Hold(Partition)
	// Release says that a partition's revocation has finished.
	Release(Partition)

	// Tick runs the timers. It must be called even with no coordinator.
	Tick(now time.Time)
	// Next returns the request that is due on a connection, or nil. The driver asks
	// for ConnCoordinator and ConnJoin, each only while it is free, and passes every
	// request that it got to Handle exactly once.
	Next(now time.Time, conn wire.ConnKind) *Request
	// Handle takes the reply to a request, or its failure.
	Handle(now time.Time, req *Request, reply wire.Reply)
	// Wake adds the times at which Tick or Next will have work.
	Wake(*backoff.Alarm)
	// TakeOutput returns what has happened since it was last called.
	TakeOutput() Output

	// Identity is what a commit is stamped with; false while not in the group.
	Identity() (Identity, bool)
	// CheckMembership says that a commit or lookup stamped with id was refused as
	// stale or unknown. The member asks the coordinator at once, and
	// Output.Confirmed or Output.Lost follows.
	CheckMembership(id Identity)
	// Settled reports whether the member has all that the group means to give
	// it. Asking may start a check, whose answer a later call gives.
	Settled(now time.Time) bool

	// Close ends the membership. The driver calls it once, with nothing held.
	// State becomes StateClosed when the leave is answered or none is needed.
	Close(kafka.LeaveMode)
	// Status describes the member.
	Status() Status
}

// Leader is the part of a Member that computes assignments on the client.
type Leader interface {
	// Watched lists the topics whose partitions the member needs to know, which
	// for a leader are those of the whole group. The slice is sorted.
	Watched() []string
	// Metadata gives the partition count of each existing topic, from a request
	// that was sent at asked and covered at least the topics in covered.
	Metadata(asked time.Time, covered []string, partitions map[string]int32)
	// Planned takes the outcome of Output.Plan.
	Planned(now time.Time, result PlanResult)
}

// Config is fixed for the life of a member.
type Config struct {
	Group      string
	InstanceID string // "" unless static
	Rack       string
	// MemberID is the id that the client makes up under KIP-848.
	MemberID string
	// ServerAssignor is the broker's assignor to ask for; "" takes its default.
	ServerAssignor string
	// Strategies are the classic assignors in order of preference; none means
	// cooperative-sticky, then range.
	Strategies []sarama.BalanceStrategy
	// UserData goes into a classic subscription unless the strategy has its own.
	UserData []byte

	SessionTimeout    time.Duration
	RebalanceTimeout  time.Duration
	HeartbeatInterval time.Duration // classic; under KIP-848 the broker sets it
}

func (cfg *Config) static() bool { return cfg.InstanceID != "" }

// roundTimeout is how long a classic coordinator may wait for the other members.
func (cfg *Config) roundTimeout() time.Duration { return max(cfg.RebalanceTimeout, cfg.SessionTimeout) }

// nullable returns nil for "", which the broker would take for a name.
func nullable(s string) *string {
	if s == "" {
		return nil
	}
	return &s
}

func millis(d time.Duration) int32 {
	return int32(min(d.Milliseconds(), math.MaxInt32)) //nolint:gosec // capped
}

// Subscription is the union of what a consumer wants. Its slices are sorted.
type Subscription struct {
	Topics  []string
	Pattern string   // RE2, matched by the broker under KIP-848
	Matched []string // the known topics that Pattern matches, for classic
}

// Empty reports whether nothing is wanted. A pattern counts even with no match.
func (s Subscription) Empty() bool { return len(s.Topics) == 0 && s.Pattern == "" }

// Request is a call to the coordinator. Its address is the token that ties a
// reply to the question.
type Request struct {
	wire.Call
	// Joining marks a request that may create the member unknown to us. A leave
	// on another connection could overtake it, so Close waits for its reply.
	Joining bool
	sent    time.Time
}

// Identity is how the coordinator knows a member.
type Identity struct {
	MemberID   string
	InstanceID string
	Epoch      int32 // the member epoch, or the classic generation
}

// Output is what has happened that the driver must act on.
type Output struct {
	// Retarget says that Target has changed.
	Retarget bool
	// Lost is why the member is out of the group. The target is empty
	// and nothing counts as held any more. It joins again by itself.
	Lost error
	// Confirmed says that the coordinator has accepted Identity, so refused commits may
	// be tried again.
	Confirmed bool
	// Rediscover says that the coordinator has moved or does not answer.
	Rediscover bool
	// JoinLost says that a join's reply was lost, so its connection must be dropped.
	JoinLost bool
	// InstanceTaken is the refusal that makes a static member wait for the session
	// of the process before it to end. It comes once for each wait.
	InstanceTaken error
	// Report is an error for the readers; the member keeps trying.
	Report error
	// Fatal ends the member, as Lost does but for good. State is StateFailed.
	Fatal error
	// Unsupported says that the broker or the group cannot use KIP-848.
	// It comes with Fatal, which a driver that falls back ignores.
	Unsupported bool
	// Refresh says that a Leader needs fresh metadata for Watched.
	Refresh bool
	// Plan runs the user's assignor, so the driver calls it on another goroutine
	// and passes the result to Planned. It shares nothing with the member.
	Plan func() PlanResult
}

// take returns the output so far, and starts afresh.
func (o *Output) take(owner *ownership) Output {
	taken := *o
	taken.Retarget = owner.targetChanged
	*o, owner.targetChanged = Output{}, false
	return taken
}

// PlanResult is the outcome of Output.Plan.
type PlanResult struct {
	round int
	offer *assign.Offer // what to join with, or else
	plan  *assign.Plan  // the group's assignment
	err   error
}

// State is a member's place in its life cycle.
type State uint8

// The states.
const (
	StateIdle        State = iota // no subscription, not in the group
	StateJoining                  // not in the group yet, or no longer
	StateReconciling              // in the group, and partitions are moving
	StateStable
	StateLeaving
	StateFailed
	StateClosed
)

// Status describes a member.
type Status struct {
	State         State
	Classic       bool
	Leader        bool
	Assignor      string // the classic strategy that the group chose
	MemberID      string
	Epoch         int32
	LastHeartbeat time.Time // of the last one that was accepted
	Err           error     // the last failure; nil after a success
	// ReconcilingSince is when StateReconciling began, to within a heartbeat. It is
	// zero if that has only just happened.
	ReconcilingSince time.Time
}

// health is what both protocols keep for Status.
type health struct {
	closed, failed   bool
	err              error
	reconcilingSince time.Time
}

func (h *health) noteState(now time.Time, state State) {
	if state != StateReconciling {
		h.reconcilingSince = time.Time{}
	} else if h.reconcilingSince.IsZero() {
		h.reconcilingSince = now
	}
}
