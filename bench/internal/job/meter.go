package job

import (
	"encoding/binary"
	"hash/crc32"
	"math"
	"math/bits"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// Tally is a count and a checksum of records.
type Tally struct {
	Records int64
	Sum     uint64
}

// Add counts a partition's next record. The checksum depends on the order, and
// covers the offset and the length and both ends of each field, which is cheap
// enough to leave the clients' own cost visible.
func (t *Tally) Add(offset int64, key, value []byte, headers uint64) {
	t.Records++
	t.Sum = t.Sum*0x9E3779B97F4A7C15 + uint64(offset) + 3*ends(key) + ends(value) + headers
}

// Deepen adds every byte of the last record's key and value to the checksum.
func (t *Tally) Deepen(key, value []byte) {
	t.Sum += uint64(crc32.ChecksumIEEE(key))<<32 | uint64(crc32.ChecksumIEEE(value))
}

// Merge adds another partition's tally.
func (t *Tally) Merge(partition int, other Tally) {
	t.Records += other.Records
	t.Sum += uint64(2*partition+1) * other.Sum
}

// Header returns a header's part in a checksum. Those of one record are summed.
func Header(key string, value []byte) uint64 { return uint64(len(key)) * ends(value) }

func ends(b []byte) uint64 {
	if len(b) < 8 {
		return uint64(len(b))
	}
	return binary.LittleEndian.Uint64(b) + bits.RotateLeft64(binary.LittleEndian.Uint64(b[len(b)-8:]), 7) + uint64(len(b))
}

// Stamp writes the time into a value, for the delay to its delivery.
func Stamp(value []byte, now time.Time) { binary.LittleEndian.PutUint64(value, uint64(now.UnixNano())) }

func stampOf(value []byte) time.Time { return time.Unix(0, int64(binary.LittleEndian.Uint64(value))) }

// Meter takes a client's records. Different partitions may be given to it from
// different goroutines.
type Meter struct {
	parts []part
	deep  bool
	// each, if set, sees every record.
	each func(partition int32, offset int64, value []byte)

	unstarted, unfinished atomic.Int64
	// started is closed once every partition has given a record, and finished
	// once each has given all.
	started, finished chan struct{}

	begin       sync.Once
	first, last time.Time
	end         usage
	goroutines  int
}

// part fills a cache line, so that parallel readers share none.
type part struct {
	Tally
	due, want int64
	_         [32]byte
}

func newMeter(spec Spec) *Meter {
	m := &Meter{
		parts: make([]part, len(spec.Counts)), deep: spec.Deep,
		started: make(chan struct{}), finished: make(chan struct{}),
	}
	for i, n := range spec.Counts {
		m.parts[i].want = n
	}
	m.unstarted.Store(int64(len(m.parts)))
	m.unfinished.Store(int64(len(m.parts)))
	return m
}

// Begin starts the clock for throughput, which otherwise starts at the first
// record. A quick client calls it when it is assigned partitions, since much of
// the topic may be fetched and decoded before it delivers anything.
func (m *Meter) Begin() { m.begin.Do(func() { m.first = time.Now() }) }

// Record takes one record. headers is the sum of [Header] over its headers.
func (m *Meter) Record(partition int32, offset int64, key, value []byte, headers uint64) {
	p := &m.parts[partition]
	p.Add(offset, key, value, headers)
	if p.Records >= p.due {
		m.milestone(partition, offset, key, value)
	}
}

func (m *Meter) milestone(partition int32, offset int64, key, value []byte) {
	p := &m.parts[partition]
	if m.each != nil {
		m.each(partition, offset, value)
	}
	if m.deep {
		p.Deepen(key, value)
	}
	if m.each == nil && !m.deep {
		if p.due = p.want; p.Records >= p.want {
			p.due = math.MaxInt64
		}
	}
	if p.Records == 1 {
		if m.Begin(); m.unstarted.Add(-1) == 0 {
			close(m.started)
		}
	}
	if p.Records == p.want && m.unfinished.Add(-1) == 0 {
		m.last, m.end, m.goroutines = time.Now(), used(), runtime.NumGoroutine()
		close(m.finished)
	}
}

func (m *Meter) tally() (all Tally) {
	for i := range m.parts {
		all.Merge(i, m.parts[i].Tally)
	}
	return all
}
