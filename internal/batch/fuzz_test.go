package batch

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/internal/fault"
)

const fuzzMaxBatch = 256 << 10

func requireTyped(t *testing.T, err error) {
	t.Helper()
	if err != nil && !errors.Is(err, fault.ErrBatchTooLarge) {
		require.ErrorIs(t, err, fault.ErrCorrupt)
	}
}

func FuzzFetchReply(f *testing.F) {
	for version := int16(MinFetchVersion); version <= MaxFetchVersion; version++ {
		f.Add(fullReply(version), version)
	}
	f.Fuzz(func(t *testing.T, body []byte, version int16) {
		reply, err := ParseFetch(body, version)
		if err != nil {
			return
		}
		for _, p := range reply.Partitions {
			requireTyped(t, p.Span.Err)
			_, passed, err := decode(&Scratch{MaxBatch: fuzzMaxBatch, ReadCommitted: true}, p.Data, 0, p.Aborted...)
			if requireTyped(t, err); err == nil {
				require.Equal(t, max(p.Span.End, 0), passed)
			}
		}
	})
}

// resealed returns data with true CRCs, so that mutations reach what lies behind them.
func resealed(data []byte) []byte {
	data = bytes.Clone(data)
	for rest := data; ; {
		f, _ := readFrame(rest, 0)
		switch {
		case f.size == 0:
			return data
		case rest[magicAt] == magicV2:
			binary.BigEndian.PutUint32(rest[crcAt:], crc32.Checksum(rest[attributesAt:f.size], crc32.MakeTable(crc32.Castagnoli)))
		default:
			binary.BigEndian.PutUint32(rest[prefixSize:], crc32.ChecksumIEEE(rest[magicAt:f.size]))
		}
		rest = rest[f.size:]
	}
}

func FuzzRecordBatches(f *testing.F) {
	for _, p := range packers {
		f.Add(v2(p, withHeaders(sample(1, 2))), int64(0))
		f.Add(slices.Concat(oldSet(0, 0, p, sample(0)), oldSet(1, 0, p, sample(2, 3))), int64(3))
	}
	f.Add(slices.Concat(v2(plain, sample(1), inTransaction(1)), marker(2, 1, abort), v2(plain, sample(3), inTransaction(1))), int64(1))
	keeping := &Scratch{MaxBatch: fuzzMaxBatch, ReadCommitted: true}
	reusing := &Scratch{MaxBatch: fuzzMaxBatch, ReadCommitted: true, Reuse: true}
	f.Fuzz(func(t *testing.T, data []byte, from int64) {
		data = resealed(data)
		recs, passed, err := decode(keeping, data, from, Aborted{1, 1})
		requireTyped(t, err)
		next := max(from, 0)
		for _, r := range recs {
			require.GreaterOrEqual(t, r.Offset, next)
			next = r.Offset + 1
			require.True(t, err != nil || next <= passed)
		}
		again, _, errAgain := decode(reusing, data, from, Aborted{1, 1})
		require.Equal(t, recs, again)
		require.Equal(t, err == nil, errAgain == nil)
	})
}

func FuzzCodecFraming(f *testing.F) {
	for _, p := range compressors {
		f.Add(byte(p.codec), p.pack(prose(1, 300)))
		f.Add(byte(p.codec), slices.Concat(p.pack(make([]byte, 3000)), p.pack(nil)))
	}
	keeping, reusing := &Scratch{MaxBatch: fuzzMaxBatch}, &Scratch{MaxBatch: fuzzMaxBatch, Reuse: true}
	f.Fuzz(func(t *testing.T, c byte, src []byte) {
		got, err := unpack(keeping, codec(c&codecMask), src)
		requireTyped(t, err)
		require.LessOrEqual(t, len(got), fuzzMaxBatch)
		// A byte that was never written would differ between the two.
		again, _ := unpack(reusing, codec(c&codecMask), src)
		require.Equal(t, got, again)
	})
}
