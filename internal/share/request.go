package share

import (
	"bytes"
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

// Version is that of ShareFetch and ShareAcknowledge in Kafka 4.2.
const Version = 2

const (
	acquireWholeBatches = 0
	acquireExactly      = 1
	// rangeSize is how many records the broker is asked to track as one range.
	rangeSize = 500
)

// Request is a ShareFetch or a ShareAcknowledge.
type Request struct {
	wire.Call
	Addr string
	Sent time.Time
	// Names gives the topic for each id in a fetch. Nothing changes it.
	Names map[kafka.TopicID]string
	// Prompt is set for a fetch that is unlikely to wait for records.
	Prompt bool

	session *session
	// asked is the records that a fetch asks for; 0 for a ShareAcknowledge.
	asked   int
	closing bool
}

func (ss *Sessions) start(now time.Time, s *session, req kmsg.Request) *Request {
	if !s.anyLock(func(l *lock) bool { return l.ack != Unfinished && l.sent != l.ack }) {
		s.ackAt = time.Time{}
	}
	s.renewed, s.usedAt = false, now
	s.flight = &Request{
		Call: wire.Call{Req: req, MinVersion: Version, MaxVersion: Version},
		Addr: s.addr, Names: ss.names, session: s, Sent: now,
	}
	return s.flight
}

func queuedAck(l *lock) AckType {
	if l.awaitsSending() {
		return l.ack
	}
	return Unfinished
}

// fetch asks for records. It carries the changes to the session's partitions, and
// the acknowledgements that can ride along.
func (ss *Sessions) fetch(now time.Time, s *session, records int, wait time.Duration, wholeBatches bool) *Request {
	if s.hasLocks() {
		wait = min(wait, heldWait)
	} else if now.Sub(s.usedAt) > reopenAfter {
		s.epoch, s.members = epochOpen, nil
	}
	req := kmsg.NewPtrShareFetchRequest()
	req.GroupID, req.MemberID, req.ShareSessionEpoch = &ss.cfg.Group, &ss.cfg.MemberID, s.epoch
	req.MaxWaitMillis, req.MinBytes, req.MaxBytes = int32(wait.Milliseconds()), int32(ss.cfg.MinBytes), int32(ss.cfg.MaxBytes)
	req.MaxRecords, req.BatchSize, req.ShareAcquireMode = int32(records), int32(min(records, rangeSize)), acquireExactly
	if wholeBatches {
		req.ShareAcquireMode = acquireWholeBatches
	}

	members := make(map[PartitionID]bool, len(s.partitions))
	for _, p := range s.partitions {
		if !p.fetchable(now) {
			continue
		}
		members[p.id] = true
		part := kmsg.NewShareFetchRequestTopicPartition()
		part.Partition = p.id.Index
		for _, b := range p.locks.send(p.limit, queuedAck) {
			part.AcknowledgementBatches = append(part.AcknowledgementBatches,
				kmsg.ShareFetchRequestTopicPartitionAcknowledgementBatch{
					FirstOffset: b.first, LastOffset: b.last, AcknowledgeTypes: []int8{int8(b.ack)},
				})
		}
		if s.members[p.id] && part.AcknowledgementBatches == nil {
			continue
		}
		i := slices.IndexFunc(req.Topics, func(t kmsg.ShareFetchRequestTopic) bool { return t.TopicID == p.id.TopicID })
		if i < 0 {
			i = len(req.Topics)
			req.Topics = append(req.Topics, kmsg.ShareFetchRequestTopic{TopicID: p.id.TopicID})
		}
		req.Topics[i].Partitions = append(req.Topics[i].Partitions, part)
	}
	maps.DeleteFunc(s.members, func(id PartitionID, _ bool) bool { return members[id] })
	req.ForgottenTopicsData = forget(s.members)
	s.members = members

	ss.fetches++
	s.lastFetch, s.fetchedAt, s.restUntil = ss.fetches, now, now.Add(min(wait, probeEvery)/2)
	r := ss.start(now, s, req)
	r.asked, r.Wait, r.Prompt = records, wait, s.hasRecords && wait <= heldWait
	return r
}

func forget(ids map[PartitionID]bool) (topics []kmsg.ShareFetchRequestForgottenTopicsData) {
	order := func(a, b PartitionID) int {
		return cmp.Or(bytes.Compare(a.TopicID[:], b.TopicID[:]), cmp.Compare(a.Index, b.Index))
	}
	for _, id := range slices.SortedFunc(maps.Keys(ids), order) {
		if n := len(topics); n == 0 || topics[n-1].TopicID != id.TopicID {
			topics = append(topics, kmsg.ShareFetchRequestForgottenTopicsData{TopicID: id.TopicID})
		}
		topic := &topics[len(topics)-1]
		topic.Partitions = append(topic.Partitions, id.Index)
	}
	return topics
}

// acknowledge sends the queued acknowledgements alone.
func (ss *Sessions) acknowledge(now time.Time, s *session) *Request {
	return ss.start(now, s, ss.ackRequest(s, false, queuedAck))
}

// renew restarts the locks that are due, and those that soon will be. It carries
// nothing else: a group may forbid renewal, and the refusal would cover all.
func (ss *Sessions) renew(now time.Time, s *session) *Request {
	soon := now.Add(ss.lockTime / 4)
	req := ss.ackRequest(s, true, func(l *lock) AckType {
		if l.renewable() && !soon.Before(l.renewAt) {
			return Renew
		}
		return Unfinished
	})
	r := ss.start(now, s, req)
	s.renewed = true
	return r
}

// end closes a session that has no locks.
func (ss *Sessions) end(now time.Time, s *session) *Request {
	req := ss.ackRequest(s, false, queuedAck)
	req.ShareSessionEpoch = epochClose
	r := ss.start(now, s, req)
	r.closing = true
	return r
}

func (ss *Sessions) ackRequest(s *session, renewal bool, say func(*lock) AckType) *kmsg.ShareAcknowledgeRequest {
	req := kmsg.NewPtrShareAcknowledgeRequest()
	req.GroupID, req.MemberID, req.ShareSessionEpoch = &ss.cfg.Group, &ss.cfg.MemberID, s.epoch
	req.IsRenewAck = renewal
	for _, p := range s.partitions {
		part := kmsg.ShareAcknowledgeRequestTopicPartition{Partition: p.id.Index}
		for _, b := range p.locks.send(*p.limitFor(renewal), say) {
			part.AcknowledgementBatches = append(part.AcknowledgementBatches,
				kmsg.ShareAcknowledgeRequestTopicPartitionAcknowledgementBatch{
					FirstOffset: b.first, LastOffset: b.last, AcknowledgeTypes: []int8{int8(b.ack)},
				})
		}
		if part.AcknowledgementBatches == nil {
			continue
		}
		i := slices.IndexFunc(req.Topics, func(t kmsg.ShareAcknowledgeRequestTopic) bool { return t.TopicID == p.id.TopicID })
		if i < 0 {
			i = len(req.Topics)
			req.Topics = append(req.Topics, kmsg.ShareAcknowledgeRequestTopic{TopicID: p.id.TopicID})
		}
		req.Topics[i].Partitions = append(req.Topics[i].Partitions, part)
	}
	return req
}
