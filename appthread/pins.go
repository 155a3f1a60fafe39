package appthread

import (
	"slices"

	"github.com/kloop/kloop/internal/buffer"
)

// pins holds one reference to each buffer that a batch of records points into.
type pins struct {
	all    map[*buffer.Buf]bool
	last   *buffer.Buf
	shared []*buffer.Buf // those that someone else still held at the last look
	sole   int           // the bytes of the others
}

// add does nothing for nil, or for a buffer that is pinned already.
func (p *pins) add(buf *buffer.Buf) {
	if buf != p.last {
		p.addOther(buf) // apart, so that the test above is inlined for each record
	}
}

func (p *pins) addOther(buf *buffer.Buf) {
	p.last = buf
	if buf == nil || p.all[buf] {
		return
	}
	if p.all == nil {
		p.all = map[*buffer.Buf]bool{}
	}
	buf.Retain()
	p.all[buf] = true
	p.shared = append(p.shared, buf)
}

// soleBytes returns the size of the buffers that nobody else holds.
func (p *pins) soleBytes() int {
	p.shared = slices.DeleteFunc(p.shared, func(buf *buffer.Buf) bool {
		if buf.Shared() {
			return false
		}
		p.sole += cap(buf.B)
		return true
	})
	return p.sole
}

func (p *pins) release() {
	for buf := range p.all {
		buf.Release()
	}
	clear(p.all)
	clear(p.shared)
	*p = pins{all: p.all, shared: p.shared[:0]}
}
