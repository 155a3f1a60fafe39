package fetcher

import (
	"time"

	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/offsets"
)

// purpose is why an offset is being listed.
type purpose uint8

const (
	forFirstEnd  purpose = iota // the end at the start, where a ToEnd partition stops
	forLowerEnd                 // a fetch has shown an end before that
	forBeyond                   // is a position past the limit also past the end?
	forSeek                     // a position that the application chose
	forReset                    // nothing is committed
	forLogStart                 // out of range: has retention passed the position?
	forLogEnd                   // out of range: is the position past the end?
	forPastEnd                  // it is: where does the reset policy lead?
	forRecreated                // the start of a topic that replaced another
)

// query is a ListOffsets question. A time is asked in two steps, the end first:
// were the end taken after the time had found nothing, a record written in
// between would be skipped.
type query struct {
	purpose   purpose
	timestamp int64
	end       int64 // -1 until the first step is done
}

func (q query) ask() int64 {
	if q.timestamp >= 0 && q.end < 0 {
		return kafka.Latest
	}
	return q.timestamp
}

func (f *Fetcher) list(p *Partition, why purpose, timestamp int64) {
	p.query = query{why, timestamp, -1}
	f.enter(p, stageList)
}

// resolve starts on p.From, once nothing stands before it.
func (f *Fetcher) resolve(p *Partition) {
	switch {
	case p.halted || p.stage == stageList && p.query.purpose == forFirstEnd:
	case !p.started:
		f.enter(p, stageIdle)
	case p.From.Kind == kafka.AtCommitted || p.From.Kind == kafka.AtOffsetOrCommitted:
		f.enter(p, stageCommitted)
	case p.Former != nil:
		f.list(p, forRecreated, kafka.Earliest)
	case metadata.Differ(p.From.TopicID, p.TopicID):
		// A bookmark of another topic. The one that is out of date may be ours.
		p.Former, p.awaitsMetadata = &Former{Position: p.From.Offset, Committed: -1}, true
		f.cluster.RefreshNow()
		f.list(p, forRecreated, kafka.Earliest)
	case p.From.Kind == kafka.AtOffset:
		f.place(p, p.From.Offset, p.From.Epoch, false)
	default:
		f.list(p, forSeek, p.From.Timestamp)
	}
}

func (f *Fetcher) place(p *Partition, offset int64, epoch int32, byPolicy bool) {
	p.position, p.epochs, p.validated, p.beyond = offset, nil, -1, offset > p.limit
	if p.hearsay = epoch >= 0; p.hearsay {
		p.epochs = []batch.EpochStart{{Epoch: epoch, Offset: offset - 1}}
	}
	f.news.Placed = append(f.news.Placed, Placed{p, offset, byPolicy})
	f.settle(p)
}

// settle opens the gate, unless the leader has changed since the position's
// batch was written and may lack it, or no fetch will test the position.
func (f *Fetcher) settle(p *Partition) {
	switch {
	case p.doubtful():
		f.enter(p, stageValidate)
	case p.beyond:
		f.list(p, forBeyond, kafka.Latest)
	default:
		f.enter(p, stageReady)
	}
}

func (p *Partition) doubtful() bool {
	epoch := p.EpochBefore(p.position)
	return epoch >= 0 && max(epoch, p.validated) < p.leader.Epoch
}

// Asked is a question about one partition. It lapses when the partition moves on.
type Asked struct {
	Partition *Partition
	gen       uint64
}

// Stands reports whether an answer is still wanted.
func (a Asked) Stands() bool { return a.gen == a.Partition.gen }

func (p *Partition) ask() Asked {
	p.busy = true
	return Asked{p, p.gen}
}

// WantsCommitted returns the partitions whose committed offsets are due to be
// looked up. Each must get its Committed.
func (f *Fetcher) WantsCommitted(now time.Time) (asked []Asked) {
	for _, p := range f.pending {
		if p.stage == stageCommitted && !p.busy && p.retry.Due(now) {
			asked = append(asked, p.ask())
		}
	}
	return asked
}

// Committed takes the answer of one partition's own lookup. Nothing else leads
// to the reset policy.
func (f *Fetcher) Committed(now time.Time, a Asked, found offsets.Found) {
	p := a.Partition
	switch {
	case !a.Stands():
		return
	case found.Err != nil:
		f.Fail(now, p, found.Err, !found.Retry)
		return
	case p.From.Kind == kafka.AtOffsetOrCommitted && found.Offset == p.From.Doubted:
		f.place(p, found.Offset, found.Epoch, false)
	case p.From.Kind == kafka.AtOffsetOrCommitted:
		f.place(p, p.From.Offset, p.From.Epoch, false)
	case p.Former != nil && (found.Offset < 0 || found.Offset == p.Former.Committed):
		// The broker deletes a topic's offsets late, or not at all.
		f.list(p, forRecreated, kafka.Earliest)
	case p.Former != nil:
		f.jump(p, p.Former.Position, found.Offset, fault.ErrTopicRecreated)
	case found.Offset >= 0:
		f.place(p, found.Offset, found.Epoch, false)
	case f.cfg.Reset == ResetNone:
		f.Fail(now, p, fault.ErrNoOffset, true)
		return
	case p.Fresh && f.cfg.Reset == ResetLatest:
		f.list(p, forReset, kafka.Earliest)
	default:
		f.list(p, forReset, f.policy(now))
	}
	p.heal()
}

