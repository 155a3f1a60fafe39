package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"unsafe"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"

	"github.com/kloop/kloop/bench/internal/job"
	"github.com/kloop/kloop/internal/crc32c" //nolint:depguard // a slower CRC than kloop's would flatter kloop
)

// Byte positions in a record batch.
const (
	lengthAt     = 8
	prefixSize   = 12
	crcAt        = 17
	attributesAt = 21
	countAt      = 57
	recordsAt    = 61
)

const (
	snappyHeader = 16 // Java's framing
	lz4Header    = 7
	lz4Stored    = 1 << 31
	maxInflated  = 1 << 20
)

type walker struct {
	inflated [maxInflated]byte
	gzip     gzip.Reader
	zstd     *zstd.Decoder
}

// walk gives m the records of every whole batch in data, and moves next past them.
func (w *walker) walk(data []byte, partition int32, next *int64, m *job.Meter) error {
	for len(data) >= prefixSize {
		size := prefixSize + int(binary.BigEndian.Uint32(data[lengthAt:]))
		if size > len(data) {
			break
		}
		batch := data[:size]
		data = data[size:]
		base, count := int64(binary.BigEndian.Uint64(batch)), int(binary.BigEndian.Uint32(batch[countAt:]))
		if crc32c.Checksum(batch[attributesAt:]) != binary.BigEndian.Uint32(batch[crcAt:]) {
			return fmt.Errorf("partition %d has a bad CRC at offset %d", partition, base)
		}
		b, err := w.inflate(batch[attributesAt+1]&7, batch[recordsAt:])
		if err != nil {
			return err
		}
		at := 0
		for range count {
			var delta, n int
			var key, value []byte
			_, at = varint(b, at)   // the length
			_, at = varint(b, at+1) // the timestamp
			delta, at = varint(b, at)
			if n, at = varint(b, at); n >= 0 {
				key, at = b[at:at+n], at+n
			}
			if n, at = varint(b, at); n >= 0 {
				value, at = b[at:at+n], at+n
			}
			var headers uint64
			var left int
			for left, at = varint(b, at); left > 0; left-- {
				n, at = varint(b, at)
				name := unsafe.String(&b[at], n)
				n, at = varint(b, at+n)
				headers += job.Header(name, b[at:at+n])
				at += n
			}
			m.Record(partition, base+int64(delta), key, value, headers)
		}
		*next = base + int64(count)
	}
	return nil
}

func varint(b []byte, at int) (value, next int) {
	var v uint
	for shift := 0; ; shift += 7 {
		c := b[at]
		at++
		if v |= uint(c&0x7f) << (shift & 63); c < 0x80 {
			return int(v>>1) ^ -int(v&1), at
		}
	}
}

func (w *walker) inflate(codec byte, src []byte) (_ []byte, err error) {
	out, n := w.inflated[:], 0
	switch codec {
	case 0:
		return src, nil
	case 1:
		if err := w.gzip.Reset(bytes.NewReader(src)); err != nil {
			return nil, err
		}
		unpacked := bytes.NewBuffer(out[:0])
		_, err = unpacked.ReadFrom(&w.gzip)
		return unpacked.Bytes(), err
	case 2:
		for src = src[snappyHeader:]; len(src) > 0; {
			end := 4 + binary.BigEndian.Uint32(src)
			block, err := s2.Decode(out[n:], src[4:end])
			if err != nil {
				return nil, err
			}
			n, src = n+len(block), src[end:]
		}
		return out[:n], nil
	case 3:
		for src = src[lz4Header:]; ; {
			header := binary.LittleEndian.Uint32(src)
			end, got := 4+header&^lz4Stored, 0
			if header == 0 {
				return out[:n], nil
			} else if header&lz4Stored != 0 {
				got = copy(out[n:], src[4:end])
			} else if got, err = lz4.UncompressBlock(src[4:end], out[n:]); err != nil {
				return nil, err
			}
			n, src = n+got, src[end:]
		}
	case 4:
		if w.zstd == nil {
			if w.zstd, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1)); err != nil {
				return nil, err
			}
		}
		return w.zstd.DecodeAll(src, out[:0])
	}
	return nil, fmt.Errorf("codec %d is not part of the benchmark", codec)
}
