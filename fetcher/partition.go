package fetcher

import (
	"math"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/flow"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
)

// decisionRetry is how often a failure that needs a decision is tried again.
const decisionRetry = 2 * time.Second

// stage is what a partition is waiting for. Only stageReady is ever fetched.
type stage uint8

const (
	stageIdle      stage = iota // Start
	stageCommitted              // its committed offset
	stageList                   // a ListOffsets reply
	stageValidate               // an OffsetForLeaderEpoch reply
	stageConfirm                // the same, about the last finished record
	stageGap                    // the reader, and then the answer about a gap
	stageReady
	stageRemoved
)

// searches reports whether a partition at the stage is finding or checking its position.
func (s stage) searches() bool { return s > stageIdle && s < stageReady }

// flags is a set of facts about a partition.
type flags uint16

const (
	started flags = 1 << iota
	paused
	halted
	backPressured
	awaitsMetadata // its next lookup must wait for new metadata
	changed        // it is in agenda.changed
	searching      // it is in agenda.searching
	endReported    // a fetch reply has given End since the endWatch last looked
)

func (f flags) has(some flags) bool { return f&some != 0 }

// Spec describes a partition to Add.
type Spec struct {
	kafka.TopicPartition
	TopicID kafka.TopicID
	// Quota is the subscription's part of the budget. With none, the partition is
	// only placed, never fetched.
	Quota *flow.Quota
	From  kafka.Position
	// ToEnd stops at the end offset that the partition has now.
	ToEnd bool
	// Fresh is set if it was made after Subscribe, so that "latest" is its start.
	Fresh bool
	// PreviousTopic is set if a deleted topic of this name was read.
	PreviousTopic *PreviousTopic
}

// PreviousTopic is where reading stood in a topic that has been deleted.
type PreviousTopic struct{ Position, Committed int64 }

// Failing is a failure that is being retried. Err is nil if there is none.
type Failing struct {
	Err error
	// Decision is set when a retry alone will not cure it.
	Decision bool
	Since    time.Time

	retry backoff.Timer
	// emptyReplies counts the replies in a row that should have had records.
	emptyReplies int
}

// Growth says that the log was first seen to have a record at Offset at Time.
type Growth struct {
	Offset int64
	Time   time.Time
}

// Partition is the fetcher's state of one partition.
type Partition struct {
	Spec
	Failing Failing
	// End is the log's readable end as last heard of, or -1.
	End int64
	// Grew is when End was last seen to move past a position that had reached it.
	Grew Growth

	agenda *agenda
	stage  stage
	state  flags
	// generation changes whenever replies in flight stop being answers.
	generation uint64
	cursor     cursor
	search     search
	finished   finishedEnd
	route      route

	window *flow.Window // nil without a quota
	need   need
	fetch  *Fetch // the request in flight that names it
}

func newPartition(spec Spec, a *agenda) *Partition {
	p := &Partition{
		Spec: spec, End: -1, agenda: a,
		cursor: cursor{offset: -1, firstEnd: -1, limit: math.MaxInt64},
		route:  route{leader: metadata.NoLeader, follower: -1},
	}
	if spec.Quota != nil {
		p.window = spec.Quota.NewWindow()
	}
	p.enter(stageIdle)
	if spec.ToEnd {
		p.FindFirstEnd()
	}
	return p
}

// Start lets the partition find its position, once OnAssigned has returned.
func (p *Partition) Start() {
	p.state |= started
	p.locate()
}

// Seek forgets the position and the buffer, and finds a new position.
func (p *Partition) Seek(to kafka.Position) {
	p.window.Drop()
	p.From, p.PreviousTopic, p.Grew = to, nil, Growth{}
	p.cursor.offset, p.cursor.epochs = -1, nil
	p.set(backPressured, false)
	p.clearFailure()
	p.locate()
}

// Rewind forgets the buffer, and fetches again from an offset that it covered.
func (p *Partition) Rewind(to int64) {
	p.window.Drop()
	p.touch()
	if to >= 0 && to < p.cursor.offset {
		p.cursor.offset = to
		p.checkPosition()
	}
}

// SetPaused shuts or opens the gate. The buffer stays.
func (p *Partition) SetPaused(on bool) { p.set(paused, on) }

// SetBackPressured shuts the gate until the reader wants the partition again.
func (p *Partition) SetBackPressured(on bool) { p.set(backPressured, on) }

// Halt shuts the gate for good, and forgets the buffer.
func (p *Partition) Halt() {
	if p.window != nil {
		p.window.Drop()
	}
	p.state |= halted
	p.clearFailure()
	p.enter(stageIdle)
}

// Release says that the reader has finished a delivery. One that was dropped
// meanwhile is ignored.
func (p *Partition) Release(now time.Time, id uint64) {
	p.window.Release(now, id)
	p.touch()
}

// Buffered reports whether the reader has yet to finish a delivery.
func (p *Partition) Buffered() bool { return p.window != nil && p.window.Buffered() }

// Position is the next offset to fetch, or -1.
func (p *Partition) Position() int64 { return p.cursor.offset }

// EpochBefore is the leader epoch of the batch that holds offset-1, or -1.
func (p *Partition) EpochBefore(offset int64) int32 { return p.cursor.epochBefore(offset) }

// AtEnd reports whether a ToEnd partition has been fetched and read to its end.
func (p *Partition) AtEnd() bool { return p.stage == stageReady && p.cursor.atLimit() && !p.Buffered() }

// Delay notes a failure that has been reported already, and puts the next try off.
func (p *Partition) Delay(now time.Time, err error, decision bool) {
	f := &p.Failing
	if f.Err == nil {
		f.Since = now
	}
	f.Err, f.Decision = err, decision
	if decision {
		f.retry.Hold(now.Add(decisionRetry))
	} else {
		f.retry.Fail(now)
	}
	p.search.asking = false
	p.touch()
}

// fail reports a failure, and puts the next try off.
func (p *Partition) fail(now time.Time, err error, decision bool) {
	p.agenda.out.Failures = append(p.agenda.out.Failures, Failure{p, err, decision})
	p.Delay(now, err, decision)
}

func (p *Partition) clearFailure() { p.Failing = Failing{} }

// enter moves the partition to a stage, and voids every request in flight for it.
func (p *Partition) enter(s stage) {
	p.stage, p.fetch, p.search.asking = s, nil, false
	p.generation++
	p.touch()
	if p.stage.searches() && !p.state.has(searching) {
		p.state |= searching
		p.agenda.searching = append(p.agenda.searching, p)
	}
}

func (p *Partition) set(flag flags, on bool) {
	if p.state.has(flag) != on {
		p.state ^= flag
		p.touch()
	}
}

// touch has the partition's need assessed again in the next Tick.
func (p *Partition) touch() {
	p.agenda.replan = true
	if !p.state.has(changed) {
		p.state |= changed
		p.agenda.changed = append(p.agenda.changed, p)
	}
}
