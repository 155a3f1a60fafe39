package cluster

import (
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// FeignTruncation moves partition 0 of a topic to the embedded cluster's next node,
// which tells the first client to ask that its log parts at end. kfake cannot
// truncate, so the records stay.
func (c *Cluster) FeignTruncation(topic string, end int64) {
	c.t.Helper()
	fake := c.Kfake()
	fake.ControlKey(kmsg.OffsetForLeaderEpoch.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		return &kmsg.OffsetForLeaderEpochResponse{Version: req.GetVersion(), Topics: []kmsg.OffsetForLeaderEpochResponseTopic{{
			Topic: topic, Partitions: []kmsg.OffsetForLeaderEpochResponseTopicPartition{{EndOffset: end}},
		}}}, nil, true
	})
	require.NoError(c.t, fake.MoveTopicPartition(topic, 0, (fake.LeaderFor(topic, 0)+1)%int32(len(c.Brokers()))))
}
