package fetcher

import (
	"math"
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
)

const (
	// decisionRetry is how often a failure that needs a decision is tried again.
	decisionRetry = 2 * time.Second
	// maxEpochs bounds the leader changes that are remembered for a partition.
	maxEpochs = 64
)

// stage is what a partition is waiting for. Only stageReady is ever fetched.
type stage uint8

const (
	stageIdle      stage = iota // Start
	stageCommitted              // its committed offset
	stageList                   // a ListOffsets reply
	stageValidate               // an OffsetForLeaderEpoch reply
	stageGap                    // the reader, and then the answer about a gap
	stageReady
	stageRemoved
)

// Spec describes a partition to Add.
type Spec struct {
	kafka.TopicPartition
	TopicID kafka.TopicID
	// Share is the subscription's part of the budget. With none, the partition is
	// only placed, never fetched.
	Share *Share
	From  kafka.Position
	// ToEnd stops at the end offset that the partition has now.
	ToEnd bool
	// Fresh is set if it was made after Subscribe, so that "latest" is its start.
	Fresh bool
	// Former is set if a deleted topic of this name was read.
	Former *Former
}

// Former is where reading stood in a topic that has been deleted.
type Former struct{ Position, Committed int64 }

// Partition is the fetcher's state of one partition.
type Partition struct {
	Spec
	// Err is the failure that is being retried, since FailingSince.
	Err          error
	Decision     bool
	FailingSince time.Time
	// End is the log's readable end as of the last fetch, or -1.
	End int64

	stage stage
	// gen changes whenever replies in flight stop being answers.
	gen     uint64
	busy    bool // a lookup, or the question about a gap, is out
	listed  bool // in Fetcher.pending
	retry   backoff.Timer
	started bool

	position int64 // the next offset to fetch; -1 before it is placed
	epochs   []batch.EpochStart
	// hearsay: the first of epochs came with the position, and no batch bears it out.
	hearsay bool
	// firstEnd is the first End that was seen, or -1. limit equals it under ToEnd.
	firstEnd, limit int64
	// beyond: the position is past the limit, and not known to be within the log.
	beyond bool
	query  query
	gap    kafka.Gap
	// awaitsMetadata holds the next lookup back until metadata has come.
	awaitsMetadata bool

	leader       metadata.Leader
	validated    int32 // the leader epoch at which the position is known to be good
	replica      int32 // the preferred follower, or -1
	replicaUntil time.Time
	slot         *slot

	paused, halted, clogged bool

	tickets  []ticket
	buffered int
	filledAt time.Time
}

// Add begins to track a partition. Its gate stays shut until Start.
func (f *Fetcher) Add(spec Spec) *Partition {
	p := &Partition{Spec: spec, End: -1, position: -1, firstEnd: -1, limit: math.MaxInt64, leader: metadata.NoLeader, replica: -1}
	f.parts = append(f.parts, p)
	f.enter(p, stageIdle)
	f.route(p)
	if spec.ToEnd {
		f.FindFirstEnd(p)
	}
	return p
}

// Start lets a partition find its position, once it has been announced.
func (f *Fetcher) Start(p *Partition) {
	p.started = true
	f.resolve(p)
}

// Seek forgets the position and the buffer, and finds a new position.
func (f *Fetcher) Seek(p *Partition, to kafka.Position) {
	f.drop(p)
	p.From, p.Former, p.position, p.epochs, p.clogged = to, nil, -1, nil, false
	p.heal()
	f.resolve(p)
}

// Rewind forgets the buffer, and fetches again from an offset that it covered.
func (f *Fetcher) Rewind(p *Partition, to int64) {
	f.drop(p)
	if to >= 0 && to < p.position {
		p.position = to
		f.settle(p)
	}
}

// SetPaused shuts or opens the gate. The buffer stays.
func (f *Fetcher) SetPaused(p *Partition, on bool) { p.paused, f.changed = on, true }

// SetClogged shuts the gate until the reader wants the partition again.
func (f *Fetcher) SetClogged(p *Partition, on bool) {
	if p.clogged != on {
		p.clogged, f.changed = on, true
	}
}

