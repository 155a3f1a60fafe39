package assign_test

import (
	"math"
	"slices"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/assign"
)

func readBySarama(t *testing.T, data []byte) sarama.ConsumerGroupMemberMetadata {
	t.Helper()
	members, err := (&sarama.JoinGroupResponse{Members: []sarama.GroupMember{{MemberId: "m", Metadata: data}}}).GetMembers()
	require.NoError(t, err)
	return members["m"]
}

func writtenBySarama(t require.TestingT, meta sarama.ConsumerGroupMemberMetadata) []byte {
	var req sarama.JoinGroupRequest
	require.NoError(t, req.AddGroupProtocolMetadata("any", &meta))
	return req.OrderedGroupProtocols[0].Metadata
}

// owning is the metadata of a member that has had these partitions of "a" since a generation.
func owning(t require.TestingT, s sarama.BalanceStrategy, generation int32, indexes ...int32) []byte {
	standing := assign.Subscription{
		Topics: []string{"a"}, Generation: generation,
		Previous: assign.Assignment{Partitions: assign.Partitions{"a": indexes}}, PreviousGeneration: generation,
	}
	if s != sticky {
		standing.Owned = standing.Previous.Partitions
	}
	return offer(t, s).Protocols(standing)[0].Metadata
}

func TestSubscriptionHasTheBytesThatSaramaWrites(t *testing.T) {
	stickyData, err := sticky.AssignmentData("m", map[string][]int32{"b": {4}}, 6)
	require.NoError(t, err)
	protocols := offer(t, cooperative, sticky, ranged).Protocols(assign.Subscription{
		Topics: []string{"a", "b"}, Rack: "r", Owned: assign.Partitions{"b": {2, 1}, "a": {0}}, Generation: 7,
		Previous: assign.Assignment{Partitions: assign.Partitions{"b": {4}}}, PreviousGeneration: 6,
	})
	for i, userData := range [][]byte{{0, 0, 0, 7}, stickyData, nil} {
		require.Equal(t, writtenBySarama(t, sarama.ConsumerGroupMemberMetadata{
			Version: 3, Topics: []string{"a", "b"}, UserData: userData, GenerationID: 7, RackID: new("r"),
			OwnedPartitions: []*sarama.OwnedPartition{{Topic: "a", Partitions: []int32{0}}, {Topic: "b", Partitions: []int32{1, 2}}},
		}), protocols[i].Metadata, protocols[i].Name)
	}
}

func TestAssignmentHasTheBytesThatSaramaWrites(t *testing.T) {
	for _, s := range builtIns {
		share := map[string][]int32{"a": {0, 1}}
		userData, err := s.AssignmentData("m0", share, 5)
		require.NoError(t, err)
		require.Equal(t, s == sticky, userData != nil, "user data stops a conversion to KIP-848")
		var req sarama.SyncGroupRequest
		require.NoError(t, req.AddGroupAssignmentMember("m0", &sarama.ConsumerGroupMemberAssignment{Topics: share, UserData: userData}))

		plan, err := planFor(t, s, map[string]int32{"a": 2}, owning(t, s, -1))
		require.NoError(t, err)
		require.Equal(t, req.GroupAssignments[0].Assignment, plan.Assignments[0].MemberAssignment, s.Name())
	}
}

func TestLeaderHonoursTheClaimsOfEveryClient(t *testing.T) {
	topics, owned := []string{"a"}, []*sarama.OwnedPartition{{Topic: "a", Partitions: []int32{1, 3}}}
	franz := kgo.CooperativeStickyBalancer().JoinGroupMetadata(topics, map[string][]int32{"a": {1, 3}}, 4)
	var oldFranz kmsg.ConsumerMemberMetadata
	require.NoError(t, oldFranz.ReadFrom(franz))
	oldFranz.Version = 1
	future := append(writtenBySarama(t, sarama.ConsumerGroupMemberMetadata{Version: 9, Topics: topics, OwnedPartitions: owned, GenerationID: 4}), 1, 2)
	for name, data := range map[string][]byte{
		"v1":          writtenBySarama(t, sarama.ConsumerGroupMemberMetadata{Version: 1, Topics: topics, OwnedPartitions: owned, UserData: []byte{0, 0, 0, 4}}),
		"v2":          writtenBySarama(t, sarama.ConsumerGroupMemberMetadata{Version: 2, Topics: topics, OwnedPartitions: owned, GenerationID: 4}),
		"future":      future,
		"franz-go":    franz,
		"franz-go v1": oldFranz.AppendTo(nil),
	} {
		// The other member claims partition 1 too, but from an earlier generation.
		got := shares(t, cooperative, map[string]int32{"a": 4}, owning(t, cooperative, 3, 1), data)
		require.Equal(t, []assign.Partitions{{"a": {0, 2}}, {"a": {1, 3}}}, got, name)
	}
	got := shares(t, sticky, map[string]int32{"a": 4},
		owning(t, sticky, 3, 1), kgo.StickyBalancer().JoinGroupMetadata(topics, map[string][]int32{"a": {1, 3}}, 4))
	require.Equal(t, []assign.Partitions{{"a": {0, 2}}, {"a": {1, 3}}}, got)
}

