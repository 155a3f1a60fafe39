package cluster

import (
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// ShareGroup returns the name of a new share group that starts at the oldest
// record. configs are more of the group's settings, as pairs of key and value.
// The test is skipped before Kafka 4.2.
func (c *Cluster) ShareGroup(configs ...string) string {
	c.t.Helper()
	c.NeedVersion("4.2")
	group := c.Name("share")
	resource := kmsg.IncrementalAlterConfigsRequestResource{ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: group}
	configs = append([]string{"share.auto.offset.reset", "earliest"}, configs...)
	for i := 0; i < len(configs); i += 2 {
		resource.Configs = append(resource.Configs, kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: configs[i], Value: &configs[i+1]})
	}
	req := kmsg.NewPtrIncrementalAlterConfigsRequest()
	req.Resources = append(req.Resources, resource)
	resp, err := req.RequestWith(c.ctx, c.admin)
	require.NoError(c.t, err, "configure group %s", group)
	result := resp.Resources[0]
	require.NoError(c.t, kerr.ErrorForCode(result.ErrorCode), "configure group %s: %s", group, orEmpty(result.ErrorMessage))
	if c.fake == nil {
		c.awaitEarliest(group)
	}
	return group
}

// awaitEarliest waits until every broker has heard of a group's settings.
func (c *Cluster) awaitEarliest(group string) {
	c.t.Helper()
	for _, broker := range c.admin.SeedBrokers() {
		c.retry("wait for the settings of "+group, func() error {
			req := kmsg.NewPtrDescribeConfigsRequest()
			req.Resources = []kmsg.DescribeConfigsRequestResource{{
				ResourceType: kmsg.ConfigResourceTypeGroupConfig, ResourceName: group, ConfigNames: []string{"share.auto.offset.reset"},
			}}
			resp, err := req.RequestWith(c.ctx, broker)
			if err != nil {
				return err
			}
			if found := resp.Resources[0].Configs; len(found) == 0 || orEmpty(found[0].Value) != "earliest" {
				return errNotYet
			}
			return nil
		})
	}
}

// ShareMembers returns how many members a share group has.
func (c *Cluster) ShareMembers(group string) (members int) {
	c.t.Helper()
	c.retry("describe share group "+group, func() error {
		req := kmsg.NewPtrShareGroupDescribeRequest()
		req.GroupIDs = []string{group}
		resp, err := req.RequestWith(c.ctx, c.admin)
		if err != nil {
			return err
		}
		members = len(resp.Groups[0].Members)
		return groupError(resp.Groups[0].ErrorCode)
	})
	return members
}

// ShareLag returns how many of a topic's records a share group may still deliver,
// or -1 if it has not fetched every partition.
func (c *Cluster) ShareLag(group, topic string) (lag int64) {
	c.t.Helper()
	asked := kmsg.DescribeShareGroupOffsetsRequestGroupTopic{Topic: topic}
	for p := range c.Partitions(topic) {
		asked.Partitions = append(asked.Partitions, p)
	}
	c.retry("describe the offsets of share group "+group, func() error {
		req := kmsg.NewPtrDescribeShareGroupOffsetsRequest()
		req.Groups = []kmsg.DescribeShareGroupOffsetsRequestGroup{{GroupID: group, Topics: []kmsg.DescribeShareGroupOffsetsRequestGroupTopic{asked}}}
		resp, err := req.RequestWith(c.ctx, c.admin)
		if err != nil {
			return err
		}
		lag = 0
		for _, t := range resp.Groups[0].Topics {
			for _, p := range t.Partitions {
				if p.ErrorCode != 0 || p.Lag < 0 {
					lag = -1
					return nil
				}
				lag += p.Lag
			}
		}
		return kerr.ErrorForCode(resp.Groups[0].ErrorCode)
	})
	return lag
}
