package batch

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/pierrec/lz4/v4"
)

// The LZ4 frame format. It is parsed here so that blocks decode straight into
// the batch's memory, and because of the header checksum of message format v0.
const (
	lz4Magic          = 0x184D2204
	lz4SkippableMagic = 0x184D2A50 // the low four bits are free
	lz4StoredBit      = 1 << 31    // in a block's size: it is not compressed
	lz4Window         = 64 << 10
	maxLZ4Ratio       = 255

	lz4VersionMask     = 0xC0
	lz4Version         = 0x40
	lz4Independent     = 0x20
	lz4BlockChecksum   = 0x10
	lz4ContentSize     = 0x08
	lz4ContentChecksum = 0x04
	lz4Dictionary      = 0x01
)

// lz4Reader reads a run of frames.
type lz4Reader struct {
	src   []byte
	short bool // a read passed the end

	// The frame being read.
	flags    byte
	maxBlock int
	size     uint64
	start    int // of its bytes in the output
}

func inflateLZ4(out *output, src []byte, magic byte) error {
	// A guess that spares most of the growing.
	out.reserve(4 * min(len(src), out.limit/4))
	r := lz4Reader{src: src}
	for {
		var err error
		switch word := r.word(); {
		case word == lz4Magic:
			err = r.frame(out, magic)
		case word&^0xF == lz4SkippableMagic:
			r.take(r.word())
		default:
			err = fmt.Errorf("%08x does not start a frame", word)
		}
		if r.short {
			return errCutShort
		}
		if err != nil || len(r.src) == 0 {
			return err
		}
	}
}

func (r *lz4Reader) take(n uint32) []byte {
	if uint64(n) > uint64(len(r.src)) {
		r.src, r.short = nil, true
		return nil
	}
	b := r.src[:n]
	r.src = r.src[n:]
	return b
}

func (r *lz4Reader) word() uint32 {
	if b := r.take(4); b != nil {
		return binary.LittleEndian.Uint32(b)
	}
	return 0
}

func (r *lz4Reader) frame(out *output, magic byte) error {
	if err := r.header(magic); err != nil {
		return err
	}
	r.start = len(out.b)
	for size := r.word(); size != 0; size = r.word() {
		if err := r.block(out, size); err != nil {
			return err
		}
	}
	content := out.b[r.start:]
	if r.flags&lz4ContentSize != 0 && r.size != uint64(len(content)) {
		return fmt.Errorf("a frame claims %d bytes and holds %d", r.size, len(content))
	}
	if r.flags&lz4ContentChecksum != 0 && r.word() != xxh32(content) {
		return errors.New("wrong content checksum")
	}
	return nil
}

func (r *lz4Reader) header(magic byte) error {
	n := uint32(3) // flags, block size and checksum
	if len(r.src) > 0 && r.src[0]&lz4ContentSize != 0 {
		n += 8
	}
	h := r.take(n)
	if h == nil {
		return errCutShort
	}
	r.flags = h[0]
	sizeCode := h[1] >> 4
	if r.flags&(lz4VersionMask|lz4Dictionary) != lz4Version || sizeCode < 4 || sizeCode > 7 {
		return fmt.Errorf("unsupported frame descriptor %x", h[:2])
	}
	r.maxBlock = 1 << (8 + 2*sizeCode)
	if r.flags&lz4ContentSize != 0 {
		r.size = binary.LittleEndian.Uint64(h[2:])
	}
	// In format v0 Kafka summed the wrong bytes, and some clients the right ones.
	if magic != magicV0 && h[n-1] != byte(xxh32(h[:n-1])>>8) {
		return errors.New("wrong header checksum")
	}
	return nil
}

func (r *lz4Reader) block(out *output, size uint32) error {
	block := r.take(size &^ lz4StoredBit)
	if len(block) > r.maxBlock {
		return fmt.Errorf("a block of %d bytes is over its frame's limit of %d", len(block), r.maxBlock)
	}
	if r.flags&lz4BlockChecksum != 0 && r.word() != xxh32(block) {
		return errors.New("wrong block checksum")
	}
	if size&lz4StoredBit != 0 {
		if len(block) > out.room() {
			return errOverLimit
		}
		out.reserve(len(block))
		out.b = append(out.b, block...)
		return nil
	}

	most := min(r.maxBlock, maxLZ4Ratio*len(block))
	room := min(most, out.room())
	out.reserve(room)
	at := len(out.b)
	var window []byte
	if r.flags&lz4Independent == 0 {
		window = out.b[max(r.start, at-lz4Window):]
	}
	n, err := lz4.UncompressBlockWithDict(block, out.b[at:at+room], window)
	switch {
	case err == nil:
		out.b = out.b[:at+n]
		return nil
	case room < most:
		// The library reports damage and lack of room alike. The batch's CRC
		// held, so take it for the latter.
		return errOverLimit
	default:
		return errors.New("a block is malformed")
	}
}
