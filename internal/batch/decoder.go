package batch

import (
	"encoding/binary"

	"github.com/kloop/kloop/internal/buffer"
)

// A control record's key is a version and a type, of 16 bits each.
const (
	controlKeySize = 4
	controlTypeAt  = 2
	controlAbort   = 0
)

// Decoder streams the records of one partition's data. It is used by one
// goroutine at a time. Its first error is final.
type Decoder struct {
	// The open batch.
	records    []byte // nil when none is open
	pos        int    // of the next record
	base       int64  // what the records' offsets count from
	next       int64  // the lowest offset that the next record may have
	end        int64  // the offset after the batch
	from       int64  // records below it are skipped
	millis     int64  // what the records' timestamps count from
	left       int32  // records not yet read
	epoch      int32
	size       int // of the batch within data
	appendTime bool
	old        bool // format v0 or v1
	compressed bool
	inflated   *buffer.Buf // holds records, if they were decompressed under Reuse

	data   []byte
	at     int   // where in data the open batch, or else the next one, starts
	floor  int64 // the offset after the batch before that
	passed int64
	buf    *buffer.Buf
	txns   *transactions // nil if none was aborted
	err    error

	ahead   []*job // later batches that are being decompressed, in order
	aheadTo int    // where in data InflateAhead goes on
}

// Init starts on a partition's Data, which buf backs. The caller keeps its
// reference to buf for as long as it uses the Decoder.
func (d *Decoder) Init(data []byte, buf *buffer.Buf, aborted []Aborted) {
	d.ReleaseBatch()
	*d = Decoder{data: data, buf: buf}
	if len(aborted) > 0 {
		d.txns = newTransactions(aborted)
	}
}

// NextBatch leaves the open batch, releasing its decompressed bytes, and opens
// the next that may have records at or after from. It checks the CRC of every
// batch on the way, skipped ones too. It returns false at the end of the data.
// An error matches fault.ErrCorrupt or fault.ErrBatchTooLarge.
func (d *Decoder) NextBatch(s *Scratch, from int64) (bool, error) {
	d.CloseBatch()
	for d.err == nil && d.at < len(d.data) {
		var opened bool
		opened, d.err = d.enter(s, from)
		if opened {
			return true, nil
		}
		d.releaseOpen()
		if d.err == nil {
			d.passed = d.end
			d.advance()
		}
	}
	s.dropSlab()
	return false, d.err
}

// CloseBatch moves past the open batch, if there is one, and releases its
// decompressed bytes.
func (d *Decoder) CloseBatch() {
	if d.records != nil {
		d.finish()
		d.releaseOpen()
		d.advance()
	}
}

// SkipTo makes Next pass over the open batch's records below offset.
func (d *Decoder) SkipTo(offset int64) { d.from = offset }

// Remaining returns how many records of the open batch have not been read.
func (d *Decoder) Remaining() int { return int(d.left) }

// Passed returns the offset after the last batch that was skipped, or read
// until Next returned false with nothing amiss; 0 if there is none.
func (d *Decoder) Passed() int64 { return d.passed }

// Backing returns the buffer that the open batch's keys and values point into.
// Under Reuse, retain it to keep records past NextBatch or ReleaseBatch. Without Reuse
// it is nil for a compressed batch, whose memory belongs to the collector.
func (d *Decoder) Backing() *buffer.Buf {
	if d.compressed {
		return d.inflated
	}
	return d.buf
}

// Inflated returns how many bytes of decompressed data the Decoder holds, or has
// set aside for batches ahead.
func (d *Decoder) Inflated() (n int) {
	for _, j := range d.ahead {
		n += j.limit
	}
	if d.compressed {
		n += len(d.records)
	}
	return n
}

// ReleaseBatch releases all decompressed bytes. The next NextBatch opens the same
// batch again. It is also the way to finish with a Decoder.
func (d *Decoder) ReleaseBatch() {
	for _, j := range d.ahead {
		j.cancel()
	}
	d.ahead, d.aheadTo = nil, 0
	d.releaseOpen()
}

