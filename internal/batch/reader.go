package batch

import (
	"encoding/binary"
	"fmt"
	"math"
)

// reader reads the protocol's primitive types. After its first failure it
// gives zeros, so callers check err once.
type reader struct {
	b        []byte
	flexible bool // compact lengths and tagged fields
	err      error
}

func (r *reader) failf(format string, args ...any) {
	if r.err == nil {
		r.err = fmt.Errorf(format, args...)
	}
	r.b = nil
}

func (r *reader) take(n int) []byte {
	if n < 0 || n > len(r.b) {
		r.failf("a field of %d bytes does not fit in the %d that remain", n, len(r.b))
		return nil
	}
	b := r.b[:n:n]
	r.b = r.b[n:]
	return b
}

func (r *reader) int16() int16 {
	if b := r.take(2); b != nil {
		return int16(binary.BigEndian.Uint16(b))
	}
	return 0
}

func (r *reader) int32() int32 {
	if b := r.take(4); b != nil {
		return int32At(b, 0)
	}
	return 0
}

func (r *reader) int64() int64 {
	if b := r.take(8); b != nil {
		return int64At(b, 0)
	}
	return 0
}

func (r *reader) uvarint() int {
	v, n := binary.Uvarint(r.b)
	if n <= 0 || v > math.MaxInt32 {
		r.failf("a varint is cut short or too large")
		return 0
	}
	r.b = r.b[n:]
	return int(v)
}

// length reads the length of bytes or an array. Null counts as empty.
func (r *reader) length() int {
	if r.flexible {
		return max(r.uvarint()-1, 0)
	}
	return max(int(r.int32()), 0)
}

// count reads the length of an array whose items take at least itemSize bytes.
func (r *reader) count(what string, itemSize int) int {
	n := r.length()
	if n > len(r.b)/itemSize {
		r.failf("%d %s do not fit in the %d bytes that remain", n, what, len(r.b))
		return 0
	}
	return n
}

// text reads a string in place. Null counts as empty.
func (r *reader) text() []byte {
	if !r.flexible {
		return r.take(max(int(r.int16()), 0))
	}
	n := r.length()
	if n > math.MaxInt16 {
		r.failf("a string of %d bytes is over the limit of %d", n, math.MaxInt16)
	}
	return r.take(n)
}

// tags passes a struct's tagged fields and returns the one with the wanted
// tag, or nil.
func (r *reader) tags(want int) []byte {
	if !r.flexible {
		return nil
	}
	var found []byte
	for n := r.uvarint(); n > 0 && r.err == nil; n-- {
		tag := r.uvarint()
		if field := r.take(r.uvarint()); tag == want {
			found = field
		}
	}
	return found
}

func (r *reader) skipTags() { r.tags(-1) }

// adopt takes over the failure of a reader of one tagged field.
func (r *reader) adopt(field *reader) {
	if field.err != nil {
		r.failf("in a tagged field: %w", field.err)
	}
}
