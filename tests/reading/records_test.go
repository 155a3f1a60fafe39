package reading

import (
	"bytes"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func eachCodec(t *testing.T, test func(*testing.T, *env, cluster.ProducerOption)) {
	t.Helper()
	for _, codec := range cluster.Codecs {
		t.Run(codec.String(), func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) { test(t, e, cluster.Codec(codec)) })
		})
	}
}

// asProduced is the inverse of producing, in all that a producer chooses.
func asProduced(rec kloop.Record) cluster.Record {
	out := cluster.Record{Partition: rec.Partition, Key: rec.Key, Value: rec.Value, Timestamp: rec.Timestamp.UTC()}
	for _, h := range rec.Headers {
		out.Headers = append(out.Headers, cluster.Header(h))
	}
	return out
}

func TestRecordsArriveAsTheyWereProduced(t *testing.T) {
	eachCodec(t, func(t *testing.T, e *env, codec cluster.ProducerOption) {
		want := []cluster.Record{
			{Key: []byte("key"), Value: []byte("value")},
			{Key: nil, Value: nil},
			{Key: []byte{}, Value: []byte{}},
			{Key: []byte("tombstone"), Value: nil},
			{Key: nil, Value: []byte{0, 0xff, 0}},
			{Value: bytes.Repeat([]byte("long "), 30_000)},
			{Headers: []cluster.Header{
				{Key: "twice", Value: []byte("1")}, {Key: "twice", Value: []byte("2")},
				{Key: "null"}, {Key: "empty", Value: []byte{}}, {Key: "", Value: []byte("no key")}, {Key: "ключ", Value: []byte{0}},
			}},
			{Value: []byte("after headers")},
		}
		now := time.Now().Truncate(time.Millisecond).UTC()
		for i := range want {
			want[i].Timestamp = now.Add(time.Duration(i%3-1) * 1001 * time.Millisecond)
		}
		topic := e.Topic(1)
		e.Producer(codec).Produce(topic, want...)

		for i, rec := range e.read(e.assignAll(e.loner(), topic)).take(topic, len(want)) {
			require.Equal(t, int64(i), rec.Offset)
			require.Zero(t, rec.LeaderEpoch)
			require.Equal(t, want[i], asProduced(rec))
			require.Equal(t, want[i], asProduced(rec.Clone()))
		}
	})
}

func TestAFetchThatStartsInsideABatchSkipsItsEarlierRecords(t *testing.T) {
	eachCodec(t, func(t *testing.T, e *env, codec cluster.ProducerOption) {
		topic := e.Topic(1)
		e.Fill(topic, 100, codec)
		e.read(e.assign(e.loner(), topic, at(kloop.AtOffset(63)))).expect(topic, offsets{0: span(63, 100)})
	})
}

func TestLogAppendTimeReplacesTheProducersTimestamp(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		if !cluster.IsReal() {
			t.Skip("kfake ignores the topic's timestamp type")
		}
		topic := e.Topic(1, "message.timestamp.type=LogAppendTime")
		before := time.Now().Truncate(time.Millisecond)
		e.Producer(cluster.Codec(sarama.CompressionGZIP)).Produce(topic,
			cluster.Record{Timestamp: before.Add(-2 * time.Hour)}, cluster.Record{Timestamp: before.Add(-time.Hour)})
		after := time.Now()
		for _, rec := range e.read(e.assignAll(e.loner(), topic)).take(topic, 2) {
			require.WithinRange(t, rec.Timestamp, before, after)
		}
	})
}

// numbered is a record whose every part tells its offset.
func numbered(offset int64) cluster.Record {
	id := cluster.Value(0, offset)
	return cluster.Record{Key: id, Value: bytes.Repeat(id, 50), Headers: []cluster.Header{{Key: string(id), Value: id}}}
}

func isNumbered(rec kloop.Record) bool {
	want := numbered(rec.Offset)
	return bytes.Equal(want.Key, rec.Key) && bytes.Equal(want.Value, rec.Value) && len(rec.Headers) == 1 &&
		rec.Headers[0].Key == want.Headers[0].Key && bytes.Equal(want.Headers[0].Value, rec.Headers[0].Value)
}

const numberedCount = 100

// numberedTopic has batches of 10 records, which a consumer made with
// smallFetches gets in several replies.
func (e *env) numberedTopic(codec cluster.ProducerOption) string {
	topic, producer := e.Topic(1), e.Producer(codec)
	for batch := range slices.Chunk(span(0, numberedCount), 10) {
		var records []cluster.Record
		for _, offset := range batch {
			records = append(records, numbered(offset))
		}
		producer.Produce(topic, records...)
	}
	return topic
}

var smallFetches = kloop.WithFetchBytes(1024, 1024)

