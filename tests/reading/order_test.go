package reading

import (
	"slices"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// These tests are about the order in which a reader takes what has been fetched,
// so their backlogs fit in the buffer.

// backlogs returns a topic with one batch of n records in each of its first busy
// partitions, and one more partition that is empty.
func (e *env) backlogs(busy int32, n, size int, codec sarama.CompressionCodec) string {
	topic := e.Topic(busy + 1)
	p := e.Producer(cluster.Codec(codec))
	for partition := range busy {
		p.Produce(topic, slices.Repeat([]cluster.Record{{Partition: partition, Value: make([]byte, size)}}, n)...)
	}
	return topic
}

func TestBusyPartitionsShareASlowReaderEvenly(t *testing.T) {
	for name, read := range eachReader {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				var recs []kloop.Record
				read(e, e.assignAll(e.loner(), e.backlogs(6, 1500, 10, sarama.CompressionSnappy)), 5000, func(rec kloop.Record) {
					recs = append(recs, rec)
					time.Sleep(time.Millisecond)
				})
				// The first Poll may come before the other partitions have arrived.
				requireFair(t, recs[1000:5000], 6, 1000)
			})
		})
	}
}

func TestAQuietPartitionIsReadAheadOfBufferedBacklogs(t *testing.T) {
	const busy, n, every = 8, 500, 20
	for name, opts := range map[string][]kloop.Option{
		"with room to set batches aside": nil,
		"with no such room":              {kloop.WithBufferBytes(1 << 20)},
	} {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic, p := e.backlogs(busy, n, 500, sarama.CompressionGZIP), e.Producer()
				var backlog, quiet, longestWait int
				var writtenAt []int
				eachReader["Records"](e, e.assignAll(e.loner(opts...), topic), busy*n, func(rec kloop.Record) {
					time.Sleep(time.Millisecond)
					if rec.Partition == busy {
						longestWait = max(longestWait, backlog-writtenAt[rec.Offset])
						quiet++
						return
					}
					backlog++
					if backlog%every == 0 {
						p.Produce(topic, cluster.Record{Partition: busy, Value: []byte("quiet")})
						writtenAt = append(writtenAt, backlog)
					}
				})
				require.InDelta(t, len(writtenAt), quiet, 1)
				require.LessOrEqual(t, longestWait, 2, "records of the backlogs that went ahead of a quiet one")
			})
		})
	}
}

func TestAQuietPartitionIsInTheNextPoll(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		const busy = 12
		topic := e.backlogs(busy, 1000, 10, sarama.CompressionNone)
		sub := e.assignAll(e.loner(), topic)
		e.Poll(sub, 1)
		for range 5 {
			e.Produce(topic, cluster.Record{Partition: busy})
			time.Sleep(10 * time.Millisecond)
			require.Len(t, offsetsOf(e.Poll(sub, 1))[busy], 1)
		}
	})
}

func TestAPartitionThatKeepsWakingStarvesNoBacklog(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic, p := e.backlogs(1, 2000, 10, sarama.CompressionNone), e.Producer()
		var counts [2]int
		eachReader["Records"](e, e.assignAll(e.loner(), topic), 2000, func(rec kloop.Record) {
			// Partition 1 is refilled at its last record, and whenever partition 0 has a turn.
			counts[rec.Partition]++
			if rec.Partition == 0 && counts[0]%50 == 1 || rec.Partition == 1 && rec.Offset%30 == 29 {
				p.Produce(topic, slices.Repeat([]cluster.Record{{Partition: 1}}, 30)...)
			}
			time.Sleep(time.Millisecond)
		})
		require.InDelta(t, 1000, counts[0], 150)
	})
}
