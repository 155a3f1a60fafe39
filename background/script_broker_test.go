package background

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

const logEnd = 10

// scriptedBroker is the IO of a script. It gives canned replies, and prints the
// requests that a reader of the script cares about.
type scriptedBroker struct {
	now       time.Time
	out       []string
	exchanges []*exchange
	held      map[string]bool // by request name

	assigned      []kafka.TopicPartition
	epoch         int32
	evicted       bool
	stored, start map[kafka.TopicPartition]int64
	// fetched is the offset at which each partition was last asked for.
	fetched map[kafka.TopicPartition]int64
	owned   string // as the last heartbeat that said so had it
}

type exchange struct {
	to      wire.Endpoint
	call    wire.Call
	done    func(wire.Reply)
	sent    time.Time
	printed bool
}

func newScriptedBroker() *scriptedBroker {
	return &scriptedBroker{
		now: time.Unix(1e9, 0), held: map[string]bool{}, epoch: 1, owned: "[]",
		stored: map[kafka.TopicPartition]int64{}, start: map[kafka.TopicPartition]int64{}, fetched: map[kafka.TopicPartition]int64{},
	}
}

// A topic's id is its name.
func topicID(name string) (id kafka.TopicID) {
	copy(id[:], name)
	return id
}

func named(id kafka.TopicID, partition int32) kafka.TopicPartition {
	return kafka.TopicPartition{Topic: strings.TrimRight(string(id[:]), "\x00"), Partition: partition}
}

func (b *scriptedBroker) printf(format string, args ...any) {
	b.out = append(b.out, fmt.Sprintf(format, args...))
}

func (b *scriptedBroker) command(name string, args []string) (known bool) {
	switch name {
	case "assign":
		b.assigned = nil
		b.epoch++
		for _, arg := range args {
			tp, _ := place(arg)
			b.assigned = append(b.assigned, tp)
		}
	case "stored", "trim":
		offsets := map[string]map[kafka.TopicPartition]int64{"stored": b.stored, "trim": b.start}[name]
		for _, arg := range args {
			tp, offset := place(arg)
			offsets[tp] = offset
		}
	case "hold", "release":
		b.held[args[0]] = name == "hold"
	case "evict":
		b.evicted, b.assigned = true, nil
	default:
		return false
	}
	return true
}

func (b *scriptedBroker) Send(to wire.Endpoint, call wire.Call, done func(wire.Reply)) {
	if call.Req == nil { // it only opens a connection
		done(wire.Reply{})
		return
	}
	b.exchanges = append(b.exchanges, &exchange{to: to, call: call, done: done, sent: b.now})
}

func (b *scriptedBroker) Drop(to wire.Endpoint) {
	b.exchanges = slices.DeleteFunc(b.exchanges, func(x *exchange) bool {
		if x.to == to {
			b.printf("give up on %s, and drop its connection", kmsg.NameForKey(x.call.Req.Key()))
			x.done(wire.Reply{Err: &fault.Broker{Addr: to.Addr, Err: wire.ErrDropped}})
		}
		return x.to == to
	})
}

func (*scriptedBroker) Go(job func()) { job() }

// dueAt is when an exchange is answered, or zero while it is held.
func (b *scriptedBroker) dueAt(x *exchange) time.Time {
	if b.held[kmsg.NameForKey(x.call.Req.Key())] {
		return time.Time{}
	}
	if req, ok := x.call.Req.(*kmsg.FetchRequest); ok {
		if _, hasNews := b.fetch(req); !hasNews {
			return x.sent.Add(x.call.Wait)
		}
	}
	return x.sent
}

func (b *scriptedBroker) nextReply() (at time.Time) {
	for _, x := range b.exchanges {
		at = backoff.Earlier(at, b.dueAt(x))
	}
	return at
}

