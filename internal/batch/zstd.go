package batch

import (
	"errors"
	"fmt"

	"github.com/klauspost/compress/zstd"
)

const (
	zstdMaxBlock        = 128 << 10
	zstdBlockHeaderSize = 3
	zstdChecksumSize    = 4
	zstdRunBlock        = 1
	zstdCompressedBlock = 2

	// zstdSlack is the spare room that the library's fastest copy loop wants.
	zstdSlack = 32
	// zstdGuessRatio sizes the first try when the frames do not give a size.
	zstdGuessRatio = 32
)

func (s *Scratch) inflateZstd(out *output, src []byte) error {
	least, most, err := zstdBounds(src)
	if err != nil {
		return err
	}
	if least > int64(out.limit) {
		return errOverLimit
	}
	if s.zstd == nil {
		// Used only through DecodeAll, a decoder starts no goroutine. It holds
		// a channel, so it cannot be shared through a global pool: synctest
		// ties a channel to the bubble that made it.
		s.zstd, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1), zstd.WithDecodeAllCapLimit(true))
		if err != nil {
			return err
		}
	}
	if least == most {
		out.expect(int(most) + zstdSlack)
	}
	// One block past the limit is enough to see that it is passed.
	most = min(most, int64(out.limit)+zstdMaxBlock)
	size := min(most, max(least, zstdGuessRatio*int64(len(src)))+zstdMaxBlock)
	for {
		room := int(size) + zstdSlack
		out.reserve(room)
		decoded, err := s.zstd.DecodeAll(src, out.b[:0:room])
		switch {
		case len(decoded) > out.limit, size > int64(out.limit) && errors.Is(err, zstd.ErrDecoderSizeExceeded):
			return errOverLimit
		case err == nil:
			out.b = out.b[:len(decoded)]
			if len(decoded) > 0 && &decoded[0] != &out.b[0] {
				copy(out.b, decoded) // the library moved to memory of its own
			}
			return nil
		case size == most, !zstdMayLackRoom(err, len(decoded), int(size)):
			return err
		}
		size = min(4*size, most)
	}
}

// zstdMayLackRoom reports whether more room might cure err. The library has no
// one error for a full buffer, so this also goes by how far it got.
func zstdMayLackRoom(err error, decoded, room int) bool {
	return errors.Is(err, zstd.ErrDecoderSizeExceeded) || decoded+zstdMaxBlock > room
}

// zstdBounds walks the frame and block headers of src for the least and the
// most that it can decompress to. Streaming writers such as Java's state no size.
func zstdBounds(src []byte) (least, most int64, err error) {
	for {
		var h zstd.Header
		src, err = h.DecodeAndStrip(src)
		if err != nil {
			return 0, 0, err
		}
		var low, high int64
		skip := uint64(h.SkippableSize)
		if !h.Skippable {
			low, high, src, err = zstdBlocks(src)
			if err != nil {
				return 0, 0, err
			}
			if h.HasCheckSum {
				skip = zstdChecksumSize
			}
		}
		if skip > uint64(len(src)) {
			return 0, 0, errCutShort
		}
		if h.HasFCS {
			if h.FrameContentSize < uint64(low) || h.FrameContentSize > uint64(high) {
				return 0, 0, fmt.Errorf("a frame's blocks cannot hold the %d bytes that it claims", h.FrameContentSize)
			}
			low, high = int64(h.FrameContentSize), int64(h.FrameContentSize)
		}
		least, most = least+low, most+high
		src = src[skip:]
		if len(src) == 0 {
			return least, most, nil
		}
	}
}

// zstdBlocks is zstdBounds for the blocks of one frame.
func zstdBlocks(src []byte) (least, most int64, rest []byte, err error) {
	for last := false; !last; {
		if len(src) < zstdBlockHeaderSize {
			return 0, 0, nil, errCutShort
		}
		header := int(src[0]) | int(src[1])<<8 | int(src[2])<<16
		kind, size := header>>1&3, header>>3
		last = header&1 != 0
		if kind == zstdCompressedBlock {
			most += zstdMaxBlock
		} else {
			least, most = least+int64(size), most+int64(size)
		}
		if kind == zstdRunBlock {
			size = 1
		}
		if size > len(src)-zstdBlockHeaderSize {
			return 0, 0, nil, errCutShort
		}
		src = src[zstdBlockHeaderSize+size:]
	}
	return least, most, src, nil
}
