package share

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
)

// The scripts read topic t, with locks of 30 s and a max poll interval of 70 s.
// After each command the machine takes a turn, and its output and requests are printed.
//
//	assign 0=A 1=B                     partitions and their leaders
//	want N [spare=N]                   stands until records arrive
//	reply A [error=CODE] [lost]        with a line for each partition, such as
//	                                   "0 records=0-3 empty=4-4 unreadable=5-6 ack=CODE error=CODE"
//	accept|release|reject|start P F-L  of the partition's latest acquisition, or acquisition=N
//	flush, close, abandon, status, wait D
func TestSessions(t *testing.T) {
	runScripts(t, "testdata/sessions", func(s *script) func() {
		cfg := Config{MaxWait: 500 * time.Millisecond, MinBytes: 1, MaxBytes: 1 << 20, MaxHold: 70 * time.Second}
		x := &sessionScript{script: s, ss: NewSessions(cfg), flights: map[string]*Request{}, latest: map[int32]Acquisition{}}
		return x.command
	})
}

var topicID = kafka.TopicID{1}

type sessionScript struct {
	*script
	ss      *Sessions
	want    Want
	flights map[string]*Request

	acquisitions Acquisition
	latest       map[int32]Acquisition
	flush        *uint64
}

func (x *sessionScript) command() {
	args := x.d.CmdArgs
	switch x.d.Cmd {
	case "assign":
		var targets []Target
		for _, arg := range args {
			targets = append(targets, Target{"t", PartitionID{topicID, int32(x.parseInt(arg.Key))}, arg.Vals[0]})
		}
		x.ss.Assign(x.now, targets)
	case "want":
		x.want = Want{Records: x.parseInt(args[0].Key), Spare: x.number("spare")}
	case "reply":
		x.reply(args[0].Key)
	case "start":
		x.ss.Start(x.now, x.span())
	case "accept", "release", "reject":
		ack := map[string]AckType{"accept": Accept, "release": Release, "reject": Reject}[x.d.Cmd]
		if missing := x.ss.Acknowledge(x.now, x.span(), ack); missing.Records > 0 {
			x.printf("not locked: %d from offset %d", missing.Records, missing.First)
		}
	case "flush":
		x.flush = new(x.ss.Flush(x.now))
	case "close":
		x.ss.Close(x.now)
	case "abandon":
		x.ss.Abandon()
	case "status":
		for _, p := range x.ss.Status() {
			x.printf("%v held=%d pending=%d", p.TopicPartition, p.Held, p.Pending)
		}
		x.printf("closed=%v", x.ss.Closed())
	}
	x.turn()
}

func (x *sessionScript) offsets(text string) (first, last int64) {
	from, to, _ := strings.Cut(text, "-")
	return int64(x.parseInt(from)), int64(x.parseInt(to))
}

func (x *sessionScript) span() Span {
	index := int32(x.parseInt(x.d.CmdArgs[0].Key))
	span := Span{TopicPartition: kafka.TopicPartition{Topic: "t", Partition: index}, Acquisition: x.latest[index]}
	if x.d.HasArg("acquisition") {
		span.Acquisition = Acquisition(x.number("acquisition"))
	}
	span.First, span.Last = x.offsets(x.d.CmdArgs[1].Key)
	return span
}

func (x *sessionScript) reply(addr string) {
	req := x.flights[addr]
	require.NotNil(x.t, req, "%s: no request is in flight", x.d.Pos)
	delete(x.flights, addr)
	reply := Reply{LockTime: 30 * time.Second}
	if x.d.HasArg("error") {
		reply.Err = x.code(x.text("error"))
	}
	if x.d.HasArg("lost") {
		reply.Err = &fault.Broker{Addr: addr, Err: io.EOF}
	}
	for _, p := range req.session.partitions {
		reply.Partitions = append(reply.Partitions, PartitionReply{PartitionID: p.id})
	}
	for line := range strings.Lines(x.d.Input) {
		reply.Partitions = append(reply.Partitions, x.partitionReply(strings.Fields(line)))
	}
	x.ss.Handle(x.now, req, reply)
}

