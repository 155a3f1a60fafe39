package batch

import (
	"encoding/binary"
	"fmt"
	"math"

	"github.com/kloop/kloop/internal/fault"
)

// Lengths and offset deltas are judged in their zigzag form, in which an odd
// number is negative and half of an even one is the value.
const (
	zigzagNull = 1
	badVarint  = math.MaxUint64
	longVarint = 1 << 14
)

const (
	minRecordSize = 6 // not counting its length
	minHeaderSize = 2
)

// uvarint reads a varint at b[p] and returns the position after it. On failure
// it returns badVarint, which no length accepts, and a position at which every
// later read fails too. It must stay small enough to be inlined.
func uvarint(b []byte, p int) (uint64, int) {
	var v uint64
	for shift := uint(0); uint(p) < uint(len(b)) && shift < 64; shift += 7 {
		c := b[p]
		p++
		v |= uint64(c&0x7f) << (shift & 63)
		if c < 0x80 {
			return v, p
		}
	}
	return badVarint, len(b)
}

// smallVarint is uvarint for a field that usually takes one byte. With a call
// to uvarint it would be too large to be inlined.
func smallVarint(b []byte, p int) (uint64, int) {
	if uint(p) < uint(len(b)) && b[p] < 0x80 {
		return uint64(b[p]), p + 1
	}
	var v uint64
	for shift := uint(0); uint(p) < uint(len(b)) && shift < 64; shift += 7 {
		c := b[p]
		p++
		v |= uint64(c&0x7f) << (shift & 63)
		if c < 0x80 {
			return v, p
		}
	}
	return badVarint, len(b)
}

// shortVarint reads a varint of one or two bytes from the low end of a word, and
// returns its width in bytes. A longer one gives longVarint or more.
func shortVarint(word uint64) (uint64, int) {
	if word&0x80 == 0 {
		return word & 0x7f, 1
	}
	return word&0x7f | word>>1&0x7f80, 2
}

// fits reports whether a zigzag length is neither negative nor above room.
func fits(length uint64, room int) bool {
	// The rotation makes a negative length huge.
	return length>>1|length<<63 <= uint64(room)
}

// Next fills in r with the open batch's next record at or after NextBatch's
// from. It returns false if no batch is open, at the batch's end, and at a
// malformed record, whose error the next NextBatch returns; r is then undefined.
func (d *Decoder) Next(s *Scratch, r *Record) bool {
	if d.old {
		return d.nextMessage(r)
	}
	for d.left > 0 {
		// The length, the unused attributes and both deltas nearly always lie in
		// one word, which saves checking the bounds of each byte.
		b := d.records
		var start, p int
		var length, timeDelta, offsetDelta uint64 = longVarint, 0, 0
		if rest := b[d.pos:]; len(rest) >= 8 {
			word := binary.LittleEndian.Uint64(rest)
			var n int
			length, n = shortVarint(word)
			start, word = d.pos+n, word>>(8*(n+1)&63)
			timeDelta, n = shortVarint(word)
			p, word = start+1+n, word>>(8*n&63)
			offsetDelta, n = shortVarint(word)
			p += n
		}
		if length|timeDelta|offsetDelta >= longVarint {
			length, start = uvarint(b, d.pos)
			timeDelta, p = uvarint(b, start+1)
			offsetDelta, p = uvarint(b, p)
		}
		if !fits(length, len(b)-start) || length>>1 < minRecordSize {
			return d.malformed("length")
		}
		b = b[:start+int(length>>1)]

		offset := d.base + int64(offsetDelta>>1) // an overflow is negative, so below d.next
		if offsetDelta&1 != 0 || offset < d.next || offset >= d.end || p > len(b) {
			return d.malformed("offset")
		}
		d.pos = len(b)
		d.left--
		if offset < d.from {
			d.next = offset + 1
			continue
		}
		r.Offset, r.LeaderEpoch = offset, d.epoch
		millis := d.millis
		if !d.appendTime {
			millis += int64(timeDelta>>1) ^ -int64(timeDelta&1)
		}
		if millis >= 0 {
			r.Timestamp = sinceEpoch(uint64(millis))
		} else {
			r.Timestamp = timestamp(millis)
		}

		v, p := smallVarint(b, p)
		switch {
		case v == zigzagNull:
			r.Key = nil
		case fits(v, len(b)-p):
			end := p + int(v>>1)
			r.Key, p = b[p:end:end], end
		default:
			return d.malformed("key")
		}

		v, width := longVarint, 0
		if rest := b[p:]; len(rest) >= 2 {
			v, width = shortVarint(uint64(binary.LittleEndian.Uint16(rest)))
		}
		if v < longVarint {
			p += width
		} else {
			v, p = uvarint(b, p)
		}
		switch {
		case fits(v, len(b)-p):
			end := p + int(v>>1)
			r.Value, p = b[p:end:end], end
		case v == zigzagNull:
			r.Value = nil
		default:
			return d.malformed("value")
		}

		if rest := b[p:]; len(rest) == 1 && rest[0] == 0 {
			r.Headers = nil
		} else if !d.headers(s, r, rest) {
			return false
		}
		d.next = r.Offset + 1
		return true
	}
	d.finish()
	return false
}

// headers reads the headers that fill b, the end of a record.
func (d *Decoder) headers(s *Scratch, r *Record, b []byte) bool {
	v, p := smallVarint(b, 0)
	if !fits(v, (len(b)-p)/minHeaderSize) {
		return d.malformed("header count")
	}
	n := int(v >> 1)
	if n > MaxHeaders {
		return d.tooManyHeaders(n)
	}
	if n > len(s.slab)-s.used {
		s.newSlab(n, d.following(len(r.Key)+len(r.Value)+len(b)))
	}
	headers := s.slab[s.used : s.used+n : s.used+n]
	for i := range headers {
		h := &headers[i]
		v, p = smallVarint(b, p)
		if !fits(v, len(b)-p) {
			return d.malformed("header key")
		}
		key := b[p : p+int(v>>1)]
		if recent := s.recent[uint(i)%recentKeys]; recent == string(key) {
			h.Key = recent
		} else {
			h.Key = s.intern(key, uint(i))
		}

		v, p = smallVarint(b, p+len(key))
		switch {
		case fits(v, len(b)-p):
			end := p + int(v>>1)
			h.Value, p = b[p:end:end], end
		case v == zigzagNull:
			h.Value = nil
		default:
			return d.malformed("header value")
		}
	}
	if p != len(b) {
		return d.malformed("length")
	}
	s.used += n
	r.Headers = headers
	if n == 0 {
		r.Headers = nil
	}
	return true
}

// following estimates how many more records of this size lie in the memory of
// the open batch.
func (d *Decoder) following(size int) int {
	n := min(int(d.left), maxSlab)
	if !d.compressed {
		n += (len(d.data) - d.at - d.size) / (size + minRecordSize)
	}
	return n
}

// malformed ends the open batch with an error, and returns false.
func (d *Decoder) malformed(field string) bool {
	d.err = corruptf(d.base, "the first record at or after offset %d has a bad %s", d.next, field)
	d.left = 0
	return false
}

// tooManyHeaders ends the open batch at a record that is valid but over the
// limit, and returns false.
func (d *Decoder) tooManyHeaders(count int) bool {
	d.err = fmt.Errorf("%w at offset %d: a record has %d headers, and kloop's limit is %d",
		fault.ErrBatchTooLarge, d.base, count, MaxHeaders)
	d.left = 0
	return false
}
