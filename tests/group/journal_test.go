package group_test

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kloop/kloop"
)

type kind string

const (
	assigned kind = "assigned"
	revoked  kind = "revoked"
	lost     kind = "lost"
)

type callback = func(context.Context, []kloop.TopicPartition) error

// call is one run of a callback.
type call struct {
	kind      kind
	tps       []kloop.TopicPartition
	goroutine string
	at        time.Time
}

// journal records a subscription's callbacks, and any breach of the rules that
// hold for all of them: one at a time, alternating, never over a held record.
type journal struct {
	calls    list[call]
	breaches list[string]

	mu      sync.Mutex
	owned   map[kloop.TopicPartition]bool
	held    *kloop.TopicPartition
	running bool
	hears   bool // it is a subscription's listener
}

func newJournal() *journal { return &journal{owned: map[kloop.TopicPartition]bool{}} }

func (j *journal) listener(inner kloop.Listener) kloop.Listener {
	j.hears = true
	return kloop.Listener{
		OnAssigned: j.wrap(assigned, inner.OnAssigned),
		OnRevoked:  j.wrap(revoked, inner.OnRevoked),
		OnLost:     j.wrap(lost, inner.OnLost),
		OnGap:      inner.OnGap,
	}
}

func (j *journal) wrap(k kind, inner callback) callback {
	return func(ctx context.Context, tps []kloop.TopicPartition) (err error) {
		j.enter(k, tps)
		succeeded := false
		defer func() { j.exit(k, tps, succeeded) }()
		if inner != nil {
			err = inner(ctx, tps)
		}
		succeeded = err == nil
		return err
	}
}

func (j *journal) enter(k kind, tps []kloop.TopicPartition) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.running {
		j.breaches.add(fmt.Sprintf("%s %v during another callback", k, tps))
	}
	if len(tps) == 0 {
		j.breaches.add(fmt.Sprintf("%s with no partitions", k))
	}
	for _, tp := range tps {
		if j.owned[tp] == (k == assigned) {
			j.breaches.add(fmt.Sprintf("%s %v out of turn, after %v", k, tp, j.kinds()))
		}
		if j.held != nil && *j.held == tp {
			j.breaches.add(fmt.Sprintf("%s %v while the loop body holds a record of it", k, tp))
		}
	}
	j.running = true
	j.calls.add(call{k, slices.Clone(tps), goroutine(), time.Now()})
}

func (j *journal) exit(k kind, tps []kloop.TopicPartition, succeeded bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.running = false
	for _, tp := range tps {
		if k == assigned && succeeded {
			j.owned[tp] = true
		} else {
			delete(j.owned, tp)
		}
	}
}

// hold notes that a loop body has rec, until the result is called.
func (j *journal) hold(rec kloop.Record) (release func()) {
	tp := partitionOf(rec)
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.hears && !j.owned[tp] {
		j.breaches.add(fmt.Sprintf("a record of %v, which is not announced", tp))
	}
	j.held = &tp
	return func() {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.held = nil
	}
}

// owns returns the announced partitions, in order.
func (j *journal) owns() []kloop.TopicPartition {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.SortedFunc(maps.Keys(j.owned), func(a, b kloop.TopicPartition) int { return int(a.Partition - b.Partition) })
}

func (j *journal) kinds() []kind {
	var kinds []kind
	for _, c := range j.calls.all() {
		kinds = append(kinds, c.kind)
	}
	return kinds
}

func (j *journal) of(k kind) []call {
	return slices.DeleteFunc(slices.Clone(j.calls.all()), func(c call) bool { return c.kind != k })
}

func partitionOf(rec kloop.Record) kloop.TopicPartition {
	return kloop.TopicPartition{Topic: rec.Topic, Partition: rec.Partition}
}
