package klooptest

import (
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

// ShareConsumer returns a member of a share group that is closed with the test.
// Unlike on Kafka, the group starts at the oldest record, so a test may produce first.
func (c *Cluster) ShareConsumer(group string, opts ...kloop.Option) *kloop.ShareConsumer {
	c.t.Helper()
	consumer, err := kloop.NewShareConsumer(c.Brokers(), slices.Concat([]kloop.Option{kloop.WithDialer(c.dial), kloop.WithGroup(group)}, opts)...)
	c.must(err, "make a share consumer")
	c.t.Cleanup(func() { _ = consumer.Close() }) // a test that cares closes it itself
	c.SetGroupConfig(group, "share.auto.offset.reset", "earliest")
	return consumer
}

// SetGroupConfig changes one of a group's settings. The cluster honours
// share.auto.offset.reset, for partitions that the group has not fetched yet, and
// share.isolation.level. Its locks always last 30 s, and its delivery limit is 5.
func (c *Cluster) SetGroupConfig(group, key, value string) {
	c.t.Helper()
	ctx, cancel := c.context()
	defer cancel()
	req := kmsg.NewPtrIncrementalAlterConfigsRequest()
	req.Resources = []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: group,
		Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: key, Value: &value}},
	}}
	resp, err := req.RequestWith(ctx, c.client)
	c.must(err, "set "+key)
	c.must(kerr.ErrorForCode(resp.Resources[0].ErrorCode), "set "+key)
}

// AwaitDrained waits until a share group has nothing of a topic left to deliver:
// each record has been accepted or rejected, or has reached the delivery limit.
func (c *Cluster) AwaitDrained(group, topic string) {
	c.t.Helper()
	var left int64
	if !c.await(func() bool {
		left = c.shareLag(group, topic)
		return left == 0
	}) {
		c.t.Fatalf("klooptest: waited %v for share group %q to drain topic %q; %d records are left", c.patience, group, topic, left)
	}
}

func (c *Cluster) shareLag(group, topic string) (lag int64) {
	c.t.Helper()
	partitions := c.fake.PartitionInfos(topic)
	if len(partitions) == 0 {
		c.t.Fatalf("klooptest: there is no topic %q", topic)
	}
	asked := kmsg.DescribeShareGroupOffsetsRequestGroupTopic{Topic: topic}
	for _, p := range partitions {
		asked.Partitions = append(asked.Partitions, p.Partition)
	}
	req := kmsg.NewPtrDescribeShareGroupOffsetsRequest()
	req.Groups = []kmsg.DescribeShareGroupOffsetsRequestGroup{{GroupID: group, Topics: []kmsg.DescribeShareGroupOffsetsRequestGroupTopic{asked}}}
	ctx, cancel := c.context()
	defer cancel()
	resp, err := req.RequestWith(ctx, c.client)
	c.must(err, "describe share group "+group)
	c.must(kerr.ErrorForCode(resp.Groups[0].ErrorCode), "describe share group "+group)
	for i, p := range resp.Groups[0].Topics[0].Partitions {
		if p.Lag < 0 { // the group has not fetched it yet
			p.Lag = partitions[i].HighWatermark - partitions[i].LogStartOffset
		}
		lag += p.Lag
	}
	return lag
}
