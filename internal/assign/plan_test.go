package assign_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/assign"
)

// listed names the members m0, m1 and so on.
func listed(metadata ...[]byte) (members []kmsg.JoinGroupResponseMember) {
	for i, data := range metadata {
		members = append(members, kmsg.JoinGroupResponseMember{MemberID: fmt.Sprint("m", i), ProtocolMetadata: data})
	}
	return members
}

func planFor(t *testing.T, s sarama.BalanceStrategy, counts map[string]int32, metadata ...[]byte) (*assign.Plan, error) {
	t.Helper()
	strategy, _ := offer(t, s).Strategy(s.Name())
	return strategy.Plan(assign.Group{Generation: 5, Members: assign.DecodeMembers(listed(metadata...)), Counts: counts})
}

func decoded(t *testing.T, plan *assign.Plan) (all []assign.Partitions) {
	t.Helper()
	for _, a := range plan.Assignments {
		assignment, err := assign.DecodeAssignment(a.MemberAssignment)
		require.NoError(t, err)
		all = append(all, assignment.Partitions)
	}
	return all
}

func shares(t *testing.T, s sarama.BalanceStrategy, counts map[string]int32, metadata ...[]byte) []assign.Partitions {
	t.Helper()
	plan, err := planFor(t, s, counts, metadata...)
	require.NoError(t, err)
	return decoded(t, plan)
}

func TestPlanThatTheGroupCannotFollowIsRefused(t *testing.T) {
	member := owning(t, ranged, -1)
	for cause, s := range map[string]fixed{
		"out of ideas":       {err: errors.New("out of ideas")},
		"not a member":       {plan: sarama.BalanceStrategyPlan{"ghost": {"a": {0}}}},
		"does not exist":     {plan: sarama.BalanceStrategyPlan{"m0": {"a": {2}}}},
		"does not subscribe": {plan: sarama.BalanceStrategyPlan{"m0": {"b": {0}}}},
		"to both":            {plan: sarama.BalanceStrategyPlan{"m0": {"a": {0}}, "m1": {"a": {0}}}},
	} {
		s.name = "mine"
		_, err := planFor(t, s, map[string]int32{"a": 2, "b": 1}, member, member)
		require.ErrorContains(t, err, cause)
		require.ErrorContains(t, err, `"mine"`)
	}
}

func TestOwnedPartitionIsWithheldWhateverAUsersStrategySays(t *testing.T) {
	s := declaring{fixed{name: "mine", plan: sarama.BalanceStrategyPlan{"m0": {"a": {0, 1, 2, 3, 4}}}}, sarama.RebalanceProtocolCooperative}
	plan, err := planFor(t, s, map[string]int32{"a": 5},
		owning(t, s, 3, 1, 2, 3), owning(t, s, 2, 0, 1), owning(t, s, 3, 2), owning(t, s, 4, 3))
	require.NoError(t, err)
	require.True(t, plan.Withheld)
	require.Equal(t, assign.Partitions{"a": {1, 4}}, decoded(t, plan)[0])
	assignment, err := assign.DecodeAssignment(plan.Assignments[0].MemberAssignment)
	require.NoError(t, err)
	require.Equal(t, "for m0", string(assignment.UserData))
}

func TestMissingTopicsGiveEmptyAssignments(t *testing.T) {
	for _, s := range builtIns {
		require.Equal(t, []assign.Partitions{{}}, shares(t, s, nil, owning(t, s, 1, 0)), s.Name())
	}
}

func TestStaticMembersAreOrderedByInstanceID(t *testing.T) {
	members := listed(owning(t, ranged, -1), owning(t, ranged, -1), owning(t, ranged, -1))
	members[1].InstanceID, members[2].InstanceID = new("y"), new("x")
	strategy, _ := offer(t, ranged).Strategy("range")
	plan, err := strategy.Plan(assign.Group{Members: assign.DecodeMembers(members), Counts: map[string]int32{"a": 3}})
	require.NoError(t, err)
	require.Equal(t, []assign.Partitions{{"a": {2}}, {"a": {1}}, {"a": {0}}}, decoded(t, plan))
}

// randomGroup has members with uneven subscriptions, and each partition with at most one owner.
func randomGroup(r *rand.Rand) (subscriptions []assign.Subscription, counts map[string]int32) {
	subscriptions, counts = make([]assign.Subscription, 1+r.IntN(6)), map[string]int32{}
	for i := range subscriptions {
		subscriptions[i].Owned = assign.Partitions{}
	}
	for _, topic := range []string{"a", "b", "c", "d"} {
		for i := range subscriptions {
			if r.IntN(3) > 0 {
				subscriptions[i].Topics = append(subscriptions[i].Topics, topic)
				counts[topic] = 1 + r.Int32N(7)
			}
		}
		for index := range counts[topic] {
			if i := r.IntN(len(subscriptions) + 1); i < len(subscriptions) {
				subscriptions[i].Owned[topic] = append(subscriptions[i].Owned[topic], index)
			}
		}
	}
	return subscriptions, counts
}

func TestCooperativeRoundsNeverOverlapAndEndWithAllAssigned(t *testing.T) {
	o := offer(t, cooperative)
	for seed := range uint64(300) {
		subscriptions, counts := randomGroup(rand.New(rand.NewPCG(seed, 0))) //nolint:gosec // a seeded test
		for round, withheld := 1, true; withheld; round++ {
			require.Less(t, round, 10, "seed %d", seed)
			var metadata [][]byte
			for _, sub := range subscriptions {
				metadata = append(metadata, o.Protocols(sub)[0].Metadata)
			}
			plan, err := planFor(t, cooperative, counts, metadata...)
			require.NoError(t, err, "seed %d", seed)
			next := decoded(t, plan)
			for i, share := range next {
				for j, other := range subscriptions {
					require.False(t, i != j && overlap(share, other.Owned), "seed %d", seed)
				}
			}
			for i, share := range next {
				subscriptions[i].Owned = share
			}
			withheld = plan.Withheld
		}
		got := map[string]int32{}
		for _, sub := range subscriptions {
			for topic, indexes := range sub.Owned {
				for range indexes {
					got[topic]++
				}
			}
		}
		require.Equal(t, counts, got, "seed %d", seed)
	}
}

func overlap(a, b assign.Partitions) bool {
	for topic, indexes := range a {
		for _, index := range indexes {
			if slices.Contains(b[topic], index) {
				return true
			}
		}
	}
	return false
}
