package fetcher

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/flow"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/wire"
)

const topic = "t"

var topicID = kafka.TopicID{1}

// scriptedKafka answers a script's requests from its logs.
type scriptedKafka struct {
	cluster  *metadata.Cluster
	topicID  kafka.TopicID
	logs     map[int32]*scriptedLog
	sessions []map[int32]*sessionEntry // by id, from 1
}

type scriptedLog struct {
	start, end    int64
	leader, epoch int32
	epochStart    int64 // where the earlier epochs end
}

type sessionEntry struct{ offset, reportedEnd int64 }

type answerOptions struct {
	err      error
	code     int16 // of a whole fetch
	throttle time.Duration
	empty    bool // no records
}

func newScriptedKafka(cluster *metadata.Cluster) scriptedKafka {
	cluster.Want([]string{topic}, false)
	return scriptedKafka{cluster: cluster, topicID: topicID, logs: map[int32]*scriptedLog{}}
}

func (k *scriptedKafka) change(partition int32, option func(key string, otherwise int64) int64) {
	if k.logs[partition] == nil {
		k.logs[partition] = &scriptedLog{leader: 1}
	}
	l := k.logs[partition]
	l.start, l.end, l.leader = option("start", l.start), option("end", l.end), int32(option("leader", int64(l.leader)))
	if epoch := int32(option("epoch", int64(l.epoch))); epoch != l.epoch {
		l.epoch, l.epochStart = epoch, l.end
	}
}

func (k *scriptedKafka) sendMetadata(now time.Time) error {
	resp := &kmsg.MetadataResponse{Version: 13}
	t := kmsg.MetadataResponseTopic{Topic: new(topic), TopicID: k.topicID}
	for i, l := range k.logs {
		resp.Brokers = append(resp.Brokers, kmsg.MetadataResponseBroker{NodeID: l.leader, Host: fmt.Sprint("broker", l.leader), Port: 9092})
		t.Partitions = append(t.Partitions, kmsg.MetadataResponseTopicPartition{Partition: i, Leader: l.leader, LeaderEpoch: l.epoch})
	}
	resp.Topics = append(resp.Topics, t)
	k.cluster.RefreshNow()
	_, err := k.cluster.Handle(now, k.cluster.Next(now), wire.Reply{Resp: resp, Version: 13})
	return err
}

func (k *scriptedKafka) lookUp(req kmsg.Request, opts answerOptions) wire.Reply {
	if opts.err != nil {
		return wire.Reply{Err: opts.err}
	}
	if req, ok := req.(*kmsg.ListOffsetsRequest); ok {
		t := kmsg.ListOffsetsResponseTopic{Topic: topic}
		for _, p := range req.Topics[0].Partitions {
			offset := k.logs[p.Partition].end
			if p.Timestamp == kafka.Earliest {
				offset = k.logs[p.Partition].start
			}
			t.Partitions = append(t.Partitions, kmsg.ListOffsetsResponseTopicPartition{Partition: p.Partition, Offset: offset})
		}
		return wire.Reply{Resp: &kmsg.ListOffsetsResponse{Topics: []kmsg.ListOffsetsResponseTopic{t}}}
	}
	t := kmsg.OffsetForLeaderEpochResponseTopic{Topic: topic}
	for _, p := range req.(*kmsg.OffsetForLeaderEpochRequest).Topics[0].Partitions {
		t.Partitions = append(t.Partitions, kmsg.OffsetForLeaderEpochResponseTopicPartition{
			Partition: p.Partition, LeaderEpoch: p.LeaderEpoch, EndOffset: k.logs[p.Partition].epochStart,
		})
	}
	return wire.Reply{Resp: &kmsg.OffsetForLeaderEpochResponse{Topics: []kmsg.OffsetForLeaderEpochResponseTopic{t}}}
}

