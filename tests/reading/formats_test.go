package reading

import (
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// wrapper returns a compressed old message that holds the offsets from first up
// to end. Each record's timestamp is its offset in seconds.
func wrapper(t *testing.T, magic, attributes int8, first, end int64) stored {
	t.Helper()
	var inner []byte
	for _, offset := range span(first, end) {
		written := offset
		if magic == 1 {
			written -= first
		}
		inner = append(inner, message(magic, 0, written, offset*1000, cluster.Value(0, offset)).data...)
	}
	return message(magic, attributes, end-1, 99_000, compress(t, int16(attributes&^appendTimeBit), inner))
}

func TestOldMessageFormatsAreRead(t *testing.T) {
	// Each start lies inside another message, whose earlier records are skipped.
	for name, start := range map[string]int64{"all": 0, "inside v0": 2, "inside v1": 10} {
		t.Run(name, func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 20)
				e.serve(part(topic, 0),
					message(0, 0, 0, 0, cluster.Value(0, 0)), wrapper(t, 0, gzipped, 1, 4), wrapper(t, 0, snappied, 4, 7),
					message(1, 0, 7, 7000, cluster.Value(0, 7)), wrapper(t, 1, gzipped, 8, 12), wrapper(t, 1, snappied, 12, 14),
					wrapper(t, 1, gzipped|appendTimeBit, 14, 17), whole(17, 20))
				c := e.member()
				recs := e.read(e.assign(c, topic, at(kloop.AtOffset(start)))).expect(topic, offsets{0: span(start, 20)})

				for _, rec := range recs[:17-start] {
					require.Equal(t, int32(-1), rec.LeaderEpoch)
					require.Nil(t, rec.Key)
					require.Empty(t, rec.Headers)
					switch {
					case rec.Offset < 7:
						require.True(t, rec.Timestamp.IsZero(), "v0 has no timestamp")
					case rec.Offset < 14:
						require.Equal(t, rec.Offset, rec.Timestamp.Unix())
					default:
						require.Equal(t, int64(99), rec.Timestamp.Unix(), "the wrapper's append time")
					}
				}
				require.NoError(t, c.Close())
				require.Equal(t, map[int32]int64{0: 20}, e.Committed(e.GroupID, topic))
			})
		})
	}
}

func TestJavasSnappyFramingIsRead(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 20)
		b := batchOf(0, 20, span(0, 20)...)
		b.Attributes, b.Records, b.PartitionLeaderEpoch = snappied, javaSnappy(t, b.Records), -1
		e.serve(part(topic, 0), seal(b))
		recs := e.read(e.assignAll(e.loner(), topic)).expect(topic, offsets{0: span(0, 20)})
		require.Equal(t, int32(-1), recs[0].LeaderEpoch, "the injected batch was read")
	})
}

func TestABatchWithLogAppendTimeGivesItToEveryRecord(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 4)
		appended, untimed := batchOf(0, 2, 0, 1), batchOf(2, 4, 2, 3)
		appended.Attributes, appended.FirstTimestamp, appended.MaxTimestamp = appendTimeBit, 1000, 5000
		untimed.FirstTimestamp, untimed.MaxTimestamp = -1, -1
		e.serve(part(topic, 0), seal(appended), seal(untimed))
		recs := e.read(e.assignAll(e.loner(), topic)).expect(topic, offsets{0: span(0, 4)})
		for i, want := range []time.Time{time.UnixMilli(5000), time.UnixMilli(5000), {}, {}} {
			require.True(t, want.Equal(recs[i].Timestamp), "offset %d has the time %v", i, recs[i].Timestamp)
		}
	})
}

func TestThePositionPassesCompactedHolesAndTails(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 20)
		e.serve(part(topic, 0), seal(batchOf(0, 5, 1, 3)), seal(batchOf(8, 10)), seal(batchOf(12, 20, 12, 15)))
		var w witness
		c := e.member()
		e.read(e.Subscribe(c, topic, w.listen())).expect(topic, offsets{0: {1, 3, 12, 15}})

		e.awaitPartition(c, part(topic, 0), "to have no lag", func(p kloop.PartitionStatus) bool { return p.Position == 20 && p.Lag == 0 })
		w.requireGaps(t)
		require.NoError(t, c.Close())
		require.Equal(t, map[int32]int64{0: 20}, e.Committed(e.GroupID, topic))
	})
}

func TestABatchThatWasCutShortIsFetchedAgain(t *testing.T) {
	for name, kept := range map[string]int{"in its length": 10, "in its header": 40, "in its records": 70} {
		t.Run(name, func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 10)
				e.serve(part(topic, 0), whole(0, 5), stored{whole(5, 10).data[:kept], 5})
				e.read(e.assignAll(e.loner(), topic)).expect(topic, offsets{0: span(0, 10)})
				require.Equal(t, []int64{0, 5}, e.tap.asked(part(topic, 0))[:2])
			})
		})
	}
}

