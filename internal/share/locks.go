package share

import (
	"slices"
	"sort"
	"time"

	"github.com/kloop/kloop/internal/kafka"
)

// AckType is what an acknowledgement says of a record.
type AckType int8

// The types have the protocol's numbers, except for Unfinished, which is never sent.
const (
	Unfinished AckType = iota - 1
	Gap                // the offset has no record
	Accept
	Release
	Reject
	Renew
)

func (t AckType) String() string {
	return [...]string{"unfinished", "gap", "accept", "release", "reject", "renew"}[t-Unfinished]
}

// Final reports whether the type takes a record out of the queue. Only then does
// it matter that an acknowledgement fails: a lock that is lost releases its record.
func (t AckType) Final() bool { return t == Accept || t == Reject }

// Acquisition tells one delivery of a partition's records from every other in the
// process. A record that was lost and has come again has a new one.
type Acquisition int64

// Span is a run of records from one acquisition. Last is included.
type Span struct {
	kafka.TopicPartition
	Acquisition Acquisition
	First, Last int64
}

// Len counts the span's records.
func (s Span) Len() int { return int(s.Last - s.First + 1) }

// Failed returns the result of a span whose records have all failed.
func (s Span) Failed(ack AckType, err error) Result {
	return Result{TopicPartition: s.TopicPartition, First: s.First, Records: s.Len(), Ack: ack, Err: err}
}

// Overlaps reports whether two spans have a record in common.
func (s Span) Overlaps(other Span) bool {
	return s.Acquisition == other.Acquisition && s.First <= other.Last && other.First <= s.Last
}

// Extend adds next to the span if it follows directly, and reports whether it did.
func (s *Span) Extend(next Span) bool {
	if s.Acquisition != next.Acquisition || s.Last+1 != next.First || s.TopicPartition != next.TopicPartition {
		return false
	}
	s.Last = next.Last
	return true
}

// lock is a run of acquired offsets that are in the same state.
type lock struct {
	first, last int64
	acquisition Acquisition

	ack AckType
	// order is the place of the acknowledgement among all, for Flush.
	order uint64
	// sent is what the request in flight says of the offsets: Unfinished for nothing.
	sent AckType

	// renewAt is zero if the lock is not to be renewed.
	renewAt time.Time
	// expires is never later than the broker's own time for it.
	expires time.Time
	// holdUntil ends the max poll interval.
	holdUntil time.Time
}

func (l *lock) len() int { return int(l.last - l.first + 1) }

// weight is what the lock counts against a partition's limit. A run of gaps, which
// may be very long, counts as one offset.
func (l *lock) weight() int {
	if l.ack == Gap {
		return 1
	}
	return l.len()
}

func (l *lock) unfinished() bool { return l.ack == Unfinished }

// awaitsSending reports whether the lock has an acknowledgement that is not on the wire.
func (l *lock) awaitsSending() bool { return l.ack != Unfinished && l.sent == Unfinished }

// renewable reports whether the lock is to be renewed when its time comes.
func (l *lock) renewable() bool {
	return l.ack == Unfinished && l.sent == Unfinished && !l.renewAt.IsZero()
}

// maxRenewAfter keeps a session with long locks in use. Package wire replaces a
// connection that has been idle for minutes, and the locks would go with it.
const maxRenewAfter = time.Minute

// restart starts the lock's time, for a request that was sent at the given time.
func (l *lock) restart(sent time.Time, length time.Duration) {
	l.renewAt, l.expires = sent.Add(min(length/2, maxRenewAfter)), sent.Add(length)
}

// locks is a partition's locks, in order of offset and without overlap.
type locks []lock

// splitAt makes offset the start of a lock, if a lock has it. It returns the
// index of the first lock at or after offset.
func (ls *locks) splitAt(offset int64) int {
	all := *ls
	i := sort.Search(len(all), func(i int) bool { return all[i].last >= offset })
	if i == len(all) || all[i].first >= offset {
		return i
	}
	all = slices.Insert(all, i, all[i])
	all[i].last, all[i+1].first = offset-1, offset
	*ls = all
	return i + 1
}

// within splits the locks at both ends of a run of offsets, and returns the
// indexes of those inside it.
func (ls *locks) within(first, last int64) (from, to int) {
	from = ls.splitAt(first)
	return from, ls.splitAt(last + 1)
}

func (ls locks) any(match func(*lock) bool) bool {
	for i := range ls {
		if match(&ls[i]) {
			return true
		}
	}
	return false
}

// remove deletes the locks for which drop returns true.
func (ls *locks) remove(drop func(*lock) bool) {
	kept := (*ls)[:0]
	for i := range *ls {
		if l := &(*ls)[i]; !drop(l) {
			kept = append(kept, *l)
		}
	}
	*ls = kept
}

// batch is a run of offsets with one type, as a request carries it.
type batch struct {
	first, last int64
	ack         AckType
}

// send marks locks as sent, and returns their batches. say gives the type to send
// for a lock, or Unfinished for none. A limit above 0 bounds the offsets.
func (ls *locks) send(limit int, say func(*lock) AckType) []batch {
	var batches []batch
	count := 0
	for i := 0; i < len(*ls) && (limit == 0 || count < limit); i++ {
		ack := say(&(*ls)[i])
		if ack == Unfinished {
			continue
		}
		if limit > 0 && (*ls)[i].weight() > limit-count {
			ls.splitAt((*ls)[i].first + int64(limit-count))
		}
		l := &(*ls)[i]
		l.sent = ack
		count += l.weight()
		if n := len(batches) - 1; n >= 0 && batches[n].ack == ack && batches[n].last+1 == l.first {
			batches[n].last = l.last
		} else {
			batches = append(batches, batch{l.first, l.last, ack})
		}
	}
	return batches
}
