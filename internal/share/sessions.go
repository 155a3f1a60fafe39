package share

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
)

const (
	// ackLinger is how long an acknowledgement waits for others, or for a fetch to ride on.
	ackLinger = 10 * time.Millisecond
	// defaultLockTime stands until a broker gives the group's.
	defaultLockTime = 30 * time.Second
	// closePatience is how long Close waits for an overdue reply on which no
	// finished work depends.
	closePatience = 2 * time.Second
)

// Why a lock is lost.
var (
	errExpired   = errors.New("it expired before it was renewed or acknowledged")
	errHeldLong  = errors.New("the record was held for longer than the max poll interval")
	errMoved     = errors.New("the partition has a new leader")
	errRecreated = errors.New("the topic was deleted and made again")
	errAgain     = errors.New("the broker has delivered the record again")
	errSilent    = errors.New("the broker did not answer in time")
)

// Config is fixed for the life of a [Sessions].
type Config struct {
	Identity
	MaxWait            time.Duration
	MinBytes, MaxBytes int
	// MaxHold is the max poll interval: how long a record's lock is kept alive.
	MaxHold time.Duration
}

// Target is a partition to fetch.
type Target struct {
	Topic string
	PartitionID
	// Leader is the leader's address, or "" if it is not known.
	Leader string
}

// Result is the fate of some of one partition's records, of which First is the lowest.
type Result struct {
	kafka.TopicPartition
	First   int64
	Records int
	// Ack is Unfinished if the locks were lost before the records were acknowledged.
	Ack AckType
	Err error
}

// Output is what has happened since it was last taken.
type Output struct {
	// Acquired names the parts of replies whose records are to be delivered.
	Acquired []Acquisition
	// Lost are unfinished records that are no longer locked.
	Lost    []Span
	Results []Result
	// Drop lists brokers whose connection is to be closed, which releases all that
	// was acquired through it.
	Drop []string
	// Warnings are being retried. Errors are too, but need the application's decision.
	Warnings, Errors []error
	// StaleMetadata is set if a leader may have moved.
	StaleMetadata bool
}

// partition is one that is to be fetched, or that still has locks.
type partition struct {
	kafka.TopicPartition
	id PartitionID
	// session is with the broker that gave the locks; nil without a leader.
	session  *session
	assigned bool
	locks    locks
	// limit, unless 0, bounds the offsets that one request acknowledges. A broker
	// refuses them all if one is stale, so halving the limit finds that one.
	// renewLimit is the same for renewals, which a group may forbid altogether.
	limit, renewLimit int

	retry   backoff.Timer
	failure Failure
}

func (p *partition) limitFor(renewal bool) *int {
	if renewal {
		return &p.renewLimit
	}
	return &p.limit
}

// Sessions keeps one share session with each broker that leads a partition, and
// the locks that were acquired through it.
type Sessions struct {
	cfg        Config
	sessions   []*session
	partitions map[kafka.TopicPartition]*partition
	// names is replaced and never changed, since requests take it to other goroutines.
	names    map[kafka.TopicID]string
	lockTime time.Duration
	// activeAt is when records last came, or the assignment changed.
	activeAt time.Time
	acks     uint64 // counts the acknowledgements
	fetches  uint64
	closing  bool
	out      Output
}

// NewSessions returns a machine with no partitions.
func NewSessions(cfg Config) *Sessions {
	return &Sessions{cfg: cfg, partitions: map[kafka.TopicPartition]*partition{}, lockTime: defaultLockTime}
}

// TakeOutput returns what has happened, and forgets it.
func (ss *Sessions) TakeOutput() Output {
	out := ss.out
	ss.out = Output{}
	return out
}

// Assign replaces the partitions to fetch. One that is left out keeps its locks.
func (ss *Sessions) Assign(now time.Time, targets []Target) {
	for _, p := range ss.partitions {
		p.assigned = false
	}
	ss.names = map[kafka.TopicID]string{}
	for _, t := range targets {
		tp := kafka.TopicPartition{Topic: t.Topic, Partition: t.Index}
		p := ss.partitions[tp]
		if p == nil {
			p = &partition{TopicPartition: tp, id: t.PartitionID}
			ss.partitions[tp], ss.activeAt = p, now
		}
		if p.id != t.PartitionID {
			ss.loseAll(p, errRecreated)
			p.id = t.PartitionID
		}
		if t.Leader != "" && (p.session == nil || p.session.addr != t.Leader) {
			ss.move(p, t.Leader)
		}
		p.assigned, ss.names[t.TopicID] = true, t.Topic
	}
}

