package batch

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/snappy/xerial"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/internal/buffer"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	testMillis = 1_700_000_000_123
	testEpoch  = 7
)

// packer is one way in which producers compress.
type packer struct {
	name  string
	codec codec
	pack  func([]byte) []byte
}

var (
	plain   = packer{"none", codecNone, func(b []byte) []byte { return b }}
	gzipped = packer{"gzip", codecGzip, func(b []byte) []byte {
		return written(b, func(w io.Writer) io.WriteCloser { return must(gzip.NewWriterLevel(w, gzip.BestSpeed)) })
	}}
	rawSnappy  = packer{"snappy", codecSnappy, func(b []byte) []byte { return snappy.Encode(nil, b) }}
	javaSnappy = packer{"snappy-java", codecSnappy, func(b []byte) []byte { return xerial.Encode(nil, b) }}
	javaLZ4    = packer{"lz4-java", codecLZ4, func(b []byte) []byte { return lz4Frame(b, lz4.ChecksumOption(false)) }}
	summedLZ4  = packer{"lz4-summed", codecLZ4, func(b []byte) []byte {
		return lz4Frame(b, lz4.BlockChecksumOption(true), lz4.SizeOption(uint64(len(b))))
	}}
	sizedZstd  = packer{"zstd", codecZstd, func(b []byte) []byte { return zstdWriter().EncodeAll(b, nil) }}
	streamZstd = packer{"zstd-java", codecZstd, func(b []byte) []byte {
		var out bytes.Buffer
		w := zstdWriter()
		w.Reset(&out)
		must(w.Write(b))
		must(0, w.Flush()) // the header goes out before the size is known
		must(0, w.Close())
		return out.Bytes()
	}}

	compressors = []packer{gzipped, rawSnappy, javaSnappy, javaLZ4, summedLZ4, sizedZstd, streamZstd}
	packers     = append([]packer{plain}, compressors...)

	zstdWriter = sync.OnceValue(func() *zstd.Encoder {
		return must(zstd.NewWriter(nil, zstd.WithEncoderConcurrency(1), zstd.WithZeroFrames(true), zstd.WithEncoderLevel(zstd.SpeedFastest)))
	})
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func written(b []byte, open func(io.Writer) io.WriteCloser) []byte {
	var out bytes.Buffer
	w := open(&out)
	must(w.Write(b))
	must(0, w.Close())
	return out.Bytes()
}

func lz4Frame(b []byte, opts ...lz4.Option) []byte {
	return written(b, func(out io.Writer) io.WriteCloser {
		w := lz4.NewWriter(out)
		return must(w, w.Apply(append(opts, lz4.BlockSizeOption(lz4.Block64Kb))...))
	})
}

// prose returns n bytes that compress about as well as text does.
func prose(seed uint64, n int) []byte {
	rng := rand.New(rand.NewPCG(seed, 0))
	var b []byte
	for len(b) < n {
		b = fmt.Appendf(b, `"field%d":%d,`, rng.IntN(8), rng.IntN(1000))
	}
	return b[:n]
}

// sample returns records at the given offsets.
func sample(offsets ...int64) []Record {
	var recs []Record
	for _, o := range offsets {
		recs = append(recs, Record{
			LeaderEpoch: testEpoch, Offset: o, Timestamp: time.UnixMilli(testMillis + o%1000),
			Key: fmt.Append(nil, "key", o), Value: prose(uint64(o), 40),
		})
	}
	return recs
}

func millisOf(r Record) int64 {
	if r.Timestamp.IsZero() {
		return -1
	}
	return r.Timestamp.UnixMilli()
}

func encodeRecords(recs []Record) []byte {
	var out []byte
	for _, r := range recs {
		k := kmsg.Record{
			OffsetDelta: int32(r.Offset - recs[0].Offset), TimestampDelta64: millisOf(r) - millisOf(recs[0]),
			Key: r.Key, Value: r.Value,
		}
		for _, h := range r.Headers {
			k.Headers = append(k.Headers, kmsg.Header{Key: h.Key, Value: h.Value})
		}
		k.Length = int32(len(k.AppendTo(nil)) - 1)
		out = k.AppendTo(out)
	}
	return out
}

type edit = func(*kmsg.RecordBatch)

// v2 encodes a batch, with a true length and CRC whatever the edits did.
func v2(p packer, recs []Record, edits ...edit) []byte {
	first, last := recs[0], recs[len(recs)-1]
	k := kmsg.RecordBatch{
		FirstOffset: first.Offset, LastOffsetDelta: int32(last.Offset - first.Offset), NumRecords: int32(len(recs)),
		PartitionLeaderEpoch: first.LeaderEpoch, Magic: 2, Attributes: int16(p.codec), ProducerID: -1,
		FirstTimestamp: millisOf(first), MaxTimestamp: millisOf(last), Records: p.pack(encodeRecords(recs)),
	}
	for _, e := range edits {
		e(&k)
	}
	k.Length = int32(49 + len(k.Records))
	k.CRC = int32(crc32.Checksum(k.AppendTo(nil)[21:], crc32.MakeTable(crc32.Castagnoli)))
	return k.AppendTo(nil)
}

func payload(b []byte) edit { return func(k *kmsg.RecordBatch) { k.Records = b } }

func inTransaction(producer int64) edit {
	return func(k *kmsg.RecordBatch) { k.ProducerID, k.Attributes = producer, k.Attributes|0x10 }
}

const abort, commit = 0, 1

func marker(offset, producer int64, kind byte, edits ...edit) []byte {
	recs := sample(offset)
	recs[0].Key = []byte{0, 0, 0, kind}
	control := func(k *kmsg.RecordBatch) { k.Attributes |= 0x20 }
	return v2(plain, recs, append(edits, inTransaction(producer), control)...)
}

func emptied(k *kmsg.RecordBatch) { k.NumRecords, k.Records = 0, nil }

// oldMessage encodes a message in format v0 or v1.
func oldMessage(magic, attributes int8, r Record) []byte {
	b := (&kmsg.MessageV0{Offset: r.Offset, Attributes: attributes, Key: r.Key, Value: r.Value}).AppendTo(nil)
	if magic == 1 {
		m := kmsg.MessageV1{Offset: r.Offset, Magic: 1, Attributes: attributes, Timestamp: millisOf(r), Key: r.Key, Value: r.Value}
		b = m.AppendTo(nil)
	}
	binary.BigEndian.PutUint32(b[8:], uint32(len(b)-12))
	binary.BigEndian.PutUint32(b[12:], crc32.ChecksumIEEE(b[16:]))
	return b
}

// oldSet encodes records as old messages, in a wrapper unless p is plain.
func oldSet(magic, attributes int8, p packer, recs []Record) []byte {
	var set []byte
	for _, r := range recs {
		if magic == 1 && p.codec != codecNone {
			r.Offset -= recs[0].Offset
		}
		set = append(set, oldMessage(magic, 0, r)...)
	}
	if p.codec == codecNone {
		return set
	}
	last := recs[len(recs)-1]
	return oldMessage(magic, attributes|int8(p.codec), Record{Offset: last.Offset, Timestamp: last.Timestamp, Value: p.pack(set)})
}

// asOld returns what an old format keeps of records.
func asOld(magic int8, recs []Record) []Record {
	recs = slices.Clone(recs)
	for i := range recs {
		recs[i].LeaderEpoch, recs[i].Headers = -1, nil
		if magic == 0 {
			recs[i].Timestamp = time.Time{}
		}
	}
	return recs
}

func clone(r Record) Record {
	r.Key, r.Value, r.Headers = bytes.Clone(r.Key), bytes.Clone(r.Value), slices.Clone(r.Headers)
	for i := range r.Headers {
		r.Headers[i].Value = bytes.Clone(r.Headers[i].Value)
	}
	return r
}

func pooled(data []byte) *buffer.Buf {
	buf := buffer.Get(len(data))
	copy(buf.B, data)
	return buf
}

// decode reads data as a reader would, and releases everything before it
// returns, so that race builds show a record that did not outlive its buffer.
func decode(s *Scratch, data []byte, from int64, aborted ...Aborted) (recs []Record, passed int64, err error) {
	buf := pooled(data)
	defer buf.Release()
	var d Decoder
	d.Init(buf.B, buf, aborted)
	defer d.ReleaseBatch()
	for {
		var r Record
		for d.Next(s, &r) {
			if s.Reuse {
				r = clone(r)
			}
			recs = append(recs, r)
			s.Recycle()
		}
		if ok, err := d.NextBatch(s, from); !ok {
			return recs, d.Passed(), err
		}
	}
}

// allocated returns the bytes that f allocates.
func allocated(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func eachMode(t *testing.T, ps []packer, test func(t *testing.T, p packer, s *Scratch)) {
	t.Helper()
	for _, p := range ps {
		for _, reuse := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/reuse=%t", p.name, reuse), func(t *testing.T) { test(t, p, &Scratch{Reuse: reuse}) })
		}
	}
}
