package membership_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/membership"
)

// classicElect makes the reply that elects "m" to lead itself and the others.
func classicElect(join *membership.Request, generation int32, others ...kmsg.ConsumerMemberMetadata) *kmsg.JoinGroupResponse {
	resp := classicJoinReply(join, generation)
	resp.LeaderID = "m"
	resp.Members = []kmsg.JoinGroupResponseMember{
		{MemberID: "m", ProtocolMetadata: classicAs[*kmsg.JoinGroupRequest](join).Protocols[0].Metadata},
	}
	for i, meta := range others {
		resp.Members = append(resp.Members, kmsg.JoinGroupResponseMember{MemberID: fmt.Sprint("o", i), ProtocolMetadata: meta.AppendTo(nil)})
	}
	return resp
}

// lead takes a member that has sent its join through a round as the leader.
func (s *classicScript) lead(resp *kmsg.JoinGroupResponse, join *membership.Request, counts map[string]int32) {
	s.t.Helper()
	s.reply(join, resp)
	s.metadata(counts)
	s.work()
	sync := s.sync()
	s.reply(sync, &kmsg.SyncGroupResponse{MemberAssignment: classicAs[*kmsg.SyncGroupRequest](sync).GroupAssignment[0].MemberAssignment})
}

// classicRound takes a group through a rebalance, which the first member leads.
// It fails if a partition is given out while another member holds it.
func classicRound(t *testing.T, group []*classicScript, generation int32, counts map[string]int32) {
	t.Helper()
	var joins []*membership.Request
	var listed []kmsg.JoinGroupResponseMember
	for i, s := range group {
		if s.Status().State == membership.StateStable {
			s.beat(sarama.ErrRebalanceInProgress)
		}
		s.giveUp()
		s.work()
		joins = append(joins, s.join())
		listed = append(listed, kmsg.JoinGroupResponseMember{
			MemberID: fmt.Sprint("m", i), ProtocolMetadata: classicAs[*kmsg.JoinGroupRequest](joins[i]).Protocols[0].Metadata,
		})
	}
	var plan []kmsg.SyncGroupRequestGroupAssignment
	for i, s := range group {
		resp := classicJoinReply(joins[i], generation)
		resp.MemberID, resp.LeaderID = listed[i].MemberID, "m0"
		if i == 0 {
			resp.Members = listed
		}
		s.reply(joins[i], resp)
		s.metadata(counts)
		s.work()
		sync := s.sync()
		plan = append(plan, classicAs[*kmsg.SyncGroupRequest](sync).GroupAssignment...)
		s.reply(sync, &kmsg.SyncGroupResponse{MemberAssignment: plan[i].MemberAssignment})
		s.takeUp()
	}
	held := classicHeld(group)
	require.Equal(t, slices.Compact(slices.Clone(held)), held, "a partition has two owners")
}

func classicHeld(group []*classicScript) (held []string) {
	for _, s := range group {
		held = append(held, classicNames(s.held)...)
	}
	slices.Sort(held)
	return held
}

func TestClassicGroupSharesAllPartitions(t *testing.T) {
	cooperative, eager := classicCooperative, func(*membership.Config) {}
	sticky, ranged := classicUsing(sarama.NewBalanceStrategySticky()), classicUsing(sarama.NewBalanceStrategyRange())
	robin := classicUsing(sarama.NewBalanceStrategyRoundRobin())
	for name, tc := range map[string]struct {
		members []func(*membership.Config)
		sticks  bool
	}{
		"default":      {[]func(*membership.Config){eager, eager, eager}, true},
		"cooperative":  {[]func(*membership.Config){cooperative, cooperative, cooperative}, true},
		"eager leader": {[]func(*membership.Config){eager, cooperative, cooperative}, true},
		"sticky":       {[]func(*membership.Config){sticky, sticky, sticky}, true},
		"range":        {[]func(*membership.Config){ranged, ranged, ranged}, false},
		"round-robin":  {[]func(*membership.Config){robin, robin, robin}, false},
	} {
		t.Run(name, func(t *testing.T) {
			var group []*classicScript
			var generation int32
			for _, option := range tc.members {
				var before [][]string
				for _, s := range group {
					before = append(before, s.target())
				}
				group = append(group, classicStart(t, option))
				for rounds := 0; slices.ContainsFunc(group, classicUnstable); rounds++ {
					require.Less(t, rounds, 2)
					generation++
					classicRound(t, group, generation, map[string]int32{"a": 12})
				}
				require.Len(t, classicHeld(group), 12)
				for i, s := range group {
					require.Len(t, s.Target(), 12/len(group))
					if tc.sticks && i < len(before) {
						require.Subset(t, before[i], s.target())
					}
				}
			}
		})
	}
}

