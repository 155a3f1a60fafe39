package appthread

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/sched"
)

// partitions holds the partitions of which Run has seen records.
type partitions struct {
	ctx    context.Context // the handlers' contexts derive from it
	byName map[kafka.TopicPartition]*partition
	// paused has those that were paused while the scheduler had records of them.
	paused map[*partition]bool
	// gateChanges counts the changes of their gates, of which so many have been followed.
	gateChanges *atomic.Uint64
	followed    uint64
}

func newPartitions(ctx context.Context) partitions {
	return partitions{
		ctx: ctx, byName: map[kafka.TopicPartition]*partition{}, paused: map[*partition]bool{},
		gateChanges: new(atomic.Uint64),
	}
}

// partition ties the scheduler's view of a partition to its latest lease.
type partition struct {
	work     *sched.Partition[task]
	lease    *lease.Progress
	contexts *contexts
	// awaited is set while the dispatcher waits for the partition to become idle.
	awaited bool
	// dropped is set once the scheduler has dropped the records of an ended lease.
	dropped   bool
	postponed atomic.Pointer[postponed]
}

// state decides which of a live partition's waiting records may start. This is the
// one place that chooses whether holes are filled before a partition is let go.
func (part *partition) state() sched.State {
	switch part.lease.Gate() {
	case 0:
		return sched.Open
	case lease.Halted:
		// Holes may stay if the commit can list what has finished behind them.
		if part.lease.Shuffled.Load() && part.lease.RangesFit() {
			return sched.Held
		}
		return sched.Draining
	default:
		return sched.Held
	}
}

// partitionFor returns the partition of a lease, which becomes its latest.
func (p *pool) partitionFor(ls *lease.Progress, now time.Duration) *partition {
	part := p.partitions.byName[ls.TopicPartition]
	if part == nil {
		part = &partition{}
		part.work = sched.NewPartition[task](func() { p.endBackPressure(part.lease) })
		p.partitions.byName[ls.TopicPartition] = part
	}
	if part.lease == ls {
		return part
	}
	p.sched.Reset(part.work, now)
	sameAssignment := part.lease != nil && part.lease.AssignmentCtx == ls.AssignmentCtx
	if !sameAssignment {
		part.contexts = newContexts(p.partitions.ctx, ls.AssignmentCtx)
	}
	// A postponed attempt counts only on the lease that follows its own.
	if failed := part.postponed.Load(); failed != nil && (!sameAssignment || failed.lease != part.lease) {
		part.postponed.CompareAndSwap(failed, nil)
	}
	part.lease = ls
	ls.CountGateChanges(p.partitions.gateChanges)
	ls.Shuffled.Store(p.cfg.Order != sched.ByPartition)
	return part
}

// endBackPressure lets the lease's records in again, and tells the loop.
func (p *pool) endBackPressure(ls *lease.Progress) {
	if ls.SetBackPressured(false) {
		p.reader.client.port.Enqueue(events.CapacityAvailable{Lease: &ls.Lease})
		p.reader.client.port.WakeIfStarved()
	}
}

// followGates tells the scheduler of the gates that have changed, and forgets the
// partitions that are gone.
func (p *pool) followGates() {
	changes := p.partitions.gateChanges.Load()
	if changes == p.partitions.followed {
		return
	}
	p.partitions.followed = changes
	now := p.now()
	for _, part := range p.partitions.byName {
		p.followGate(part, now)
		p.partitions.forgetIfGone(part)
	}
	p.resume(now)
	p.wakeDispatcher()
}

func (p *pool) followGate(part *partition, now time.Duration) {
	switch {
	case hasEnded(part.lease) && !part.dropped:
		part.dropped = true
		p.sched.Reset(part.work, now)
	case part.lease.Gate() == lease.Paused && part.work.Len() > 0:
		p.partitions.paused[part] = true
	}
	p.sched.SetState(part.work, part.state(), now)
}

func (ps *partitions) forgetIfGone(part *partition) {
	if part.lease.AssignmentCtx.Err() != nil && part.work.Len() == 0 {
		delete(ps.byName, part.lease.TopicPartition)
	}
}

// hasEnded is true from the first moment at which a lease's end can be seen.
func hasEnded(ls *lease.Progress) bool { return ls.Err() != nil || ls.AssignmentCtx.Err() != nil }

// contexts makes the contexts for the handlers of one assignment of a partition.
// Handlers that run at once get one each, so that Skip can end one alone. They are
// used again, so that a record allocates none.
type contexts struct {
	parent context.Context
	cancel func()
	free   []*handlerContext
}

type handlerContext struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	owner  *contexts
}

func newContexts(run, assignment context.Context) *contexts {
	ctx, cancel := context.WithCancelCause(run)
	detach := context.AfterFunc(assignment, func() { cancel(fault.ErrNotAssigned) })
	return &contexts{parent: ctx, cancel: func() { detach(); cancel(nil) }}
}

func (c *contexts) get() *handlerContext {
	if last := len(c.free) - 1; last >= 0 {
		h := c.free[last]
		c.free = c.free[:last]
		return h
	}
	ctx, cancel := context.WithCancelCause(c.parent)
	return &handlerContext{ctx, cancel, c}
}

func (h *handlerContext) release() { h.owner.free = append(h.owner.free, h) }
