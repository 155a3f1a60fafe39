package appthread

import (
	"unsafe"

	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/lease"
)

const (
	recordSize = int(unsafe.Sizeof(Record{}))
	headerSize = int(unsafe.Sizeof(batch.Header{}))
)

// Record has the layout of the root package's Record.
type Record struct {
	batch.Record
	Receipt
}

// Receipt ties a record to the lease that delivered it.
type Receipt struct {
	lease *lease.Progress
	// from is the end of the record that was delivered before this one. Finishing
	// the record finishes every offset from there on.
	from int64
	// ackOnly makes a Mark cover this record alone. Run sets it.
	ackOnly bool
}

func (r *Record) end() int64 { return r.Offset + 1 }

// size is the memory that the record takes if it has bytes of its own.
func (r *Record) size() int {
	n := recordSize + len(r.Key) + len(r.Value)
	for i := range r.Headers {
		n += headerSize + len(r.Headers[i].Key) + len(r.Headers[i].Value)
	}
	return n
}

// Clone copies the record's bytes into one allocation.
func (r *Record) Clone() Record {
	size := len(r.Key) + len(r.Value)
	for _, h := range r.Headers {
		size += len(h.Value)
	}
	room := make([]byte, 0, size)
	own := func(b []byte) []byte {
		if b == nil {
			return nil
		}
		start := len(room)
		room = append(room, b...)
		return room[start:len(room):len(room)]
	}
	clone := *r
	clone.Key, clone.Value = own(r.Key), own(r.Value)
	if r.Headers != nil {
		clone.Headers = make([]batch.Header, len(r.Headers))
		for i, h := range r.Headers {
			clone.Headers[i] = batch.Header{Key: h.Key, Value: own(h.Value)}
		}
	}
	return clone
}
