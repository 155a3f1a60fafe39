package reading

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// noise returns bytes that do not compress.
func noise(n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// fillBatches appends batches of so many records of one size to a partition.
func (e *env) fillBatches(topic string, partition int32, batches, records, size int) {
	p := e.Producer()
	defer p.Close()
	batch := slices.Repeat([]cluster.Record{{Partition: partition, Value: noise(size)}}, records)
	for range batches {
		p.Produce(topic, batch...)
	}
}

func TestABatchLargerThanEveryLimitIsDelivered(t *testing.T) {
	for name, limit := range map[string]kloop.Option{
		"the fetch limits":     kloop.WithFetchBytes(1024, 2048),
		"the budget":           kloop.WithBufferBytes(4096),
		"a budget of one byte": kloop.WithBufferBytes(1),
	} {
		t.Run(name, func(t *testing.T) {
			inGroup(t, func(t *testing.T, e *env) {
				const size = 200 << 10
				topic := e.filled(3, 2)
				for partition := range int32(3) {
					e.fillBatches(topic, partition, 2, 1, size)
				}
				e.Fill(topic, 2)
				recs := e.read(e.Subscribe(e.member(limit), topic)).take(topic, 18)
				require.Equal(t, offsets{0: span(0, 6), 1: span(0, 6), 2: span(0, 6)}, offsetsOf(recs))
				for _, rec := range recs {
					require.Equal(t, rec.Offset == 2 || rec.Offset == 3, slices.Equal(noise(size), rec.Value))
				}
			})
		})
	}
}

func TestASlowReaderKeepsWhatIsFetchedInsideTheBudget(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		const partitions, batches, size, budget = 24, 12, 8 << 10, 256 << 10
		// Each broker may send one batch more than it was asked for.
		const bound = budget + 3*(size+512)
		topic := e.Topic(partitions)
		want := offsets{}
		for partition := range int32(partitions) {
			e.fillBatches(topic, partition, batches, 1, size)
			want[partition] = span(0, batches)
		}
		c := e.loner(kloop.WithBufferBytes(budget), kloop.WithMaxPollRecords(4))
		sub := e.assignAll(c, topic)
		var recs []kloop.Record
		for len(recs) < partitions*batches {
			recs = append(recs, e.Poll(sub, 1)...)
			time.Sleep(time.Second)
			status, err := c.Status(e.Context())
			require.NoError(t, err)
			require.LessOrEqual(t, status.BufferedBytes, bound)
			received := 0
			for _, f := range e.tap.fetches() {
				received += f.bytes
			}
			require.LessOrEqual(t, received-len(recs)*(size+80), bound, "received and not delivered")
		}
		require.Equal(t, want, offsetsOf(recs))
	})
}

func liveHeap() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // empties the pools
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

// The test measures the heap, so it runs by itself.
func TestCompressibleDataIsInflatedOnlyAsItIsRead(t *testing.T) {
	const partitions, records, size, budget = 40, 16, 128 << 10, 4 << 20 // 2 MiB a batch, 80 MiB in all
	b := batchOf(0, records)
	for offset := range int64(records) {
		addRecord(&b, offset, make([]byte, size))
	}
	b.Attributes, b.Records = gzipped, compress(t, gzipped, b.Records)
	bomb := seal(b)

	for name, read := range eachReader {
		t.Run(name, func(t *testing.T) {
			cluster.RunFake(t, withEnv(func(t *testing.T, e *env) {
				topic := e.filled(partitions, records)
				for partition := range int32(partitions) {
					e.serve(part(topic, partition), bomb)
				}
				before := liveHeap()
				seen := 0
				sub := e.assignAll(e.loner(kloop.WithBufferBytes(budget)), topic)
				read(e, sub, partitions*records/2, func(rec kloop.Record) {
					require.Len(t, rec.Value, size)
					if seen++; seen%80 == 1 {
						time.Sleep(time.Second)
						require.Less(t, liveHeap()-before, int64(3*budget))
					}
				})
			}))
		})
	}
}

func TestAPolledBatchStaysInsideTheBudgetWhereverItsBytesAre(t *testing.T) {
	const records, size, budget = 30, 64 << 10, 256 << 10
	for name, record := range map[string]cluster.Record{
		"key":    {Key: make([]byte, size)},
		"value":  {Value: make([]byte, size)},
		"header": {Headers: []cluster.Header{{Key: "trace", Value: make([]byte, size)}}},
	} {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic, producer := e.Topic(1), e.Producer(cluster.Codec(sarama.CompressionLZ4))
				for range records {
					producer.Produce(topic, record)
				}
				recs, err := e.assignAll(e.loner(kloop.WithBufferBytes(budget)), topic).Poll(e.Context())
				require.NoError(t, err)
				require.LessOrEqual(t, len(recs)*size, budget)
			})
		})
	}
}

