package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// loan is a connection as sarama sees it during its SASL handshake. sarama
// cannot close it or set deadlines, and is given a reply only after that has
// passed our limits and decoder. The loan notes what sarama does not expose.
//
// sarama writes each request in one piece and reads only when a reply is due,
// so its two goroutines take turns here.
type loan struct {
	net.Conn
	frames    *frameReader
	unread    bytes.Buffer
	mechanism sarama.SASLMechanism
	settle    func() // called once the handshake needs no more I/O

	// The latest request.
	key     kmsg.Key
	version int16
	id      int32
	askedAt time.Time

	// What came of it.
	err            error // I/O or framing
	code           sarama.KError
	detail         string // the broker's message, or its mechanisms
	rounds         int    // replies to SaslAuthenticate
	challenge      string // why a token was refused, which Kafka says only here
	accepted       bool
	lifetimeMillis int64

	callbackErr error // a panic in user code that has no way to return an error
}

func (l *loan) Dial(_, _ string) (net.Conn, error) { return l, nil }
func (l *loan) Close() error                       { l.settle(); return nil }
func (*loan) SetDeadline(time.Time) error          { return nil }
func (*loan) SetReadDeadline(time.Time) error      { return nil }
func (*loan) SetWriteDeadline(time.Time) error     { return nil }

func (l *loan) Write(frame []byte) (int, error) {
	const keyAt, versionAt, idAt, end = 4, 6, 8, 12
	if len(frame) < end {
		l.err = errors.New("sarama wrote part of a request")
		return 0, l.err
	}
	l.key = kmsg.Key(binary.BigEndian.Uint16(frame[keyAt:]))
	l.version = int16(binary.BigEndian.Uint16(frame[versionAt:]))
	l.id = int32(binary.BigEndian.Uint32(frame[idAt:]))
	l.askedAt, l.accepted = time.Now(), false
	n, err := l.Conn.Write(frame)
	if err != nil {
		l.err = err
	}
	return n, err
}

func (l *loan) Read(p []byte) (int, error) {
	if l.unread.Len() == 0 {
		if l.err = l.receive(); l.err != nil {
			return 0, l.err
		}
	}
	return l.unread.Read(p)
}

// receive reads one reply and leaves it in l.unread, encoded afresh.
func (l *loan) receive() error {
	req := l.key.Request()
	if req == nil {
		return fmt.Errorf("sarama sent a request with the unknown key %d", l.key)
	}
	req.SetVersion(l.version)
	payload, err := l.frames.read(l.Conn, l.id, MaxSetupReply)
	if err != nil {
		return err
	}
	resp, err := decode(req, payload)
	if err != nil {
		return err
	}
	switch resp := resp.(type) {
	case *kmsg.SASLHandshakeResponse:
		l.code, l.detail = sarama.KError(resp.ErrorCode), strings.Join(resp.SupportedMechanisms, ", ")
	case *kmsg.SASLAuthenticateResponse:
		l.code, l.detail = sarama.KError(resp.ErrorCode), ""
		if resp.ErrorMessage != nil {
			l.detail = *resp.ErrorMessage
		}
		l.accepted, l.lifetimeMillis = resp.ErrorCode == 0, resp.SessionLifetimeMillis
		// Bytes in the first reply to a token are a challenge, which sarama answers.
		l.rounds++
		challenged := l.rounds == 1 && len(resp.SASLAuthBytes) > 0
		if challenged && l.mechanism == sarama.SASLTypeOAuth {
			l.challenge = string(resp.SASLAuthBytes)
		}
		if l.mechanism == sarama.SASLTypePlaintext || l.mechanism == sarama.SASLTypeOAuth && !challenged {
			l.settle()
		}
	}
	l.unread.Write(appendReply(nil, l.id, resp))
	return nil
}

// appendReply appends resp as a broker frames it.
func appendReply(dst []byte, id int32, resp kmsg.Response) []byte {
	start := len(dst)
	dst = binary.BigEndian.AppendUint32(append(dst, 0, 0, 0, 0), uint32(id))
	if resp.IsFlexible() && resp.Key() != kmsg.ApiVersions.Int16() {
		dst = append(dst, 0) // no tagged fields
	}
	dst = resp.AppendTo(dst)
	binary.BigEndian.PutUint32(dst[start:], uint32(len(dst)-start-lengthBytes))
	return dst
}
