package share

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/wire"
)

// noLimitFrom is where a partition's limit on acknowledgements is lifted again.
const noLimitFrom = 4096

// Reply is the outcome of a [Request], with a fetch's records already decoded.
type Reply struct {
	// Err is a *fault.Broker if no reply came, and else the code for the whole request.
	Err        error
	LockTime   time.Duration
	Partitions []PartitionReply
}

// PartitionReply is one partition's part of a [Reply].
type PartitionReply struct {
	PartitionID
	Err, AckErr error
	Acquisition Acquisition
	// Ranges are the acquired offsets, in order and without overlap.
	Ranges []Range
	// DecodeErr is why some of them are Unreadable.
	DecodeErr error
}

// Range is a run of acquired offsets. Last is included.
type Range struct {
	First, Last int64
	Content     Content
}

// Content says what was found at a range's offsets.
type Content uint8

// The contents.
const (
	Records Content = iota
	// Empty offsets hold transaction markers, or were compacted away.
	Empty
	// Unreadable offsets are damaged, or missing from the reply. They may hold
	// records, so they are never acknowledged. Their locks are left to expire, which
	// spaces out the deliveries that a release would use up at once.
	Unreadable
)

// Handle takes the reply to a request.
func (ss *Sessions) Handle(now time.Time, req *Request, reply Reply) {
	s := req.session
	if s.flight != req {
		return
	}
	s.flight = nil
	switch {
	case req.closing:
		s.epoch, s.members = epochOpen, nil
		ss.out.Drop = append(ss.out.Drop, s.addr)
	case reply.Err != nil:
		ss.failed(now, s, req, reply.Err)
	default:
		s.advance()
		s.failure = Failure{}
		if reply.LockTime > 0 {
			ss.lockTime = reply.LockTime
		}
		ss.answered(now, s, req, reply.Partitions)
	}
}

// failed handles the failure of a whole request.
func (ss *Sessions) failed(now time.Time, s *session, req *Request, err error) {
	_, unanswered := errors.AsType[*fault.Broker](err)
	if !unanswered {
		err = &fault.Broker{Addr: s.addr, Err: err}
	}
	s.hasRecords = false
	s.retry.Fail(now)
	sessionGone := fault.Is(err, sarama.ErrShareSessionNotFound, sarama.ErrInvalidShareSessionEpoch)
	// An idle connection is replaced now and then, and takes its session with it.
	routine := sessionGone && !s.hasLocks()
	if !routine {
		s.failure.set(now, err)
	}
	switch {
	case wire.Permanent(err) || errors.Is(err, sarama.ErrGroupAuthorizationFailed):
		ss.out.Errors = append(ss.out.Errors, err)
	case !routine:
		ss.out.Warnings = append(ss.out.Warnings, err)
	}
	ss.out.StaleMetadata = ss.out.StaleMetadata || unanswered

	// After a failed fetch, which partitions the broker has in the session is unknown.
	if unanswered || sessionGone || req.asked > 0 {
		ss.reset(s, err)
		return
	}
	s.advance()
	for _, p := range s.partitions {
		requeue(now, p)
	}
}

// requeue makes what the last request said of a partition due again.
func requeue(now time.Time, p *partition) {
	for i := range p.locks {
		l := &p.locks[i]
		if l.sent != Unfinished && l.ack != Unfinished {
			p.session.ackAt = backoff.Earlier(p.session.ackAt, now)
		}
		l.sent = Unfinished
	}
}

func (ss *Sessions) answered(now time.Time, s *session, req *Request, parts []PartitionReply) {
	byID := make(map[PartitionID]*PartitionReply, len(parts))
	for i := range parts {
		part := &parts[i]
		// A reply may list a partition once for its acknowledgements and again for its records.
		if earlier := byID[part.PartitionID]; earlier != nil {
			if len(earlier.Ranges) > 0 {
				earlier, part = part, earlier
			}
			part.Err, part.AckErr = cmp.Or(part.Err, earlier.Err), cmp.Or(part.AckErr, earlier.AckErr)
		}
		byID[part.PartitionID] = part
	}
	if req.asked > 0 {
		s.hasRecords = false
	}
	backOff := false
	for _, p := range s.partitions {
		part := byID[p.id]
		if part == nil {
			part = &PartitionReply{AckErr: fault.ErrOmitted}
		}
		if !ss.acknowledged(now, p, req, part.AckErr) {
			backOff = true
		}
		if req.asked > 0 && s.members[p.id] {
			ss.fetched(now, p, req, part)
		}
	}
	if backOff {
		s.retry.Fail(now)
	} else {
		s.retry.Reset()
	}
}

func leaderMoved(err error) bool {
	return fault.Is(err, sarama.ErrNotLeaderForPartition, sarama.ErrFencedLeaderEpoch, sarama.ErrFencedStateEpoch,
		sarama.ErrUnknownTopicOrPartition, sarama.ErrUnknownTopicID, sarama.ErrInconsistentTopicID)
}

