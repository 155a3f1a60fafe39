package batch

import (
	"encoding/binary"
	"hash/crc32"
	"math"

	"github.com/kloop/kloop/internal/crc32c"
)

// Byte positions that all formats share.
const (
	lengthAt   = 8
	prefixSize = 12 // the offset and the length, which counts what follows them
	magicAt    = 16
)

// Byte positions in a v2 batch.
const (
	epochAt      = 12
	crcAt        = 17
	attributesAt = 21
	lastDeltaAt  = 23
	firstTimeAt  = 27
	maxTimeAt    = 35
	producerAt   = 43
	countAt      = 57
	recordsAt    = 61
)

// Attribute bits. Old messages have only the first two.
const (
	codecMask        = 0x07
	logAppendTimeBit = 0x08
	transactionalBit = 0x10
	controlBit       = 0x20
)

const (
	magicV0 = 0
	magicV1 = 1
	magicV2 = 2

	noEpoch = -1
)

func int32At(b []byte, at int) int32 { return int32(binary.BigEndian.Uint32(b[at:])) }
func int64At(b []byte, at int) int64 { return int64(binary.BigEndian.Uint64(b[at:])) }

// frame is the outline of a v2 batch or an old message.
type frame struct {
	size  int   // in bytes; 0 if it is cut short
	first int64 // an old compressed message tells only its last offset, which stands in here
	end   int64 // the offset after its last
	epoch int32
}

// readFrame outlines the batch that data starts with, whose offsets must not
// lie below floor.
func readFrame(data []byte, floor int64) (frame, error) {
	if len(data) < prefixSize {
		return frame{}, nil
	}
	first, length := int64At(data, 0), int(int32At(data, lengthAt))
	if length < minMessageV0-prefixSize {
		return frame{}, corruptf(first, "its length of %d bytes is too small", length)
	}
	// A broker that converts formats pads its reply with a cut-short message
	// of nonsense, so nothing else is judged before this.
	if length > len(data)-prefixSize {
		return frame{}, nil
	}
	f := frame{size: prefixSize + length, first: first, epoch: noEpoch}
	count := int64(1)
	switch magic := data[magicAt]; magic {
	case magicV2:
		if f.size < recordsAt {
			return frame{}, corruptf(first, "its length of %d bytes is too small", length)
		}
		f.epoch = int32At(data, epochAt)
		count += int64(int32At(data, lastDeltaAt))
	case magicV0, magicV1:
	default:
		return frame{}, corruptf(first, "unknown message format %d", magic)
	}
	if first < floor {
		return frame{}, corruptf(first, "its offset should be at least %d", floor)
	}
	if count < 1 || first > math.MaxInt64-count {
		return frame{}, corruptf(first, "its last offset delta of %d is out of range", count-1)
	}
	f.end = first + count
	return f, nil
}

// checkCRC verifies a whole batch or old message.
func checkCRC(b []byte, offset int64) error {
	var stored, computed uint32
	if b[magicAt] == magicV2 {
		stored, computed = binary.BigEndian.Uint32(b[crcAt:]), crc32c.Checksum(b[attributesAt:])
	} else {
		stored, computed = binary.BigEndian.Uint32(b[prefixSize:]), crc32.ChecksumIEEE(b[magicAt:])
	}
	if stored != computed {
		return corruptf(offset, "its CRC is %08x but its bytes give %08x", stored, computed)
	}
	return nil
}
