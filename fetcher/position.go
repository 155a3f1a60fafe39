package fetcher

import (
	"errors"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/flow"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/offsets"
)

var errNoOffsetListed = errors.New("the broker listed no offset")

// purpose is why an offset is being listed.
type purpose uint8

const (
	forFirstEnd  purpose = iota // the end at the start, where a ToEnd partition stops
	forLowerEnd                 // a fetch has shown an end before that
	forPastLimit                // is a position past the limit also past the end?
	forSeek                     // a position that the application chose
	forReset                    // nothing is committed
	forLogStart                 // out of range: has retention passed the position?
	forLogEnd                   // out of range: is the position past the end?
	forPastEnd                  // it is: where does the reset policy lead?
	forRecreated                // the start of a topic that replaced another
)

// search is how far a partition has come in finding its position.
type search struct {
	asking bool // a lookup, or the question about a gap, is out
	gap    kafka.Gap

	// These describe a ListOffsets question. A time is asked in two steps, the end
	// first: were the end taken after the time had found nothing, a record written
	// in between would be skipped.
	purpose   purpose
	timestamp int64
	end       int64 // -1 until the first step is done
}

func (s *search) nextTimestamp() int64 {
	if s.timestamp >= 0 && s.end < 0 {
		return kafka.Latest
	}
	return s.timestamp
}

func (s *search) afterOutOfRange() bool { return s.purpose >= forLogStart && s.purpose <= forPastEnd }

// list asks the leader for the offset of a timestamp.
func (p *Partition) list(why purpose, timestamp int64) {
	p.search = search{purpose: why, timestamp: timestamp, end: -1}
	p.enter(stageList)
}

// locate starts to look for p.From, once nothing stands before it.
func (p *Partition) locate() {
	switch {
	case p.state.has(halted) || p.stage == stageList && p.search.purpose == forFirstEnd:
	case !p.state.has(started):
		p.enter(stageIdle)
	case p.From.Kind == kafka.AtCommitted || p.From.Kind == kafka.AtOffsetOrCommitted:
		p.enter(stageCommitted)
	case p.PreviousTopic != nil:
		p.list(forRecreated, kafka.Earliest)
	case metadata.Differ(p.From.TopicID, p.TopicID):
		// A bookmark of another topic. The one that is out of date may be ours.
		p.PreviousTopic = &PreviousTopic{Position: p.From.Offset, Committed: -1}
		p.state |= awaitsMetadata
		p.agenda.cluster.RefreshNow()
		p.list(forRecreated, kafka.Earliest)
	case p.From.Kind == kafka.AtOffset:
		p.place(p.From.Offset, p.From.Epoch, false)
	default:
		p.list(forSeek, p.From.Timestamp)
	}
}

func (p *Partition) place(offset int64, epoch int32, byPolicy bool) {
	p.cursor.moveTo(offset, epoch)
	p.agenda.out.Placed = append(p.agenda.out.Placed, Placed{p, offset, byPolicy})
	p.checkPosition()
}

// checkPosition makes the partition ready, unless a new leader may lack the
// position's batch or the finished records, or no fetch will test the position.
func (p *Partition) checkPosition() {
	switch {
	case p.needsConfirmation():
		p.enter(stageConfirm)
	case p.cursor.needsEpochValidation(p.route.leader.Epoch):
		p.enter(stageValidate)
	case p.cursor.pastLimit:
		p.list(forPastLimit, kafka.Latest)
	default:
		p.enter(stageReady)
	}
}

// FindFirstEnd looks up the end of a partition that has not started. One that has
// started learns it from its first fetch.
func (p *Partition) FindFirstEnd() {
	if p.cursor.firstEnd < 0 && p.stage == stageIdle && !p.state.has(halted) {
		p.list(forFirstEnd, kafka.Latest)
	}
}

// FirstEnd returns the end that the partition had when it was first seen, and whether
// all before it has been fetched. A position that may yet lead to a gap does not count.
func (p *Partition) FirstEnd() (offset int64, fetched bool) {
	c := &p.cursor
	inLog := c.offset <= p.End || p.ToEnd
	return c.firstEnd, c.firstEnd >= 0 && c.offset >= c.firstEnd && inLog && !p.stage.searches()
}

// setEnd takes the log's end, as a broker has reported it.
func (p *Partition) setEnd(now time.Time, end int64) {
	at := p.cursor.offset
	if end > at && (p.End <= at || p.Grew.Time.IsZero()) {
		p.Grew = Growth{at, now}
	}
	p.End = end
	if p.cursor.firstEnd < 0 {
		p.cursor.firstEnd = end
	}
}

// holdAtGap stops the partition at a jump of its position. The gap is reported
// once the reader has taken what was fetched before it.
func (p *Partition) holdAtGap(from, to int64, cause error) {
	p.search.gap = kafka.Gap{TopicPartition: p.TopicPartition, From: from, To: to, Cause: cause}
	p.clearFailure()
	p.enter(stageGap)
}

// Gap returns the gap of a partition in Output.Gaps, and the token for the answer.
func (p *Partition) Gap() (kafka.Gap, Asked) { return p.search.gap, Asked{p, p.generation} }

// AcceptGap moves the position forward over a gap, on the same lease. For any
// other gap the caller uses Seek, and to have it reported again later, Delay.
func (p *Partition) AcceptGap(now time.Time) {
	p.clearFailure()
	skip := Delivery{Partition: p, ID: p.window.Fill(now, flow.Data{}, nil), From: p.cursor.offset, End: p.search.gap.To}
	p.agenda.out.Deliveries = append(p.agenda.out.Deliveries, skip)
	p.cursor.offset, p.cursor.epochs, p.cursor.epochUnverified = skip.End, nil, false
	p.checkPosition()
}

