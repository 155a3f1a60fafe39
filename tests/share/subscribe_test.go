package share_test

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestOptionsWithoutMeaningAreRefusedByName(t *testing.T) {
	brokers, group := []string{"127.0.0.1:9092"}, kloop.WithGroup("g")
	committed := sarama.NewConfig()
	committed.Consumer.IsolationLevel = sarama.ReadCommitted
	for name, opt := range map[string]kloop.Option{
		"WithProtocol": kloop.WithProtocol(kloop.ProtocolAuto), "WithInstanceID": kloop.WithInstanceID("i"),
		"WithServerAssignor": kloop.WithServerAssignor("range"), "WithStrategies": kloop.WithStrategies(sarama.NewBalanceStrategyRange()),
		"WithOffsetReset": kloop.WithOffsetReset(kloop.ResetEarliest), "WithResetByAge": kloop.WithResetByAge(time.Hour),
		"WithAutoCommit": kloop.WithAutoCommit(0), "WithReadCommitted": kloop.WithReadCommitted(),
		"WithSessionTimeout": kloop.WithSessionTimeout(time.Minute), "WithHeartbeatInterval": kloop.WithHeartbeatInterval(time.Second),
		"WithOffsetRefresh":     kloop.WithOffsetRefresh(true),
		"share.isolation.level": kloop.WithSarama(committed),
	} {
		_, err := kloop.NewShareConsumer(brokers, group, opt)
		require.ErrorContains(t, err, name)
	}
	_, err := kloop.NewShareConsumer(brokers)
	require.ErrorContains(t, err, "WithGroup")

	// Until Subscribe the consumer makes no connection.
	c, err := kloop.NewShareConsumer(brokers, group, kloop.WithSarama(sarama.NewConfig()))
	require.NoError(t, err)
	defer c.Close()
	handle := func(context.Context, kloop.Record) error { return nil }
	require.ErrorContains(t, c.Run(t.Context(), handle, kloop.WithOrder(kloop.OrderByKey)), "WithOrder")
	require.ErrorContains(t, c.Run(t.Context(), handle, kloop.WithOrder(kloop.OrderByPartition)), "WithOrder")
	require.ErrorContains(t, c.Run(t.Context(), handle, kloop.WithNotBefore(func(kloop.Record) time.Time { return time.Time{} })), "WithNotBefore")
	require.ErrorContains(t, c.Run(t.Context(), nil), "handle is nil")
	require.ErrorContains(t, c.Run(t.Context(), handle, kloop.WithOrder(kloop.Unordered)), "call Subscribe")
	require.ErrorContains(t, c.Subscribe(t.Context(), nil), "topics is empty")
	require.ErrorContains(t, c.Subscribe(t.Context(), []string{"a b"}), `"a b"`)
	require.ErrorContains(t, new(kloop.ShareConsumer).Accept(), "NewShareConsumer")
}

func TestABrokerWithoutShareGroupsFailsSubscribeWithWhatItNeeds(t *testing.T) {
	for _, release := range []string{"2.8", "4.0", "4.1"} {
		t.Run(release, func(t *testing.T) {
			cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
				e := &env{c, t, "g", c.Topic(1)}
				err := e.consumer().Subscribe(e.Context(), []string{e.topic})
				require.ErrorIs(t, err, sarama.ErrUnsupportedVersion)
				require.ErrorContains(t, err, "need Kafka 4.2")
			}, cluster.Version(release))
		})
	}
}

func (e *env) refuseNextHeartbeat(code *kerr.Error) {
	e.Kfake().ControlKey(kmsg.ShareGroupHeartbeat.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		resp := req.ResponseKind().(*kmsg.ShareGroupHeartbeatResponse)
		resp.ErrorCode = code.Code
		return resp, nil, true
	})
}

func TestSubscribeMayBeRepeatedAfterARefusal(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		link := e.Link()
		c := e.consumer(kloop.WithDialer(link.Dial))
		link.Refuse()
		var unreachable *kloop.BrokerError
		require.ErrorAs(t, c.Subscribe(e.Context(), []string{e.topic}), &unreachable)
		link.Heal()

		e.refuseNextHeartbeat(kerr.UnsupportedVersion) // as when the feature is off
		require.ErrorContains(t, c.Subscribe(e.Context(), []string{e.topic}), "share.version")
		require.Equal(t, kloop.StateIdle, e.status(c).State)
		require.NoError(t, c.Subscribe(e.Context(), []string{e.topic}))
		e.poll(c, 1)
	})
}