func (f *Fetcher) policy(now time.Time) int64 {
	switch f.cfg.Reset {
	case ResetLatest:
		return kafka.Latest
	case ResetByAge:
		return max(now.Add(-f.cfg.ResetAge).UnixMilli(), 0)
	case ResetEarliest, ResetNone:
	}
	return kafka.Earliest
}

// listed takes the answer to p.query; -1 means that no record is that new.
func (f *Fetcher) listed(now time.Time, p *Partition, offset int64) {
	q := &p.query
	switch {
	case offset < 0 && q.end < 0:
		f.Fail(now, p, errNoOffsetListed, false)
		return
	case q.ask() != q.timestamp:
		q.end, p.End = offset, offset
		f.enter(p, stageList)
		return
	case offset < 0:
		offset = q.end
	}
	if q.purpose == forBeyond && offset < p.position {
		q.purpose = forLogEnd
	}
	if q.purpose != forLogStart && q.purpose != forLogEnd {
		p.heal()
	}
	switch q.purpose {
	case forFirstEnd:
		p.setFirstEnd(offset)
		p.End, p.stage = offset, stageIdle
		f.resolve(p)
	case forLowerEnd:
		p.setFirstEnd(min(p.firstEnd, offset))
		p.beyond = p.position > p.limit
		f.settle(p)
	case forBeyond:
		p.beyond = false
		f.settle(p)
	case forSeek, forReset:
		f.place(p, offset, -1, q.purpose == forReset)
	case forRecreated:
		f.jump(p, p.Former.Position, offset, fault.ErrTopicRecreated)
	case forLogStart, forLogEnd, forPastEnd:
		f.recover(now, p, offset)
	}
}

// recover goes one step on from an OFFSET_OUT_OF_RANGE.
func (f *Fetcher) recover(now time.Time, p *Partition, offset int64) {
	refuse := func(cause error) {
		f.settle(p)
		f.Fail(now, p, cause, true)
	}
	none := f.cfg.Reset == ResetNone
	switch why := p.query.purpose; {
	case why == forLogStart && offset <= p.position:
		f.list(p, forLogEnd, kafka.Latest)
	case why == forLogStart && none:
		refuse(fault.ErrRetention)
	case why == forLogStart:
		f.jump(p, p.position, offset, fault.ErrRetention)
	case offset >= p.position: // in range after all
		f.settle(p)
		f.Fail(now, p, errOutOfRange, false)
	case why == forPastEnd:
		f.jump(p, p.position, offset, fault.ErrPastEnd)
	case none:
		refuse(fault.ErrPastEnd)
	default:
		f.list(p, forPastEnd, f.policy(now))
	}
}

// epochEnd is where the batches that were fetched go on to an epoch after the
// given one. A leader that answers with an older epoch than it was asked about
// never had those batches, however far its own go on.
func (p *Partition) epochEnd(epoch int32) int64 {
	for i, e := range p.epochs {
		if epoch >= 0 && e.Epoch > epoch && (i > 0 || !p.hearsay) {
			return e.Offset
		}
	}
	return p.position
}

// validated takes the offset at which the position's epoch ends on the leader;
// -1 means that it cannot tell.
func (f *Fetcher) validated(p *Partition, end int64) {
	p.heal()
	if end >= 0 && end < p.position {
		f.jump(p, p.position, end, fault.ErrTruncated)
		return
	}
	p.validated = p.leader.Epoch
	f.settle(p)
}

// jump holds a partition at a gap. It is announced once the reader has taken
// what was fetched before it.
func (f *Fetcher) jump(p *Partition, from, to int64, cause error) {
	p.gap = kafka.Gap{TopicPartition: p.TopicPartition, From: from, To: to, Cause: cause}
	p.heal()
	f.enter(p, stageGap)
}

// Gap returns the gap of a partition in News.Gaps, and the token for the answer.
func (p *Partition) Gap() (kafka.Gap, Asked) { return p.gap, Asked{p, p.gen} }

// AcceptGap moves the position forward over a gap, on the same lease. For any
// other gap the driver calls Seek.
func (f *Fetcher) AcceptGap(p *Partition) {
	p.heal()
	f.deliver(Delivery{Partition: p, From: p.position, End: p.gap.To}, nil)
	p.position, p.epochs, p.hearsay = p.gap.To, nil, false
	f.settle(p)
}

// RefuseGap keeps the gate shut, and announces the gap again later.
func (f *Fetcher) RefuseGap(now time.Time, p *Partition, err error) { f.Delay(now, p, err, true) }
