package reading

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// Bits of a batch's attributes.
const (
	gzipped       = 1
	snappied      = 2
	appendTimeBit = 8
)

// stored is a batch or an old message, and the offset after its last record.
type stored struct {
	data []byte
	end  int64
}

// serve puts log in place of a partition's data until stop is called. A broker
// must have data at those offsets, so that it answers at once.
func (e *env) serve(tp kloop.TopicPartition, log ...stored) (stop func()) {
	return e.tap.rewriteFetched(func(f *fetch, fetched kloop.TopicPartition, p *fetchedPartition) {
		if fetched != tp || len(p.RecordBatches) == 0 {
			return
		}
		var data []byte
		for _, s := range log {
			if s.end > f.from[tp] {
				data = append(data, s.data...)
			}
		}
		if data != nil {
			p.RecordBatches = data
		}
	})
}

func compress(t *testing.T, codec int16, plain []byte) []byte {
	t.Helper()
	if codec == 0 {
		return plain
	}
	compressor, err := kgo.DefaultCompressor(map[int16]kgo.CompressionCodec{
		gzipped: kgo.GzipCompression(), snappied: kgo.SnappyCompression(),
	}[codec])
	require.NoError(t, err)
	packed, used := compressor.Compress(new(bytes.Buffer), plain)
	require.EqualValues(t, codec, used)
	return packed
}

// batchOf returns a v2 batch over the offsets from first up to end. It has a
// record at each of kept, with the value that Fill writes in partition 0.
func batchOf(first, end int64, kept ...int64) kmsg.RecordBatch {
	b := kmsg.RecordBatch{
		FirstOffset: first, Magic: 2, LastOffsetDelta: int32(end - first - 1),
		ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1,
	}
	for _, offset := range kept {
		addRecord(&b, offset, cluster.Value(0, offset))
	}
	return b
}

func addRecord(b *kmsg.RecordBatch, offset int64, value []byte) {
	rec := kmsg.Record{OffsetDelta: int32(offset - b.FirstOffset), Value: value}
	rec.Length = int32(len(rec.AppendTo(nil)) - 1)
	b.Records = rec.AppendTo(b.Records)
	b.NumRecords++
}

// seal gives a batch its length and CRC.
func seal(b kmsg.RecordBatch) stored {
	data := b.AppendTo(nil)
	binary.BigEndian.PutUint32(data[8:], uint32(len(data)-12))
	binary.BigEndian.PutUint32(data[17:], crc32.Checksum(data[21:], crc32.MakeTable(crc32.Castagnoli)))
	return stored{data, b.FirstOffset + int64(b.LastOffsetDelta) + 1}
}

// whole returns a sound batch with a record at every offset.
func whole(first, end int64) stored { return seal(batchOf(first, end, span(first, end)...)) }

// message returns a message of format v0 or v1.
func message(magic, attributes int8, offset, millis int64, value []byte) stored {
	data := (&kmsg.MessageV0{Offset: offset, Attributes: attributes, Value: value}).AppendTo(nil)
	if magic == 1 {
		data = (&kmsg.MessageV1{Offset: offset, Magic: 1, Attributes: attributes, Timestamp: millis, Value: value}).AppendTo(nil)
	}
	binary.BigEndian.PutUint32(data[8:], uint32(len(data)-12))
	binary.BigEndian.PutUint32(data[12:], crc32.ChecksumIEEE(data[16:]))
	return stored{data, offset + 1}
}

// javaSnappy frames blocks as the Java client does.
func javaSnappy(t *testing.T, plain []byte) []byte {
	t.Helper()
	framed := []byte("\x82SNAPPY\x00\x00\x00\x00\x01\x00\x00\x00\x01")
	for chunk := range slices.Chunk(plain, 16) {
		block := compress(t, snappied, chunk)
		framed = append(binary.BigEndian.AppendUint32(framed, uint32(len(block))), block...)
	}
	return framed
}