// Halt shuts the gate for good, and forgets the buffer.
func (f *Fetcher) Halt(p *Partition) {
	f.drop(p)
	p.halted = true
	p.heal()
	f.enter(p, stageIdle)
}

// Remove ends the tracking of a partition.
func (f *Fetcher) Remove(p *Partition) {
	f.Halt(p)
	p.stage, p.slot = stageRemoved, nil
	if f.removed++; f.removed*2 > len(f.parts) {
		f.parts, f.removed = slices.DeleteFunc(f.parts, func(p *Partition) bool { return p.stage == stageRemoved }), 0
	}
}

// enter moves a partition to a stage, and voids every request in flight for it.
func (f *Fetcher) enter(p *Partition, s stage) {
	p.stage, p.gen, p.busy, f.changed = s, f.nextSerial(), false, true
	if p.waiting() && !p.listed {
		p.listed = true
		f.pending = append(f.pending, p)
	}
}

func (p *Partition) waiting() bool { return p.stage > stageIdle && p.stage < stageReady }

// open is the fetch gate.
func (p *Partition) open() bool {
	return p.stage == stageReady && !p.paused && !p.clogged && p.position < p.limit
}

// Fail notes a failure and puts the next try off.
func (f *Fetcher) Fail(now time.Time, p *Partition, err error, decision bool) {
	f.news.Failures = append(f.news.Failures, Failure{p, err, decision})
	f.Delay(now, p, err, decision)
}

// Delay is Fail for an error that has been reported already.
func (f *Fetcher) Delay(now time.Time, p *Partition, err error, decision bool) {
	if p.Err == nil {
		p.FailingSince = now
	}
	p.Err, p.Decision, p.busy, f.changed = err, decision, false, true
	if decision {
		p.retry.Hold(now.Add(decisionRetry))
	} else {
		p.retry.Fail(now)
	}
}

func (p *Partition) heal() {
	p.Err, p.Decision = nil, false
	p.retry.Reset()
}

// lapse forgets a failed fetch that may have passed, of a partition that wants no
// records for now: no retry would show that it has.
func (p *Partition) lapse() {
	if p.stage == stageReady && !p.Decision {
		p.heal()
	}
}

// Position is the next offset to fetch, or -1.
func (p *Partition) Position() int64 { return p.position }

// AtEnd reports whether a ToEnd partition has been fetched and read to its end.
func (p *Partition) AtEnd() bool {
	return p.stage == stageReady && p.position >= p.limit && len(p.tickets) == 0
}

// EpochBefore is the leader epoch of the batch that holds offset-1, or -1.
func (p *Partition) EpochBefore(offset int64) int32 {
	for _, e := range slices.Backward(p.epochs) {
		if e.Offset < offset {
			return e.Epoch
		}
	}
	return -1
}

func (p *Partition) noteEpochs(starts []batch.EpochStart) {
	for _, e := range starts {
		n := len(p.epochs)
		p.hearsay = p.hearsay && n > 0 && e.Epoch != p.epochs[0].Epoch
		if n == 0 || e.Epoch != p.epochs[n-1].Epoch && e.Offset >= p.epochs[n-1].Offset {
			p.epochs = append(p.epochs, e)
		}
	}
	if extra := len(p.epochs) - maxEpochs; extra > 0 {
		p.epochs, p.hearsay = slices.Delete(p.epochs, 0, extra), false
	}
}

// Gate names the reason why a started partition is not fetched, or returns "".
// The names are those of the root package's Gate.
func (f *Fetcher) Gate(p *Partition) string {
	switch {
	case p.paused:
		return "paused"
	case p.stage == stageGap:
		return "gap"
	case p.Err != nil:
		return "error"
	case p.leader.Node < 0:
		return "no-leader"
	case p.stage != stageReady:
		return "positioning"
	case p.clogged:
		return "back-pressure"
	case p.position >= p.limit:
		return "at-end"
	case f.full(p) || f.spent(p.Share):
		return "buffer-full"
	}
	return ""
}