func TestOtherLeadersHonourOurClaims(t *testing.T) {
	for s, franz := range map[sarama.BalanceStrategy]kgo.GroupBalancer{
		sarama.NewBalanceStrategyCooperativeSticky(): kgo.CooperativeStickyBalancer(), sticky: kgo.StickyBalancer(),
	} {
		ours, newcomer := owning(t, s, 4, 1, 3), owning(t, s, -1)
		plan, err := s.Plan(map[string]sarama.ConsumerGroupMemberMetadata{
			"m0": readBySarama(t, ours), "m1": readBySarama(t, newcomer),
		}, map[string][]int32{"a": {0, 1, 2, 3}})
		require.NoError(t, err)
		require.ElementsMatch(t, []int32{1, 3}, plan["m0"]["a"])

		balancer, _, err := franz.MemberBalancer(listed(ours, newcomer))
		require.NoError(t, err)
		require.IsType(t, &kgo.ConsumerBalancer{}, balancer)
		consumer, _ := balancer.(*kgo.ConsumerBalancer)
		into, err := consumer.BalanceOrError(map[string]int32{"a": 4})
		require.NoError(t, err)
		got := map[string]assign.Partitions{}
		for _, a := range into.IntoSyncAssignment() {
			decoded, err := assign.DecodeAssignment(a.MemberAssignment)
			require.NoError(t, err)
			got[a.MemberID] = decoded.Partitions
		}
		require.Equal(t, map[string]assign.Partitions{"m0": {"a": {1, 3}}, "m1": {"a": {0, 2}}}, got)
	}
}

func TestMalformedMetadataCostsOnlyItsMember(t *testing.T) {
	counts := map[string]int32{"a": 2}
	short := writtenBySarama(t, sarama.ConsumerGroupMemberMetadata{Topics: []string{"a", "", "a"}, UserData: []byte("junk!")})
	short[1] = 3 // it claims a version whose fields it does not write
	for _, s := range builtIns {
		for _, junk := range [][]byte{nil, {0}, {0xff, 0xff, 0, 0, 0, 0}, {0, 3, 0x7f, 0xff, 0xff, 0xff}} {
			require.Equal(t, []assign.Partitions{{}, {"a": {0, 1}}}, shares(t, s, counts, junk, owning(t, s, -1)))
		}
		require.Len(t, shares(t, s, counts, short, owning(t, s, -1))[0]["a"], 1)
	}
	require.Equal(t, []string{"a"}, assign.DecodeMembers(listed(short))[0].Topics)
}

// FuzzMemberMetadata takes the bytes for an assignment, and for the subscription
// of a member that shares a group with a sound one.
func FuzzMemberMetadata(f *testing.F) {
	for _, s := range builtIns {
		f.Add(owning(f, s, 3, 0, 2))
	}
	f.Add(kgo.CooperativeStickyBalancer().JoinGroupMetadata([]string{"a", "b"}, map[string][]int32{"b": {-1, 9}}, 2))
	f.Add(writtenBySarama(f, sarama.ConsumerGroupMemberMetadata{Topics: []string{"b"}, UserData: []byte{1}}))
	f.Add((&kmsg.ConsumerMemberAssignment{Topics: []kmsg.ConsumerMemberAssignmentTopic{{Topic: "a", Partitions: []int32{1, 1, -1}}}}).AppendTo(nil))
	f.Add([]byte{0, 1, 0x7f, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, data []byte) {
		if _, err := assign.DecodeAssignment(data); err != nil {
			require.ErrorIs(t, err, assign.ErrMalformed)
		}
		for _, s := range builtIns {
			got := shares(t, s, map[string]int32{"a": 4, "b": 3}, data, owning(t, s, math.MaxInt32, 1))
			if s == cooperative {
				require.NotContains(t, got[0]["a"], int32(1), "the sound member still owns it")
			} else {
				require.ElementsMatch(t, []int32{0, 1, 2, 3}, slices.Concat(got[0]["a"], got[1]["a"]))
			}
		}
	})
}
