package background

import (
	"log/slog"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/offsets"
	"github.com/kloop/kloop/internal/ranges"
)

// rangeState is what a partition needs in order to store, in a commit's metadata, the
// ranges that have finished beyond the committed offset. Whenever there is a doubt the
// ranges are left out or ignored, which can only repeat work.
type rangeState struct {
	on bool
	// placedAt is where the lease has started, or -1.
	placedAt int64
	// inheritedEpoch is the epoch that came with the ranges of an earlier owner, or -1.
	inheritedEpoch int32
	// ownStart is set if the application chose where reading began, as one does that
	// keeps its own offsets. The next owner will probably do so too, and load no ranges.
	ownStart bool
}

// newRangeState turns ranges on only for a topic with an id. Without one, they could
// be taken for those of another topic with the same name.
func newRangeState(cfg Config, sub events.Subscribe, id kafka.TopicID) rangeState {
	on := !sub.ManualMarks && cfg.AutoCommit > 0
	if sub.FinishedRanges != nil {
		on = *sub.FinishedRanges
	}
	return rangeState{on: on && cfg.Member.Group != "" && id != kafka.TopicID{}, placedAt: -1, inheritedEpoch: -1}
}

// storedRanges returns the ranges of a commit, if they were made for it.
func (p *partition) storedRanges(point kafka.Checkpoint) (ranges.Set, bool) {
	set, ok := ranges.Decode(point.Metadata)
	return set, ok && p.ranges.on && set.TopicID == p.commit.TopicID && set.Partition == p.Partition && set.Base == point.Offset
}

// loadRanges has the reader skip what the commit at which the lease starts lists as finished.
func (p *partition) loadRanges(stored kafka.Checkpoint) {
	set, ok := p.storedRanges(stored)
	if ok && p.start == startByGroup && p.commit.Done == stored {
		p.ranges.inheritedEpoch = set.Epoch
		p.lease.Inherit(set.List)
		p.fetch.ConfirmFinished(set.End(), set.Epoch)
	}
}

// rangesLimit returns how many characters the next commit has for ranges.
func (p *partition) rangesLimit() int {
	done := p.commit.Done
	hasOwnMetadata := offsets.WithoutRanges(done).Metadata != ""
	// After a Seek the old offset stands, and a start there says nothing about this lease.
	isMoved := p.start == startByApplication && p.ranges.placedAt != done.Offset
	if !p.ranges.on || done.Offset < 0 || hasOwnMetadata || isMoved || p.epochOfFinished(p.fetch.Position()) < 0 {
		return 0
	}
	return p.commit.RangesLimit
}

// epochOfFinished returns the leader epoch of the finished record before end, or -1. An
// inherited record may not have been fetched. The epoch of a later record serves for it,
// since a log that has that epoch has all that came before.
func (p *partition) epochOfFinished(end int64) int32 {
	return max(p.fetch.EpochBefore(end), p.ranges.inheritedEpoch)
}

// finished returns the lease's done offset, and the ranges to store with it.
func (p *partition) finished() (done int64, list []ranges.Range) {
	if p.ranges.on {
		return p.lease.Finished()
	}
	return p.lease.Done(), nil
}

// saveRanges puts as many ranges as fit into the next commit.
func (p *partition) saveRanges(list []ranges.Range) {
	if !p.ranges.on {
		return
	}
	p.commit.Done = offsets.WithoutRanges(p.commit.Done)
	set := ranges.Set{TopicID: p.commit.TopicID, Partition: p.Partition, Base: p.commit.Done.Offset}
	set.List = list[:ranges.Fit(set.Base, list, p.rangesLimit())]
	if len(set.List) == 0 || set.List[0].From < set.Base {
		return
	}
	set.Epoch = p.epochOfFinished(set.End())
	if set.Epoch >= 0 {
		p.commit.Done.Metadata = set.Encode()
	}
}

// dropRanges forgets the ranges so far, inherited or not. The next commit removes them.
func (p *partition) dropRanges() {
	p.lease.DropRanges()
	p.dropInheritedRanges()
}

func (p *partition) dropInheritedRanges() {
	p.ranges.inheritedEpoch = -1
	p.lease.Inherit(nil)
	p.fetch.ForgetFinished()
	p.saveRanges(nil)
}

// offerRanges tells Run whether it can leave holes behind when the partition is halted.
func (p *partition) offerRanges() {
	if p.ranges.on && !p.ranges.ownStart {
		p.collectMarks()
		p.lease.SetRangesLimit(p.rangesLimit())
	}
}

// onUnconfirmed takes the news that the leader's log may lack the inherited records.
func (ps *positions) onUnconfirmed(p *partition) {
	ps.report.log.Warn("the leader has not confirmed the finished ranges; their records are delivered again", slog.String("partition", p.String()))
	p.dropInheritedRanges()
}

// reportRepeats warns of the finished work that a partition's last commit does not record.
func (l *lifecycle) reportRepeats(p *partition) {
	count, done := p.lease.CountFinished(), p.lease.Done()
	if stored, ok := p.storedRanges(p.commit.Committed); ok {
		for _, r := range stored.List {
			count -= max(r.End-max(r.From, done), 0)
		}
	}
	if count > 0 && !p.deleted && l.cfg.Member.Group != "" {
		l.report.log.Warn("a partition was given up with finished records behind an unfinished one; the next owner repeats them",
			slog.String("partition", p.String()), slog.Int64("records", count))
	}
}
