package batch

import (
	"errors"
	"fmt"

	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/fault"
)

// codec is a compression type, as numbered in a batch's attributes.
type codec byte

const (
	codecNone codec = iota
	codecGzip
	codecSnappy
	codecLZ4
	codecZstd
)

var codecNames = [...]string{"none", "gzip", "snappy", "lz4", "zstd"}

var errCutShort = errors.New("the data is cut short")

// decompress returns the decompressed form of src, which the batch at offset
// holds, and under Reuse the buffer that backs it.
func (s *Scratch) decompress(c codec, magic byte, src []byte, offset int64, limit int) ([]byte, *buffer.Buf, error) {
	out := output{limit: limit, reuse: s.Reuse}
	var err error
	switch c {
	case codecGzip:
		err = s.inflateGzip(&out, src)
	case codecSnappy:
		err = inflateSnappy(&out, src)
	case codecLZ4:
		err = inflateLZ4(&out, src, magic)
	case codecZstd:
		err = s.inflateZstd(&out, src)
	default:
		return nil, nil, corruptf(offset, "unknown compression type %d", c)
	}
	if err == nil {
		out.trim()
		return out.b, out.buf, nil
	}
	out.buf.Release()
	if errors.Is(err, errOverLimit) {
		return nil, nil, fmt.Errorf("%w at offset %d: its %d bytes of %s expand to more than %d; raise the limit with WithMaxBatchBytes",
			fault.ErrBatchTooLarge, offset, len(src), codecNames[c], out.limit)
	}
	return nil, nil, corruptf(offset, "%s: %v", codecNames[c], err)
}
