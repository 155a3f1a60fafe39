package appthread

import (
	"math/rand/v2"

	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

// A record in the pool counts as delivered, so Drain waits for it. Records that no
// handler will take soon therefore go back to the source.

// freeForCallback reports whether no handler holds a record of the partitions or has
// one to finish. If so, their waiting records are put back.
func (d *dispatcher) freeForCallback(tps []kafka.TopicPartition) bool {
	d.addHoles()
	tasks, free := d.pool.takeIfIdle(tps)
	d.putBack(tasks)
	return free
}

func (d *dispatcher) putBack(tasks []task) {
	if len(tasks) == 0 {
		return
	}
	recs := make([]Record, len(tasks))
	for i := range tasks {
		recs[i] = tasks[i].Record
	}
	d.source.unread(recs...)
}

// addHoles takes up the holes that were put back during a pause, for leases that have
// been resumed and then halted. The source delivers nothing of a halted lease.
func (d *dispatcher) addHoles() {
	for ls := range d.source.redo {
		if ls.Gate() != lease.Halted {
			continue
		}
		part, end := d.pool.holesEnd(ls)
		for d.source.replayBefore(ls, end, &d.newEntry().Task.Record) {
			d.describe(&d.entries[len(d.entries)-1], part)
		}
		d.dropEntry()
		d.addEntries(part)
	}
}

// holesEnd returns the offset before which a lease's records are holes to fill.
func (p *pool) holesEnd(ls *lease.Progress) (*partition, int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	part := p.partitions.byName[ls.TopicPartition]
	if part == nil || part.lease != ls {
		return nil, 0
	}
	return part, part.work.HolesEnd()
}

// takeIfIdle takes out the tasks of partitions, if all of them are idle. If not, the
// dispatcher is woken when one of the busy ones has become so.
func (p *pool) takeIfIdle(tps []kafka.TopicPartition) (tasks []task, idle bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.followGates()
	// Waiting for a random one halves the busy ones each time, in whatever order they finish.
	first := rand.IntN(len(tps) + 1) //nolint:gosec // Any choice is right.
	for i := range tps {
		part := p.partitions.byName[tps[(first+i)%len(tps)]]
		if part != nil && !part.work.Idle() {
			part.awaited = true
			return nil, false
		}
	}
	now := p.now()
	for _, tp := range tps {
		part := p.partitions.byName[tp]
		if part == nil {
			continue
		}
		if part.lease.Gate()&lease.Halted != 0 {
			p.sched.StopFillingHoles(part.work) // the callback may be the last
		}
		tasks = append(tasks, p.sched.Remove(part.work, now)...)
	}
	// The callback may Drain the partitions that stay. That must not wait for a
	// delay, nor for the only worker, which is the one that runs the callback.
	for _, part := range p.partitions.byName {
		heldUp := p.cfg.Workers == 1 || part.work.Waiting()
		if heldUp && part.lease.Gate()&lease.Halted == 0 && part.atRest() {
			tasks = append(tasks, p.sched.Remove(part.work, now)...)
		}
	}
	return tasks, true
}

// setAside is for a Drain in a callback on Run's only worker. The records of a partition
// with a retry stay in the pool, to keep their attempts, but nothing can handle them
// while that worker waits. So they count as put back until undo.
func (c *Client) setAside(id goroutine.ID) (undo func()) {
	ends := map[*lease.Progress]int64{}
	for _, p := range c.pools() {
		if p.cfg.Workers == 1 && p.reader.id == id {
			p.setAside(ends)
		}
	}
	return func() {
		for ls, end := range ends {
			ls.Retake(end)
		}
	}
}

// setAside notes in ends how far each lease's records have been set aside.
func (p *pool) setAside(ends map[*lease.Progress]int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.workers.busy > 0 {
		return // the caller is a handler
	}
	for _, part := range p.partitions.byName {
		for t := range part.work.Tasks() {
			t.lease.Unread(t.from, t.end())
			ends[t.lease] = max(ends[t.lease], t.end())
		}
	}
}

// takePaused takes out the tasks of the paused partitions that have come to rest.
func (p *pool) takePaused() (tasks []task) {
	if len(p.partitions.paused) == 0 {
		return nil
	}
	for part := range p.partitions.paused {
		paused := part.lease.Gate() == lease.Paused
		if paused && part.atRest() {
			tasks = append(tasks, p.sched.Remove(part.work, p.now())...)
		}
		if paused && part.work.Len() > 0 {
			part.awaited = true
		} else {
			delete(p.partitions.paused, part)
		}
	}
	return tasks
}

// takeAll takes out every task. No worker may be running.
func (p *pool) takeAll() (tasks []task) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, part := range p.partitions.byName {
		tasks = append(tasks, p.sched.Remove(part.work, p.now())...)
	}
	return tasks
}

// atRest reports whether the partition has tasks, none of which a handler has seen.
func (part *partition) atRest() bool {
	return part.work.Len() > 0 && !part.work.Running() && !part.work.Retrying()
}
