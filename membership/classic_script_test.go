package membership_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/membership"
)

const (
	classicInterval  = 3 * time.Second
	classicSession   = 30 * time.Second
	classicRebalance = 2 * time.Minute
)

// classicScript drives one member by hand. The test plays the coordinator.
type classicScript struct {
	*membership.Classic
	t    *testing.T
	now  time.Time
	held membership.Set
}

func classicCooperative(cfg *membership.Config) {
	cfg.Strategies = []sarama.BalanceStrategy{sarama.NewBalanceStrategyCooperativeSticky()}
}

func classicStatic(cfg *membership.Config) { cfg.InstanceID = "host-1" }

func classicUsing(strategies ...sarama.BalanceStrategy) func(*membership.Config) {
	return func(cfg *membership.Config) { cfg.Strategies = strategies }
}

// classicStart returns a member that has subscribed to topic "a".
func classicStart(t *testing.T, options ...func(*membership.Config)) *classicScript {
	t.Helper()
	cfg := membership.Config{
		Group: "g", HeartbeatInterval: classicInterval, SessionTimeout: classicSession, RebalanceTimeout: classicRebalance,
	}
	for _, option := range options {
		option(&cfg)
	}
	s := &classicScript{Classic: membership.NewClassic(cfg), t: t, now: time.Unix(1_000_000, 0), held: membership.Set{}}
	s.subscribe("a")
	return s
}

// classicFollower returns member "m" in generation 1, holding a/0 and a/1.
func classicFollower(t *testing.T, options ...func(*membership.Config)) *classicScript {
	t.Helper()
	s := classicStart(t, options...)
	s.follow(s.join(), 1)
	s.grant(s.sync(), "a", 0, 1)
	s.takeUp()
	s.TakeOutput()
	return s
}

func (s *classicScript) subscribe(topics ...string) {
	s.Subscribe(membership.Subscription{Topics: topics})
}

func (s *classicScript) pass(d time.Duration) {
	s.now = s.now.Add(d)
	s.Tick(s.now)
}

// sleep passes the time until the member's next alarm, and returns it.
func (s *classicScript) sleep() time.Duration {
	s.t.Helper()
	alarm := backoff.Alarm{Now: s.now}
	s.Wake(&alarm)
	require.False(s.t, alarm.At.IsZero(), "no alarm is set")
	d := alarm.At.Sub(s.now)
	s.pass(d)
	return d
}

func (s *classicScript) expect(conn wire.ConnKind, kind kmsg.Request) *membership.Request {
	s.t.Helper()
	req := s.Next(s.now, conn)
	require.NotNil(s.t, req, "no %T is due", kind)
	require.IsType(s.t, kind, req.Req)
	return req
}

func (s *classicScript) join() *membership.Request {
	s.t.Helper()
	return s.expect(wire.ConnJoin, &kmsg.JoinGroupRequest{})
}

func (s *classicScript) sync() *membership.Request {
	s.t.Helper()
	return s.expect(wire.ConnJoin, &kmsg.SyncGroupRequest{})
}

func (s *classicScript) heartbeat() *membership.Request {
	s.t.Helper()
	return s.expect(wire.ConnCoordinator, &kmsg.HeartbeatRequest{})
}

func (s *classicScript) leave() *membership.Request {
	s.t.Helper()
	return s.expect(wire.ConnCoordinator, &kmsg.LeaveGroupRequest{})
}

func (s *classicScript) silent(conns ...wire.ConnKind) {
	s.t.Helper()
	for _, conn := range conns {
		require.Nil(s.t, s.Next(s.now, conn), "conn %d", conn)
	}
}

// beat answers the heartbeat that is due an interval from now.
func (s *classicScript) beat(code sarama.KError) {
	s.t.Helper()
	s.pass(classicInterval)
	s.answer(s.heartbeat(), code)
}

func (s *classicScript) reply(req *membership.Request, resp kmsg.Response) {
	s.Handle(s.now, req, wire.Reply{Resp: resp, Version: req.MaxVersion})
}

func (s *classicScript) answer(req *membership.Request, code sarama.KError) {
	resp := req.Req.ResponseKind()
	switch r := resp.(type) {
	case *kmsg.JoinGroupResponse:
		r.ErrorCode = int16(code)
	case *kmsg.SyncGroupResponse:
		r.ErrorCode = int16(code)
	case *kmsg.HeartbeatResponse:
		r.ErrorCode = int16(code)
	case *kmsg.LeaveGroupResponse:
		r.Members = []kmsg.LeaveGroupResponseMember{{ErrorCode: int16(code)}}
	}
	s.reply(req, resp)
}

func (s *classicScript) drop(req *membership.Request, cause error) {
	s.Handle(s.now, req, wire.Reply{Err: &fault.Broker{Addr: "b:9092", Err: cause}})
}

func classicJoinReply(req *membership.Request, generation int32) *kmsg.JoinGroupResponse {
	return &kmsg.JoinGroupResponse{
		MemberID: "m", LeaderID: "other", Generation: generation,
		Protocol: &classicAs[*kmsg.JoinGroupRequest](req).Protocols[0].Name,
	}
}

func (s *classicScript) follow(req *membership.Request, generation int32) {
	s.reply(req, classicJoinReply(req, generation))
}

func (s *classicScript) grant(req *membership.Request, topic string, indexes ...int32) {
	msg := kmsg.ConsumerMemberAssignment{Topics: []kmsg.ConsumerMemberAssignmentTopic{{Topic: topic, Partitions: indexes}}}
	s.reply(req, &kmsg.SyncGroupResponse{MemberAssignment: msg.AppendTo(nil)})
}

// takeUp holds all of the target.
func (s *classicScript) takeUp() {
	for p := range s.Target() {
		s.Hold(p)
		s.held[p] = struct{}{}
	}
}

// giveUp releases whatever is held outside the target.
func (s *classicScript) giveUp() {
	for p := range s.held {
		if _, stays := s.Target()[p]; !stays {
			s.Release(p)
			delete(s.held, p)
		}
	}
}

// work runs the plans that the member hands out, and returns their number.
func (s *classicScript) work() (n int) {
	s.t.Helper()
	for s.Tick(s.now); ; n++ {
		out := s.TakeOutput()
		require.NoError(s.t, out.Fatal)
		if out.Plan == nil {
			return n
		}
		s.Planned(s.now, out.Plan())
	}
}

func (s *classicScript) metadata(counts map[string]int32) {
	s.Metadata(s.now, s.Watched(), counts)
	s.Tick(s.now)
}

func (s *classicScript) target() []string { return classicNames(s.Target()) }

func (s *classicScript) identity() membership.Identity {
	s.t.Helper()
	id, ok := s.Identity()
	require.True(s.t, ok, "no identity")
	return id
}

func classicNames(set membership.Set) (names []string) {
	for p := range maps.Keys(set) {
		names = append(names, fmt.Sprintf("%s/%d", p.Topic, p.Index))
	}
	slices.Sort(names)
	return names
}

func classicAs[R kmsg.Request](req *membership.Request) R {
	typed, _ := req.Req.(R)
	return typed
}

func classicSubscription(t *testing.T, join *membership.Request) (meta kmsg.ConsumerMemberMetadata) {
	t.Helper()
	require.NoError(t, meta.ReadFrom(classicAs[*kmsg.JoinGroupRequest](join).Protocols[0].Metadata))
	return meta
}

func classicOwned(t *testing.T, join *membership.Request) (owned []int32) {
	t.Helper()
	for _, topic := range classicSubscription(t, join).OwnedPartitions {
		owned = append(owned, topic.Partitions...)
	}
	return owned
}
