package fetcher

import (
	"errors"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

var (
	errNoOffsetListed = errors.New("the broker listed no offset")
	errOutOfRange     = sarama.ErrOffsetOutOfRange
)

// Lookup is a ListOffsets or OffsetForLeaderEpoch request to one leader.
type Lookup struct {
	wire.Call
	Addr  string
	kind  lookupKind
	asked []Asked
	named map[kafka.TopicPartition]bool
}

type lookupKind struct {
	node                    int32
	validate, readCommitted bool
}

// planLookups gathers the questions that are due, and announces the gaps that
// the reader has reached.
func (f *Fetcher) planLookups(alarm *backoff.Alarm) (lookups []*Lookup) {
	f.pending = slices.DeleteFunc(f.pending, func(p *Partition) bool {
		p.listed = p.waiting()
		return !p.listed
	})
	for _, p := range f.pending {
		switch {
		case p.busy:
		case !p.retry.Due(alarm.Now):
			alarm.Add(p.retry.At())
		case p.stage == stageCommitted:
		case p.stage == stageGap && len(p.tickets) > 0:
			f.starved = true
		case p.stage == stageGap:
			p.busy = true
			f.news.Gaps = append(f.news.Gaps, p)
		case p.leader.Node < 0 || p.awaitsMetadata:
			f.cluster.Refresh()
		default:
			lookups = f.addQuestion(lookups, p)
		}
	}
	for _, l := range lookups {
		slices.SortFunc(l.asked, func(a, b Asked) int { return a.Partition.Compare(b.Partition.TopicPartition) })
		if l.kind.validate {
			l.Call = validateCall(l.asked)
		} else {
			l.Call = listCall(l.asked, l.kind.readCommitted)
		}
	}
	return lookups
}

func (f *Fetcher) addQuestion(lookups []*Lookup, p *Partition) []*Lookup {
	kind := lookupKind{node: p.leader.Node, validate: p.stage == stageValidate}
	// An open transaction holds back the stable end, but not the range of valid offsets.
	kind.readCommitted = f.cfg.ReadCommitted && !kind.validate && p.query.purpose != forLogEnd && p.query.purpose != forBeyond
	// A broker refuses a request that names a partition twice.
	i := slices.IndexFunc(lookups, func(l *Lookup) bool { return l.kind == kind && !l.named[p.TopicPartition] })
	if i < 0 {
		i = len(lookups)
		lookups = append(lookups, &Lookup{Addr: f.cluster.Addr(kind.node), kind: kind, named: map[kafka.TopicPartition]bool{}})
	}
	lookups[i].asked = append(lookups[i].asked, p.ask())
	lookups[i].named[p.TopicPartition] = true
	return lookups
}

func listCall(asked []Asked, readCommitted bool) wire.Call {
	req := kmsg.NewPtrListOffsetsRequest()
	req.ReplicaID = -1
	if readCommitted {
		req.IsolationLevel = 1
	}
	for _, a := range asked {
		p := a.Partition
		if n := len(req.Topics); n == 0 || req.Topics[n-1].Topic != p.Topic {
			req.Topics = append(req.Topics, kmsg.ListOffsetsRequestTopic{Topic: p.Topic})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.ListOffsetsRequestTopicPartition{
			Partition: p.Partition, CurrentLeaderEpoch: p.leader.Epoch, Timestamp: p.query.ask(),
		})
	}
	return wire.Call{Req: req, MinVersion: 2, MaxVersion: 7}
}

func validateCall(asked []Asked) wire.Call {
	req := kmsg.NewPtrOffsetForLeaderEpochRequest()
	req.ReplicaID = -1
	for _, a := range asked {
		p := a.Partition
		if n := len(req.Topics); n == 0 || req.Topics[n-1].Topic != p.Topic {
			req.Topics = append(req.Topics, kmsg.OffsetForLeaderEpochRequestTopic{Topic: p.Topic})
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.OffsetForLeaderEpochRequestTopicPartition{
			Partition: p.Partition, CurrentLeaderEpoch: p.leader.Epoch, LeaderEpoch: p.EpochBefore(p.position),
		})
	}
	// Before v3, of Kafka 2.3, it takes a broker's permissions.
	return wire.Call{Req: req, MinVersion: 3, MaxVersion: 4}
}

type answer struct {
	offset int64
	epoch  int32
	err    error
}

func answers(resp kmsg.Response) map[kafka.TopicPartition]answer {
	all := map[kafka.TopicPartition]answer{}
	switch resp := resp.(type) {
	case *kmsg.ListOffsetsResponse:
		for _, t := range resp.Topics {
			for _, p := range t.Partitions {
				all[kafka.TopicPartition{Topic: t.Topic, Partition: p.Partition}] = answer{p.Offset, p.LeaderEpoch, fault.Code(p.ErrorCode, nil)}
			}
		}
	case *kmsg.OffsetForLeaderEpochResponse:
		for _, t := range resp.Topics {
			for _, p := range t.Partitions {
				all[kafka.TopicPartition{Topic: t.Topic, Partition: p.Partition}] = answer{p.EndOffset, p.LeaderEpoch, fault.Code(p.ErrorCode, nil)}
			}
		}
	}
	return all
}

// HandleLookup takes the reply to a lookup.
func (f *Fetcher) HandleLookup(now time.Time, l *Lookup, reply wire.Reply) {
	all := answers(reply.Resp)
	for _, a := range l.asked {
		p := a.Partition
		got, answered := all[p.TopicPartition]
		switch {
		case !a.Stands():
		case l.kind.validate && errors.Is(reply.Err, sarama.ErrUnsupportedVersion):
			f.validated(p, -1)
		case reply.Err != nil:
			f.unreachable(now, p, reply.Err)
		case !answered:
			f.Fail(now, p, fault.ErrOmitted, false)
		case got.err != nil:
			f.refused(now, p, got.err)
		case l.kind.validate:
			f.validated(p, min(got.offset, p.epochEnd(got.epoch)))
		default:
			f.listed(now, p, got.offset)
		}
	}
}

// unreachable handles a connection's failure. The driver reports that once, not
// for each partition; a missing version is left to its caller.
func (f *Fetcher) unreachable(now time.Time, p *Partition, err error) {
	f.cluster.Refresh()
	if errors.Is(err, sarama.ErrUnsupportedVersion) {
		f.Fail(now, p, err, true)
	} else {
		f.Delay(now, p, err, wire.Permanent(err))
	}
}

// refused handles a partition's error code.
func (f *Fetcher) refused(now time.Time, p *Partition, err error) {
	if fault.Is(err, sarama.ErrUnknownTopicOrPartition, sarama.ErrUnknownTopicID, sarama.ErrInconsistentTopicID) && p.Err == nil {
		f.news.Unknown = append(f.news.Unknown, p.Topic)
	}
	if errors.Is(err, sarama.ErrInvalidMessage) {
		err = errors.Join(fault.ErrCorrupt, err)
	}
	decision := fault.Is(err, sarama.ErrTopicAuthorizationFailed, sarama.ErrClusterAuthorizationFailed, fault.ErrCorrupt,
		sarama.ErrUnsupportedCompressionType, sarama.ErrUnsupportedVersion, sarama.ErrUnsupportedForMessageFormat,
		sarama.ErrInvalidTopic, sarama.ErrInvalidRequest)
	if !decision {
		f.cluster.Refresh()
	}
	f.Fail(now, p, fault.DeniedBy(f.cluster.Addr(p.leader.Node), err), decision)
}
