package assign_test

import (
	"errors"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/internal/assign"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type strategies = []sarama.BalanceStrategy

var (
	ranged      = sarama.NewBalanceStrategyRange()
	roundRobin  = sarama.NewBalanceStrategyRoundRobin()
	sticky      = sarama.NewBalanceStrategySticky()
	cooperative = sarama.NewBalanceStrategyCooperativeSticky()
	builtIns    = strategies{ranged, roundRobin, sticky, cooperative}
)

// fixed is a user's strategy that always gives the same answer.
type fixed struct {
	name string
	plan sarama.BalanceStrategyPlan
	err  error
}

func (f fixed) Name() string { return f.name }

func (f fixed) Plan(map[string]sarama.ConsumerGroupMemberMetadata, map[string][]int32) (sarama.BalanceStrategyPlan, error) {
	return f.plan, f.err
}

func (fixed) AssignmentData(member string, _ map[string][]int32, _ int32) ([]byte, error) {
	return []byte("for " + member), nil
}

type declaring struct {
	fixed
	protocol sarama.RebalanceProtocol
}

func (d declaring) SupportedProtocols() []sarama.RebalanceProtocol {
	return []sarama.RebalanceProtocol{d.protocol}
}

type hooked struct{ fixed }

func (h hooked) SubscriptionUserData([]string) ([]byte, error) { return []byte("own"), h.err }

func TestServerAssignorStandsInOnlyForBuiltIns(t *testing.T) {
	for _, tc := range []struct {
		given       strategies
		assignor    string
		classicOnly bool
	}{
		{nil, "", false},
		{strategies{ranged, sticky}, "range", false},
		{strategies{cooperative, ranged}, "", false},
		{strategies{roundRobin}, "", false},
		{strategies{sticky}, "", false},
		{strategies{fixed{name: "range"}}, "", true},
		{strategies{ranged, fixed{name: "mine"}}, "", true},
	} {
		assignor, classicOnly := assign.Server(tc.given)
		require.Equal(t, tc.assignor, assignor)
		require.Equal(t, tc.classicOnly, classicOnly)
	}
}

func TestCheckNamesTheCause(t *testing.T) {
	require.NoError(t, assign.Check(nil))
	require.NoError(t, assign.Check(builtIns))
	for cause, given := range map[string]strategies{
		"1 is nil":                        {ranged, nil},
		"0 is nil":                        {(*fixed)(nil)},
		"empty name":                      {fixed{}},
		`"range" is given twice`:          {ranged, fixed{name: "range"}},
		"unknown rebalance protocol":      {declaring{fixed{name: "x"}, 9}},
		"no rebalance protocol in common": {ranged, declaring{fixed{name: "x"}, sarama.RebalanceProtocolCooperative}},
	} {
		require.ErrorContains(t, assign.Check(given), cause)
	}
}

func TestOfferIsCooperativeOnlyIfEveryStrategyIs(t *testing.T) {
	require.True(t, offer(t, cooperative).Cooperative)
	require.True(t, offer(t, cooperative, declaring{fixed{name: "x"}, sarama.RebalanceProtocolCooperative}).Cooperative)
	require.False(t, offer(t, assign.Default()...).Cooperative)
	require.False(t, offer(t, fixed{name: "cooperative-sticky"}).Cooperative)
}

func TestUserDataComesFromTheHookThenTheLeaderThenTheConfig(t *testing.T) {
	sent := func(s sarama.BalanceStrategy, fromLeader []byte) string {
		standing := assign.Subscription{UserData: []byte("config"), Previous: assign.Assignment{UserData: fromLeader}}
		return string(readBySarama(t, offer(t, s).Protocols(standing)[0].Metadata).UserData)
	}
	require.Equal(t, "own", sent(hooked{fixed{name: "x"}}, []byte("leader")))
	require.Equal(t, "config", sent(hooked{fixed{name: "x", err: errors.New("no")}}, nil))
	require.Equal(t, "leader", sent(fixed{name: "x"}, []byte("leader")))
	require.Equal(t, "config", sent(ranged, nil))
}

func offer(t require.TestingT, given ...sarama.BalanceStrategy) *assign.Offer {
	o, err := assign.Prepare(given, []string{"a"})
	require.NoError(t, err)
	return o
}
