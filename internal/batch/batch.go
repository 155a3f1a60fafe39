// Package batch turns fetch replies into records without copying a key or a
// value.
//
// [ParseFetch] runs on an I/O goroutine and reads only the reply's fields and
// the batch headers. A [Decoder] then runs on the reader's goroutine, where it
// checks CRCs, applies transactions and decompresses one batch at a time.
// [Decoder.InflateAhead] moves the decompression to other goroutines.
package batch

import (
	"fmt"
	"time"

	"github.com/kloop/kloop/internal/fault"
)

// Limits on what a broker can make the client allocate. Every count must also
// fit in the bytes that follow it.
const (
	// MaxPartitions is the most partitions in one fetch reply.
	MaxPartitions = 1 << 18
	// MaxNodes is the most broker endpoints in one fetch reply.
	MaxNodes = 1 << 14
	// MaxHeaders is the most headers on one record.
	MaxHeaders = 1 << 16
	// DefaultMaxBatch caps a decompressed batch when Scratch.MaxBatch is not set.
	DefaultMaxBatch = 64 << 20
	// HighestMaxBatch is the highest cap; a greater Scratch.MaxBatch acts as
	// this. It keeps all sizes inside 32 bits.
	HighestMaxBatch = 1<<31 - 1<<24
)

// Header is one header of a record. Value is nil when it is null.
type Header struct {
	Key   string
	Value []byte
}

// Record is one record. The decoder sets every field but Topic and Partition.
// Key and Value are nil when they are null, Headers when there are none.
type Record struct {
	Topic                  string
	Partition, LeaderEpoch int32
	Offset                 int64
	Key, Value             []byte
	Headers                []Header
	Timestamp              time.Time
}

// corruptf describes damage to the batch or record at an offset.
func corruptf(offset int64, format string, args ...any) error {
	return fmt.Errorf("%w at offset %d: %s", fault.ErrCorrupt, offset, fmt.Sprintf(format, args...))
}

const noTimestamp = -1

func timestamp(millis int64) time.Time {
	if millis == noTimestamp {
		return time.Time{}
	}
	return time.UnixMilli(millis)
}

// sinceEpoch is timestamp for the usual case, in which it needs no call and no
// correction for the sign.
func sinceEpoch(millis uint64) time.Time {
	return time.Unix(int64(millis/1e3), int64(millis%1e3*1e6))
}
