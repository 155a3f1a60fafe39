package cluster

import (
	"encoding/binary"
	"hash/crc32"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// SpreadTopic is [Cluster.Topic] on kfake, with partition i led by broker i modulo
// the number of brokers. kfake by itself picks leaders at random.
func (c *Cluster) SpreadTopic(partitions int32) string {
	c.t.Helper()
	topic := c.Topic(partitions)
	for partition := range partitions {
		require.NoError(c.t, c.Kfake().MoveTopicPartition(topic, partition, partition%int32(len(c.brokers))))
	}
	return topic
}

// Backlog is a run of equal, uncompressed batches of records with no key.
type Backlog struct {
	Batches, BatchRecords, ValueBytes int
}

// Records is how many records the backlog has.
func (b Backlog) Records() int { return b.Batches * b.BatchRecords }

// Append writes a backlog to a partition on kfake, far faster than a [Producer] would.
func (c *Cluster) Append(topic string, partition int32, backlog Backlog) {
	c.t.Helper()
	req := kmsg.NewPtrProduceRequest()
	req.Acks, req.TimeoutMillis = -1, 10_000
	req.Topics = []kmsg.ProduceRequestTopic{{
		Topic: topic, TopicID: c.Kfake().TopicInfo(topic).TopicID,
		Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: partition, Records: backlog.batch()}},
	}}
	leader := c.admin.Broker(int(c.fake.LeaderFor(topic, partition)))
	for range backlog.Batches {
		resp, err := req.RequestWith(c.ctx, leader)
		require.NoError(c.t, err)
		require.NoError(c.t, kerr.ErrorForCode(resp.Topics[0].Partitions[0].ErrorCode))
	}
}

func (b Backlog) batch() []byte {
	now := time.Now().UnixMilli()
	batch := kmsg.RecordBatch{
		PartitionLeaderEpoch: -1, Magic: 2, FirstTimestamp: now, MaxTimestamp: now, ProducerID: -1, ProducerEpoch: -1,
		FirstSequence: -1, LastOffsetDelta: int32(b.BatchRecords - 1), NumRecords: int32(b.BatchRecords),
	}
	record := kmsg.Record{Value: make([]byte, b.ValueBytes)}
	for i := range int32(b.BatchRecords) {
		record.OffsetDelta = i
		body := record.AppendTo(nil)[1:] // without its length of 0
		batch.Records = append(binary.AppendVarint(batch.Records, int64(len(body))), body...)
	}
	const lengthAt, lengthEnd, crcAt, crcEnd = 8, 12, 17, 21
	raw := batch.AppendTo(nil)
	binary.BigEndian.PutUint32(raw[lengthAt:], uint32(len(raw)-lengthEnd))
	binary.BigEndian.PutUint32(raw[crcAt:], crc32.Checksum(raw[crcEnd:], crc32.MakeTable(crc32.Castagnoli)))
	return raw
}
