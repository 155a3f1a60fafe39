package saramacompat_test

import (
	"sync"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/saramacompat"
	"github.com/kloop/kloop/tests/cluster"
)

func (e *env) consumer(lib library) sarama.Consumer {
	e.t.Helper()
	c, err := lib.newConsumer(e.Brokers(), e.config)
	require.NoError(e.t, err)
	e.t.Cleanup(func() { _ = c.Close() })
	return c
}

func (e *env) consumePartition(c sarama.Consumer, topic string, partition int32, offset int64) sarama.PartitionConsumer {
	e.t.Helper()
	p, err := c.ConsumePartition(topic, partition, offset)
	require.NoError(e.t, err)
	e.t.Cleanup(func() { _ = p.Close() })
	return p
}

func (e *env) nextMessage(p sarama.PartitionConsumer) *message {
	e.t.Helper()
	select {
	case msg, open := <-p.Messages():
		require.True(e.t, open, "the channel was closed")
		return msg
	case <-e.Context().Done():
		e.t.Fatal("no message came")
		return nil
	}
}

func (e *env) nextOffsets(p sarama.PartitionConsumer, n int) (read []int64) {
	e.t.Helper()
	for range n {
		read = append(read, e.nextMessage(p).Offset)
	}
	return read
}

func TestEachPartitionConsumerStartsWhereItIsTold(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		topic, c := e.filled(3, 5), e.consumer(lib)
		e.DeleteRecords(topic, 0, 2)
		oldest := e.consumePartition(c, topic, 0, sarama.OffsetOldest)
		middle := e.consumePartition(c, topic, 1, 3)
		newest := e.consumePartition(c, topic, 2, sarama.OffsetNewest)
		require.EqualValues(t, 5, newest.HighWaterMarkOffset())

		e.Fill(topic, 1)
		require.Equal(t, span(2, 6), e.nextOffsets(oldest, 4))
		require.Equal(t, span(3, 6), e.nextOffsets(middle, 3))
		require.Equal(t, span(5, 6), e.nextOffsets(newest, 1))
		require.EqualValues(t, 6, newest.HighWaterMarkOffset())
		require.Equal(t, map[string]map[int32]int64{topic: {0: 6, 1: 6, 2: 6}}, c.HighWaterMarks())

		partitions, err := c.Partitions(topic)
		require.NoError(t, err)
		require.Equal(t, []int32{0, 1, 2}, partitions)
		topics, err := c.Topics()
		require.NoError(t, err)
		require.Contains(t, topics, topic)
	})
}

type appendHeader struct{}

func (appendHeader) OnConsume(msg *message) {
	msg.Headers = append(msg.Headers, &sarama.RecordHeader{Key: []byte("seen")})
}

func TestAPartitionConsumersMessagesHaveTheRecordsFieldsAndPassTheInterceptors(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		e.config.Consumer.Interceptors = []sarama.ConsumerInterceptor{appendHeader{}}
		e.config.Consumer.Group.InstanceId = "has-no-effect"
		topic, at := e.Topic(1), time.Now().Truncate(time.Millisecond)
		rec := cluster.Record{Key: []byte("k"), Value: []byte("v"), Timestamp: at, Headers: []cluster.Header{{Key: "h", Value: []byte("1")}}}
		e.Produce(topic, rec, rec)
		p := e.consumePartition(e.consumer(lib), topic, 0, 0)
		for offset := range int64(2) {
			msg := e.nextMessage(p)
			require.True(t, at.Equal(msg.Timestamp))
			require.Equal(t, &message{
				Topic: topic, Offset: offset, Key: rec.Key, Value: rec.Value, Timestamp: msg.Timestamp,
				Headers: []*sarama.RecordHeader{{Key: []byte("h"), Value: []byte("1")}, {Key: []byte("seen")}},
			}, msg)
		}
	})
}

func TestConsumePartitionRefusesWhatSaramaRefuses(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		e.config.Metadata.Retry.Max = 0
		topic, c := e.filled(1, 5), e.consumer(lib)
		refusal := func(topic string, partition int32, offset int64) error {
			p, err := c.ConsumePartition(topic, partition, offset)
			require.Nil(t, p)
			return err
		}
		require.Equal(t, sarama.ErrOffsetOutOfRange, refusal(topic, 0, 6))
		require.Equal(t, sarama.ErrOffsetOutOfRange, refusal(topic, 0, -3))
		require.ErrorIs(t, refusal(topic, 1, 0), sarama.ErrUnknownTopicOrPartition)
		require.ErrorIs(t, refusal(e.Name("missing"), 0, 0), sarama.ErrUnknownTopicOrPartition)
		p := e.consumePartition(c, topic, 0, 0)
		require.Equal(t, sarama.ConfigurationError("That topic/partition is already being consumed"), refusal(topic, 0, 0))
		require.NoError(t, p.Close())
		require.NoError(t, c.Close())
		require.Equal(t, sarama.ErrClosedClient, refusal(topic, 0, 0))
	})
}

func TestAClosedPartitionCanBeConsumedAgainWhileItsNeighbourGoesOn(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		topic, c := e.filled(2, 3), e.consumer(lib)
		neighbour := e.consumePartition(c, topic, 1, 0)
		for offset := range int64(3) {
			p := e.consumePartition(c, topic, 0, 2-offset)
			require.Equal(t, 2-offset, e.nextMessage(p).Offset)
			p.AsyncClose()
			for msg := range p.Messages() {
				require.Greater(t, msg.Offset, 2-offset)
			}
			require.NoError(t, p.Close())
			p.Pause() // it must not reach the next partition consumer
		}
		e.Fill(topic, 1)
		require.Equal(t, span(0, 4), e.nextOffsets(neighbour, 4))
	})
}

