package reading_test

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// BenchmarkSeekInOnAssigned reports the time of one Seek, which must not grow with
// the number of partitions.
func BenchmarkSeekInOnAssigned(b *testing.B) {
	for _, partitions := range []int32{300, 3000} {
		b.Run(strconv.Itoa(int(partitions)), func(b *testing.B) {
			c := cluster.New(b)
			topic := c.Topic(partitions)
			var took time.Duration
			for b.Loop() {
				consumer, err := kloop.NewConsumer(c.Brokers(), kloop.WithGroup(c.Name("group")))
				require.NoError(b, err)
				ctx, cancel := context.WithCancel(c.Context())
				seekAll := func(_ context.Context, tps []kloop.TopicPartition) error {
					defer cancel()
					began := time.Now()
					for _, tp := range tps {
						require.NoError(b, consumer.Seek(ctx, tp, kloop.AtOffset(0)))
					}
					took += time.Since(began) / time.Duration(len(tps))
					return nil
				}
				sub, err := consumer.Subscribe(ctx, []string{topic}, kloop.WithListener(kloop.Listener{OnAssigned: seekAll}))
				require.NoError(b, err)
				_, err = sub.Poll(ctx)
				require.ErrorIs(b, err, context.Canceled)
				require.NoError(b, consumer.Close())
			}
			b.ReportMetric(float64(took)/float64(b.N), "ns/op")
		})
	}
}

// BenchmarkSubscribeTopicByTopic reports the time to make one subscription for each topic.
func BenchmarkSubscribeTopicByTopic(b *testing.B) {
	for _, count := range []int{30, 300} {
		b.Run(strconv.Itoa(count), func(b *testing.B) {
			c := cluster.New(b)
			var topics []string
			for range count {
				topics = append(topics, c.Topic(1))
			}
			var took time.Duration
			for b.Loop() {
				consumer, err := kloop.NewConsumer(c.Brokers(), kloop.WithGroup(c.Name("group")))
				require.NoError(b, err)
				began := time.Now()
				for _, topic := range topics {
					_, err := consumer.Subscribe(c.Context(), []string{topic})
					require.NoError(b, err)
				}
				took += time.Since(began)
				require.NoError(b, consumer.Close())
			}
			b.ReportMetric(float64(took)/float64(b.N), "ns/op")
		})
	}
}
