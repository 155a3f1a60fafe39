package saramacompat_test

import (
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/klooptest"
	"github.com/kloop/kloop/saramacompat"
)

// The manual quotes these two tests.

func TestAHandlerRunsOnSaramasMockBroker(t *testing.T) {
	t.Parallel()
	broker := sarama.NewMockBroker(t, 0)
	defer broker.Close()
	handlers := map[string]sarama.MockResponse{
		"MetadataRequest": sarama.NewMockMetadataResponse(t).SetBroker(broker.Addr(), 0).SetLeader("orders", 0, 0),
		"OffsetRequest": sarama.NewMockOffsetResponse(t).
			SetOffset("orders", 0, sarama.OffsetOldest, 0).SetOffset("orders", 0, sarama.OffsetNewest, 2),
		"FindCoordinatorRequest": sarama.NewMockFindCoordinatorResponse(t).SetCoordinator(sarama.CoordinatorGroup, "billing", broker),
		"SyncGroupRequest": sarama.NewMockSyncGroupResponse(t).
			SetMemberAssignment(&sarama.ConsumerGroupMemberAssignment{Topics: map[string][]int32{"orders": {0}}}),
		"HeartbeatRequest":    sarama.NewMockHeartbeatResponse(t),
		"OffsetFetchRequest":  sarama.NewMockOffsetFetchResponse(t).SetOffset("billing", "orders", 0, 0, "", sarama.ErrNoError),
		"OffsetCommitRequest": sarama.NewMockOffsetCommitResponse(t),
		"FetchRequest": sarama.NewMockFetchResponse(t, 1).SetHighWaterMark("orders", 0, 2).
			SetMessage("orders", 0, 0, sarama.StringEncoder("a")).SetMessage("orders", 0, 1, sarama.StringEncoder("b")),
	}

	var apis []sarama.ApiVersionsResponseKey
	for key, version := range map[kmsg.Key]int16{ // as in Kafka 2.1
		kmsg.Fetch: 10, kmsg.ListOffsets: 4, kmsg.Metadata: 7, kmsg.OffsetCommit: 6, kmsg.OffsetFetch: 5,
		kmsg.FindCoordinator: 2, kmsg.JoinGroup: 3, kmsg.Heartbeat: 2, kmsg.LeaveGroup: 2, kmsg.SyncGroup: 2,
	} {
		apis = append(apis, sarama.ApiVersionsResponseKey{ApiKey: int16(key), MaxVersion: version})
	}
	handlers["ApiVersionsRequest"] = sarama.NewMockApiVersionsResponse(t).SetApiKeys(apis)
	handlers["JoinGroupRequest"] = sarama.NewMockJoinGroupResponse(t).SetGroupProtocol("range").SetMemberId("me").SetGenerationId(1)
	handlers["LeaveGroupRequest"] = sarama.NewMockLeaveGroupResponse(t)
	broker.SetHandlerByMap(handlers)

	group, err := saramacompat.NewConsumerGroup([]string{broker.Addr()}, "billing", sarama.NewConfig())
	require.NoError(t, err)
	h := &handler{each: until(1)}
	require.NoError(t, group.Consume(t.Context(), []string{"orders"}, h))
	require.NoError(t, group.Close())
	require.Equal(t, span(0, 2), h.offsets(0))

	committed := int64(-1)
	for _, exchange := range broker.History() {
		if commit, ok := exchange.Request.(*sarama.OffsetCommitRequest); ok {
			committed, _, err = commit.Offset("orders", 0)
			require.NoError(t, err)
		}
	}
	require.EqualValues(t, 1, committed)
}

func TestAHandlerRunsOnKlooptest(t *testing.T) {
	t.Parallel()
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest

	c := klooptest.NewCluster(t)
	c.CreateTopic("orders", 1)
	c.Produce("orders", 0, "a", "b")
	group, err := saramacompat.NewConsumerGroupWith(c.Brokers(), "billing", config, kloop.WithDialer(c.Dial))

	require.NoError(t, err)
	defer group.Close()
	require.NoError(t, group.Consume(t.Context(), []string{"orders"}, &handler{each: until(1)}))
	require.EqualValues(t, 1, c.Committed("billing", "orders", 0))
}