func (b *scriptedBroker) answerOne() bool {
	i := slices.IndexFunc(b.exchanges, func(x *exchange) bool { return !b.dueAt(x).IsZero() && !b.now.Before(b.dueAt(x)) })
	if i < 0 {
		return false
	}
	x := b.exchanges[i]
	b.exchanges = slices.Delete(b.exchanges, i, i+1)
	resp := b.answer(x.call.Req)
	resp.SetVersion(x.call.MaxVersion)
	reply := wire.Reply{Resp: resp, Version: x.call.MaxVersion}
	if resp.Key() == kmsg.Fetch.Int16() {
		body := resp.AppendTo(nil)
		reply.Resp, reply.Buf = nil, buffer.Get(len(body))
		reply.Body = append(reply.Buf.B[:0], body...)
	}
	x.done(reply)
	return true
}

func (b *scriptedBroker) printRequests() {
	for _, x := range b.exchanges {
		if text := b.describe(x); text != "" {
			b.printf("send %s", text)
		}
	}
}

// describe leaves out what says nothing new, such as a routine heartbeat.
func (b *scriptedBroker) describe(x *exchange) string {
	if x.printed {
		return ""
	}
	x.printed = true
	var items []string
	switch req := x.call.Req.(type) {
	case *kmsg.ConsumerGroupHeartbeatRequest:
		return b.describeHeartbeat(req)
	case *kmsg.OffsetCommitRequest:
		for _, t := range req.Topics {
			for _, p := range t.Partitions {
				items = append(items, fmt.Sprintf("%s/%d@%d", t.Topic, p.Partition, p.Offset))
			}
		}
	case *kmsg.OffsetFetchRequest:
		for _, t := range req.Topics {
			for _, p := range t.Partitions {
				items = append(items, fmt.Sprintf("%s/%d", t.Topic, p))
			}
		}
	case *kmsg.ListOffsetsRequest:
		for _, t := range req.Topics {
			for _, p := range t.Partitions {
				items = append(items, fmt.Sprintf("%s/%d", t.Topic, p.Partition))
			}
		}
	case *kmsg.FetchRequest:
		for _, t := range req.Topics {
			for _, p := range t.Partitions {
				tp := named(t.TopicID, p.Partition)
				if was, known := b.fetched[tp]; p.FetchOffset != logEnd && (!known || was != p.FetchOffset) {
					items = append(items, fmt.Sprintf("%v@%d", tp, p.FetchOffset))
				}
				b.fetched[tp] = p.FetchOffset
			}
		}
		slices.Sort(items)
	}
	if len(items) == 0 {
		return ""
	}
	return kmsg.NameForKey(x.call.Req.Key()) + " " + strings.Join(items, " ")
}

func (b *scriptedBroker) describeHeartbeat(req *kmsg.ConsumerGroupHeartbeatRequest) string {
	var owned []kafka.TopicPartition
	for _, t := range req.Topics {
		for _, p := range t.Partitions {
			owned = append(owned, named(t.TopicID, p))
		}
	}
	switch {
	case req.MemberEpoch < 0:
		return "a heartbeat that leaves the group"
	case req.MemberEpoch == 0:
		b.owned = "[]"
		return "a heartbeat that joins the group"
	case req.Topics == nil || fmt.Sprint(owned) == b.owned:
		return ""
	}
	b.owned = fmt.Sprint(owned)
	return "a heartbeat that owns " + b.owned
}

func (b *scriptedBroker) answer(req kmsg.Request) kmsg.Response {
	switch req := req.(type) {
	case *kmsg.MetadataRequest:
		resp := &kmsg.MetadataResponse{Brokers: []kmsg.MetadataResponseBroker{{Host: "broker", Port: 9092}}}
		for _, t := range req.Topics {
			resp.Topics = append(resp.Topics, kmsg.MetadataResponseTopic{
				Topic: t.Topic, TopicID: topicID(*t.Topic), Partitions: []kmsg.MetadataResponseTopicPartition{{}, {Partition: 1}, {Partition: 2}},
			})
		}
		return resp
	case *kmsg.FindCoordinatorRequest:
		return &kmsg.FindCoordinatorResponse{Host: "broker", Port: 9092}
	case *kmsg.ConsumerGroupHeartbeatRequest:
		return b.heartbeat(req)
	case *kmsg.FetchRequest:
		resp, _ := b.fetch(req)
		return resp
	}
	return b.answerOffsets(req)
}