// damaged returns ways to spoil the batch at offsets 3 to 5.
func damaged(t *testing.T) map[string]stored {
	t.Helper()
	afterSealing := func(spoil func([]byte)) stored {
		s := whole(3, 6)
		spoil(s.data)
		return s
	}
	beforeSealing := func(spoil func(*kmsg.RecordBatch)) stored {
		b := batchOf(3, 6, 3, 4, 5)
		spoil(&b)
		return stored{seal(b).data, 6}
	}
	oldCRC := wrapper(t, 1, gzipped, 3, 6)
	oldCRC.data[12]++
	return map[string]stored{
		"a flipped bit":       afterSealing(func(b []byte) { b[len(b)-2] ^= 1 }),
		"a negative length":   afterSealing(func(b []byte) { binary.BigEndian.PutUint32(b[8:], 1<<31) }),
		"an unknown format":   afterSealing(func(b []byte) { b[16] = 9 }),
		"an unknown codec":    beforeSealing(func(b *kmsg.RecordBatch) { b.Attributes = 7 }),
		"not gzip":            beforeSealing(func(b *kmsg.RecordBatch) { b.Attributes = gzipped }),
		"a huge count":        beforeSealing(func(b *kmsg.RecordBatch) { b.NumRecords = 1<<31 - 1 }),
		"a huge record":       beforeSealing(func(b *kmsg.RecordBatch) { b.Records = slices.Concat(binary.AppendVarint(nil, 1<<30), b.Records[1:]) }),
		"an old format's CRC": oldCRC,
	}
}

func TestACorruptBatchIsReportedAndNeverSkipped(t *testing.T) {
	for name, bad := range damaged(t) {
		t.Run(name, func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) {
				topic := e.filled(2, 10)
				repair := e.serve(part(topic, 0), whole(0, 3), bad, whole(6, 10))
				c := e.member()
				r := e.readPastErrors(e.assignAll(c, topic))

				require.Equal(t, int64(3), requirePartitionError(t, r.firstError(), part(topic, 0), kloop.ErrCorrupt))
				r.expect(topic, offsets{0: span(0, 3), 1: span(0, 10)})
				require.NoError(t, c.Commit(e.Context()))
				require.Equal(t, int64(3), e.Committed(e.GroupID, topic)[0])

				repair()
				r.expect(topic, offsets{0: span(3, 10)})
			}, cluster.Nodes(1))
		})
	}
}

func TestSeekIsTheWayPastACorruptBatch(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 10)
		e.serve(part(topic, 0), whole(0, 3), damaged(t)["a flipped bit"], whole(6, 10))
		c := e.member()
		r := e.readPastErrors(e.Subscribe(c, topic))
		require.ErrorIs(t, r.firstError(), kloop.ErrCorrupt)
		e.requireCalm()
		require.Less(t, len(r.errs.all()), 100)
		r.expect(topic, offsets{0: span(0, 3)})

		require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(6)))
		r.expect(topic, offsets{0: span(6, 10)})
		e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready })
	})
}

func TestPollReturnsTheRecordsBeforeACorruptOneAndThenTheError(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 10)
		b := batchOf(0, 10, span(0, 10)...)
		b.Records = b.Records[:len(b.Records)-2]
		repair := e.serve(part(topic, 0), seal(b))
		sub := e.assignAll(e.loner(), topic)
		requireFilled(t, offsets{0: span(0, 9)}, e.Poll(sub, 9))
		recs, err := sub.Poll(e.Context())
		require.Empty(t, recs)
		require.Equal(t, int64(9), requirePartitionError(t, err, part(topic, 0), kloop.ErrCorrupt))

		repair()
		e.readPastErrors(sub).expect(topic, offsets{0: {9}})
	})
}

func TestABatchThatInflatesPastTheLimitIsReportedAndNeverSkipped(t *testing.T) {
	for _, codec := range cluster.Codecs[1:] {
		t.Run(codec.String(), func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 2)
				e.Producer(cluster.Codec(codec)).Produce(topic, cluster.Record{Value: make([]byte, 200<<10)})
				e.Fill(topic, 2, cluster.Codec(codec))
				c := e.loner(kloop.WithMaxBatchBytes(100 << 10))
				r := e.readPastErrors(e.assignAll(c, topic))

				require.Equal(t, int64(2), requirePartitionError(t, r.firstError(), part(topic, 0), kloop.ErrBatchTooLarge))
				r.expect(topic, offsets{0: span(0, 2)})
				require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(3)))
				r.expect(topic, offsets{0: span(3, 5)})
			})
		})
	}
}

func TestDataThatNeverAdvancesThePositionIsNoHotLoop(t *testing.T) {
	for name, data := range map[string][]byte{
		"only a cut batch":     whole(5, 10).data[:70],
		"only earlier offsets": whole(0, 5).data,
	} {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic := e.filled(1, 10)
				repair := e.serve(part(topic, 0), stored{data, 10})
				r := e.readPastErrors(e.assign(e.loner(), topic, at(kloop.AtOffset(5))))
				time.Sleep(5 * time.Second)
				e.requireCalm()
				require.Empty(t, r.recs.all())

				repair()
				r.expect(topic, offsets{0: span(5, 10)})
			})
		})
	}
}