func classicUnstable(s *classicScript) bool { return s.Status().State != membership.StateStable }

func TestClassicLeaderPlansOnlyWithFreshMetadataForTheWholeGroup(t *testing.T) {
	s := classicStart(t)
	join := s.join()
	s.reply(join, classicElect(join, 1, kmsg.ConsumerMemberMetadata{Topics: []string{"b"}}))
	require.True(t, s.TakeOutput().Refresh)
	require.True(t, s.Status().Leader)
	require.Equal(t, []string{"a", "b"}, s.Watched())

	counts := map[string]int32{"a": 1, "b": 1}
	s.Metadata(s.now.Add(-time.Millisecond), []string{"a", "b"}, counts)
	s.Metadata(s.now, []string{"a"}, counts)
	require.Zero(t, s.work())
	s.silent(wire.ConnJoin)
	s.sleep()
	require.True(t, s.TakeOutput().Refresh)
	s.metadata(counts)
	require.Equal(t, 1, s.work())
	require.Len(t, classicAs[*kmsg.SyncGroupRequest](s.sync()).GroupAssignment, 2)
}

func TestClassicLeaderJoinsAgainWhenAFollowersTopicChanges(t *testing.T) {
	for _, tc := range []struct{ before, after int32 }{{0, 1}, {1, 2}, {1, 0}} {
		counts := func(b int32) map[string]int32 {
			if b == 0 {
				return map[string]int32{"a": 1}
			}
			return map[string]int32{"a": 1, "b": b, "unrelated": b}
		}
		s := classicStart(t)
		join := s.join()
		s.lead(classicElect(join, 1, kmsg.ConsumerMemberMetadata{Topics: []string{"b"}}), join, counts(tc.before))
		s.metadata(counts(tc.before))
		s.Metadata(s.now, []string{"a"}, map[string]int32{"a": 1})
		s.silent(wire.ConnJoin)
		s.metadata(counts(tc.after))
		s.join()
	}
}

func TestClassicLeaderRetriesWhenNobodyReleasesAWithheldPartition(t *testing.T) {
	s := classicStart(t, classicCooperative)
	join := s.join()
	s.lead(classicElect(join, 2, kmsg.ConsumerMemberMetadata{
		Version: 3, Topics: []string{"a"}, Generation: 1,
		OwnedPartitions: []kmsg.ConsumerMemberMetadataOwnedPartition{{Topic: "a", Partitions: []int32{0, 1}}},
	}), join, map[string]int32{"a": 2})
	require.Empty(t, s.target())
	for range classicSession / classicInterval {
		s.silent(wire.ConnJoin)
		s.beat(sarama.ErrNoError)
		require.False(t, s.Settled(s.now))
	}
	s.join()
}

func TestClassicRestartedLeaderSkipsThePlanButWatches(t *testing.T) {
	for _, version := range []int16{8, 9} {
		s := classicStart(t, classicStatic)
		join := s.join()
		resp := classicJoinReply(join, 4) // before v9, it is told that it follows
		if version == 9 {
			resp = classicElect(join, 4)
			resp.SkipAssignment = true
		}
		s.Handle(s.now, join, wire.Reply{Resp: resp, Version: version})
		sync := s.sync()
		require.Empty(t, classicAs[*kmsg.SyncGroupRequest](sync).GroupAssignment)
		s.grant(sync, "a", 0, 1)
		s.metadata(map[string]int32{"a": 2})
		require.Zero(t, s.work())
		s.silent(wire.ConnJoin)
		s.metadata(map[string]int32{"a": 3})
		s.join()
	}
}

