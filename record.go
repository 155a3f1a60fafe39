package kloop

import (
	"errors"
	"fmt"
	"time"
	"unsafe"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/kafka"
)

// Record is one Kafka record. It carries the lease under which it was read, so
// a copy can be marked, and a Record that the application made cannot.
//
// Key, Value and header values are slices of a fetch reply or of a decompressed
// batch. They stay valid for ever, unless [WithBufferReuse] is set, but keeping
// one keeps that whole buffer in memory: use Clone for long-lived records.
type Record struct {
	Topic       string
	Partition   int32
	LeaderEpoch int32 // -1 in the message formats before Kafka 0.11
	Offset      int64
	Key         []byte // nil when null, which differs from empty
	Value       []byte // nil when null, as in a tombstone
	Headers     []Header
	Timestamp   time.Time // zero when the record has none

	receipt appthread.Receipt
}

// Header is a record header. Keys may repeat.
type Header struct {
	Key   string
	Value []byte
}

// Clone returns the record with bytes of its own and the same lease.
func (r Record) Clone() Record {
	clone := importRecord(&r).Clone()
	return *exportRecord(&clone)
}

// TopicPartition returns the partition that the record was read from.
func (r Record) TopicPartition() TopicPartition { return TopicPartition{r.Topic, r.Partition} }

// Record and appthread.Record have one layout, which a test checks. The casts
// let this package declare the fields, for its docs, with no copy per record.

func exportRecord(r *appthread.Record) *Record { return (*Record)(unsafe.Pointer(r)) }
func importRecord(r *Record) *appthread.Record { return (*appthread.Record)(unsafe.Pointer(r)) }

func exportRecords(recs []appthread.Record) []Record {
	return unsafe.Slice(exportRecord(unsafe.SliceData(recs)), len(recs))
}

func importRecords(recs []Record) []appthread.Record {
	return unsafe.Slice(importRecord(unsafe.SliceData(recs)), len(recs))
}

// TopicPartition names a partition.
type TopicPartition struct {
	Topic     string
	Partition int32
}

// String returns topic/partition.
func (tp TopicPartition) String() string { return kafka.TopicPartition(tp).String() }

func importPartitions(tps []TopicPartition) []kafka.TopicPartition {
	out := make([]kafka.TopicPartition, len(tps))
	for i, tp := range tps {
		out[i] = kafka.TopicPartition(tp)
	}
	return out
}

func exportPartitions(tps []kafka.TopicPartition) []TopicPartition {
	if tps == nil {
		return nil
	}
	out := make([]TopicPartition, len(tps))
	for i, tp := range tps {
		out[i] = TopicPartition(tp)
	}
	return out
}

// Checkpoint is a committed offset.
type Checkpoint struct {
	Offset   int64 // the next one to read
	Metadata string
}

// Position is a place in a partition's log. Make one with an At function.
type Position struct{ at kafka.Position }

// AtOffset is the record at offset n, or the next one that exists.
func AtOffset(n int64) Position { return AtOffsetEpoch(n, -1) }

// AtOffsetEpoch is AtOffset with the leader epoch of the record before n, for
// offsets stored outside Kafka. A truncation since then goes to OnGap.
func AtOffsetEpoch(n int64, epoch int32) Position {
	return Position{kafka.Position{Kind: kafka.AtOffset, Offset: n, Epoch: max(epoch, -1)}}
}

// AtStart is the oldest record that the log still has.
func AtStart() Position { return Position{kafka.At(kafka.Earliest)} }

// AtEnd is the end of the log when the position is looked up, which is soon
// after the call that takes it.
func AtEnd() Position { return Position{kafka.At(kafka.Latest)} }

// AtTime is the first record with a timestamp at or after t, or else the end.
func AtTime(t time.Time) Position { return Position{kafka.At(max(t.UnixMilli(), 0))} }

// AtCommitted is the group's committed offset, or else the reset policy's.
func AtCommitted() Position { return Position{kafka.Position{Kind: kafka.AtCommitted}} }

func (p Position) check() error {
	switch {
	case p.at.Kind == 0:
		return errors.New("kloop: the Position is zero; make one with AtOffset, AtStart, AtEnd, AtTime or AtCommitted")
	case p.at.Offset < 0:
		return fmt.Errorf("kloop: position: offset %d is negative; use AtStart or AtEnd", p.at.Offset)
	}
	return nil
}
