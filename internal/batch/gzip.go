package batch

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/klauspost/compress/gzip"
)

const (
	maxDeflateRatio = 1032
	gzipSizeBytes   = 4 // a member ends with its decompressed size
)

func (s *Scratch) inflateGzip(out *output, src []byte) error {
	if len(src) < gzipSizeBytes {
		return errCutShort
	}
	if s.gzip == nil {
		s.gzip = new(gzip.Reader)
	}
	s.gzipInput.Reset(src)
	defer s.gzipInput.Reset(nil)
	if err := s.gzip.Reset(&s.gzipInput); err != nil {
		return err
	}
	// The size is only a lower bound, as there may be several members.
	size := int64(binary.LittleEndian.Uint32(src[len(src)-gzipSizeBytes:]))
	if size <= maxDeflateRatio*int64(len(src)) {
		if size > int64(out.limit) {
			return errOverLimit
		}
		out.expect(int(size) + 1) // a read needs room even to report the end
	}
	for {
		out.reserve(1)
		n, err := s.gzip.Read(out.b[len(out.b):min(cap(out.b), out.limit+1)])
		out.b = out.b[:len(out.b)+n]
		switch {
		case out.room() < 0:
			return errOverLimit
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
	}
}