func TestClassicIgnoresThePlanOfAnAbandonedRound(t *testing.T) {
	s := classicStart(t)
	join := s.join()
	s.reply(join, classicElect(join, 1))
	s.metadata(map[string]int32{"a": 1})
	stale := s.TakeOutput().Plan
	s.beat(sarama.ErrUnknownMemberId)
	s.Planned(s.now, stale())
	join = s.join()
	s.lead(classicElect(join, 2), join, map[string]int32{"a": 2})
	require.Equal(t, []string{"a/0", "a/1"}, s.target())
}

// classicSpy is a user's strategy that records its calls, and panics in one.
type classicSpy struct {
	calls   []string
	panicIn string
}

func (s *classicSpy) called(name string) {
	if s.calls = append(s.calls, name); name == s.panicIn {
		panic(errors.New("boom"))
	}
}

func (s *classicSpy) Name() string { s.called("Name"); return "spy" }

func (s *classicSpy) SubscriptionUserData([]string) ([]byte, error) {
	s.called("SubscriptionUserData")
	return []byte("load"), nil
}

func (s *classicSpy) Plan(m map[string]sarama.ConsumerGroupMemberMetadata, topics map[string][]int32) (sarama.BalanceStrategyPlan, error) {
	s.called("Plan")
	return sarama.NewBalanceStrategyRange().Plan(m, topics)
}

func (s *classicSpy) AssignmentData(string, map[string][]int32, int32) ([]byte, error) {
	s.called("AssignmentData")
	return nil, nil
}

func (s *classicSpy) OnAssignment(*sarama.ConsumerGroupMemberAssignment, int32) {
	s.called("OnAssignment")
}

// run drives a lone leader through a round and into the next join, and fails if
// the strategy is called outside a plan. It returns the member's fatal error.
func (s *classicSpy) run(script *classicScript) error {
	for joins := 0; joins < 2; {
		calls := len(s.calls)
		script.metadata(map[string]int32{"a": 1})
		if req := script.Next(script.now, wire.ConnJoin); req != nil {
			if classicAs[*kmsg.JoinGroupRequest](req) == nil {
				script.grant(req, "a", 0)
				script.subscribe("a", "b")
			} else if joins++; joins == 1 {
				require.Equal(script.t, "load", string(classicSubscription(script.t, req).UserData))
				script.reply(req, classicElect(req, 1))
			}
		}
		require.Len(script.t, s.calls, calls)
		if out := script.TakeOutput(); out.Fatal != nil {
			return out.Fatal
		} else if out.Plan != nil {
			script.Planned(script.now, out.Plan())
		}
	}
	return nil
}

func TestClassicRunsAUsersStrategyOnlyInPlansAndInOrder(t *testing.T) {
	spy := &classicSpy{}
	s := classicStart(t, classicUsing(spy))
	require.Empty(t, spy.calls)
	require.NoError(t, spy.run(s))
	require.Equal(t, []string{
		"Name", "SubscriptionUserData", "Plan", "AssignmentData", "OnAssignment", "Name", "SubscriptionUserData",
	}, spy.calls)
}

func TestClassicStrategyThatPanicsIsFatal(t *testing.T) {
	for hook, joined := range map[string]bool{
		"Name": false, "SubscriptionUserData": false, "Plan": true, "AssignmentData": true, "OnAssignment": true,
	} {
		spy := &classicSpy{panicIn: hook}
		s := classicStart(t, classicUsing(spy))
		require.ErrorContains(t, spy.run(s), "boom", hook)
		if joined {
			s.answer(s.leave(), sarama.ErrNoError) // the others need not wait for its session
		}
		s.silent(wire.ConnCoordinator, wire.ConnJoin)
		require.Equal(t, membership.StateFailed, s.Status().State)
	}
}

func TestClassicStrategyThatHangsIsFatal(t *testing.T) {
	s := classicStart(t, classicUsing(&classicSpy{}))
	s.silent(wire.ConnJoin)
	require.Equal(t, classicRebalance, s.sleep())
	require.ErrorContains(t, s.TakeOutput().Fatal, "has not returned")
}
