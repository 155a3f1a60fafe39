package batch

import (
	"bytes"
	"fmt"

	"github.com/klauspost/compress/s2"
)

const (
	// Java's framing is this magic and two version numbers, then blocks, each
	// after its length. Streams may be joined, so the header can recur.
	xerialMagic      = "\x82SNAPPY\x00"
	xerialHeaderSize = 16

	maxSnappyRatio = 22 // the densest element makes 64 bytes from 3
)

func inflateSnappy(out *output, src []byte) error {
	total := 0
	err := eachSnappyBlock(src, func(block []byte) error {
		n, err := s2.DecodedLen(block)
		switch {
		case err != nil:
			return err
		case n/maxSnappyRatio > len(block):
			return fmt.Errorf("a block of %d bytes cannot hold the %d that it claims", len(block), n)
		case n > out.limit-total:
			return errOverLimit
		}
		total += n
		return nil
	})
	if err != nil {
		return err
	}
	out.expect(total)
	return eachSnappyBlock(src, func(block []byte) error {
		decoded, err := s2.Decode(out.b[len(out.b):], block)
		out.b = out.b[:len(out.b)+len(decoded)]
		return err
	})
}

// eachSnappyBlock visits the one block of raw snappy, or those of Java's framing.
func eachSnappyBlock(src []byte, visit func(block []byte) error) error {
	if !bytes.HasPrefix(src, []byte(xerialMagic)) {
		return visit(src)
	}
	for len(src) > 0 {
		if len(src) >= xerialHeaderSize && bytes.HasPrefix(src, []byte(xerialMagic)) {
			src = src[xerialHeaderSize:]
			continue
		}
		block, rest, ok := nullableBytes(src)
		if !ok {
			return errCutShort
		}
		if err := visit(block); err != nil {
			return err
		}
		src = rest
	}
	return nil
}