func TestBytesLastForEverAndAppendingToThemHarmsNothing(t *testing.T) {
	eachCodec(t, func(t *testing.T, e *env, codec cluster.ProducerOption) {
		topic := e.numberedTopic(codec)
		c := e.loner(smallFetches, kloop.WithMaxPollRecords(7))
		recs := e.Poll(e.assignAll(c, topic), numberedCount)
		require.NoError(t, c.Close())
		for _, rec := range recs {
			_ = append(rec.Key, "overflow"...)
			_ = append(rec.Value, "overflow"...)
			_ = append(rec.Headers[0].Value, "overflow"...)
			_ = append(rec.Headers, kloop.Header{Key: "overflow"})
		}
		for _, rec := range recs {
			require.True(t, isNumbered(rec), "offset %d", rec.Offset)
		}
	})
}

func TestACloneHasItsOwnBytesAndTheSameLease(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.Topic(1)
		e.Produce(topic, numbered(0))
		c := e.member()
		rec := e.Poll(e.assignAll(c, topic, kloop.WithManualMarks()), 1)[0]
		clone := rec.Clone()
		clear(rec.Key)
		clear(rec.Value)
		clear(rec.Headers[0].Value)
		clear(rec.Headers)
		require.True(t, isNumbered(clone))

		require.NoError(t, c.Commit(e.Context(), clone))
		require.Equal(t, map[int32]int64{0: 1}, e.Committed(e.GroupID, topic))
		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtStart()))
		require.ErrorIs(t, c.Mark(clone), kloop.ErrSeeked)
	})
}

func raceBuild() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

// eachReader shows every record of a subscription to see while it is held.
var eachReader = map[string]func(e *env, sub *kloop.Subscription, n int, see func(kloop.Record)){
	"Records": func(e *env, sub *kloop.Subscription, n int, see func(kloop.Record)) {
		for rec, err := range sub.Records(e.Context()) {
			require.NoError(e.T, err)
			see(rec)
			if n--; n == 0 {
				return
			}
		}
	},
	"Poll": func(e *env, sub *kloop.Subscription, n int, see func(kloop.Record)) {
		for n > 0 {
			recs, err := sub.Poll(e.Context())
			require.NoError(e.T, err)
			for _, rec := range recs {
				see(rec)
			}
			n -= len(recs)
		}
	},
}

func TestReusedBuffersHoldTheRightBytesWhileARecordIsHeld(t *testing.T) {
	for name, read := range eachReader {
		t.Run(name, func(t *testing.T) {
			eachCodec(t, func(t *testing.T, e *env, codec cluster.ProducerOption) {
				topic := e.numberedTopic(codec)
				c := e.loner(smallFetches, kloop.WithMaxPollRecords(25))
				var clones []kloop.Record
				read(e, e.assignAll(c, topic, kloop.WithBufferReuse()), numberedCount, func(rec kloop.Record) {
					require.True(t, isNumbered(rec), "offset %d", rec.Offset)
					clones = append(clones, rec.Clone())
				})
				require.NoError(t, c.Close())
				require.Equal(t, offsets{0: span(0, numberedCount)}, offsetsOf(clones))
				for _, rec := range clones {
					require.True(t, isNumbered(rec), "the clone of offset %d", rec.Offset)
				}
			})
		})
	}
}

func TestAPolledBatchOutlivesASeekAndACloseUnderBufferReuse(t *testing.T) {
	eachCodec(t, func(t *testing.T, e *env, codec cluster.ProducerOption) {
		topic := e.numberedTopic(codec)
		c := e.loner(smallFetches)
		recs, err := e.assignAll(c, topic, kloop.WithBufferReuse()).Poll(e.Context())
		require.NoError(t, err)
		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(50)))
		require.NoError(t, c.Close())
		for _, rec := range recs {
			require.True(t, isNumbered(rec), "offset %d", rec.Offset)
		}
	})
}

// The test reads released memory on purpose. It runs by itself, and with nothing
// more to fetch, so that nobody takes that memory from the pool meanwhile.
func TestRaceBuildsOverwriteReleasedBuffers(t *testing.T) {
	if !raceBuild() {
		t.Skip("needs -race")
	}
	for name, read := range eachReader {
		for _, codec := range []sarama.CompressionCodec{sarama.CompressionNone, sarama.CompressionGZIP} {
			t.Run(name+"/"+codec.String(), func(t *testing.T) {
				cluster.Run(t, withEnv(func(t *testing.T, e *env) {
					topic, producer := e.Topic(1), e.Producer(cluster.Codec(codec))
					producer.Produce(topic, numbered(0))
					c := e.loner()
					sub := e.assignAll(c, topic, kloop.WithBufferReuse())
					var kept []byte
					read(e, sub, 2, func(rec kloop.Record) {
						require.True(t, isNumbered(rec))
						if rec.Offset == 0 {
							kept = rec.Value
							producer.Produce(topic, numbered(1))
						}
					})
					require.NoError(t, c.Close())
					require.NotEqual(t, numbered(0).Value, kept)
				}))
			})
		}
	}
}
