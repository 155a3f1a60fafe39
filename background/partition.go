package background

import (
	"context"
	"time"

	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/offsets"
)

// phase is a partition's place between its grant and its release.
type phase uint8

const (
	phaseGranted    phase = iota // OnAssigned is due
	phaseOnAssigned              // OnAssigned is queued or running
	phaseActive
	phaseRevokeDue  // OnRevoked is due
	phaseOnRevoked  // OnRevoked is queued or running
	phaseReleasing  // the lease ends once no transaction is open
	phaseCommitting // the lease has ended, and the last commit is under way
	phaseGone
)

// startKind says who chose the position at which a lease starts.
type startKind uint8

const (
	// startByGroup is the committed offset, or the reset policy's. It counts as done.
	startByGroup startKind = iota
	// startByApplication commits nothing until a record is done.
	startByApplication
)

// partition is one ownership of a partition, from its grant to its release.
type partition struct {
	kafka.TopicPartition
	sub    *subscription
	fetch  *fetcher.Partition
	commit *offsets.Entry

	phase           phase
	call, gapCall   *call // the callbacks that are queued or running
	onAssignedRetry backoff.Timer

	lease         *lease.Control
	endAssignment context.CancelFunc
	start         startKind
	// collected is the lease's done offset as collectMarks last saw it.
	collected int64
	ranges    rangeState

	txn        *openTxn    // nil unless a transaction is open
	revocation *revocation // nil unless it is being given up
	// deleted is set when the topic is gone, so that nothing may be committed.
	deleted bool
}

// revocation is the state of a partition that is being given up.
type revocation struct {
	deadlines
	leaseEndedAt time.Time
	// hasLastCommit is set if there was something to commit when the lease ended.
	hasLastCommit bool
}

// live reports whether the lease has not ended, so that marks work.
func (p *partition) live() bool { return p.phase < phaseCommitting }

func (p *partition) canCommit() bool { return p.live() && !p.deleted }

// done is the offset that the next commit would send, given the lease's progress.
func (p *partition) done(progress lease.Snapshot) int64 {
	if progress.Done > p.collected {
		return progress.Done
	}
	return p.commit.Done.Offset
}

// collectMarks moves the lease's marks to the commit queue's entry.
func (p *partition) collectMarks() {
	done, finished := p.finished()
	if done > p.collected {
		p.collected, p.start = done, startByGroup
		if done != p.commit.Done.Offset {
			p.commit.Done = kafka.Checkpoint{Offset: done, Epoch: p.fetch.EpochBefore(done)}
		}
	}
	p.saveRanges(finished)
}

// setCommitted takes the offset that the group has stored. Someone else may have
// written it, so a done offset that has been committed already must not be sent again.
func (p *partition) setCommitted(stored kafka.Checkpoint) {
	if p.commit.Done.Offset < 0 || !p.commit.Dirty() && !p.commit.Pending() {
		p.commit.Done = stored
	}
	p.commit.Committed = stored
}

func (p *partition) startLease(assignment context.Context, start startKind) {
	p.lease = p.sub.Feed.NewLease(assignment, p.TopicPartition, p.fetch.TopicID, p.sub.ManualMarks, start == startByApplication)
	p.collected, p.start, p.ranges.placedAt = 0, start, -1
	p.sub.Feed.SetExhausted(false)
}

// endLease refuses later marks, and collects the earlier ones.
func (p *partition) endLease() {
	p.lease.End()
	p.collectMarks()
}

// endLeaseAt ends the lease in order to go back to an offset, and returns where to
// go. Earlier records that are not done cannot be marked any more, so they are
// read again too.
func (p *partition) endLeaseAt(offset int64) int64 {
	p.endLease()
	return p.resumeAt(offset)
}

// resumeAt returns offset, or the ended lease's first record before it that is not done.
func (p *partition) resumeAt(offset int64) int64 {
	progress := p.lease.Snapshot(offset)
	switch {
	case progress.Unfinished > 0:
		return min(progress.Oldest, progress.Next)
	case progress.Next >= 0:
		return min(offset, progress.Next)
	}
	return offset
}
