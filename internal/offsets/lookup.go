package offsets

import (
	"cmp"
	"slices"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

// Lookup is one OffsetFetch request. It names no member, so no change of epoch
// can make it stale.
type Lookup struct {
	wire.Call
	group string
	tps   []kafka.TopicPartition
}

// Found is the answer for one partition. With no Err, an offset of -1 means
// that nothing is committed.
type Found struct {
	kafka.Checkpoint
	Err   error
	Retry bool // a retry can cure Err
}

// maxOmissions is how many replies in a row must leave a partition out, with no
// error, before that is taken for "nothing committed". Some services answer so, but
// a wrong "nothing" would reset the group.
const maxOmissions = 3

// Omissions counts the replies in a row that have left each partition out.
type Omissions map[kafka.TopicPartition]int

// NewLookup asks for the committed offsets of tps, which must not be empty.
func NewLookup(group string, tps []kafka.TopicPartition) *Lookup {
	tps = slices.Compact(slices.SortedFunc(slices.Values(tps), kafka.TopicPartition.Compare))
	req := kmsg.NewPtrOffsetFetchRequest()
	req.Group, req.RequireStable = group, true
	for _, tp := range tps {
		if n := len(req.Topics); n == 0 || req.Topics[n-1].Topic != tp.Topic {
			req.Topics = append(req.Topics, kmsg.OffsetFetchRequestTopic{Topic: tp.Topic})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, tp.Partition)
	}
	batched := kmsg.OffsetFetchRequestGroup{Group: group, MemberEpoch: -1} // the form from v8 on
	for _, topic := range req.Topics {
		batched.Topics = append(batched.Topics, kmsg.OffsetFetchRequestGroupTopic{Topic: topic.Topic, Partitions: topic.Partitions})
	}
	req.Groups = append(req.Groups, batched)
	return &Lookup{Call: wire.Call{Req: req, MinVersion: 2, MaxVersion: 9}, group: group, tps: tps}
}

// Read gives an answer for every partition that was asked for, and reports
// whether the coordinator must be found again.
func (l *Lookup) Read(reply wire.Reply, omissions Omissions) (found map[kafka.TopicPartition]Found, rediscover bool) {
	found = make(map[kafka.TopicPartition]Found, len(l.tps))
	err := reply.Err
	if resp, ok := reply.Resp.(*kmsg.OffsetFetchResponse); ok {
		err = l.collect(resp, found)
	}
	var out Outcome
	for _, tp := range l.tps {
		f, answered := found[tp]
		if answered || err != nil {
			delete(omissions, tp)
		} else {
			omissions[tp]++
		}
		switch {
		case fault.Is(err, sarama.ErrGroupIDNotFound), omissions[tp] >= maxOmissions:
			delete(omissions, tp)
			f = Found{Checkpoint: kafka.NoCheckpoint}
		case err != nil:
			f = Found{Err: err}
		case !answered:
			f = Found{Err: fault.ErrOmitted}
		}
		f.Retry = f.Err != nil && (out.transient(f.Err) ||
			fault.Is(f.Err, sarama.ErrUnknownTopicOrPartition, sarama.ErrStaleMemberEpoch, sarama.ErrUnknownMemberId))
		found[tp] = f
	}
	return found, out.Rediscover
}

func (l *Lookup) collect(resp *kmsg.OffsetFetchResponse, found map[kafka.TopicPartition]Found) error {
	add := func(topic string, p kmsg.OffsetFetchResponseTopicPartition) {
		f := Found{Checkpoint: kafka.NoCheckpoint, Err: fault.Code(p.ErrorCode, nil)}
		if p.Offset >= 0 {
			f.Offset, f.Epoch = p.Offset, max(p.LeaderEpoch, -1)
			if p.Metadata != nil {
				f.Metadata = *p.Metadata
			}
		}
		found[kafka.TopicPartition{Topic: topic, Partition: p.Partition}] = f
	}
	for _, topic := range resp.Topics {
		for _, p := range topic.Partitions {
			add(topic.Topic, p)
		}
	}
	err := fault.Code(resp.ErrorCode, nil)
	if resp.Version >= 8 && len(resp.Topics) == 0 {
		err = cmp.Or(err, fault.ErrOmitted) // unless the group is there
	}
	for _, group := range resp.Groups {
		if group.Group != l.group {
			continue
		}
		err = fault.Code(group.ErrorCode, nil)
		for _, topic := range group.Topics {
			for _, p := range topic.Partitions {
				add(topic.Topic, kmsg.OffsetFetchResponseTopicPartition(p))
			}
		}
	}
	return err
}
