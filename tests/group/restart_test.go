package group_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// Kafka copies the old member at a restart. kfake does not, so there only the
// request shows the fault.
func TestAStaticMemberThatRestartsWithoutItsPatternLosesItsTopics(t *testing.T) {
	only(kloop.ProtocolConsumer, cluster.Run)(t, func(t *testing.T, e *kit.Env) {
		matched, named := filled(e, 1, 1), filled(e, 1, 1)
		before := e.Consumer(static(e, "a").opts...)
		sub, err := before.SubscribePattern(e.Context(), matched)
		require.NoError(t, err)
		e.Poll(sub, 1)
		require.NoError(t, before.Close())

		m := join(e, named, static(e, "a"))
		m.read(nil)
		m.awaitRecords(1)
		require.Empty(t, e.AwaitStable(e.GroupID, 1).Members[0].Assignment[matched])
		require.Equal(t, new(""), m.heartbeats()[0].SubscribedTopicRegex)
	})
}

func TestAStaticMemberSaysOnceWhyItWaitsAfterACrash(t *testing.T) {
	only(kloop.ProtocolConsumer, cluster.Run)(t, func(t *testing.T, e *kit.Env) {
		timeout := session(e, 4*time.Second)
		crashed := join(e, filled(e, 1, 1), static(e, "a", timeout, kloop.WithCloseTimeout(time.Second)))
		crashed.read(nil)
		crashed.awaitRecords(1)
		crashed.link.Refuse()

		m := join(e, crashed.topic, static(e, "a"))
		m.read(nil)
		m.awaitOwned(1)
		why := slices.DeleteFunc(m.logs.all(), func(line string) bool { return !strings.Contains(line, "wait for that session to end") })
		require.Len(t, why, 1)
		require.Contains(t, why[0], "instance=a")
	})
}

func TestEachJoinAndLeaveTellsTheBrokerWhy(t *testing.T) {
	only(kloop.ProtocolClassic, cluster.Run)(t, func(t *testing.T, e *kit.Env) {
		e.NeedVersion("3.2")
		first, second := pair(e, setup{}, setup{})
		require.NoError(t, second.sub.Unsubscribe(e.Context()))
		require.NoError(t, first.Close())

		var reasons []string
		for _, join := range cluster.Sent[*kmsg.JoinGroupRequest](first.link.Requests()) {
			reasons = append(reasons, *join.Reason)
		}
		require.Equal(t, []string{"the consumer has subscribed", "the group is rebalancing"}, slices.Compact(reasons))
		for m, want := range map[*member]string{first: "the consumer is closing", second: "the consumer has unsubscribed"} {
			require.Equal(t, want, *cluster.Sent[*kmsg.LeaveGroupRequest](m.link.Requests())[0].Members[0].Reason)
		}
	})
}
