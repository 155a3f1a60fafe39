package fetcher

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/kafka"
)

// BenchmarkOneRecordAmongIdlePartitions should cost the same for any number of them.
func BenchmarkOneRecordAmongIdlePartitions(b *testing.B) {
	for _, partitions := range []int32{30, 300, 3000} {
		b.Run(fmt.Sprint(partitions), func(b *testing.B) {
			s := newScript()
			for i := range partitions {
				s.kafka.logs[i] = &scriptedLog{leader: 1}
			}
			require.NoError(b, s.kafka.sendMetadata(s.now))
			for i := range partitions {
				s.fetcher.Add(Spec{
					TopicPartition: kafka.TopicPartition{Topic: topic, Partition: i}, TopicID: topicID, Quota: s.quota,
					From: kafka.Position{Kind: kafka.AtOffset, Epoch: -1},
				}).Start()
			}
			s.turn()
			s.answerOldest("fetch", answerOptions{})
			s.fetcher.Tick(s.now)
			req, buf, end := s.fetcher.TakeOutput().Fetches[0], buffer.Get(100), int64(0)
			for b.Loop() {
				end++
				record := batch.Partition{TopicID: topicID, HighWatermark: end, PreferredReplica: -1, Data: buf.B, Span: batch.Span{End: end, Batches: 1}}
				s.fetcher.HandleFetch(s.now, req, FetchReply{Fetch: &batch.Fetch{SessionID: 1, Partitions: []batch.Partition{record}}, Version: 17, Buf: buf})
				s.fetcher.Tick(s.now)
				out := s.fetcher.TakeOutput()
				out.Deliveries[0].Partition.Release(s.now, out.Deliveries[0].ID)
				req = out.Fetches[0]
			}
		})
	}
}
