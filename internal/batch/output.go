package batch

import (
	"errors"

	"github.com/kloop/kloop/internal/buffer"
)

// errOverLimit is how a codec says that a batch passes output.limit.
var errOverLimit = errors.New("over the limit")

// smallWaste is spare room that is never worth a copy.
const smallWaste = 64

// output is the memory that one batch is decompressed into.
type output struct {
	b     []byte
	buf   *buffer.Buf // backs b, unless b belongs to the collector
	limit int
	reuse bool
}

// expect makes the first room, when the size is known. Without reuse the codec
// then writes straight into the memory that the records keep.
func (o *output) expect(n int) {
	if o.reuse {
		o.reserve(n)
	} else {
		o.b = buffer.Alloc(n)[:0]
	}
}

// reserve makes room for n more bytes, in pooled memory. The caller has checked
// n against the limit.
func (o *output) reserve(n int) {
	if n <= cap(o.b)-len(o.b) {
		return
	}
	doubled := 2 * min(cap(o.b), o.limit/2)
	o.moveTo(buffer.Get(max(len(o.b)+n, doubled)))
}

func (o *output) moveTo(buf *buffer.Buf) {
	o.b = buf.B[:copy(buf.B, o.b)]
	o.buf.Release()
	o.buf = buf
}

// room returns how many more bytes the limit allows.
func (o *output) room() int { return o.limit - len(o.b) }

// trim moves the bytes to a smaller block if much of this one is unused, because
// records keep the whole block alive. Without reuse it also moves them out of
// pooled memory. Afterwards b is not nil.
func (o *output) trim() {
	fits := o.b != nil && cap(o.b)-len(o.b) <= len(o.b)/4+smallWaste
	switch {
	case o.reuse && !fits:
		o.moveTo(buffer.Get(len(o.b)))
	case !o.reuse && (!fits || o.buf != nil):
		kept := buffer.Alloc(len(o.b))
		copy(kept, o.b)
		o.buf.Release()
		o.b, o.buf = kept, nil
	}
}