func TestIdleBuffersStarveNobody(t *testing.T) {
	for name, idle := range map[string]func(*env, *kloop.Consumer, *kloop.Subscription, string) (wake func()){
		"paused": func(e *env, c *kloop.Consumer, _ *kloop.Subscription, topic string) func() {
			require.NoError(e.T, c.Pause(e.Context(), part(topic, 0)))
			return func() { require.NoError(e.T, c.Resume(e.Context(), part(topic, 0))) }
		},
		"unread": func(*env, *kloop.Consumer, *kloop.Subscription, string) func() { return func() {} },
		"stopped": func(e *env, _ *kloop.Consumer, sub *kloop.Subscription, _ string) func() {
			require.NoError(e.T, sub.Stop(e.Context()))
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			inFakeGroup(t, func(t *testing.T, e *env) {
				const budget = 64 << 10
				hog, other := e.Topic(1), e.Topic(1)
				e.fillBatches(hog, 0, 2, 10, budget/8)
				c := e.member(kloop.WithBufferBytes(budget), kloop.WithMaxPollRecords(1))
				sub, r := e.Subscribe(c, hog), e.read(e.Subscribe(c, other))
				e.Poll(sub, 1)
				e.AwaitStatus(c, "a full budget", func(s kloop.Status) bool { return s.BufferedBytes >= budget })
				wake := idle(e, c, sub, hog)
				time.Sleep(2 * time.Second)

				start := time.Now()
				e.fillBatches(other, 0, 10, 1, budget/4)
				require.Equal(t, offsets{0: span(0, 10)}, offsetsOf(r.take(other, 10)))
				require.Less(t, time.Since(start), 30*time.Second)
				e.requireCalm()
				if wake != nil {
					wake()
					require.Equal(t, offsets{0: span(1, 20)}, offsetsOf(e.Poll(sub, 19)))
				}
			})
		})
	}
}

func TestAPausedPartitionsBufferDoesNotStarveItsOwnSubscription(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		const budget = 64 << 10
		topic := e.Topic(2)
		e.fillBatches(topic, 0, 2, 10, budget/8)
		c := e.loner(kloop.WithBufferBytes(budget), kloop.WithMaxPollRecords(1))
		sub := e.assignAll(c, topic)
		e.Poll(sub, 1)
		require.NoError(t, c.Pause(e.Context(), part(topic, 0)))

		start := time.Now()
		e.fillBatches(topic, 1, 10, 1, budget/4)
		require.Equal(t, offsets{1: span(0, 10)}, offsetsOf(e.Poll(sub, 10)))
		require.Less(t, time.Since(start), 10*time.Second)
		require.NoError(t, c.Resume(e.Context(), part(topic, 0)))
		require.Equal(t, offsets{0: span(1, 20)}, offsetsOf(e.Poll(sub, 19)))
	})
}

// requireFair requires every partition to have a turn in each stretch of recs.
func requireFair(t *testing.T, recs []kloop.Record, partitions, stretch int) {
	t.Helper()
	for chunk := range slices.Chunk(recs, stretch) {
		require.Len(t, offsetsOf(chunk), partitions, "partitions among %d records in a row", stretch)
	}
}

func TestFetchesRotateWhenOnePartitionFillsEveryReply(t *testing.T) {
	for name, prepare := range map[string]func(*env){
		"with no session": (*env).declineSessions,
		"in a session": func(e *env) {
			if !cluster.IsReal() {
				e.T.Skip("in a session the broker rotates the partitions, and kfake does not")
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) {
				prepare(e)
				one, two := e.Topic(2), e.Topic(1)
				e.fillBatches(one, 0, 30, 1, 2000)
				e.fillBatches(one, 1, 30, 1, 2000)
				e.fillBatches(two, 0, 30, 1, 2000)
				start := kloop.AtOffset(0)
				sub, err := e.loner(kloop.WithFetchBytes(1<<20, 2100)).Assign(e.Context(),
					map[kloop.TopicPartition]kloop.Position{part(one, 0): start, part(one, 1): start, part(two, 0): start})
				require.NoError(t, err)
				recs := e.Poll(sub, 90)[:60]
				for i := range recs {
					if recs[i].Topic == two {
						recs[i].Partition = 2
					}
				}
				requireFair(t, recs, 3, 30)
			}, cluster.Nodes(1))
		})
	}
}

func TestDeliveryRotatesAmongBufferedPartitions(t *testing.T) {
	for name, read := range eachReader {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic := e.Topic(3)
				for partition := range int32(3) {
					e.fillBatches(topic, partition, 8, 500, 1)
				}
				var recs []kloop.Record
				read(e, e.assignAll(e.loner(kloop.WithFetchBytes(5000, 1<<20)), topic), 9000, func(rec kloop.Record) {
					if recs = append(recs, rec); len(recs) == 1 {
						time.Sleep(time.Second) // for the other partitions to arrive
					}
				})
				requireFair(t, recs[:9000], 3, 4500)
			})
		})
	}
}
