package wire

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/fault"
)

// ErrDropped fails the calls that Drop or Close cut short. One that was on the
// wire may have been carried out all the same.
var ErrDropped = errors.New("the connection was dropped")

var (
	errTooLarge    = errors.New("reply too large")
	errUnencodable = errors.New("a field is too long for the Kafka protocol")
	// errHungUp is a connection that ended before the first byte of a reply.
	errHungUp = errors.New("the broker closed the connection")
	// errUnsent is a request that was not written whole, so no broker acted on it.
	errUnsent = errors.New("the request was not sent")
)

// Permanent reports whether trying again cannot cure err.
func Permanent(err error) bool {
	_, mayPass := errors.AsType[temporary](err)
	return !mayPass && fault.Is(err, fault.ErrAuthentication, fault.ErrTLS, fault.ErrNotKafka, fault.ErrWrongCluster,
		sarama.ErrUnsupportedVersion, errTooLarge, errUnencodable)
}

// temporary marks an error as not Permanent, whatever its cause.
type temporary struct{ error }

func (e temporary) Unwrap() error { return e.error }

// rewordedError is an error that matches its causes but does not repeat their text,
// which may mislead or hold a secret.
type rewordedError struct {
	text   string
	causes []error
}

func (e *rewordedError) Error() string   { return e.text }
func (e *rewordedError) Unwrap() []error { return e.causes }

func timedOut(what string, after time.Duration) error {
	return &rewordedError{fmt.Sprintf("%s timed out after %v", what, after), []error{os.ErrDeadlineExceeded}}
}

// peerLeft reports whether a failed read or write means that the peer closed
// or reset the connection.
func peerLeft(err error) bool {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return (op.Op == "read" || op.Op == "write") && !op.Timeout()
	}
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.ErrClosedPipe)
}

// tlsAlert reports whether err is a TLS alert from the peer. crypto/tls has no
// exported type for one.
func tlsAlert(err error) bool {
	op, ok := errors.AsType[*net.OpError](err)
	return ok && op.Op == "remote error"
}

// tlsRefusal reports whether err is an alert that refuses this client, as
// opposed to one that a broker sends as it shuts down.
func tlsRefusal(err error) bool {
	if !tlsAlert(err) {
		return false
	}
	const internalError, userCanceled = tls.AlertError(80), tls.AlertError(90)
	text := err.Error()
	return !strings.Contains(text, internalError.Error()) && !strings.Contains(text, userCanceled.Error())
}

// quote makes a peer's text fit for an error: no secret, no control character
// and a bounded length.
func quote(text string, secrets ...string) string {
	for _, secret := range secrets {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "[redacted]")
		}
	}
	if len(text) > maxQuoted {
		text = text[:maxQuoted] + "..."
	}
	return strings.Map(func(r rune) rune {
		if strconv.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
}