// acknowledged applies the answer to what a request said of a partition's locks.
// It returns false if that has to be said again after a pause.
func (ss *Sessions) acknowledged(now time.Time, p *partition, req *Request, err error) bool {
	sent := 0
	for i := range p.locks {
		if l := &p.locks[i]; l.sent != Unfinished {
			sent += l.weight()
		}
	}
	switch {
	case sent == 0:
	case err == nil:
		ss.confirm(p, req)
	case leaderMoved(err):
		ss.loseAll(p, err)
		ss.out.StaleMetadata = true
	case fault.Is(err, sarama.ErrInvalidRecordState, sarama.ErrInvalidRequest) && sent > 1:
		*p.limitFor(p.session.renewed) = sent / 2
		requeue(now, p)
	case fault.Is(err, sarama.ErrInvalidRecordState, sarama.ErrInvalidRequest, sarama.ErrTopicAuthorizationFailed):
		ss.refuse(p, fault.DeniedBy(req.Addr, err))
	default:
		ss.out.Warnings = append(ss.out.Warnings, p.Fault(-1, fmt.Errorf("acknowledge: %w", err)))
		requeue(now, p)
		return false
	}
	return true
}

func (ss *Sessions) confirm(p *partition, req *Request) {
	p.locks.remove(func(l *lock) bool {
		switch l.sent {
		case Unfinished:
			return false
		case Renew:
			l.sent = Unfinished
			l.restart(req.Sent, ss.lockTime)
			return false
		default:
			ss.settle(p, l, nil)
			return true
		}
	})
	limit := p.limitFor(p.session.renewed)
	*limit *= 2
	if *limit >= noLimitFrom || len(p.locks) == 0 {
		*limit = 0
	}
}

// refuse handles a refusal that will not change. A lock whose renewal is refused
// is kept until it expires, because the code is the same when the lock is good
// and the group forbids renewal.
func (ss *Sessions) refuse(p *partition, err error) {
	for i := range p.locks {
		if l := &p.locks[i]; l.sent == Renew {
			l.sent, l.renewAt = Unfinished, time.Time{}
			ss.out.Warnings = append(ss.out.Warnings, p.Fault(l.first, fmt.Errorf("renew the lock: %w", err)))
		}
	}
	ss.lose(p, err, func(l *lock) bool { return l.sent != Unfinished })
}

// fetched applies a partition's part of the reply to a fetch.
func (ss *Sessions) fetched(now time.Time, p *partition, req *Request, part *PartitionReply) {
	if len(part.Ranges) > 0 {
		ss.acquire(now, p, req, part)
	}
	if part.Err == nil && part.DecodeErr == nil {
		p.failure = Failure{}
		p.retry.Reset()
		return
	}
	err := p.Fault(-1, fault.DeniedBy(req.Addr, part.Err))
	switch {
	case part.DecodeErr != nil:
		i := slices.IndexFunc(part.Ranges, func(r Range) bool { return r.Content == Unreadable })
		err = p.Fault(part.Ranges[i].First, part.DecodeErr)
		ss.out.Errors = append(ss.out.Errors, err)
	case leaderMoved(err):
		ss.loseAll(p, part.Err)
		ss.out.StaleMetadata = true
	case fault.Is(err, sarama.ErrTopicAuthorizationFailed, sarama.ErrInvalidMessage):
		ss.out.Errors = append(ss.out.Errors, err)
	default:
		ss.out.Warnings = append(ss.out.Warnings, err)
		ss.out.StaleMetadata = true
	}
	p.failure.set(now, err)
	p.retry.Fail(now)
}

// acquire takes on new locks. They began at some time after the request was sent.
func (ss *Sessions) acquire(now time.Time, p *partition, req *Request, part *PartitionReply) {
	p.session.hasRecords, ss.activeAt = true, now
	for _, r := range part.Ranges {
		from, to := p.locks.within(r.First, r.Last)
		for i := from; i < to; i++ {
			ss.settle(p, &p.locks[i], errAgain)
		}
		l := lock{
			first: r.First, last: r.Last, acquisition: part.Acquisition,
			ack: Unfinished, sent: Unfinished, holdUntil: now.Add(ss.cfg.MaxHold),
		}
		l.restart(req.Sent, ss.lockTime)
		switch {
		case r.Content == Empty:
			ss.queue(now, p, &l, Gap)
		case ss.closing:
			ss.queue(now, p, &l, Release)
		case r.Content == Unreadable:
			l.renewAt = time.Time{}
		}
		p.locks = slices.Replace(p.locks, from, to, l)
	}
	if !ss.closing && now.Before(req.Sent.Add(ss.lockTime)) {
		ss.out.Acquired = append(ss.out.Acquired, part.Acquisition)
	}
}
