package wire

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/fault"
)

// A reply is a length, a correlation id and a payload. The length counts the
// id. In flexible versions the payload starts with the header's tagged fields.
const (
	lengthBytes = 4
	idBytes     = 4
	prefixBytes = lengthBytes + idBytes
)

var errWantsTLS = fmt.Errorf("%w: this port wants TLS, and none is configured", fault.ErrTLS)

// frameReader reads replies. With one request on the wire, it never holds bytes
// from one reply to the next.
type frameReader struct {
	head [headBytes]byte
}

// start reads and checks the start of the reply to request id. It returns the
// payload's size and as much of the payload as came with it.
func (f *frameReader) start(r io.Reader, id int32, limit int) (size int, got []byte, err error) {
	n, err := io.ReadAtLeast(r, f.head[:], prefixBytes)
	head := f.head[:n]
	if err != nil {
		if named := otherProtocolError(head); named != nil {
			return 0, nil, named
		}
		if n == 0 && peerLeft(err) {
			return 0, nil, fmt.Errorf("%w (%w)", errHungUp, err)
		}
		return 0, nil, fmt.Errorf("reading the reply: %w", err)
	}
	length := int(int32(binary.BigEndian.Uint32(head)))
	if gotID := int32(binary.BigEndian.Uint32(head[lengthBytes:])); gotID != id {
		if named := otherProtocolError(head); named != nil {
			return 0, nil, named
		}
		// The bytes are not shown: a peer that echoes would put credentials there.
		return 0, nil, fmt.Errorf("%w: the reply has the wrong correlation id", fault.ErrNotKafka)
	}
	switch {
	case length < idBytes:
		return 0, nil, fmt.Errorf("%w: the reply has a length of %d", fault.ErrNotKafka, length)
	case length > limit:
		return 0, nil, fmt.Errorf("%w: %d bytes, and the limit is %d", errTooLarge, length, limit)
	case n-lengthBytes > length:
		return 0, nil, fmt.Errorf("%w: more bytes follow the reply", fault.ErrNotKafka)
	}
	return length - idBytes, head[prefixBytes:], nil
}

// read returns a payload in memory of its own, which decoded replies point into.
func (f *frameReader) read(r io.Reader, id int32, limit int) ([]byte, error) {
	size, got, err := f.start(r, id, limit)
	if err != nil {
		return nil, err
	}
	payload := append(make([]byte, 0, min(size, replyChunk)), got...)
	for have := len(payload); have < size; have = len(payload) {
		more := min(size-have, max(have, replyChunk-have))
		payload = slices.Grow(payload, more)[:have+more]
		if _, err := io.ReadFull(r, payload[have:]); err != nil {
			return nil, fmt.Errorf("the reply was cut short: %w", err)
		}
	}
	return payload, nil
}

// readPooled reads a payload straight into a pooled buffer. body is the part
// after the header.
func (f *frameReader) readPooled(r io.Reader, id int32, flexible bool, limit int) (buf *buffer.Buf, body []byte, err error) {
	size, got, err := f.start(r, id, limit)
	if err != nil {
		return nil, nil, err
	}
	buf = buffer.Get(size)
	body = buf.B
	_, err = io.ReadFull(r, body[copy(body, got):])
	if err != nil {
		err = fmt.Errorf("the reply was cut short: %w", err)
	} else if flexible {
		body, err = skipTags(body)
	}
	if err != nil {
		buf.Release()
		return nil, nil, err
	}
	return buf, body, nil
}

// decode parses the payload of the reply to req.
func decode(req kmsg.Request, payload []byte) (kmsg.Response, error) {
	// ApiVersions keeps the old header so that a client of any age can read it.
	if req.IsFlexible() && req.Key() != kmsg.ApiVersions.Int16() {
		var err error
		payload, err = skipTags(payload)
		if err != nil {
			return nil, err
		}
	}
	resp := req.ResponseKind()
	if err := resp.ReadFrom(payload); err != nil {
		return nil, fmt.Errorf("%w: malformed reply to version %d: %w", fault.ErrNotKafka, req.GetVersion(), err)
	}
	return resp, nil
}

var errBadTags = fmt.Errorf("%w: the reply's header is malformed", fault.ErrNotKafka)

// skipTags returns what follows the tagged fields at the start of b.
func skipTags(b []byte) ([]byte, error) {
	count, n := binary.Uvarint(b)
	if n <= 0 {
		return nil, errBadTags
	}
	b = b[n:]
	for range count {
		_, n := binary.Uvarint(b) // the tag
		if n <= 0 {
			return nil, errBadTags
		}
		b = b[n:]
		size, n := binary.Uvarint(b)
		if n <= 0 || size > uint64(len(b)-n) {
			return nil, errBadTags
		}
		b = b[n+int(size):]
	}
	return b, nil
}

// otherProtocolError returns an error if head is how another protocol starts.
func otherProtocolError(head []byte) error {
	const alertRecord, handshakeRecord, tlsMajor = 0x15, 0x16, 3
	switch {
	case bytes.HasPrefix(head, []byte("HTTP/")):
		return fmt.Errorf("%w: this port is an HTTP server", fault.ErrNotKafka)
	case bytes.HasPrefix(head, []byte("SSH-")):
		return fmt.Errorf("%w: this port is an SSH server", fault.ErrNotKafka)
	case len(head) >= 3 && (head[0] == alertRecord || head[0] == handshakeRecord) && head[1] == tlsMajor && head[2] <= 4:
		return errWantsTLS
	case len(head) >= lengthBytes && !slices.ContainsFunc(head[:min(len(head), prefixBytes)], notText):
		return fmt.Errorf("%w: this port answers in text", fault.ErrNotKafka)
	}
	return nil
}

func notText(b byte) bool { return (b < ' ' || b > '~') && b != '\r' && b != '\n' }
