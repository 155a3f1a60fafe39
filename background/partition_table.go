package background

import (
	"maps"
	"slices"
	"time"

	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

// partitionTable holds the owned partitions.
type partitionTable struct {
	byName map[kafka.TopicPartition]*partition
	sorted []*partition // nil when out of date
	// unread lists those that the group has assigned and no reader can take.
	unread []kafka.TopicPartition
	// released remembers the partitions that have been given up.
	released map[kafka.TopicPartition]lastPosition
}

// lastPosition is where reading stood when a partition was last released. It tells
// a topic that was made again from the one that it replaced.
type lastPosition struct {
	fetcher.PreviousTopic
	id      kafka.TopicID
	deleted bool
	owner   lease.Owner
	at      time.Time
}

func newPartitionTable() partitionTable {
	return partitionTable{byName: map[kafka.TopicPartition]*partition{}, released: map[kafka.TopicPartition]lastPosition{}}
}

func (t *partitionTable) get(tp kafka.TopicPartition) *partition { return t.byName[tp] }

func (t *partitionTable) count() int { return len(t.byName) }

func (t *partitionTable) add(p *partition) {
	t.byName[p.TopicPartition], t.sorted = p, nil
	p.sub.owned++
}

func (t *partitionTable) remove(now time.Time, p *partition) {
	reached := p.lease.Snapshot(0).Reached
	if reached < 0 {
		reached = p.commit.Done.Offset // a Seek has started a lease that never got a position
	}
	if reached >= 0 {
		was := fetcher.PreviousTopic{Position: reached, Committed: p.commit.Committed.Offset}
		t.released[p.TopicPartition] = lastPosition{was, p.commit.TopicID, p.deleted, p.lease.Owner, now}
	}
	delete(t.byName, p.TopicPartition)
	t.sorted = nil
	p.sub.owned--
}

// all returns the partitions in order. The slice stays valid while they change.
func (t *partitionTable) all() []*partition {
	if t.sorted == nil {
		t.sorted = slices.SortedFunc(maps.Values(t.byName), comparePartitions)
	}
	return t.sorted
}

func comparePartitions(a, b *partition) int { return a.Compare(b.TopicPartition) }

func (t *partitionTable) filter(keep func(*partition) bool) (parts []*partition) {
	for _, p := range t.all() {
		if keep(p) {
			parts = append(parts, p)
		}
	}
	return parts
}

func (t *partitionTable) of(sub *subscription) []*partition {
	return t.filter(func(p *partition) bool { return p.sub == sub })
}

// owned returns the named partitions, or an error for the first that is not owned.
func (t *partitionTable) owned(tps ...kafka.TopicPartition) ([]*partition, error) {
	parts := make([]*partition, len(tps))
	for i, tp := range tps {
		parts[i] = t.byName[tp]
		if parts[i] == nil || !parts[i].live() {
			return nil, tp.Fault(-1, fault.ErrNotAssigned)
		}
	}
	return parts, nil
}

// leases returns the leases of the named partitions, or of all if none is named.
func (t *partitionTable) leases(tps []kafka.TopicPartition) ([]*lease.Lease, error) {
	parts, err := t.owned(tps...)
	if len(tps) == 0 {
		parts = t.filter((*partition).live)
	}
	leases := make([]*lease.Lease, len(parts))
	for i, p := range parts {
		leases[i] = p.lease.Lease
	}
	return leases, err
}

// ofAssignment returns the partition that has been owned without a break since a
// lease was given, or nil. A Seek may have ended the lease itself.
func (t *partitionTable) ofAssignment(l *lease.Lease) *partition {
	if p := t.byName[l.TopicPartition]; p != nil && p.lease.AssignmentCtx == l.AssignmentCtx {
		return p
	}
	return nil
}

// ofLease returns the partition whose current lease this is, or nil.
func (t *partitionTable) ofLease(l *lease.Lease) *partition {
	if p := t.byName[l.TopicPartition]; p != nil && p.lease.Lease == l && p.live() {
		return p
	}
	return nil
}

// ofFetcher returns the partition that the fetcher's one belongs to, or nil.
func (t *partitionTable) ofFetcher(fp *fetcher.Partition) *partition {
	if p := t.byName[fp.TopicPartition]; p != nil && p.fetch == fp {
		return p
	}
	return nil
}
