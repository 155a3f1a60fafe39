package cluster

import (
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// The timestamps by which ListOffsets names the ends of a log.
const (
	logEnd   = -1
	logStart = -2
)

// EndOffsets returns each partition's high watermark.
func (c *Cluster) EndOffsets(topic string) map[int32]int64 {
	c.t.Helper()
	return c.listOffsets(topic, logEnd)
}

// StartOffsets returns each partition's first offset.
func (c *Cluster) StartOffsets(topic string) map[int32]int64 {
	c.t.Helper()
	return c.listOffsets(topic, logStart)
}

func (c *Cluster) listOffsets(topic string, timestamp int64) map[int32]int64 {
	c.t.Helper()
	spec := kmsg.ListOffsetsRequestTopic{Topic: topic}
	for partition := range c.Partitions(topic) {
		p := kmsg.NewListOffsetsRequestTopicPartition()
		p.Partition, p.Timestamp = partition, timestamp
		spec.Partitions = append(spec.Partitions, p)
	}
	require.NotEmpty(c.t, spec.Partitions, "topic %s does not exist", topic)
	offsets := map[int32]int64{}
	c.retry("list offsets of "+topic, func() error {
		c.admin.PurgeTopicsFromClient(topic)
		req := kmsg.NewPtrListOffsetsRequest()
		req.Topics = append(req.Topics, spec)
		resp, err := req.RequestWith(c.ctx, c.admin)
		if err != nil {
			return err
		}
		for _, t := range resp.Topics {
			for _, p := range t.Partitions {
				if err := kerr.ErrorForCode(p.ErrorCode); err != nil {
					return err
				}
				offsets[p.Partition] = p.Offset
			}
		}
		return nil
	})
	return offsets
}

// DeleteRecords removes a partition's records below an offset, as retention does.
func (c *Cluster) DeleteRecords(topic string, partition int32, below int64) {
	c.t.Helper()
	c.needPartition(topic, partition)
	c.retry("delete records of "+topic, func() error {
		req := kmsg.NewPtrDeleteRecordsRequest()
		req.Topics = []kmsg.DeleteRecordsRequestTopic{{
			Topic:      topic,
			Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Partition: partition, Offset: below}},
		}}
		resp, err := req.RequestWith(c.ctx, c.admin)
		if err != nil {
			return err
		}
		return kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode)
	})
}

// Commit is a committed offset as the broker holds it.
type Commit struct {
	Offset      int64
	LeaderEpoch int32
	Metadata    string
}

// Committed returns a group's committed offsets in a topic. Partitions with no
// commit are left out.
func (c *Cluster) Committed(group, topic string) map[int32]int64 {
	c.t.Helper()
	offsets := map[int32]int64{}
	for partition, commit := range c.Commits(group, topic) {
		offsets[partition] = commit.Offset
	}
	return offsets
}

// Commits is [Cluster.Committed] with leader epochs and metadata.
func (c *Cluster) Commits(group, topic string) (commits map[int32]Commit) {
	c.t.Helper()
	c.retry("fetch offsets of "+group, func() error {
		req := kmsg.NewPtrOffsetFetchRequest()
		req.Group = group // and no topics, which asks for all
		resp, err := req.RequestWith(c.ctx, c.admin)
		if err != nil {
			return err
		}
		commits = map[int32]Commit{}
		for _, t := range resp.Topics {
			for _, p := range t.Partitions {
				if err := kerr.ErrorForCode(p.ErrorCode); err != nil {
					return err
				}
				if t.Topic == topic && p.Offset >= 0 {
					commits[p.Partition] = Commit{p.Offset, p.LeaderEpoch, orEmpty(p.Metadata)}
				}
			}
		}
		return groupError(resp.ErrorCode)
	})
	return commits
}

// SetCommitted commits offsets, with no leader epoch, for a group that has no members.
func (c *Cluster) SetCommitted(group, topic string, offsets map[int32]int64) {
	c.t.Helper()
	spec := kmsg.OffsetCommitRequestTopic{Topic: topic, TopicID: c.TopicID(topic)}
	for partition, offset := range offsets {
		c.needPartition(topic, partition)
		p := kmsg.NewOffsetCommitRequestTopicPartition()
		p.Partition, p.Offset = partition, offset
		spec.Partitions = append(spec.Partitions, p)
	}
	c.retry("commit offsets for "+group, func() error {
		req := kmsg.NewPtrOffsetCommitRequest()
		req.Group, req.Topics = group, []kmsg.OffsetCommitRequestTopic{spec}
		resp, err := req.RequestWith(c.ctx, c.admin)
		if err != nil {
			return err
		}
		for _, t := range resp.Topics {
			for _, p := range t.Partitions {
				if err := kerr.ErrorForCode(p.ErrorCode); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func orEmpty(s *string) string {
	if s == nil {
		return ""
	}
	return *s
}