func (d *Decoder) releaseOpen() {
	if d.inflated != nil {
		d.inflated.Release()
		d.inflated = nil
	}
	d.records, d.pos, d.left, d.compressed = nil, 0, 0, false
}

func (d *Decoder) advance() {
	d.at += d.size
	d.floor = d.end
}

// finish counts the open batch as passed if all of it was read and sound.
func (d *Decoder) finish() {
	switch {
	case d.records == nil || d.left > 0 || d.err != nil:
	case d.pos == len(d.records):
		d.passed = d.end
	default:
		d.err = corruptf(d.base, "%d bytes follow its last record", len(d.records)-d.pos)
	}
}

// enter checks the batch at d.at, and opens it unless it is to be skipped.
func (d *Decoder) enter(s *Scratch, from int64) (bool, error) {
	b := d.data[d.at:]
	f, err := readFrame(b, d.floor)
	if err != nil {
		return false, err
	}
	if f.size == 0 {
		return false, corruptf(d.floor, "it is cut short after %d bytes", len(b))
	}
	b = b[:f.size]
	if err := checkCRC(b, f.first); err != nil {
		return false, err
	}
	d.size, d.base, d.end, d.epoch, d.from = f.size, f.first, f.end, f.epoch, from
	d.old = b[magicAt] != magicV2

	var skip bool
	if d.txns != nil && s.ReadCommitted && !d.old {
		skip, err = d.followTransaction(s, b)
		if err != nil {
			return false, err
		}
	}
	switch {
	case skip || f.end <= from:
		return false, nil
	case d.old:
		err = d.openMessage(s, b)
	case b[attributesAt+1]&controlBit != 0, len(b) == recordsAt && int32At(b, countAt) == 0:
		return false, nil
	default:
		err = d.openBatch(s, b)
	}
	if err == nil && !d.compressed && !s.Reuse {
		d.buf.Escape()
	}
	return err == nil, err
}

// followTransaction reports whether a v2 batch belongs to an aborted
// transaction, and ends that transaction if the batch is its marker.
func (d *Decoder) followTransaction(s *Scratch, b []byte) (bool, error) {
	attributes, producer := b[attributesAt+1], int64At(b, producerAt)
	if !d.txns.aborting(producer, d.end) {
		return false, nil
	}
	if attributes&controlBit == 0 {
		return attributes&transactionalBit != 0, nil
	}
	if int32At(b, countAt) == 0 {
		return true, nil // compaction removed the marker
	}
	if err := d.openBatch(s, b); err != nil {
		return false, err
	}
	var marker Record
	d.from = 0
	if !d.Next(s, &marker) || len(marker.Key) < controlKeySize {
		return false, corruptf(d.base, "its transaction marker is malformed")
	}
	if binary.BigEndian.Uint16(marker.Key[controlTypeAt:]) == controlAbort {
		d.txns.close(producer)
	}
	return true, nil
}

// openBatch opens a v2 batch.
func (d *Decoder) openBatch(s *Scratch, b []byte) error {
	attributes, count := b[attributesAt+1], int32At(b, countAt)
	if count < 0 || int64(count) > d.end-d.base {
		return corruptf(d.base, "it claims %d records in %d offsets", count, d.end-d.base)
	}
	d.records = b[recordsAt:]
	if c := codec(attributes & codecMask); c != codecNone {
		if err := d.inflate(s, c, magicV2, d.records); err != nil {
			return err
		}
	}
	d.left, d.next = count, d.base
	d.millis = int64At(b, firstTimeAt)
	d.appendTime = attributes&logAppendTimeBit != 0
	if d.appendTime {
		d.millis = int64At(b, maxTimeAt)
	}
	return nil
}

// inflate makes the decompressed form of src the open batch's records.
func (d *Decoder) inflate(s *Scratch, c codec, magic byte, src []byte) error {
	records, buf := d.takeAhead(s)
	if records == nil {
		var err error
		records, buf, err = s.decompress(c, magic, src, d.base, s.maxBatch())
		if err != nil {
			return err
		}
	}
	d.records, d.inflated, d.compressed = records, buf, true
	s.dropSlab()
	return nil
}