func (x *sessionScript) partitionReply(fields []string) PartitionReply {
	part := PartitionReply{PartitionID: PartitionID{topicID, int32(x.parseInt(fields[0]))}}
	for _, field := range fields[1:] {
		key, value, _ := strings.Cut(field, "=")
		switch key {
		case "ack":
			part.AckErr = x.code(value)
		case "error":
			part.Err = x.code(value)
		default:
			r := Range{Content: map[string]Content{"records": Records, "empty": Empty, "unreadable": Unreadable}[key]}
			r.First, r.Last = x.offsets(value)
			part.Ranges = append(part.Ranges, r)
			if r.Content == Unreadable {
				part.DecodeErr = fault.ErrCorrupt
			}
		}
	}
	if len(part.Ranges) > 0 {
		x.acquisitions++
		part.Acquisition, x.latest[part.Index], x.want = x.acquisitions, x.acquisitions, Want{}
	}
	return part
}

func (x *sessionScript) turn() {
	x.ss.Tick(x.now)
	out := x.ss.TakeOutput()
	for _, r := range out.Results {
		if r.Err == nil {
			x.printf("%v: %d from offset %d: %v", r.TopicPartition, r.Records, r.First, r.Ack)
		} else {
			x.printf("%v: %d from offset %d: %v, but %s", r.TopicPartition, r.Records, r.First, r.Ack, describe(r.Err))
		}
	}
	for _, span := range out.Lost {
		x.printf("take back %v %d-%d", span.TopicPartition, span.First, span.Last)
	}
	for _, acquisition := range out.Acquired {
		x.printf("deliver acquisition %d", acquisition)
	}
	for _, addr := range out.Drop {
		x.printf("hang up on %s", addr)
	}
	for _, err := range out.Warnings {
		x.printf("warning: %s", describe(err))
	}
	for _, err := range out.Errors {
		x.printf("error: %s", describe(err))
	}
	if out.StaleMetadata {
		x.printf("refresh the metadata")
	}
	for _, req := range x.ss.Next(x.now, x.want) {
		x.flights[req.Addr] = req
		x.printf("%s <- %s", req.Addr, describeRequest(req.Req))
	}
	if x.flush != nil && x.ss.Answered(*x.flush) {
		x.flush = nil
		x.printf("flushed")
	}
}

func describeRequest(request kmsg.Request) string {
	var b strings.Builder
	batch := func(first, last int64, types []int8) { fmt.Fprintf(&b, " %v=%d-%d", AckType(types[0]), first, last) }
	switch req := request.(type) {
	case *kmsg.ShareFetchRequest:
		fmt.Fprintf(&b, "fetch epoch=%d records=%d wait=%dms", req.ShareSessionEpoch, req.MaxRecords, req.MaxWaitMillis)
		if req.ShareAcquireMode == acquireWholeBatches {
			b.WriteString(" whole-batches")
		}
		for _, topic := range req.Topics {
			for _, p := range topic.Partitions {
				fmt.Fprintf(&b, " t/%d", p.Partition)
				for _, ack := range p.AcknowledgementBatches {
					batch(ack.FirstOffset, ack.LastOffset, ack.AcknowledgeTypes)
				}
			}
		}
		for _, topic := range req.ForgottenTopicsData {
			fmt.Fprintf(&b, " forget=%v", topic.Partitions)
		}
	case *kmsg.ShareAcknowledgeRequest:
		fmt.Fprintf(&b, "acknowledge epoch=%d", req.ShareSessionEpoch)
		if req.IsRenewAck {
			b.WriteString(" is-renewal")
		}
		for _, topic := range req.Topics {
			for _, p := range topic.Partitions {
				fmt.Fprintf(&b, " t/%d", p.Partition)
				for _, ack := range p.AcknowledgementBatches {
					batch(ack.FirstOffset, ack.LastOffset, ack.AcknowledgeTypes)
				}
			}
		}
	}
	return b.String()
}
