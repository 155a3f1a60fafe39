package fetcher

import (
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

const (
	// drainWait is how long a fetch is put off for a full partition to drain.
	// Leaving it out instead would drop it from the session.
	drainWait = 25 * time.Millisecond
	// briefWait caps a fetch's wait while another partition is about to be ready.
	briefWait = 50 * time.Millisecond
)

// Fetch is a request for records. A broker has one in flight at most.
type Fetch struct {
	wire.Call
	Addr   string
	broker *broker
	sent   time.Time
	// epoch is the session epoch that it was sent with.
	epoch int32
}

// survey is what a broker's partitions want.
type survey struct {
	wanted, live int
	// heldSince is the latest time at which one that is now held back by its
	// buffer or a pause was filled; zero if there is none.
	heldSince time.Time
	// soon is when one that is gated now may be ready; zero if none.
	soon time.Time
}

func (f *Fetcher) survey(alarm *backoff.Alarm, b *broker) (sv survey) {
	now := alarm.Now
	soon := backoff.Alarm{Now: now}
	for _, s := range b.slots {
		p := s.part
		if s.live() && p.replica >= 0 && !now.Before(p.replicaUntil) {
			p.replica = -1
			f.seat(p)
			alarm.Add(now.Add(time.Nanosecond))
		}
		if s.wanted = false; !s.live() {
			continue
		}
		sv.live++
		switch {
		case !p.retry.Due(now):
			alarm.Add(p.retry.At())
			soon.Add(p.retry.At())
		case !p.open():
			p.lapse()
			if p.waiting() && p.Err == nil && p.stage != stageGap {
				soon.Add(now.Add(briefWait))
			}
			f.starved = f.starved || p.clogged
			// A pause just after a fill is back-pressure, and is likely to end soon.
			if p.paused && sv.heldSince.Before(p.filledAt) {
				sv.heldSince = p.filledAt
			}
		case f.full(p) || f.spent(p.Share):
			p.lapse()
			f.starved = true
			p.Share.Starved = p.Share.Starved || len(p.tickets) == 0
			if sv.heldSince.Before(p.filledAt) {
				sv.heldSince = p.filledAt
			}
		default:
			s.wanted = true
			sv.wanted++
		}
	}
	sv.soon = soon.At
	return sv
}

func (f *Fetcher) planFetch(alarm *backoff.Alarm, b *broker) *Fetch {
	if b.busy {
		return nil
	}
	now := alarm.Now
	sv := f.survey(alarm, b)
	wait := f.cfg.MaxWait
	switch {
	case sv.live == 0:
		b.slots = nil
		clear(b.index)
		clear(b.names)
		b.restart()
		return nil
	case sv.wanted == 0:
		return nil
	case !b.retry.Due(now):
		alarm.Add(b.retry.At())
		return nil
	case !sv.heldSince.IsZero():
		held := now.Sub(sv.heldSince)
		if held < drainWait {
			alarm.Add(sv.heldSince.Add(drainWait))
			return nil
		}
		// The partitions left out cannot rejoin until this fetch returns. They
		// have not drained in that time, so they should last as long again.
		wait = min(wait, held)
	}
	if !sv.soon.IsZero() {
		wait = min(wait, max(sv.soon.Sub(now), briefWait))
	}
	b.busy = true
	call := f.fetchCall(now, b, wait)
	return &Fetch{Call: call, Addr: f.cluster.Addr(b.node), broker: b, sent: now, epoch: b.sessionEpoch}
}

// fetchCall builds the request for the wanted slots: in a session, only what has
// changed. A partition that is not wanted is forgotten, or the broker would go
// on fetching it.
func (f *Fetcher) fetchCall(now time.Time, b *broker, wait time.Duration) wire.Call {
	byName := slices.ContainsFunc(b.slots, func(s *slot) bool { return s.wanted && s.topicID == kafka.TopicID{} })
	if byName != b.byName {
		b.byName = byName
		b.restart()
	}
	b.restarted = false
	size := int32(f.fetchBytes())
	req := kmsg.NewPtrFetchRequest()
	req.ReplicaID, req.SessionID, req.SessionEpoch = -1, b.sessionID, b.sessionEpoch
	req.MaxWaitMillis, req.MinBytes, req.MaxBytes = int32(wait.Milliseconds()), min(int32(f.cfg.MinBytes), size), size
	if f.cfg.ReadCommitted {
		req.IsolationLevel = 1
	}
	if !now.Before(f.noRackUntil) {
		req.Rack = f.cfg.Rack
	}
	for _, s := range b.slots {
		p := s.part
		switch s.gen = 0; {
		case s.wanted:
			s.gen = p.gen
			if !s.inSession || s.offset != p.position || s.leaderEpoch != p.leader.Epoch {
				s.inSession, s.offset, s.leaderEpoch = true, p.position, p.leader.Epoch
				include(req, s, int32(f.cfg.PartitionBytes))
			}
		case s.inSession:
			s.inSession = false
			forget(req, s)
		}
	}
	b.slots = slices.DeleteFunc(b.slots, func(s *slot) bool {
		if !s.live() {
			delete(b.index, s.TopicPartition)
		}
		return !s.live()
	})
	call := wire.Call{Req: req, MinVersion: 4, MaxVersion: 17, Wait: wait}
	if byName {
		call.MaxVersion = 12
	}
	return call
}

// include keeps the order of the slots, in which the broker fills its reply.
func include(req *kmsg.FetchRequest, s *slot, maxBytes int32) {
	if n := len(req.Topics); n == 0 || req.Topics[n-1].Topic != s.Topic {
		req.Topics = append(req.Topics, kmsg.FetchRequestTopic{Topic: s.Topic, TopicID: s.topicID})
	}
	p := kmsg.NewFetchRequestTopicPartition()
	p.Partition, p.CurrentLeaderEpoch, p.FetchOffset, p.PartitionMaxBytes = s.Partition, s.leaderEpoch, s.offset, maxBytes
	topic := &req.Topics[len(req.Topics)-1]
	topic.Partitions = append(topic.Partitions, p)
}

func forget(req *kmsg.FetchRequest, s *slot) {
	if n := len(req.ForgottenTopics); n == 0 || req.ForgottenTopics[n-1].Topic != s.Topic {
		req.ForgottenTopics = append(req.ForgottenTopics, kmsg.FetchRequestForgottenTopic{Topic: s.Topic, TopicID: s.topicID})
	}
	topic := &req.ForgottenTopics[len(req.ForgottenTopics)-1]
	topic.Partitions = append(topic.Partitions, s.Partition)
}