func TestPartitionConsumersOpenAndCloseFromManyGoroutines(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		topic, c := e.filled(8, 2), e.consumer(lib)
		// sarama's client can fail with ErrNotConnected if several goroutines open one
		// connection at once. These calls connect it to the leaders, and start no reading.
		for partition := range int32(8) {
			_, err := c.ConsumePartition(topic, partition, 3)
			require.ErrorIs(t, err, sarama.ErrOffsetOutOfRange)
		}
		var wg sync.WaitGroup
		for partition := range int32(8) {
			wg.Go(func() {
				for offset := range int64(2) {
					p, err := c.ConsumePartition(topic, partition, offset)
					if !assert.NoError(t, err) {
						return
					}
					assert.Equal(t, cluster.Value(partition, offset), (<-p.Messages()).Value)
					assert.EqualValues(t, 2, p.HighWaterMarkOffset())
					assert.NoError(t, p.Close())
				}
			})
		}
		wg.Wait()
	})
}

func TestAnUnreadPartitionConsumerHoldsUpNoOther(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		topic, c := e.filled(2, 2000), e.consumer(lib)
		unread, read := e.consumePartition(c, topic, 0, 0), e.consumePartition(c, topic, 1, 0)
		require.Equal(t, span(0, 2000), e.nextOffsets(read, 2000))
		require.EqualValues(t, 0, e.nextMessage(unread).Offset)
		require.EqualValues(t, 2000, unread.HighWaterMarkOffset())
		require.NoError(t, unread.Close(), "Close does not wait for the channel to be read")
	})
}

func TestAPausedPartitionIsNotReadUntilResumed(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		topic, c := e.Topic(2), e.consumer(lib)
		first := e.consumePartition(c, topic, 0, 0)
		c.Pause(map[string][]int32{topic: {0, 1}}) // 1 is not being read, so it is not paused
		require.NoError(t, first.Close())

		e.Fill(topic, 1)
		paused, flowing := e.consumePartition(c, topic, 0, 0), e.consumePartition(c, topic, 1, 0)
		require.True(t, paused.IsPaused())
		require.False(t, flowing.IsPaused())
		for offset := range int64(3) {
			require.Equal(t, offset, e.nextMessage(flowing).Offset)
			e.Fill(topic, 1)
		}
		require.Empty(t, paused.Messages())

		c.ResumeAll()
		require.False(t, paused.IsPaused())
		require.Equal(t, span(0, 4), e.nextOffsets(paused, 4))
	})
}

func TestAnOffsetThatFallsOutOfRangeClosesThePartitionConsumer(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		topic, c := e.filled(1, 5), e.consumer(lib)
		first := e.consumePartition(c, topic, 0, 0)
		c.PauseAll() // so that the next one fetches nothing before the records are gone
		require.NoError(t, first.Close())
		p := e.consumePartition(c, topic, 0, 0)
		e.DeleteRecords(topic, 0, 3)
		p.Resume()

		_, open := <-p.Messages()
		require.False(t, open)
		require.Equal(t, sarama.ConsumerErrors{{Topic: topic, Err: sarama.ErrOffsetOutOfRange}}, p.Close())
	})
}

func TestARecreatedTopicClosesThePartitionConsumer(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		e.NeedVersion("3.1")
		e.config.Consumer.Retry.Backoff = 50 * time.Millisecond
		topic := e.filled(1, 5)
		p := e.consumePartition(e.consumer(lib), topic, 0, 0)
		e.nextOffsets(p, 5)
		e.DeleteTopic(topic)
		e.CreateTopic(topic, 1)

		var last error
		for err := range p.Errors() {
			last = err.Err
		}
		require.Equal(t, sarama.ErrOffsetOutOfRange, last)
	})
}

// Watermill does this. goleak checks that nothing is left running.
func TestAConsumerFromAClientNeedsNoCloseOfItsOwn(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		topic, client := e.filled(1, 2), e.client()
		c, err := lib.newConsumerFromClient(client)
		require.NoError(t, err)
		require.Equal(t, span(0, 2), e.nextOffsets(e.consumePartition(c, topic, 0, 0), 2))
	})
}

func TestClosingAConsumerFromAClientLeavesTheClientOpen(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		client := e.client()
		c, err := lib.newConsumerFromClient(client)
		require.NoError(t, err)
		require.NoError(t, c.Close())
		require.NoError(t, client.Close())
		c, err = lib.newConsumerFromClient(client)
		require.Equal(t, sarama.ErrClosedClient, err)
		require.True(t, c == nil)
	})
}

func TestClosingAConsumerClosesItsPartitionConsumers(t *testing.T) {
	t.Parallel()
	e := newEnv(t, cluster.New(t), "kloop", false)
	topic, c := e.Topic(1), e.consumer(library{newConsumer: saramacompat.NewConsumer})
	p := e.consumePartition(c, topic, 0, 0)
	require.NoError(t, c.Close())
	_, open := <-p.Messages()
	require.False(t, open)
}

func TestAPartitionConsumerOutlastsALostConnectionAndALongWait(t *testing.T) {
	t.Parallel()
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		e := newEnv(t, c, "kloop", false)
		topic, link := e.filled(1, 1000), e.Link()
		link.DropReply(kmsg.Fetch)
		consumer, err := saramacompat.NewConsumerFromClientWith(e.client(), kloop.WithDialer(link.Dial))
		require.NoError(t, err)
		p := e.consumePartition(consumer, topic, 0, 0)
		time.Sleep(6 * time.Minute) // past kloop's default max poll interval
		require.Equal(t, span(0, 1000), e.nextOffsets(p, 1000))
		e.Fill(topic, 1)
		require.EqualValues(t, 1000, e.nextMessage(p).Offset)
		require.NoError(t, p.Close())
	})
}
