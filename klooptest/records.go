package klooptest

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kloop/kloop"
)

// CreateTopic creates a topic.
func (c *Cluster) CreateTopic(topic string, partitions int32) {
	c.t.Helper()
	if partitions < 1 {
		c.t.Fatalf("klooptest: topic %q needs at least 1 partition, not %d", topic, partitions)
	}
	// Records with old timestamps stay until the test expires them.
	c.must(c.fake.CreateTopic(topic, partitions, map[string]string{"retention.ms": "-1"}), "create topic "+topic)
}

// Produce appends records with the given values and no key to a partition.
func (c *Cluster) Produce(topic string, partition int32, values ...string) {
	c.t.Helper()
	recs := make([]kloop.Record, len(values))
	for i, value := range values {
		recs[i] = kloop.Record{Topic: topic, Partition: partition, Value: []byte(value)}
	}
	c.ProduceRecords(recs...)
}

// ProduceRecords appends each record to the topic and partition that it names.
// A nil key or value is null, and a zero Timestamp is now. Offset and
// LeaderEpoch are ignored: offsets count from 0 in each partition.
func (c *Cluster) ProduceRecords(recs ...kloop.Record) {
	c.t.Helper()
	known := map[kloop.TopicPartition]bool{}
	out := make([]*kgo.Record, len(recs))
	for i, rec := range recs {
		if tp := (kloop.TopicPartition{Topic: rec.Topic, Partition: rec.Partition}); !known[tp] {
			c.partition(rec.Topic, rec.Partition)
			known[tp] = true
		}
		out[i] = &kgo.Record{
			Topic: rec.Topic, Partition: rec.Partition, Timestamp: rec.Timestamp,
			Key: bytes.Clone(rec.Key), Value: bytes.Clone(rec.Value),
		}
		for _, h := range rec.Headers {
			out[i].Headers = append(out[i].Headers, kgo.RecordHeader(h))
		}
	}
	ctx, cancel := c.context()
	defer cancel()
	c.must(c.client.ProduceSync(ctx, out...).FirstErr(), "produce")
}

// Records reads a topic back, ordered by partition and then by offset. It leaves
// out aborted transactions, and stops at one that is open.
func (c *Cluster) Records(topic string) []kloop.Record {
	c.t.Helper()
	c.partition(topic, 0)
	ctx, cancel := c.context()
	defer cancel()
	consumer := c.Consumer(kloop.WithReadCommitted())
	defer consumer.Close()
	sub, err := consumer.AssignTopic(ctx, topic, kloop.AtStart(), kloop.WithReadToEnd())
	c.must(err, "read topic "+topic)
	var recs []kloop.Record
	for rec, err := range sub.Records(ctx) {
		c.must(err, "read topic "+topic)
		recs = append(recs, rec)
	}
	slices.SortStableFunc(recs, func(a, b kloop.Record) int { return cmp.Compare(a.Partition, b.Partition) })
	return recs
}

// Expire deletes a partition's records below an offset, as retention does. A
// consumer that has yet to fetch them gets OnGap with [kloop.ErrRetention].
func (c *Cluster) Expire(topic string, partition int32, below int64) {
	c.t.Helper()
	info := c.partition(topic, partition)
	if below < 0 || below > info.HighWatermark {
		c.t.Fatalf("klooptest: cannot expire %s/%d below offset %d: it ends at %d", topic, partition, below, info.HighWatermark)
	}
	if below > info.LogStartOffset {
		c.must(c.fake.DeleteRecords(topic, partition, below), "expire records")
	}
}

// Committed returns a group's committed offset in a partition, which is the
// next one to read, or -1 if there is none.
func (c *Cluster) Committed(group, topic string, partition int32) int64 {
	c.t.Helper()
	c.partition(topic, partition)
	if info := c.fake.GroupInfo(group); info != nil {
		if commit, ok := info.Commits[topic][partition]; ok {
			return commit.Offset
		}
	}
	return -1
}

// AwaitCommitted waits until [Cluster.Committed] is at least offset.
func (c *Cluster) AwaitCommitted(group, topic string, partition int32, offset int64) {
	c.t.Helper()
	if !c.await(func() bool { return c.Committed(group, topic, partition) >= offset }) {
		c.t.Fatalf("klooptest: after %v, group %q has committed %d in %s/%d, not %d",
			c.patience, group, c.Committed(group, topic, partition), topic, partition, offset)
	}
}

// partition fails the test if there is no such partition.
func (c *Cluster) partition(topic string, partition int32) *kfake.PartitionInfo {
	c.t.Helper()
	info := c.fake.PartitionInfo(topic, partition)
	if info == nil {
		c.t.Fatalf("klooptest: there is no partition %s/%d; see CreateTopic", topic, partition)
	}
	return info
}
