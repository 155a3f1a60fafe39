package history

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"
)

// Rule is a promise that a history can break.
type Rule string

// The rules.
const (
	// NothingLost: no commit passes or lists a record that is not done, and every
	// record is delivered, or passed by a reported gap, Seek, Skip or CommitOffsets.
	NothingLost Rule = "nothing is lost"
	// InOrder: a lease delivers each record once, in its reader's order, unless the
	// record was left undone. It may leave out what an earlier owner has finished.
	InOrder Rule = "order holds within a lease"
	// DoneOnce: after a graceful change, the next owner repeats nothing, be it before
	// the committed offset or in a finished range. No record is
	// ever in two transactions that commit.
	DoneOnce Rule = "no record is done twice"
	// OneOwner: two members hold a partition at once only if one has lost it.
	OneOwner Rule = "one member holds a partition"
	// LiveMarks: a mark on a lease that has ended is refused.
	LiveMarks Rule = "marks need a live lease"
	// OwnedCommits: a commit is sent only for a partition that is owned.
	OwnedCommits Rule = "commits need ownership"
	// ForwardCommits: only Seek, CommitOffsets or a gap takes a commit back, and a
	// refresh moves none.
	ForwardCommits Rule = "commits do not go back"
	// FetchGate: no fetch names a partition that is gated or has no position.
	FetchGate Rule = "no fetch names a gated partition"
	// Alternation: assigned, then revoked or lost, with deliveries only in between.
	Alternation Rule = "callbacks alternate"
	// CallbackPlace: callbacks run one at a time, on the reader or a closer, and not
	// while a record of their partitions is held.
	CallbackPlace Rule = "callbacks run where the rules say"
	// LossHasCause: only a member that was impaired loses partitions.
	LossHasCause Rule = "a loss has a cause"
	// CleanEnd: every call returns, Close leaves once, and nothing outlives it.
	CleanEnd Rule = "calls return and Close leaves once"
	// Progress: once faults stop, the group settles and lag reaches zero in time.
	Progress Rule = "the group settles"
	// WellFormed: the history itself makes sense.
	WellFormed Rule = "the history is well formed"
)

// Violation is a broken rule, and the event that showed it.
type Violation struct {
	Rule   Rule
	Event  Event
	Detail string
}

func (v Violation) String() string { return fmt.Sprintf("%s: %s\n\tat %v", v.Rule, v.Detail, v.Event) }

// Config holds the bounds of a check.
type Config struct {
	// SettleWithin bounds the time from Calm to Settled. Zero is no bound.
	SettleWithin time.Duration
	// FetchSlack is how long a fetch that was made before a gate shut may take to
	// be sent.
	FetchSlack time.Duration
	// ManualCommits says that members run with auto-commit off, so that a graceful
	// change may repeat what was done.
	ManualCommits bool
	// SilentRetention says that some members have no OnGap to report deleted records.
	SilentRetention bool
}

// maxViolations bounds a report, since one fault can break a rule at every record.
const maxViolations = 50

// Checker checks one history, event by event.
type Checker struct {
	cfg        Config
	members    map[string]*member
	partitions map[Partition]*partition
	everyone   spells
	overlaps   []overlap
	calm       *Event
	violations []Violation
}

// NewChecker returns a checker that has seen nothing.
func NewChecker(cfg Config) *Checker {
	return &Checker{cfg: cfg, members: map[string]*member{}, partitions: map[Partition]*partition{}}
}

// Check checks a whole history.
func Check(cfg Config, events []Event) []Violation {
	c := NewChecker(cfg)
	for i := range events {
		c.add(&events[i])
	}
	return c.Finish()
}

// Add takes the next event.
func (c *Checker) Add(e Event) { c.add(&e) }

func (c *Checker) add(e *Event) {
	switch e.Kind {
	case Produced, Trimmed, Truncated, Deleted:
		c.changeLog(e)
	case Call:
		c.call(e)
	case Return:
		c.finishCall(e)
	case DelayOver:
		c.endDelay(e)
	case NoListener:
		c.member(e.Member).inferred = true
	case Cancelled:
		c.member(e.Member).interrupt(e.Sub)
	case Deliver:
		c.deliver(e)
	case Done, Undone, Kept:
		c.letGo(e)
	case Mark:
		c.mark(e)
	case Marked:
		c.marked(e)
	case Transacted:
		c.transacted(e)
	case Joined, Left, Closed:
		c.changeMembership(e)
	case Granted, Released:
		c.changeGrant(e)
	case Fetch:
		c.fetch(e)
	case Commit:
		c.commit(e)
	case Stored:
		c.stored(e)
	case EpochEnd:
		c.epochEnd(e)
	case Impaired, Recovered, Killed:
		c.changeHealth(e)
	case Calm:
		calm := *e
		c.calm = &calm
	case Settled:
		c.settled(e)
	case Leaked:
		c.fail(CleanEnd, e, "goroutines were left")
	case Note:
	default:
		c.fail(WellFormed, e, "unknown kind")
	}
}

// Finish ends the history, and returns the first violations in order of time.
func (c *Checker) Finish() []Violation {
	if c.calm != nil {
		c.fail(Progress, c.calm, "the group never settled")
	}
	c.judgeOverlaps()
	for _, name := range slices.Sorted(maps.Keys(c.members)) {
		c.finishMember(c.members[name])
	}
	slices.SortStableFunc(c.violations, func(a, b Violation) int { return cmp.Compare(a.Event.At, b.Event.At) })
	return c.violations
}

func (c *Checker) fail(rule Rule, e *Event, format string, args ...any) {
	if len(c.violations) < maxViolations {
		c.violations = append(c.violations, Violation{rule, *e, fmt.Sprintf(format, args...)})
	}
}

func sortedPartitions[V any](m map[Partition]V) []Partition {
	return slices.SortedFunc(maps.Keys(m), func(a, b Partition) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Index, b.Index))
	})
}
