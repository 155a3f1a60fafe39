package cluster

import (
	"errors"
	"net"
	"strconv"
	"strings"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Topic creates a topic under a new name, as [Cluster.CreateTopic] does, and
// returns the name.
func (c *Cluster) Topic(partitions int32, configs ...string) string {
	c.t.Helper()
	topic := c.Name("topic")
	c.CreateTopic(topic, partitions, configs...)
	return topic
}

// CreateTopic returns once every broker knows the topic and its leaders serve
// it. A config is "key=value".
func (c *Cluster) CreateTopic(topic string, partitions int32, configs ...string) {
	c.t.Helper()
	spec := kmsg.CreateTopicsRequestTopic{Topic: topic, NumPartitions: partitions, ReplicationFactor: -1}
	for _, config := range configs {
		key, value, ok := strings.Cut(config, "=")
		require.True(c.t, ok, "topic config %q is not key=value", config)
		spec.Configs = append(spec.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: key, Value: &value})
	}
	c.retry("create topic "+topic, func() error {
		req := kmsg.NewPtrCreateTopicsRequest()
		req.Topics = append(req.Topics, spec)
		resp, err := req.RequestWith(c.ctx, c.admin)
		if err != nil {
			return err
		}
		return kerr.ErrorForCode(resp.Topics[0].ErrorCode)
	})
	c.awaitPartitions(topic, partitions)
}

// DeleteTopic returns once no broker knows the topic.
func (c *Cluster) DeleteTopic(topic string) {
	c.t.Helper()
	req := kmsg.NewPtrDeleteTopicsRequest()
	req.TopicNames = []string{topic}
	req.Topics = []kmsg.DeleteTopicsRequestTopic{{Topic: &topic}}
	resp, err := req.RequestWith(c.ctx, c.admin)
	require.NoError(c.t, err, "delete topic %s", topic)
	require.NoError(c.t, kerr.ErrorForCode(resp.Topics[0].ErrorCode), "delete topic %s", topic)
	c.awaitPartitions(topic, 0)
}

// AddPartitions gives a topic n more partitions, and returns once they are served.
func (c *Cluster) AddPartitions(topic string, n int32) {
	c.t.Helper()
	total := c.Partitions(topic) + n
	req := kmsg.NewPtrCreatePartitionsRequest()
	req.Topics = []kmsg.CreatePartitionsRequestTopic{{Topic: topic, Count: total}}
	resp, err := req.RequestWith(c.ctx, c.admin)
	require.NoError(c.t, err, "add partitions to %s", topic)
	require.NoError(c.t, kerr.ErrorForCode(resp.Topics[0].ErrorCode), "add partitions to %s", topic)
	c.awaitPartitions(topic, total)
}

// Partitions returns how many partitions a topic has: 0 if it does not exist.
func (c *Cluster) Partitions(topic string) int32 {
	c.t.Helper()
	return int32(len(c.metadata(c.admin, topic).Topics[0].Partitions))
}

// TopicID returns the id by which newer requests name a topic.
func (c *Cluster) TopicID(topic string) [16]byte {
	c.t.Helper()
	return c.metadata(c.admin, topic).Topics[0].TopicID
}

// Leader returns the address of the broker that leads a partition.
func (c *Cluster) Leader(topic string, partition int32) (addr string) {
	c.t.Helper()
	c.needPartition(topic, partition)
	c.Await("a leader in "+topic, func() bool {
		meta := c.metadata(c.admin, topic)
		for _, p := range meta.Topics[0].Partitions {
			for _, b := range meta.Brokers {
				if p.Partition == partition && p.Leader == b.NodeID {
					addr = hostPort(b.Host, b.Port)
				}
			}
		}
		return addr != ""
	})
	return addr
}

func hostPort(host string, port int32) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}

func (c *Cluster) needPartition(topic string, partition int32) {
	c.t.Helper()
	require.True(c.t, partition >= 0 && partition < c.Partitions(topic), "%s has no partition %d", topic, partition)
}

// metadata describes one topic, which has no partitions if it does not exist.
func (c *Cluster) metadata(from kmsg.Requestor, topic string) (resp *kmsg.MetadataResponse) {
	c.t.Helper()
	c.retry("describe topic "+topic, func() (err error) {
		req := kmsg.NewPtrMetadataRequest()
		req.Topics = []kmsg.MetadataRequestTopic{{Topic: &topic}}
		if resp, err = req.RequestWith(c.ctx, from); err != nil {
			return err
		}
		if err = kerr.ErrorForCode(resp.Topics[0].ErrorCode); errors.Is(err, kerr.UnknownTopicOrPartition) {
			return nil
		}
		return err
	})
	return resp
}

// awaitPartitions asks each broker, since they learn of a change one by one.
func (c *Cluster) awaitPartitions(topic string, want int32) {
	c.t.Helper()
	for _, b := range c.metadata(c.admin, topic).Brokers {
		c.Await("all brokers to agree on "+topic, func() bool {
			return len(c.metadata(c.admin.Broker(int(b.NodeID)), topic).Topics[0].Partitions) == int(want)
		})
	}
	if want > 0 {
		c.EndOffsets(topic)
	}
}
