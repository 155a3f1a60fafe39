package membership_test

import (
	"io"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/membership"
)

// classicHeir returns a static member that has been handed a/0 of three partitions.
func classicHeir(t *testing.T, leads bool) *classicScript {
	t.Helper()
	s := classicStart(t, classicStatic)
	join := s.join()
	resp := classicJoinReply(join, 4)
	if leads {
		resp = classicElect(join, 4)
		resp.SkipAssignment = true
	}
	s.reply(join, resp)
	s.grant(s.sync(), "a", 0)
	s.silent(wire.ConnCoordinator)
	s.metadata(map[string]int32{"a": 3})
	return s
}

func (s *classicScript) describe() *membership.Request {
	s.t.Helper()
	return s.expect(wire.ConnCoordinator, &kmsg.DescribeGroupsRequest{})
}

type classicDescribed = kmsg.DescribeGroupsResponseGroupMember

// classicShare describes a member that wants topic "a".
func classicShare(given, claimed []int32) classicDescribed {
	meta := kmsg.ConsumerMemberMetadata{
		Version: 1, Topics: []string{"a"}, OwnedPartitions: []kmsg.ConsumerMemberMetadataOwnedPartition{{Topic: "a", Partitions: claimed}},
	}
	assignment := kmsg.ConsumerMemberAssignment{Topics: []kmsg.ConsumerMemberAssignmentTopic{{Topic: "a", Partitions: given}}}
	return classicDescribed{ProtocolMetadata: meta.AppendTo(nil), MemberAssignment: assignment.AppendTo(nil)}
}

func classicGroup(state string, other classicDescribed) *kmsg.DescribeGroupsResponse {
	members := []classicDescribed{classicShare([]int32{0}, nil), other}
	return &kmsg.DescribeGroupsResponse{Groups: []kmsg.DescribeGroupsResponseGroup{{State: state, Members: members}}}
}

func TestClassicRestartedMemberAsksForARebalanceIfAPartitionHasNoReader(t *testing.T) {
	for name, other := range map[string][]int32{"the last": {1}, "one between": {2, 3}, "one hidden by a repeat": {0, 1}} {
		for _, leads := range []bool{true, false} {
			s := classicHeir(t, leads)
			s.reply(s.describe(), classicGroup("Stable", classicShare(other, nil)))
			// A follower's join starts a rebalance only if its metadata has changed.
			require.Equal(t, !leads, classicSubscription(t, s.join()).Generation == 4, name)
		}
	}
}

func TestClassicRestartedMemberStaysPutUnlessItSeesAnUnreadPartition(t *testing.T) {
	refused := &kmsg.DescribeGroupsResponse{Groups: []kmsg.DescribeGroupsResponseGroup{{ErrorCode: int16(sarama.ErrGroupAuthorizationFailed)}}}
	for name, resp := range map[string]*kmsg.DescribeGroupsResponse{
		"all are read":         classicGroup("Stable", classicShare([]int32{1, 2}, nil)),
		"one is being revoked": classicGroup("Stable", classicShare([]int32{1}, []int32{1, 2})),
		"a rebalance is on":    classicGroup("PreparingRebalance", classicDescribed{}),
		"an unreadable share":  classicGroup("Stable", classicDescribed{MemberAssignment: []byte{1}}),
		"no group":             {},
		"a refusal":            refused,
	} {
		t.Run(name, func(t *testing.T) {
			s := classicHeir(t, false)
			s.reply(s.describe(), resp)
			s.beat(0)
			s.silent(wire.ConnJoin, wire.ConnCoordinator)
			require.True(t, s.Settled(s.now))
			require.NoError(t, s.TakeOutput().Report)

			s.metadata(map[string]int32{"a": 4})
			s.silent(wire.ConnJoin) // that is the leader's business
		})
	}
}

func TestClassicStaticLeaderChecksItsOwnPlanOnlyIfTheBrokerMayHaveIgnoredIt(t *testing.T) {
	for version, due := range map[int16]bool{8: true, 9: false} {
		s := classicStart(t, classicStatic)
		join := s.join()
		s.Handle(s.now, join, wire.Reply{Resp: classicElect(join, 4), Version: version})
		s.metadata(map[string]int32{"a": 3})
		s.work()
		s.grant(s.sync(), "a", 0)
		require.Equal(t, due, s.Next(s.now, wire.ConnCoordinator) != nil)
	}
}

func TestClassicPlanCheckIsRetriedAFewTimesBetweenHeartbeats(t *testing.T) {
	s := classicHeir(t, true)
	for range 8 {
		require.False(t, s.Settled(s.now))
		s.drop(s.describe(), io.EOF)
		s.silent(wire.ConnCoordinator)
		s.beat(0)
	}
	s.silent(wire.ConnCoordinator, wire.ConnJoin)
	require.True(t, s.Settled(s.now))
}

func TestClassicPlanCheckOutlivesAFailedSyncButNotANewGeneration(t *testing.T) {
	for generation, due := range map[int32]bool{4: true, 5: false} {
		s := classicStart(t, classicStatic)
		s.follow(s.join(), 4)
		s.drop(s.sync(), io.EOF)
		s.sleep()
		s.follow(s.join(), generation)
		s.grant(s.sync(), "a", 0)
		s.metadata(map[string]int32{"a": 3})
		require.Equal(t, due, s.Next(s.now, wire.ConnCoordinator) != nil)
	}
}
