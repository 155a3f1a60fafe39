// Package offsets decides what gets committed. Its types have no goroutine, lock,
// clock or socket.
package offsets

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/ranges"
)

// ErrNoAnswer is why a commit ran out of time when nothing else is known.
var ErrNoAnswer = errors.New("the group coordinator did not answer in time")

// Entry is the commit state of one owned partition. It holds only the latest
// offset that was asked for, so a retry can never overtake a newer commit.
type Entry struct {
	kafka.TopicPartition
	TopicID kafka.TopicID
	// Done is what the next Ask will commit. Committed is what the broker has.
	Done, Committed kafka.Checkpoint
	// Held keeps the entry out of requests.
	Held bool
	// Err is why the latest ask failed or is being retried; nil after a success.
	Err error
	// RangesLimit is how many characters of finished ranges the broker may accept.
	RangesLimit int

	want           kafka.Checkpoint
	asked, settled uint64 // counts of asks
	queued         bool
	retry          backoff.Timer
	waits          []wait
	refresh        refreshState
}

// NewEntry returns an entry with nothing done and nothing committed.
func NewEntry(tp kafka.TopicPartition, id kafka.TopicID) *Entry {
	return &Entry{TopicPartition: tp, TopicID: id, Done: kafka.NoCheckpoint, Committed: kafka.NoCheckpoint, RangesLimit: ranges.MaxLength}
}

// Pending reports whether an ask has no outcome yet.
func (e *Entry) Pending() bool { return e.settled < e.asked }

// Dirty reports whether something is done that is not committed.
func (e *Entry) Dirty() bool {
	return e.Done.Offset >= 0 && (e.Done.Offset != e.Committed.Offset || e.Done.Metadata != e.Committed.Metadata)
}

// Failure names the partition and its offset in an error.
func (e *Entry) Failure(cause error) error {
	return e.Fault(e.Done.Offset, fmt.Errorf("not committed: %w", cause))
}

// settle gives the asks up to upTo their outcome.
func (e *Entry) settle(upTo uint64, err error) {
	e.settled, e.Err = max(e.settled, upTo), err
	e.waits = slices.DeleteFunc(e.waits, func(w wait) bool {
		if w.ask > upTo {
			return w.left == 0
		}
		w.hear(e, err)
		return true
	})
}

// waiter is a caller that waits for the asks of several entries.
type waiter struct {
	entries  []*Entry
	left     int
	errs     []error
	deadline time.Time
	reply    func(error)
}

type wait struct {
	*waiter
	ask uint64
}

func (w *waiter) hear(e *Entry, err error) {
	if w.left == 0 {
		return
	}
	if err != nil {
		w.errs = append(w.errs, e.Failure(err))
	}
	if w.left--; w.left == 0 {
		w.reply(errors.Join(w.errs...))
	}
}

// Queue orders the commits of a consumer. Its driver keeps one request in flight.
type Queue struct {
	entries []*Entry
	waiters []*waiter
	// stale is set from a refusal of the member's identity until Confirm.
	stale bool
	// strays outlive entries, since a partition can come back at the same epoch.
	strays map[kafka.TopicPartition]stray
}

// stray is the checkpoint of a request that got no answer. For a time, the broker may
// yet apply it on top of a newer one.
type stray struct {
	point kafka.Checkpoint
	until time.Time
}

func (q *Queue) noteStray(now time.Time, tp kafka.TopicPartition, point kafka.Checkpoint) {
	if q.strays == nil {
		q.strays = map[kafka.TopicPartition]stray{}
	}
	if old := q.strays[tp]; now.Before(old.until) {
		point = old.point
	}
	q.strays[tp] = stray{point, now.Add(StrayLife)}
}

// Ask queues a commit of e.Done, unless the broker is known to have it.
func (q *Queue) Ask(e *Entry) {
	if e.Pending() && e.want != e.Done || !e.Pending() && e.Dirty() {
		q.Force(e)
	}
}

// Repair commits again what an unanswered request may have undone.
func (q *Queue) Repair(now time.Time, e *Entry) {
	s := q.strays[e.TopicPartition]
	differs := e.Done.Offset != s.point.Offset || e.Done.Metadata != s.point.Metadata
	if !e.Pending() && now.Before(s.until) && e.Done == e.Committed && e.Done.Offset >= 0 && differs {
		q.Force(e)
	}
}

// Force queues a commit of e.Done.
func (q *Queue) Force(e *Entry) {
	e.want = e.Done
	e.asked++
	if !e.queued {
		e.queued = true
		q.entries = append(q.entries, e)
	}
}

// Wait calls reply once, when all that the entries have asked for so far has an
// outcome, or at the deadline. The asks outlive the deadline.
func (q *Queue) Wait(entries []*Entry, deadline time.Time, reply func(error)) {
	w := &waiter{deadline: deadline, reply: reply}
	for _, e := range entries {
		if e.Pending() {
			w.entries = append(w.entries, e)
			e.waits = append(e.waits, wait{w, e.asked})
		}
	}
	if w.left = len(w.entries); w.left == 0 {
		reply(nil)
		return
	}
	q.waiters = append(q.waiters, w)
}

// Abandon fails what e has asked for. Nothing more is sent for it.
func (q *Queue) Abandon(e *Entry, cause error) {
	if e.Pending() {
		e.settle(e.asked, cause)
	}
}

// Confirm says that the coordinator has accepted the member's identity.
func (q *Queue) Confirm() { q.stale = false }

// Hurry makes every retry due.
func (q *Queue) Hurry() {
	for _, e := range q.entries {
		e.retry.Reset()
	}
}

// Tick fails the waiters whose time is up. cause is why the coordinator cannot
// be reached, or nil.
func (q *Queue) Tick(now time.Time, cause error) {
	maps.DeleteFunc(q.strays, func(_ kafka.TopicPartition, s stray) bool { return !now.Before(s.until) })
	q.entries = slices.DeleteFunc(q.entries, func(e *Entry) bool {
		e.queued = e.Pending()
		return !e.queued
	})
	q.waiters = slices.DeleteFunc(q.waiters, func(w *waiter) bool {
		if !now.Before(w.deadline) {
			for _, e := range w.entries {
				if i := slices.IndexFunc(e.waits, func(x wait) bool { return x.waiter == w }); i >= 0 {
					e.waits = slices.Delete(e.waits, i, i+1)
					w.hear(e, e.Delay(cause))
				}
			}
		}
		return w.left == 0
	})
}

// Delay says why a pending ask has no outcome, given the coordinator's error.
func (e *Entry) Delay(cause error) error {
	switch {
	case e.Err != nil:
		return e.Err
	case cause != nil:
		return cause
	}
	return ErrNoAnswer
}

// Wake adds the times of retries and deadlines.
func (q *Queue) Wake(alarm *backoff.Alarm) {
	for _, e := range q.entries {
		alarm.Add(e.retry.At())
	}
	for _, w := range q.waiters {
		alarm.Add(w.deadline)
	}
}