func (b *scriptedBroker) heartbeat(req *kmsg.ConsumerGroupHeartbeatRequest) kmsg.Response {
	b.evicted = b.evicted && req.MemberEpoch > 0
	if b.evicted {
		return &kmsg.ConsumerGroupHeartbeatResponse{ErrorCode: int16(sarama.ErrUnknownMemberId)}
	}
	assignment := &kmsg.ConsumerGroupHeartbeatResponseAssignment{}
	for _, tp := range b.assigned {
		assignment.Topics = append(assignment.Topics,
			kmsg.ConsumerGroupHeartbeatResponseAssignmentTopic{TopicID: topicID(tp.Topic), Partitions: []int32{tp.Partition}})
	}
	return &kmsg.ConsumerGroupHeartbeatResponse{MemberEpoch: b.epoch, HeartbeatIntervalMillis: 200, Assignment: assignment}
}

func (b *scriptedBroker) answerOffsets(req kmsg.Request) kmsg.Response {
	resp := req.ResponseKind()
	switch resp := resp.(type) {
	case *kmsg.OffsetCommitResponse:
		for _, t := range req.(*kmsg.OffsetCommitRequest).Topics {
			topic := kmsg.OffsetCommitResponseTopic{TopicID: t.TopicID}
			for _, p := range t.Partitions {
				b.stored[named(t.TopicID, p.Partition)] = p.Offset
				topic.Partitions = append(topic.Partitions, kmsg.OffsetCommitResponseTopicPartition{Partition: p.Partition})
			}
			resp.Topics = append(resp.Topics, topic)
		}
	case *kmsg.OffsetFetchResponse:
		for _, t := range req.(*kmsg.OffsetFetchRequest).Topics {
			topic := kmsg.OffsetFetchResponseTopic{Topic: t.Topic}
			for _, p := range t.Partitions {
				offset, known := b.stored[named(topicID(t.Topic), p)]
				if !known {
					offset = -1
				}
				topic.Partitions = append(topic.Partitions, kmsg.OffsetFetchResponseTopicPartition{Partition: p, Offset: offset, LeaderEpoch: -1})
			}
			resp.Topics = append(resp.Topics, topic)
		}
	case *kmsg.ListOffsetsResponse:
		for _, t := range req.(*kmsg.ListOffsetsRequest).Topics {
			topic := kmsg.ListOffsetsResponseTopic{Topic: t.Topic}
			for _, p := range t.Partitions {
				offset := int64(logEnd)
				if p.Timestamp == kafka.Earliest {
					offset = b.start[named(topicID(t.Topic), p.Partition)]
				}
				topic.Partitions = append(topic.Partitions, kmsg.ListOffsetsResponseTopicPartition{Partition: p.Partition, Offset: offset})
			}
			resp.Topics = append(resp.Topics, topic)
		}
	}
	return resp
}

// fetch answers with batch headers alone, which is all that the loop reads.
func (b *scriptedBroker) fetch(req *kmsg.FetchRequest) (resp *kmsg.FetchResponse, hasNews bool) {
	resp = &kmsg.FetchResponse{}
	for _, t := range req.Topics {
		topic := kmsg.FetchResponseTopic{TopicID: t.TopicID}
		for _, asked := range t.Partitions {
			p, from := kmsg.NewFetchResponseTopicPartition(), asked.FetchOffset
			p.Partition, p.HighWatermark = asked.Partition, logEnd
			if n := int32(logEnd - from); n < 0 || from < b.start[named(t.TopicID, p.Partition)] {
				p.ErrorCode = int16(sarama.ErrOffsetOutOfRange)
			} else if n > 0 {
				p.RecordBatches = (&kmsg.RecordBatch{FirstOffset: from, Length: 49, Magic: 2, LastOffsetDelta: n - 1, NumRecords: n}).AppendTo(nil)
			}
			hasNews = hasNews || from != logEnd
			topic.Partitions = append(topic.Partitions, p)
		}
		resp.Topics = append(resp.Topics, topic)
	}
	return resp, hasNews
}