// move gives a partition a new leader. Locks live in the memory of the old one.
func (ss *Sessions) move(p *partition, addr string) {
	ss.loseAll(p, errMoved)
	if old := p.session; old != nil {
		old.partitions = slices.DeleteFunc(old.partitions, func(other *partition) bool { return other == p })
	}
	i := slices.IndexFunc(ss.sessions, func(s *session) bool { return s.addr == addr })
	if i < 0 {
		i = len(ss.sessions)
		ss.sessions = append(ss.sessions, &session{addr: addr})
	}
	p.session = ss.sessions[i]
	p.session.partitions = append(p.session.partitions, p)
	p.retry.Reset()
}

// unfinished calls visit for the locks in a span that have no acknowledgement yet.
func (ss *Sessions) unfinished(span Span, visit func(*partition, *lock)) {
	p := ss.partitions[span.TopicPartition]
	if p == nil {
		return
	}
	from, to := p.locks.within(span.First, span.Last)
	for i := from; i < to; i++ {
		if l := &p.locks[i]; l.acquisition == span.Acquisition && l.ack == Unfinished {
			visit(p, l)
		}
	}
}

// Start says that records have been given to the application. Their max poll
// interval starts again.
func (ss *Sessions) Start(now time.Time, span Span) {
	ss.unfinished(span, func(_ *partition, l *lock) { l.holdUntil = now.Add(ss.cfg.MaxHold) })
}

// Acknowledge queues an acknowledgement for the records of a span that are still
// locked and have none yet. It returns the others.
func (ss *Sessions) Acknowledge(now time.Time, span Span, ack AckType) Result {
	missing := span.Failed(ack, fault.ErrLockLost)
	ss.unfinished(span, func(p *partition, l *lock) {
		ss.queue(now, p, l, ack)
		missing.Records -= l.len()
		if missing.First == l.first {
			missing.First = l.last + 1
		}
	})
	return missing
}

// HoldsUnfinished reports whether any locked record has no acknowledgement yet.
func (ss *Sessions) HoldsUnfinished() bool {
	return ss.anyLock((*lock).unfinished)
}

func (ss *Sessions) anyLock(match func(*lock) bool) bool {
	return slices.ContainsFunc(ss.sessions, func(s *session) bool { return s.anyLock(match) })
}

func (ss *Sessions) queue(now time.Time, p *partition, l *lock, ack AckType) {
	ss.acks++
	l.ack, l.order = ack, ss.acks
	p.session.ackAt = backoff.Earlier(p.session.ackAt, now.Add(ackLinger))
}

// Flush makes the queued acknowledgements due, and returns a mark for Answered.
func (ss *Sessions) Flush(now time.Time) uint64 {
	for _, s := range ss.sessions {
		if !s.ackAt.IsZero() {
			s.ackAt = now
		}
	}
	return ss.acks
}

// Answered reports whether every acknowledgement up to a mark has its result.
func (ss *Sessions) Answered(mark uint64) bool {
	return !ss.anyLock(func(l *lock) bool { return l.ack != Unfinished && l.order <= mark })
}

// Tick ends the locks whose time is up, and forgets what is no longer needed.
func (ss *Sessions) Tick(now time.Time) {
	for _, s := range ss.sessions {
		for _, p := range s.partitions {
			ss.expire(now, p)
		}
		if at := ss.giveUpAt(s); !at.IsZero() && !now.Before(at) {
			ss.reset(s, &fault.Broker{Addr: s.addr, Err: errSilent})
		}
	}
	for tp, p := range ss.partitions {
		// A fetch in flight may yet bring records of the partition.
		if !p.assigned && len(p.locks) == 0 && (p.session == nil || p.session.flight == nil) {
			delete(ss.partitions, tp)
			if s := p.session; s != nil {
				s.partitions = slices.DeleteFunc(s.partitions, func(other *partition) bool { return other == p })
			}
		}
	}
	ss.sessions = slices.DeleteFunc(ss.sessions, func(s *session) bool { return len(s.partitions) == 0 && s.closed() })
}

func (ss *Sessions) expire(now time.Time, p *partition) {
	// An acknowledgement on the wire may have come in time. Its reply will say.
	ss.lose(p, errExpired, func(l *lock) bool { return !now.Before(l.expires) && (l.ack == Unfinished || l.sent != l.ack) })
	for i := range p.locks {
		if l := &p.locks[i]; l.ack == Unfinished && !now.Before(l.holdUntil) {
			ss.settle(p, l, errHeldLong)
			ss.queue(now, p, l, Release)
		}
	}
}

// lose removes the locks that match, as failures.
func (ss *Sessions) lose(p *partition, cause error, match func(*lock) bool) {
	p.locks.remove(func(l *lock) bool {
		if !match(l) {
			return false
		}
		ss.settle(p, l, cause)
		return true
	})
}

func (ss *Sessions) loseAll(p *partition, cause error) {
	ss.lose(p, cause, func(*lock) bool { return true })
}