func (k *scriptedKafka) fetch(request Request, opts answerOptions) FetchReply {
	reply := FetchReply{Fetch: &batch.Fetch{ErrorCode: opts.code, ThrottleMillis: int32(opts.throttle.Milliseconds())}, Version: 17, Err: opts.err}
	if opts.err != nil || opts.code != 0 || opts.throttle > 0 {
		return reply
	}
	var session map[int32]*sessionEntry
	session, reply.SessionID = k.session(request.Req.(*kmsg.FetchRequest))
	reply.Buf = buffer.Get(1000)
	for _, i := range slices.Sorted(maps.Keys(session)) {
		e, l := session[i], k.logs[i]
		p := batch.Partition{TopicID: k.topicID, Index: i, HighWatermark: l.end, PreferredReplica: -1, LeaderID: -1, Span: batch.Span{End: -1}}
		switch {
		case e.offset < l.start || e.offset > l.end:
			p.ErrorCode = int16(sarama.ErrOffsetOutOfRange)
		case e.offset < l.end && !opts.empty:
			p.Data = reply.Buf.B[:100]
			p.Span = batch.Span{End: min(e.offset+2, l.end), Batches: 1, Epochs: []batch.EpochStart{{Epoch: l.epoch, Offset: e.offset}}}
		case e.reportedEnd == l.end:
			continue
		}
		e.reportedEnd = l.end
		reply.Partitions = append(reply.Partitions, p)
	}
	return reply
}

// session returns the partitions that a request is for, and its session's id.
func (k *scriptedKafka) session(req *kmsg.FetchRequest) (session map[int32]*sessionEntry, id int32) {
	session = map[int32]*sessionEntry{}
	if req.SessionEpoch == 0 {
		k.sessions = append(k.sessions, session)
		id = int32(len(k.sessions))
	} else if req.SessionEpoch > 0 {
		session, id = k.sessions[req.SessionID-1], req.SessionID
	}
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			if session[p.Partition] == nil {
				session[p.Partition] = &sessionEntry{reportedEnd: -1}
			}
			session[p.Partition].offset = p.FetchOffset
		}
	}
	for _, t := range req.ForgottenTopics {
		maps.DeleteFunc(session, func(i int32, _ *sessionEntry) bool { return slices.Contains(t.Partitions, i) })
	}
	return session, id
}

func describeEndpoint(to wire.Endpoint) string {
	host := strings.TrimSuffix(to.Addr, ":9092")
	if extra := to.Index % flow.MaxConnections; extra > 0 {
		return fmt.Sprintf("%s (extra %d)", host, extra)
	}
	return host
}

func describe(request Request) string {
	var items []string
	switch req := request.Req.(type) {
	case nil:
		return "dial " + describeEndpoint(request.To)
	case *kmsg.ListOffsetsRequest:
		for _, p := range req.Topics[0].Partitions {
			items = append(items, fmt.Sprintf("%s of t/%d", map[int64]string{kafka.Earliest: "start", kafka.Latest: "end"}[p.Timestamp], p.Partition))
		}
	case *kmsg.OffsetForLeaderEpochRequest:
		for _, p := range req.Topics[0].Partitions {
			items = append(items, fmt.Sprintf("end of epoch %d in t/%d", p.LeaderEpoch, p.Partition))
		}
	case *kmsg.FetchRequest:
		items = describeFetch(req)
	}
	return fmt.Sprintf("%s to %s: %s", kmsg.NameForKey(request.Req.Key()), describeEndpoint(request.To), strings.Join(items, ", "))
}

func describeFetch(req *kmsg.FetchRequest) (items []string) {
	switch {
	case req.SessionEpoch <= 0 && req.SessionID != 0:
		items = append(items, fmt.Sprint("end session ", req.SessionID))
	case req.SessionEpoch > 0:
		items = append(items, fmt.Sprint("session ", req.SessionID))
	}
	if req.SessionEpoch == 0 {
		items = append(items, "new session")
	}
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			items = append(items, fmt.Sprintf("t/%d@%d", p.Partition, p.FetchOffset))
		}
	}
	for _, t := range req.ForgottenTopics {
		for _, p := range t.Partitions {
			items = append(items, fmt.Sprint("forget t/", p))
		}
	}
	if req.MaxWaitMillis > 0 && req.MaxWaitMillis != 500 {
		items = append(items, fmt.Sprintf("wait only %d ms", req.MaxWaitMillis))
	}
	return items
}
