package sched

import "iter"

// table finds a partition's queues by key. Most keyed records add a queue and remove
// it again, and with a map that is a fifth of Run's CPU. Keys are hashes or a
// counter, so their low bits choose the bucket.
type table[T any] struct {
	buckets []*queue[T] // a power of two of them
	len     int
}

const minBuckets = 4

func newTable[T any]() table[T] { return table[T]{buckets: make([]*queue[T], minBuckets)} }

// link returns the pointer that leads to a key's queue, or that would.
func (t *table[T]) link(key uint64) **queue[T] {
	link := &t.buckets[key&uint64(len(t.buckets)-1)]
	for *link != nil && (*link).key != key {
		link = &(*link).nextInBucket
	}
	return link
}

func (t *table[T]) get(key uint64) *queue[T] { return *t.link(key) }

func (t *table[T]) add(q *queue[T]) {
	if t.len*2 >= len(t.buckets) {
		t.resize(len(t.buckets) * 2)
	}
	*t.link(q.key) = q
	t.len++
}

// remove may be called for the queue that all has just yielded.
func (t *table[T]) remove(q *queue[T]) {
	*t.link(q.key), q.nextInBucket = q.nextInBucket, nil
	t.len--
	if t.len == 0 && len(t.buckets) > 4*MaxClaim {
		*t = newTable[T]() // the memory of a backlog is given back
	}
}

func (t *table[T]) resize(buckets int) {
	old := *t
	t.buckets = make([]*queue[T], buckets)
	for q := range old.all() {
		q.nextInBucket = nil
		*t.link(q.key) = q
	}
}

func (t *table[T]) all() iter.Seq[*queue[T]] {
	return func(yield func(*queue[T]) bool) {
		for _, q := range t.buckets {
			for q != nil {
				next := q.nextInBucket
				if !yield(q) {
					return
				}
				q = next
			}
		}
	}
}