// settle reports the fate of a lock: acknowledged if cause is nil, and else lost.
func (ss *Sessions) settle(p *partition, l *lock, cause error) {
	if l.ack == Unfinished {
		ss.out.Lost = append(ss.out.Lost, Span{p.TopicPartition, l.acquisition, l.first, l.last})
	}
	if l.ack == Gap {
		return
	}
	for i := len(ss.out.Results) - 1; i >= 0 && ss.out.Results[i].TopicPartition == p.TopicPartition; i-- {
		if r := &ss.out.Results[i]; r.Ack == l.ack && (r.Err == nil) == (cause == nil) {
			r.Records += l.len()
			return
		}
	}
	result := Result{TopicPartition: p.TopicPartition, First: l.first, Records: l.len(), Ack: l.ack}
	if cause != nil {
		result.Err = fmt.Errorf("%w: %w", fault.ErrLockLost, cause)
	}
	ss.out.Results = append(ss.out.Results, result)
}

// reset gives up a session and all its locks. Closing its connection makes the
// broker release them now, if it has not yet.
func (ss *Sessions) reset(s *session, cause error) {
	for _, p := range s.partitions {
		ss.loseAll(p, cause)
	}
	s.epoch, s.members, s.flight, s.ackAt, s.hasRecords = epochOpen, nil, nil, time.Time{}, false
	ss.out.Drop = append(ss.out.Drop, s.addr)
}

// Close releases every unfinished record, and ends each session once its
// acknowledgements are answered. A broker releases by itself only the records of
// partitions that are still in the session, so each is released by name.
func (ss *Sessions) Close(now time.Time) {
	ss.closing = true
	for _, s := range ss.sessions {
		s.retry.Reset()
		for _, p := range s.partitions {
			for i := range p.locks {
				if l := &p.locks[i]; l.ack == Unfinished {
					ss.queue(now, p, l, Release)
				}
			}
		}
	}
}

// giveUpAt is when a closing session stops waiting for its broker, or zero.
func (ss *Sessions) giveUpAt(s *session) time.Time {
	if !ss.closing || s.flight == nil || s.anyLock(func(l *lock) bool { return l.ack.Final() }) {
		return time.Time{}
	}
	return s.flight.Sent.Add(s.flight.Wait + closePatience)
}

// Closed reports whether every session has ended.
func (ss *Sessions) Closed() bool {
	return !slices.ContainsFunc(ss.sessions, func(s *session) bool { return !s.closed() })
}

// Abandon ends every session without waiting for its broker.
func (ss *Sessions) Abandon() {
	for _, s := range ss.sessions {
		if !s.closed() {
			ss.reset(s, &fault.Broker{Addr: s.addr, Err: errors.Join(errSilent, s.failure.Err)})
		}
	}
}

// Wake adds the times at which Tick or Next will have work.
func (ss *Sessions) Wake(alarm *backoff.Alarm) {
	for _, s := range ss.sessions {
		alarm.Add(s.retry.At())
		alarm.Add(s.ackAt)
		alarm.Add(s.overdueAt())
		alarm.Add(ss.giveUpAt(s))
		if s.flight == nil && !s.hasRecords {
			alarm.Add(s.probeAt())
			alarm.Add(s.restUntil)
		}
		if s.flight == nil && s.hasRecords {
			alarm.Add(ss.activeAt.Add(bulkLinger))
		}
		for _, p := range s.partitions {
			alarm.Add(p.retry.At())
			for i := range p.locks {
				l := &p.locks[i]
				alarm.Add(l.expires)
				if l.ack == Unfinished {
					alarm.Add(l.renewAt)
					alarm.Add(l.holdUntil)
				}
			}
		}
	}
}

// PartitionStatus describes a partition that is assigned or has locks.
type PartitionStatus struct {
	kafka.TopicPartition
	Assigned bool
	// Held records are unfinished, and Pending ones wait for the broker's answer.
	Held, Pending int
	// Fetching is set if the leader has the partition in an open session.
	Fetching bool
	Failure
}

// Status describes the partitions, in order.
func (ss *Sessions) Status() []PartitionStatus {
	var all []PartitionStatus
	for _, p := range ss.partitions {
		status := PartitionStatus{TopicPartition: p.TopicPartition, Assigned: p.assigned, Failure: p.failure}
		for i := range p.locks {
			if l := &p.locks[i]; l.ack == Unfinished {
				status.Held += l.len()
			} else if l.ack != Gap {
				status.Pending += l.len()
			}
		}
		if s := p.session; s != nil {
			status.Fetching = s.members[p.id] && s.epoch != epochOpen
			if s.failure.Err != nil {
				status.Failure = s.failure
			}
		}
		all = append(all, status)
	}
	slices.SortFunc(all, func(a, b PartitionStatus) int { return a.Compare(b.TopicPartition) })
	return all
}
