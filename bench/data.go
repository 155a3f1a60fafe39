package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/snappy/xerial"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/bench/internal/job"
)

// batchBytes is the size of a batch before compression.
const batchBytes = 64 << 10

// Byte positions in a record batch.
const (
	lengthAt     = 8
	prefixSize   = 12
	crcAt        = 17
	attributesAt = 21
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// text is what values are cut from: JSON events that compress about 3 to 1.
var text = sync.OnceValue(func() []byte {
	random := rand.New(rand.NewPCG(1, 1))
	kinds := []string{"view", "click", "add_to_cart", "checkout", "refund", "search"}
	countries := []string{"DE", "US", "BR", "IN", "JP", "NG", "FR", "AU"}
	var b []byte
	for len(b) < 8<<20 {
		b = fmt.Appendf(b, `{"id":"%08x","user":%d,"event":%q,"country":%q,"amount":%d.%02d,"ok":%t}`,
			random.Uint32(), random.IntN(1e6), kinds[random.IntN(len(kinds))], countries[random.IntN(len(countries))],
			random.IntN(500), random.IntN(100), random.IntN(10) > 0)
	}
	return b
})

// writer makes a workload's batches, the same in every run, and tallies them.
// It frames them as Kafka's Java producer does.
type writer struct {
	workload
	random *rand.Rand
	// stamp puts the time in each value.
	stamp bool
	// next, shallow and deep are by partition.
	next          []int64
	shallow, deep []job.Tally

	zstd *zstd.Encoder
	lz4  *lz4.Writer
}

func newWriter(w workload) *writer {
	out := &writer{workload: w, random: rand.New(rand.NewPCG(2, 2)), next: make([]int64, w.partitions)}
	out.forget()
	return out
}

// forget starts the tallies again.
func (w *writer) forget() {
	w.shallow, w.deep = make([]job.Tally, w.partitions), make([]job.Tally, w.partitions)
}

func (w *writer) counts() []int64 {
	counts := make([]int64, w.partitions)
	for p, t := range w.shallow {
		counts[p] = t.Records
	}
	return counts
}

func (w *writer) tally(deep bool) (all job.Tally) {
	parts := w.shallow
	if deep {
		parts = w.deep
	}
	for p, t := range parts {
		all.Merge(p, t)
	}
	return all
}

func (w *writer) cut(n int) []byte {
	at := w.random.IntN(len(text()) - n)
	return text()[at : at+n]
}

// batch returns the partition's next batch, of up to most records.
func (w *writer) batch(partition, most int) ([]byte, error) {
	var records []byte
	n := 0
	for ; n == 0 || n < most && !w.single && len(records)+w.value < batchBytes; n++ {
		rec := kmsg.Record{OffsetDelta: int32(n), TimestampDelta64: int64(n / 100), Value: w.cut(w.value)}
		if w.stamp {
			rec.Value = bytes.Clone(rec.Value)
			job.Stamp(rec.Value, time.Now())
		}
		var headers uint64
		if w.headers {
			rec.Key = w.cut(16)
			rec.Headers = []kmsg.Header{
				{Key: "trace-id", Value: w.cut(32)}, {Key: "content-type", Value: w.cut(16)}, {Key: "source", Value: w.cut(8)},
			}
			for _, h := range rec.Headers {
				headers += job.Header(h.Key, h.Value)
			}
		}
		w.shallow[partition].Add(w.next[partition], rec.Key, rec.Value, headers)
		w.deep[partition].Add(w.next[partition], rec.Key, rec.Value, headers)
		w.deep[partition].Deepen(rec.Key, rec.Value)
		w.next[partition]++
		records = appendRecord(records, &rec)
	}
	return w.seal(records, n)
}

func appendRecord(b []byte, rec *kmsg.Record) []byte {
	// A length of 0 takes one byte.
	rec.Length = int32(len(rec.AppendTo(b)) - len(b) - 1)
	return rec.AppendTo(b)
}

// seal makes a batch of n encoded records.
func (w *writer) seal(records []byte, n int) ([]byte, error) {
	packed, err := w.compress(records)
	if err != nil {
		return nil, err
	}
	now := time.Now().UnixMilli()
	batch := kmsg.RecordBatch{
		PartitionLeaderEpoch: -1, Magic: 2, Attributes: int16(w.codec),
		LastOffsetDelta: int32(n - 1), FirstTimestamp: now, MaxTimestamp: now + int64((n-1)/100),
		ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1, NumRecords: int32(n), Records: packed,
	}
	b := batch.AppendTo(nil)
	binary.BigEndian.PutUint32(b[lengthAt:], uint32(len(b)-prefixSize))
	binary.BigEndian.PutUint32(b[crcAt:], crc32.Checksum(b[attributesAt:], castagnoli))
	return b, nil
}

func (w *writer) compress(records []byte) (_ []byte, err error) {
	switch w.codec {
	case gzipCodec:
		var out bytes.Buffer
		packer := gzip.NewWriter(&out)
		_, err = packer.Write(records)
		err = errors.Join(err, packer.Close())
		return out.Bytes(), err
	case snappyCodec:
		return xerial.Encode(nil, records), nil
	case lz4Codec:
		if w.lz4 == nil {
			w.lz4 = lz4.NewWriter(nil)
			if err := w.lz4.Apply(lz4.BlockSizeOption(lz4.Block64Kb), lz4.ChecksumOption(false)); err != nil {
				return nil, err
			}
		}
		var out bytes.Buffer
		w.lz4.Reset(&out)
		_, err = w.lz4.Write(records)
		err = errors.Join(err, w.lz4.Close())
		return out.Bytes(), err
	case zstdCodec:
		if w.zstd == nil {
			if w.zstd, err = zstd.NewWriter(nil, zstd.WithEncoderCRC(false), zstd.WithEncoderConcurrency(1)); err != nil {
				return nil, err
			}
		}
		return w.zstd.EncodeAll(records, nil), nil
	default:
		return records, nil
	}
}