// Asked is a question about one partition. It lapses when the partition moves on.
type Asked struct {
	Partition  *Partition
	generation uint64
}

// Stands reports whether an answer is still wanted.
func (a Asked) Stands() bool { return a.generation == a.Partition.generation }

// WantsCommitted returns the partitions whose committed offsets are due to be
// looked up. Each must get its Committed.
func (f *Fetcher) WantsCommitted(now time.Time) (asked []Asked) {
	for _, p := range f.agenda.searching {
		if p.stage == stageCommitted && !p.search.asking && p.Failing.retry.Due(now) {
			p.search.asking = true
			asked = append(asked, Asked{p, p.generation})
		}
	}
	return asked
}

// Committed takes the answer of one partition's own lookup. Nothing else leads
// to the reset policy.
func (f *Fetcher) Committed(now time.Time, a Asked, found offsets.Found) {
	p, reset := a.Partition, f.locator.cfg.Reset
	switch {
	case !a.Stands():
		return
	case found.Err != nil:
		p.fail(now, found.Err, !found.Retry)
		return
	case p.From.Kind == kafka.AtOffsetOrCommitted && found.Offset == p.From.Doubted:
		p.place(found.Offset, found.Epoch, false)
	case p.From.Kind == kafka.AtOffsetOrCommitted:
		p.place(p.From.Offset, p.From.Epoch, false)
	case p.PreviousTopic != nil && (found.Offset < 0 || found.Offset == p.PreviousTopic.Committed):
		// The broker deletes a topic's offsets late, or not at all.
		p.list(forRecreated, kafka.Earliest)
	case p.PreviousTopic != nil:
		p.holdAtGap(p.PreviousTopic.Position, found.Offset, fault.ErrTopicRecreated)
	case found.Offset >= 0:
		p.place(found.Offset, found.Epoch, false)
	case reset == ResetNone:
		p.fail(now, fault.ErrNoOffset, true)
		return
	case p.Fresh && reset == ResetLatest:
		p.list(forReset, kafka.Earliest)
	default:
		p.list(forReset, f.locator.resetTimestamp(now))
	}
	p.clearFailure()
}

func (l *locator) resetTimestamp(now time.Time) int64 {
	switch l.cfg.Reset {
	case ResetLatest:
		return kafka.Latest
	case ResetByAge:
		return max(now.Add(-l.cfg.ResetAge).UnixMilli(), 0)
	case ResetEarliest, ResetNone:
	}
	return kafka.Earliest
}

// listed takes the answer to a ListOffsets question; -1 means that no record is that new.
func (l *locator) listed(now time.Time, p *Partition, offset int64) {
	s, c := &p.search, &p.cursor
	switch {
	case offset < 0 && s.end < 0:
		p.fail(now, errNoOffsetListed, false)
		return
	case s.nextTimestamp() != s.timestamp:
		s.end, p.End = offset, offset
		p.enter(stageList)
		return
	case offset < 0:
		offset = s.end
	}
	if s.purpose == forPastLimit && offset < c.offset {
		s.purpose = forLogEnd
	}
	if s.purpose != forLogStart && s.purpose != forLogEnd {
		p.clearFailure()
	}
	switch s.purpose {
	case forFirstEnd:
		c.setFirstEnd(offset, p.ToEnd)
		p.End, p.stage = offset, stageIdle
		p.locate()
	case forLowerEnd:
		c.setFirstEnd(min(c.firstEnd, offset), p.ToEnd)
		c.pastLimit = c.offset > c.limit
		p.checkPosition()
	case forPastLimit:
		c.pastLimit = false
		p.checkPosition()
	case forSeek, forReset:
		p.place(offset, -1, s.purpose == forReset)
	case forRecreated:
		p.holdAtGap(p.PreviousTopic.Position, offset, fault.ErrTopicRecreated)
	case forLogStart, forLogEnd, forPastEnd:
		l.recover(now, p, offset)
	}
}

// recover goes one step on from an OFFSET_OUT_OF_RANGE.
func (l *locator) recover(now time.Time, p *Partition, offset int64) {
	fetchAgain := func(cause error, decision bool) {
		p.checkPosition()
		p.fail(now, cause, decision)
	}
	why, position, noReset := p.search.purpose, p.cursor.offset, l.cfg.Reset == ResetNone
	switch {
	case why == forLogStart && offset <= position:
		p.list(forLogEnd, kafka.Latest)
	case why == forLogStart && noReset:
		fetchAgain(fault.ErrRetention, true)
	case why == forLogStart:
		p.holdAtGap(position, offset, fault.ErrRetention)
	case offset >= position: // in range after all
		fetchAgain(sarama.ErrOffsetOutOfRange, false)
	case why == forPastEnd:
		p.holdAtGap(position, offset, fault.ErrPastEnd)
	case noReset:
		fetchAgain(fault.ErrPastEnd, true)
	default:
		p.list(forPastEnd, l.resetTimestamp(now))
	}
}

// validated takes the offset at which the position's epoch ends on the leader;
// -1 means that it cannot tell.
func (l *locator) validated(p *Partition, end int64) {
	p.clearFailure()
	if end >= 0 && end < p.cursor.offset {
		p.holdAtGap(p.cursor.offset, end, fault.ErrTruncated)
		return
	}
	p.cursor.validatedAt = p.route.leader.Epoch
	p.checkPosition()
}
