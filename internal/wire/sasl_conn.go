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

// saslConn is the connection that sarama gets for its SASL handshake. sarama
// cannot close it or set deadlines, and gets a reply only after that has passed
// our limits and decoder. It also records what sarama does not expose.
//
// sarama writes each request in one piece and reads only when a reply is due,
// so its two goroutines take turns here.
type saslConn struct {
	net.Conn
	frames    *frameReader
	unread    bytes.Buffer
	mechanism sarama.SASLMechanism
	endIO     func() // called once the handshake needs no more I/O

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

func (sc *saslConn) Dial(_, _ string) (net.Conn, error) { return sc, nil }
func (sc *saslConn) Close() error                       { sc.endIO(); return nil }
func (*saslConn) SetDeadline(time.Time) error           { return nil }
func (*saslConn) SetReadDeadline(time.Time) error       { return nil }
func (*saslConn) SetWriteDeadline(time.Time) error      { return nil }

func (sc *saslConn) Write(frame []byte) (int, error) {
	const keyAt, versionAt, idAt, end = 4, 6, 8, 12
	if len(frame) < end {
		sc.err = errors.New("sarama wrote part of a request")
		return 0, sc.err
	}
	sc.key = kmsg.Key(binary.BigEndian.Uint16(frame[keyAt:]))
	sc.version = int16(binary.BigEndian.Uint16(frame[versionAt:]))
	sc.id = int32(binary.BigEndian.Uint32(frame[idAt:]))
	sc.askedAt, sc.accepted = time.Now(), false
	n, err := sc.Conn.Write(frame)
	if err != nil {
		sc.err = err
	}
	return n, err
}

func (sc *saslConn) Read(p []byte) (int, error) {
	if sc.unread.Len() == 0 {
		sc.err = sc.receive()
		if sc.err != nil {
			return 0, sc.err
		}
	}
	return sc.unread.Read(p)
}

// receive reads one reply and leaves it in sc.unread, encoded afresh.
func (sc *saslConn) receive() error {
	req := sc.key.Request()
	if req == nil {
		return fmt.Errorf("sarama sent a request with the unknown key %d", sc.key)
	}
	req.SetVersion(sc.version)
	payload, err := sc.frames.read(sc.Conn, sc.id, MaxSetupReply)
	if err != nil {
		return err
	}
	resp, err := decode(req, payload)
	if err != nil {
		return err
	}
	switch resp := resp.(type) {
	case *kmsg.SASLHandshakeResponse:
		sc.code, sc.detail = sarama.KError(resp.ErrorCode), strings.Join(resp.SupportedMechanisms, ", ")
	case *kmsg.SASLAuthenticateResponse:
		sc.code, sc.detail = sarama.KError(resp.ErrorCode), ""
		if resp.ErrorMessage != nil {
			sc.detail = *resp.ErrorMessage
		}
		sc.accepted, sc.lifetimeMillis = resp.ErrorCode == 0, resp.SessionLifetimeMillis
		// Bytes in the first reply to a token are a challenge, which sarama answers.
		sc.rounds++
		challenged := sc.rounds == 1 && len(resp.SASLAuthBytes) > 0
		if challenged && sc.mechanism == sarama.SASLTypeOAuth {
			sc.challenge = string(resp.SASLAuthBytes)
		}
		if sc.mechanism == sarama.SASLTypePlaintext || sc.mechanism == sarama.SASLTypeOAuth && !challenged {
			sc.endIO()
		}
	}
	sc.unread.Write(appendReply(nil, sc.id, resp))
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
