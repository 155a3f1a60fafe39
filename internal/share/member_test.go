package share

import (
	"io"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

// The commands, after each of which the heartbeat that is due is sent:
//
//	subscribe [topics=(a,b)]
//	reply [epoch=N] [assign=(0,1)] [error=CODE] [lost]
//	wait D
//	status
func TestMember(t *testing.T) {
	runScripts(t, "testdata/member", func(s *script) func() {
		m := NewMember(Identity{Group: "g", MemberID: "m", Rack: "r"})
		return func() {
			switch s.d.Cmd {
			case "subscribe":
				m.Subscribe(strings.FieldsFunc(s.text("topics"), func(r rune) bool { return r == ',' }))
			case "reply":
				verdict := m.Handle(s.now, heartbeatReply(s))
				if verdict != Accepted {
					names := [...]string{Retrying: "retrying", Rediscover: "rediscover", Refused: "refused", Failed: "failed"}
					s.printf("%s: %s", names[verdict], describe(m.Status().Err))
				}
			case "status":
				s.printf("joined=%v active=%v partitions=%d", m.Joined(), m.Active(), len(m.Assignment()))
			}
			if call := m.Next(s.now); call != nil {
				req := call.Req.(*kmsg.ShareGroupHeartbeatRequest)
				s.printf("heartbeat epoch=%d topics=%v rack=%v", req.MemberEpoch, req.SubscribedTopicNames, req.RackID != nil)
			} else if s.d.Cmd == "reply" && m.Joined() && m.Status().Err == nil {
				s.printAlarm(m.Wake)
			}
		}
	})
}

func heartbeatReply(s *script) wire.Reply {
	if s.d.HasArg("lost") {
		return wire.Reply{Err: &fault.Broker{Addr: "coordinator", Err: io.EOF}}
	}
	resp := &kmsg.ShareGroupHeartbeatResponse{MemberEpoch: int32(s.number("epoch")), HeartbeatIntervalMillis: 300}
	if s.d.HasArg("error") {
		resp.ErrorCode = int16(s.code(s.text("error")))
	}
	if arg, found := s.d.Arg("assign"); found {
		topic := kmsg.ShareGroupHeartbeatResponseAssignmentTopicPartition{TopicID: kafka.TopicID{1}}
		for _, index := range arg.Vals {
			topic.Partitions = append(topic.Partitions, int32(s.parseInt(index)))
		}
		resp.Assignment = &kmsg.ShareGroupHeartbeatResponseAssignment{}
		resp.Assignment.TopicPartitions = append(resp.Assignment.TopicPartitions, topic)
	}
	return wire.Reply{Resp: resp}
}
