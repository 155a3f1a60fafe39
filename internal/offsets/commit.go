package offsets

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

// StrayLife is how long a request on an abandoned connection is taken to live.
const StrayLife = time.Minute

// Stamp is who commits. With no MemberID the commit comes from outside the group.
type Stamp struct {
	Group, MemberID, InstanceID string
	Epoch                       int32
}

// Commit is one OffsetCommit request.
type Commit struct {
	wire.Call
	Stamp Stamp
	Sent  time.Time
	// Refresh is set if it only repeats stored offsets.
	Refresh bool
	items   []item
}

type item struct {
	entry *Entry
	point kafka.Checkpoint
	ask   uint64
}

// Outcome is what the driver must do about a reply.
type Outcome struct {
	Rediscover bool     // the coordinator has moved or does not answer
	Stale      bool     // the stamp was refused; commits wait for Confirm
	Unknown    []string // topics that the broker does not know
	Refused    []*Entry // failed for good, with no caller waiting to hear it
	Err        error    // the first failure of any kind
}

// Next returns the request that is due, or nil. It is stamped now, not when it
// was asked for, so that it carries the latest epoch.
func (q *Queue) Next(now time.Time, stamp Stamp) *Commit {
	if q.stale {
		return nil
	}
	var items []item
	for _, e := range q.entries {
		if e.Pending() && !e.Held && e.retry.Due(now) {
			items = append(items, item{e, e.want, e.asked})
		}
	}
	if len(items) == 0 {
		return nil
	}
	return newCommit(now, stamp, items)
}

func newCommit(now time.Time, stamp Stamp, items []item) *Commit {
	slices.SortFunc(items, func(a, b item) int { return a.entry.Compare(b.entry.TopicPartition) })
	items = slices.CompactFunc(items, func(a, b item) bool { return a.entry == b.entry })
	req := kmsg.NewPtrOffsetCommitRequest()
	req.Group, req.MemberID, req.Generation = stamp.Group, stamp.MemberID, stamp.Epoch
	if stamp.InstanceID != "" {
		req.InstanceID = &stamp.InstanceID
	}
	call := wire.Call{Req: req, MinVersion: 2, MaxVersion: 10}
	for _, it := range items {
		e := it.entry
		if e.TopicID == (kafka.TopicID{}) {
			call.MaxVersion = 9 // v10 names topics by id alone
		}
		if n := len(req.Topics); n == 0 || req.Topics[n-1].Topic != e.Topic {
			req.Topics = append(req.Topics, kmsg.OffsetCommitRequestTopic{Topic: e.Topic, TopicID: e.TopicID})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.OffsetCommitRequestTopicPartition{
			Partition: e.Partition, Offset: it.point.Offset, Timestamp: -1,
			LeaderEpoch: it.point.Epoch, Metadata: &it.point.Metadata,
		})
	}
	return &Commit{Call: call, Stamp: stamp, Sent: now, items: items}
}

// Handle takes the reply to a commit.
func (q *Queue) Handle(now time.Time, c *Commit, reply wire.Reply) Outcome {
	var out Outcome
	results := c.results(reply)
	for _, it := range c.items {
		e := it.entry
		if reply.Err != nil {
			q.noteStray(now, e.TopicPartition, it.point)
		}
		err, answered := results[e.TopicPartition]
		if !answered {
			err = cmp.Or(reply.Err, fault.ErrOmitted)
		}
		if c.Refresh && err != nil {
			out.Err = cmp.Or(out.Err, err)
			out.retry(e, err, c.Stamp.MemberID != "") // for what it notes; the next refresh starts over
		}
		if c.Refresh || e.settled >= it.ask {
			continue // nobody waits for it
		}
		if err == nil {
			e.Committed = it.point
			e.retry.Reset()
			e.settle(it.ask, nil)
			continue
		}
		out.Err = cmp.Or(out.Err, err)
		if c.refusedForRanges(it, err) {
			it.dropRanges()
			continue
		}
		if out.retry(e, err, c.Stamp.MemberID != "") {
			e.Err = err
			e.retry.Fail(now)
			continue
		}
		if len(e.waits) == 0 {
			out.Refused = append(out.Refused, e)
		}
		if errors.Is(err, sarama.ErrOffsetMetadataTooLarge) && e.Done == it.point {
			e.Done.Metadata = "" // or every later commit would fail too
		}
		e.settle(it.ask, err)
	}
	q.stale = q.stale || out.Stale
	return out
}

func (c *Commit) results(reply wire.Reply) map[kafka.TopicPartition]error {
	resp, ok := reply.Resp.(*kmsg.OffsetCommitResponse)
	if !ok {
		return nil
	}
	names := map[kafka.TopicID]string{}
	for _, it := range c.items {
		names[it.entry.TopicID] = it.entry.Topic
	}
	results := make(map[kafka.TopicPartition]error, len(c.items))
	for _, topic := range resp.Topics {
		if reply.Version >= 10 {
			topic.Topic = names[topic.TopicID]
		}
		for _, p := range topic.Partitions {
			results[kafka.TopicPartition{Topic: topic.Topic, Partition: p.Partition}] = fault.Code(p.ErrorCode, nil)
		}
	}
	return results
}

// retry notes what a failure calls for, and reports whether a retry can cure it.
func (o *Outcome) retry(e *Entry, err error, member bool) bool {
	switch {
	case fault.Is(err, sarama.ErrUnknownTopicOrPartition, sarama.ErrUnknownTopicID):
		o.Unknown = append(o.Unknown, e.Topic)
		return true
	case fault.Is(err, sarama.ErrStaleMemberEpoch, sarama.ErrFencedMemberEpoch, sarama.ErrIllegalGeneration,
		sarama.ErrUnknownMemberId, sarama.ErrRebalanceInProgress, sarama.ErrFencedInstancedId, sarama.ErrGroupIDNotFound):
		o.Stale = member
		return member
	}
	return o.transient(err)
}

// transient is retry for the failures that every coordinator request shares.
func (o *Outcome) transient(err error) bool {
	if _, connection := errors.AsType[*fault.Broker](err); connection {
		o.Rediscover = true
		return !wire.Permanent(err)
	}
	if fault.Is(err, sarama.ErrNotCoordinatorForConsumer, sarama.ErrConsumerCoordinatorNotAvailable, sarama.ErrRequestTimedOut) {
		o.Rediscover = true
		return true
	}
	return fault.Is(err, fault.ErrOmitted, sarama.ErrOffsetsLoadInProgress, sarama.ErrUnstableOffsetCommit, sarama.ErrNetworkException)
}
