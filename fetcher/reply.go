package fetcher

import (
	"errors"
	"math"
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
)

const (
	// maxThrottle caps the pause that a broker can ask for.
	maxThrottle = time.Minute
	// futileReplies is how many replies in a row may come early and bring nothing
	// before fetches back off.
	futileReplies = 4
)

// FetchReply is a parsed reply, or Err.
type FetchReply struct {
	*batch.Fetch
	Version int16
	Bytes   int // the memory that it holds
	Err     error
}

// HandleFetch takes the reply to a fetch.
func (f *Fetcher) HandleFetch(now time.Time, req *Fetch, reply FetchReply) {
	b := req.broker
	b.busy, f.changed = false, true
	if reply.Err != nil {
		b.restart()
		f.failBroker(now, b, reply.Err)
		return
	}
	progress := false
	if err := fault.Code(reply.ErrorCode, nil); err != nil {
		b.sessionID = 0
		b.restart()
		// A full request cures a session error, unless this was one.
		if req.epoch == 0 || !fault.Is(err, sarama.ErrFetchSessionIDNotFound, sarama.ErrInvalidFetchSessionEpoch, sarama.ErrFetchSessionTopicIDError) {
			for p := range b.asked {
				f.refused(now, p, err)
			}
		}
	} else {
		b.advance(req, reply.SessionID)
		progress = f.absorb(now, b, reply)
	}

	if b.futile++; progress || now.Sub(req.sent) >= req.Wait/2 {
		b.futile = 0
		b.retry.Reset()
	} else if b.futile > futileReplies {
		b.retry.Fail(now)
	}
	if throttle := time.Duration(reply.ThrottleMillis) * time.Millisecond; throttle > 0 {
		b.futile = 0
		b.retry.Hold(now.Add(min(throttle, maxThrottle)))
	}
}

// asked yields the partitions for which the request in flight still stands.
func (b *broker) asked(yield func(*Partition) bool) {
	for _, s := range b.slots {
		if s.stands() && !yield(s.part) {
			return
		}
	}
}

func (s *slot) stands() bool { return s.live() && s.gen == s.part.gen }

func (f *Fetcher) failBroker(now time.Time, b *broker, err error) {
	for p := range b.asked {
		if p.replica >= 0 {
			f.leaveFollower(now, p)
		} else {
			f.unreachable(now, p, err)
		}
	}
}

// advance moves the session on. A throttled reply may have id 0, and a restart
// may have come in between; both lead to a full request.
func (b *broker) advance(req *Fetch, id int32) {
	if id != 0 || req.epoch == 0 {
		b.sessionID = id
	}
	switch {
	case id == 0 || b.restarted:
		b.restart()
	case b.sessionEpoch == math.MaxInt32:
		b.sessionEpoch = 1
	default:
		b.sessionEpoch++
	}
}

// absorb takes each partition's part of a reply, and reports whether any had
// records. Those go to the back, so that none can fill every reply.
func (f *Fetcher) absorb(now time.Time, b *broker, reply FetchReply) (progress bool) {
	for _, n := range reply.Nodes {
		f.cluster.AddNode(n.ID, n.Host, n.Port)
	}
	held := &load{bytes: reply.Bytes}
	var served []*slot
	for i := range reply.Partitions {
		data := &reply.Partitions[i]
		tp := kafka.TopicPartition{Topic: data.Topic, Partition: data.Index}
		if reply.Version >= 13 {
			tp.Topic = b.names[data.TopicID]
		}
		s := b.index[tp]
		if s == nil || !s.stands() || reply.Version >= 13 && data.TopicID != s.topicID {
			continue
		}
		s.gen = 0
		if f.take(now, s.part, data, held) {
			s.served, served = true, append(served, s)
		}
	}
	// A session leaves out the partitions that have nothing new to say.
	for p := range b.asked {
		p.heal()
	}
	if len(served) > 0 {
		b.slots = append(slices.DeleteFunc(b.slots, func(s *slot) bool { return s.served }), served...)
		for _, s := range served {
			s.served = false
		}
	}
	return len(served) > 0
}

// take reports whether the partition's position moved.
func (f *Fetcher) take(now time.Time, p *Partition, data *batch.Partition, held *load) bool {
	if err := fault.Code(data.ErrorCode, nil); err != nil {
		f.fetchError(now, p, data, err)
		return false
	}
	if data.PreferredReplica >= 0 && p.replica < 0 && data.PreferredReplica != p.leader.Node {
		f.prefer(now, p, data.PreferredReplica)
	}
	if p.End = max(data.HighWatermark, -1); f.cfg.ReadCommitted && data.LastStable >= 0 {
		p.End = data.LastStable
	}
	if p.firstEnd < 0 {
		p.firstEnd = p.End
	}
	end := min(data.Span.End, p.limit)
	moved := end > p.position
	switch {
	case moved:
		f.deliver(Delivery{Partition: p, From: p.position, End: end, Data: data.Data, Aborted: data.Aborted}, held)
		p.noteEpochs(data.Span.Epochs)
		p.position, p.filledAt, p.validated = end, now, p.leader.Epoch
		p.heal()
	case data.Span.Err != nil:
		f.Fail(now, p, data.Span.Err, true)
		return false
	default:
		p.heal()
	}
	// The log may have been truncated. A follower's or a new leader's end can also
	// lag for a moment, which ListOffsets waits out.
	if p.End >= 0 && p.End <= p.position && p.position < p.firstEnd {
		f.list(p, forLowerEnd, kafka.Latest)
	}
	return moved
}

func (f *Fetcher) fetchError(now time.Time, p *Partition, data *batch.Partition, err error) {
	switch {
	case f.hint(p, metadata.Leader{Node: data.LeaderID, Epoch: data.LeaderEpoch}):
	case p.replica >= 0: // only the leader's word counts, above all on what is in range
		f.leaveFollower(now, p)
	case errors.Is(err, sarama.ErrOffsetOutOfRange):
		f.list(p, forLogStart, kafka.Earliest)
	default:
		f.refused(now, p, err)
	}
}