func TestTheNameOfAConsumerGroupFailsSubscribe(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		e.SetCommitted(e.group, e.topic, map[int32]int64{0: 0})
		require.ErrorContains(t, e.consumer().Subscribe(e.Context(), []string{e.topic}), "may belong to a consumer group")
	})
}

func TestSubscribeReplacesTheTopicsAndKeepsTheLocks(t *testing.T) {
	run(t, 1, func(t *testing.T, e *env) {
		other := e.Topic(1)
		e.Fill(e.topic, 3)
		e.Fill(other, 1)
		c := e.member(kloop.WithMaxPollRecords(2))
		old := e.poll(c, 2)
		require.NoError(t, c.Subscribe(e.Context(), []string{other}))
		require.Equal(t, other, e.poll(c, 1)[0].Topic)
		require.NoError(t, c.Accept(old[0]))
		require.NoError(t, c.Close())
		require.Equal(t, map[int64]int{1: 2, 2: 1}, e.remaining())
	})
}

func TestATopicIsReadOnceItAppears(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		c, later := e.consumer(), e.Name("later")
		require.NoError(t, c.Subscribe(e.Context(), []string{later}))
		require.Equal(t, []string{later}, e.status(c).MissingTopics)
		for range 2 { // and again once it has been deleted
			e.CreateTopic(later, 1)
			e.Fill(later, 1)
			require.NoError(t, c.Accept(e.poll(c, 1)...))
			require.NoError(t, c.Flush(e.Context()))
			require.Empty(t, e.status(c).MissingTopics)
			e.DeleteTopic(later)
		}
	})
}

func TestAFencedMemberJoinsAgainAndAFatalRefusalEndsRun(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		var seen outcomes
		c := e.member(seen.option())
		result := e.start(c, func(context.Context, kloop.Record) error { return nil })
		e.refuseNextHeartbeat(kerr.FencedMemberEpoch)
		e.Await("the refusal", func() bool { return e.status(c).LastError != nil })
		e.Fill(e.topic, 1)
		e.awaitOutcome(&seen, kloop.ShareAccepted, 1)

		e.refuseNextHeartbeat(kerr.GroupAuthorizationFailed)
		require.ErrorIs(t, receive(e, result), sarama.ErrGroupAuthorizationFailed)
		_, err := c.Poll(e.Context())
		require.ErrorIs(t, err, sarama.ErrGroupAuthorizationFailed)
		require.Equal(t, kloop.StateFailed, e.status(c).State)
	})
}

func TestAMemberThatDoesNotReadLeavesUntilItDoes(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		c := e.member()
		time.Sleep(5*time.Minute - time.Second)
		require.Equal(t, 1, e.ShareMembers(e.group))
		time.Sleep(2 * time.Second)
		require.Zero(t, e.ShareMembers(e.group))
		require.Contains(t, e.status(c).Reason, "max poll interval")
		require.Equal(t, 1, e.poll(c, 1)[0].Deliveries())
	})
}

func TestStatusIsNotReadyWhileALeaderKeepsFailing(t *testing.T) {
	runFake(t, 1, func(t *testing.T, e *env) {
		link := e.Link()
		c := e.member(kloop.WithDialer(link.Dial))
		e.start(c, func(context.Context, kloop.Record) error { return nil })
		status := e.status(c)
		require.True(t, status.Ready, status.Reason)
		require.Equal(t, kloop.StateStable, status.State)

		link.Refuse(e.Leader(e.topic, 0))
		e.Await("the failure to last", func() bool { return !e.status(c).Ready })
		text, err := json.Marshal(e.status(c))
		require.NoError(t, err)
		require.GreaterOrEqual(t, strings.Count(string(text), "connection refused"), 3, "in Reason, LastError and Err: %s", text)
		link.Heal()
		e.Await("the cure", func() bool { return e.status(c).Ready })
	})
}
