// Package sched decides which record a worker handles next. It has no goroutine,
// lock or clock: the caller passes the time, as a duration since Config.Start.
//
// Records that must be handled one after another form a queue: those of a
// partition, those of a key, or a single record. A queue is in one place at a time:
//
//   - ready, among its partition's queues, where the oldest record goes first;
//   - claimed by a worker, from Next until Done;
//   - asleep, until a backoff, a delay or a batch's linger is over;
//   - in line for a token of a rate limiter.
//
// Partitions take turns, and one that was idle goes first. The scripts in testdata
// show each rule.
package sched

import (
	"time"

	"golang.org/x/time/rate"
)

// Order says which records form a queue.
type Order uint8

// The orders.
const (
	ByPartition Order = iota
	ByKey
	Unordered
)

// Config is what is fixed for the life of a Scheduler. T is the caller's own
// description of a record, which the scheduler only carries.
type Config[T any] struct {
	Start   time.Time
	Order   Order
	Workers int

	// MaxInFlight bounds the records of one partition. Those that wait for a
	// backoff, a delay or a token count only if CountWaiting is set.
	MaxInFlight  int
	CountWaiting bool
	// Budget bounds the bytes of all records, and QueueBytes more for each queue.
	Budget, QueueBytes int

	// BatchSize, unless 0, makes each claim one batch of at most so many records.
	// The order must be ByPartition.
	BatchSize int

	// Copy gives a task memory of its own, because it has to wait.
	Copy func(*T)
	// Release, unless nil, is called for a task that is finished or dropped.
	Release func(*T)
}

// Entry is one record.
type Entry[T any] struct {
	Task   T
	Offset int64
	// Key is the hash of the record's key, under ByKey. Keys whose hashes collide
	// share a queue, which costs parallelism but never order.
	Key   uint64
	Bytes int
	// Due is the earliest time for the next attempt. For batches it is when the
	// linger ends, so a full batch starts sooner.
	Due time.Duration
	// Limiter, unless nil, must give a token for each attempt.
	Limiter *rate.Limiter

	copied, skipped bool
}

// Scheduler holds the records between the reader and the workers.
type Scheduler[T any] struct {
	cfg Config[T]

	turns   turns[T]
	ready   int // claims that could start now, not counting those in line
	running int
	asleep  heap[*queue[T]] // by the time that they are due
	limits  limits[T]

	held   usage
	active int // partitions that have records
	// finished is the bytes of all records so far. It measures how long a queue has stood still.
	finished int
	// perRecord is a moving average of the time that a handler takes.
	perRecord time.Duration
	noLinger  bool

	lastKey uint64 // under Unordered, each record gets a key of its own
	spare   spares[T]
}

// New returns an empty scheduler.
func New[T any](cfg Config[T]) *Scheduler[T] {
	return &Scheduler[T]{cfg: cfg, limits: limits[T]{start: cfg.Start, lines: map[*rate.Limiter]*line[T]{}}}
}

// Add queues records of a partition, in the order of their offsets. They should
// fit into what Room has returned.
func (s *Scheduler[T]) Add(p *Partition[T], entries []Entry[T], now time.Duration) {
	if s.cfg.BatchSize > 0 {
		p.fillBy = now + fillTime
	}
	for len(entries) > 0 {
		n, key := 1, entries[0].Key
		switch s.cfg.Order {
		case ByPartition:
			n, key = len(entries), 0
		case Unordered:
			s.lastKey++
			key = s.lastKey
		case ByKey:
		}
		s.extend(s.queueOf(p, key, now), entries[:n], now)
		entries = entries[n:]
	}
	s.update(p)
}

// Tick makes the queues ready whose wait is over.
func (s *Scheduler[T]) Tick(now time.Duration) {
	for len(s.asleep) > 0 && s.asleep[0].rank <= int64(now) {
		q := s.asleep[0].item
		s.place(q, now)
		s.update(q.partition)
	}
}

// Deadline returns when the next wait ends, if anything waits. It leaves out a
// token that has come already and only lacks a worker.
func (s *Scheduler[T]) Deadline(now time.Duration) (at time.Duration, ok bool) {
	if len(s.asleep) > 0 {
		at, ok = time.Duration(s.asleep[0].rank), true
	}
	if token, waits := s.limits.nextToken(); waits && token > now && (!ok || token < at) {
		return token, true
	}
	return at, ok
}

// Ready returns how many workers are worth waking. More may be, once they have
// called Next.
func (s *Scheduler[T]) Ready(now time.Duration) int {
	if token, waits := s.limits.nextToken(); waits && token <= now {
		return s.ready + 1
	}
	return s.ready
}

// Idle reports whether no claim is running or ready. Records may be waiting.
func (s *Scheduler[T]) Idle() bool { return s.running == 0 && s.ready == 0 }

// Empty reports whether the scheduler holds no record.
func (s *Scheduler[T]) Empty() bool { return s.active == 0 }
