package cluster

import (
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
	c.configureGroup(group, append([]string{"share.auto.offset.reset", "earliest"}, configs...)...)
	return group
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
