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
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/wire"
)

// Request is a call and the connection for it.
type Request struct {
	wire.Call
	To wire.Endpoint
}

// Lookup is a ListOffsets or OffsetForLeaderEpoch request to one leader.
type Lookup struct {
	Request
	kind  lookupKind
	sent  time.Time
	asked []Asked
	named map[kafka.TopicPartition]bool
}

type question uint8

const (
	askOffset question = iota
	askEpochEnd
	askEndForLag
)

// lookupKind is what the questions of one request have in common.
type lookupKind struct {
	node          int32
	question      question
	readCommitted bool
}

// lookups gathers questions into as few requests as it can.
type lookups []*Lookup

func (all *lookups) add(kind lookupKind, p *Partition) {
	// A broker refuses a request that names a partition twice.
	i := slices.IndexFunc(*all, func(l *Lookup) bool { return l.kind == kind && !l.named[p.TopicPartition] })
	if i < 0 {
		i = len(*all)
		*all = append(*all, &Lookup{kind: kind, named: map[kafka.TopicPartition]bool{}})
	}
	l := (*all)[i]
	l.asked = append(l.asked, Asked{p, p.generation})
	l.named[p.TopicPartition] = true
}

func (all lookups) send(now time.Time, cluster *metadata.Cluster, out *Output) {
	for _, l := range all {
		slices.SortFunc(l.asked, func(a, b Asked) int { return a.Partition.Compare(b.Partition.TopicPartition) })
		if l.kind.question == askEpochEnd {
			l.Call = validateCall(l.asked)
		} else {
			l.Call = listCall(l.asked, l.kind)
		}
		l.To = wire.Endpoint{Addr: cluster.Addr(l.kind.node), Kind: wire.ConnControl}
		l.Tentative = cluster.Hinted(l.kind.node)
		l.sent = now
		out.Lookups = append(out.Lookups, l)
	}
}

// locator finds and checks positions by asking the leaders.
type locator struct {
	cfg     Config
	cluster *metadata.Cluster
	agenda  *agenda
	// gapWaits is set while a gap waits for the reader to take what lies before it.
	gapWaits bool
}

// plan asks the questions that are due, and reports the gaps that the reader has reached.
func (l *locator) plan(alarm *backoff.Alarm) {
	a := l.agenda
	a.searching = slices.DeleteFunc(a.searching, func(p *Partition) bool {
		if !p.stage.searches() {
			p.state &^= searching
		}
		return !p.stage.searches()
	})
	l.gapWaits = false
	var due lookups
	for _, p := range a.searching {
		switch {
		case p.search.asking:
		case !p.Failing.retry.Due(alarm.Now):
			alarm.Add(p.Failing.retry.At())
		case p.stage == stageCommitted:
		case p.stage == stageGap && p.Buffered():
			l.gapWaits = true
		case p.stage == stageGap:
			p.search.asking = true
			a.out.Gaps = append(a.out.Gaps, p)
		case p.route.leader.Node < 0 || p.state.has(awaitsMetadata):
			l.cluster.Refresh()
		default:
			p.search.asking = true
			due.add(l.kindFor(p), p)
		}
	}
	due.send(alarm.Now, l.cluster, &a.out)
}

func (l *locator) kindFor(p *Partition) lookupKind {
	if p.stage == stageValidate || p.stage == stageConfirm {
		return lookupKind{node: p.route.leader.Node, question: askEpochEnd}
	}
	// An open transaction holds back the stable end, but not the range of valid offsets.
	checksRange := p.search.purpose == forLogEnd || p.search.purpose == forPastLimit
	return lookupKind{node: p.route.leader.Node, question: askOffset, readCommitted: l.cfg.ReadCommitted && !checksRange}
}

func (l *locator) handle(now time.Time, lookup *Lookup, reply wire.Reply) {
	all, validating := answers(reply.Resp), lookup.kind.question == askEpochEnd
	for _, a := range lookup.asked {
		p := a.Partition
		got, answered := all[p.TopicPartition]
		switch {
		case !a.Stands():
		case p.stage == stageConfirm && errors.Is(reply.Err, sarama.ErrUnsupportedVersion):
			p.giveUpFinished()
		case validating && errors.Is(reply.Err, sarama.ErrUnsupportedVersion):
			l.validated(p, -1)
		case reply.Err != nil:
			unreachable(now, l.cluster, lookup.To.Addr, p, reply.Err)
		case !answered:
			p.fail(now, fault.ErrOmitted, false)
			p.countRefusal()
		case got.err != nil:
			refused(now, l.cluster, p, got.err)
			p.countRefusal()
		case p.stage == stageConfirm:
			p.confirmed(got)
		case validating:
			l.validated(p, min(got.offset, p.cursor.epochEnd(got.epoch)))
		default:
			l.listed(now, p, got.offset)
		}
	}
}

func listCall(asked []Asked, kind lookupKind) wire.Call {
	req := kmsg.NewPtrListOffsetsRequest()
	req.ReplicaID = -1
	if kind.readCommitted {
		req.IsolationLevel = 1
	}
	for _, a := range asked {
		p := a.Partition
		if n := len(req.Topics); n == 0 || req.Topics[n-1].Topic != p.Topic {
			req.Topics = append(req.Topics, kmsg.ListOffsetsRequestTopic{Topic: p.Topic})
		}
		timestamp := kafka.Latest
		if kind.question == askOffset {
			timestamp = p.search.nextTimestamp()
		}
		topic := &req.Topics[len(req.Topics)-1]
		topic.Partitions = append(topic.Partitions, kmsg.ListOffsetsRequestTopicPartition{
			Partition: p.Partition, CurrentLeaderEpoch: p.route.leader.Epoch, Timestamp: timestamp,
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
			Partition: p.Partition, CurrentLeaderEpoch: p.route.leader.Epoch, LeaderEpoch: p.epochInQuestion(),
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

// unreachable handles a connection's failure. The caller reports that once, not for
// each partition, unless the broker lacks a version.
func unreachable(now time.Time, cluster *metadata.Cluster, addr string, p *Partition, err error) {
	cluster.Refresh()
	if errors.Is(err, sarama.ErrUnsupportedVersion) {
		p.fail(now, err, true)
		return
	}
	// The broker may be frozen, and would then hold up the refresh too.
	cluster.Suspect(addr)
	p.Delay(now, err, wire.Permanent(err))
}

// refused handles a partition's error code.
func refused(now time.Time, cluster *metadata.Cluster, p *Partition, err error) {
	if fault.Is(err, sarama.ErrUnknownTopicOrPartition, sarama.ErrUnknownTopicID, sarama.ErrInconsistentTopicID) && p.Failing.Err == nil {
		p.agenda.out.Unknown = append(p.agenda.out.Unknown, p.Topic)
	}
	if errors.Is(err, sarama.ErrInvalidMessage) {
		err = errors.Join(fault.ErrCorrupt, err)
	}
	decision := fault.Is(err, sarama.ErrTopicAuthorizationFailed, sarama.ErrClusterAuthorizationFailed, fault.ErrCorrupt,
		sarama.ErrUnsupportedCompressionType, sarama.ErrUnsupportedVersion, sarama.ErrUnsupportedForMessageFormat,
		sarama.ErrInvalidTopic, sarama.ErrInvalidRequest)
	if !decision {
		cluster.Refresh()
	}
	p.fail(now, fault.DeniedBy(cluster.Addr(p.route.leader.Node), err), decision)
}
