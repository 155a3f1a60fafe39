package background

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/offsets"
	"github.com/kloop/kloop/membership"
)

// phase is a partition's place between grant and release.
type phase uint8

const (
	phaseGranted    phase = iota // OnAssigned is due
	phaseAnnouncing              // OnAssigned is queued or running
	phaseActive
	phaseRevokeDue  // OnRevoked is due
	phaseRevoking   // OnRevoked is queued or running
	phaseReleasing  // the lease ends once no transaction is open
	phaseCommitting // the lease has ended; the last commit is out
	phaseGone
)

// partition is one tenure of a partition, from its grant to its release.
type partition struct {
	kafka.TopicPartition
	sub    *subscription
	key    membership.Partition
	fetch  *fetcher.Partition
	commit *offsets.Entry

	phase    phase
	listed   bool // in Loop.moving
	call     *call
	gapCall  *call
	announce backoff.Timer

	lease     *lease.Control
	endTenure context.CancelFunc
	// seen is the lease's done as it was last collected.
	seen int64
	// quiet is set while the position is the application's choice, which commits nothing.
	quiet bool
	// inTxn is set while a transaction is open, and afterTxn waits for its end.
	inTxn    bool
	afterTxn []func()
	// stuckAt is how far the reader had come when it was last seen clogged.
	stuckAt int64

	leaving bool
	limits  limits
	endedAt time.Time
	// final is set if the release waits for a commit.
	final bool
	// deleted is set when the topic is gone, so that nothing may be committed.
	deleted bool
}

func (p *partition) live() bool { return p.phase < phaseCommitting }

// partitions returns all in order. The slice stays valid while they change.
func (l *Loop) partitions() []*partition {
	if l.ordered == nil {
		l.ordered = slices.SortedFunc(maps.Values(l.parts), func(a, b *partition) int { return a.Compare(b.TopicPartition) })
	}
	return l.ordered
}

func (l *Loop) partitionsOf(sub *subscription) (parts []*partition) {
	for _, p := range l.partitions() {
		if p.sub == sub {
			parts = append(parts, p)
		}
	}
	return parts
}

// owned returns the named partitions, or an error for the first that is not owned.
func (l *Loop) owned(tps ...kafka.TopicPartition) ([]*partition, error) {
	parts := make([]*partition, len(tps))
	for i, tp := range tps {
		if parts[i] = l.parts[tp]; parts[i] == nil || !parts[i].live() {
			return nil, tp.Fault(-1, fault.ErrNotAssigned)
		}
	}
	return parts, nil
}

// ownedOrAll is owned, with all for none.
func (l *Loop) ownedOrAll(tps []kafka.TopicPartition) ([]*partition, error) {
	if len(tps) > 0 {
		return l.owned(tps...)
	}
	return slices.DeleteFunc(slices.Clone(l.partitions()), func(p *partition) bool { return !p.live() }), nil
}

// tenant returns the partition in whose tenure a lease was given, or nil.
func (l *Loop) tenant(held *lease.Lease) *partition {
	if p := l.parts[held.TopicPartition]; p != nil && p.lease.AssignmentCtx == held.AssignmentCtx {
		return p
	}
	return nil
}

// holder returns the partition whose current lease this is, or nil.
func (l *Loop) holder(held *lease.Lease) *partition {
	if p := l.parts[held.TopicPartition]; p != nil && p.lease.Lease == held && p.live() {
		return p
	}
	return nil
}

func (l *Loop) setStage(p *partition, to phase) {
	p.phase, l.again = to, true
	if !p.listed {
		p.listed = true
		l.moving = append(l.moving, p)
	}
}

// collect takes the marks from the lease's mailbox.
func (p *partition) collect() {
	if done := p.lease.Done(); done > p.seen {
		p.seen, p.quiet = done, false
		if done != p.commit.Done.Offset {
			p.commit.Done = kafka.Checkpoint{Offset: done, Epoch: p.fetch.EpochBefore(done)}
		}
	}
}

// endLease refuses later marks, and collects the earlier ones.
func (p *partition) endLease() {
	p.lease.End()
	p.collect()
}

// endLeaseAt ends the lease in order to go back to an offset, and returns where to
// go. Earlier records that are not done cannot be marked any more, so they are
// read again too.
func (p *partition) endLeaseAt(offset int64) int64 {
	p.endLease()
	switch progress := p.lease.Snapshot(offset); {
	case progress.Unfinished > 0:
		return min(progress.Oldest, progress.Next)
	case progress.Next >= 0:
		return min(offset, progress.Next)
	}
	return offset
}

// seek starts a new lease at a position.
func (l *Loop) seek(p *partition, to kafka.Position, quiet bool) {
	old := p.lease
	gate := old.Gate() &^ lease.Ended
	p.endLease()
	l.dropGapCall(p)
	p.lease = p.sub.Feed.NewLease(old.AssignmentCtx, p.TopicPartition, old.Manual, quiet)
	p.lease.SetGate(gate, true)
	p.seen, p.quiet = 0, quiet
	p.sub.Feed.SetExhausted(false)
	delete(l.former, p.TopicPartition)
	delete(l.reports.told, "reader "+p.String())
	l.fetcher.Seek(p.fetch, to)
	l.again = true
}

func (l *Loop) onSeek(e events.Seek) error {
	parts, err := l.owned(e.Partition)
	if err != nil {
		return err
	}
	if e.To.Kind == kafka.AtCommitted && l.cfg.Member.Group == "" {
		return fault.ErrNoGroup
	}
	l.seek(parts[0], e.To, true)
	return nil
}

func (l *Loop) onPause(e events.Pause) error {
	parts, err := l.owned(e.Partitions...)
	for _, p := range parts {
		p.lease.SetGate(lease.Paused, e.Paused)
		l.fetcher.SetPaused(p.fetch, e.Paused)
		p.sub.hasPaused = p.sub.hasPaused || e.Paused
	}
	return err
}

func (l *Loop) onLeases(e events.Leases) ([]*lease.Lease, error) {
	parts, err := l.ownedOrAll(e.Partitions)
	leases := make([]*lease.Lease, len(parts))
	for i, p := range parts {
		leases[i] = p.lease.Lease
	}
	return leases, err
}
