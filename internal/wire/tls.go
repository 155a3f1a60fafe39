package wire

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"

	"github.com/kloop/kloop/internal/fault"
)

// errHandshakeCut is a peer that hung up during the TLS handshake.
var errHandshakeCut = errors.New("the broker closed the connection during the TLS handshake")

// handshakeError sorts a failed handshake into what may pass and what will not.
func handshakeError(err error) error {
	if header, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		if named := otherProtocolError(header.RecordHeader[:]); errors.Is(named, fault.ErrNotKafka) {
			return fmt.Errorf("%w: %w", fault.ErrTLS, named)
		}
		return fmt.Errorf("%w: this port does not speak TLS: %w", fault.ErrTLS, err)
	}
	if name, ok := errors.AsType[x509.HostnameError](err); ok && len(name.Certificate.DNSNames)+len(name.Certificate.IPAddresses) == 0 {
		return fmt.Errorf("%w: the broker's certificate is not trusted: it has no subject alternative name (SAN), and Go ignores its "+
			"common name (CN); reissue it with a SAN for %s, or set ssl.endpoint.identification.algorithm=none to check only who signed it: %w",
			fault.ErrTLS, name.Host, err)
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("%w: the broker's certificate is not trusted: %w", fault.ErrTLS, err)
	}
	if peerLeft(err) {
		return fmt.Errorf("%w (%w)", errHandshakeCut, err)
	}
	if _, network := errors.AsType[socketError](err); network || tlsAlert(err) && !tlsRefusal(err) {
		return fmt.Errorf("TLS handshake: %w", err)
	}
	return fmt.Errorf("%w: %w", fault.ErrTLS, err)
}

// markedSocket lets a failure of the socket, which from a user's dialer may be
// any error, be told from a failure of the TLS above it.
type markedSocket struct{ net.Conn }

type socketError struct{ error }

func (e socketError) Unwrap() error { return e.error }

func (s markedSocket) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if err != nil && !errors.Is(err, io.EOF) { // crypto/tls needs to see io.EOF itself
		err = socketError{err}
	}
	return n, err
}

func (s markedSocket) Write(p []byte) (int, error) {
	n, err := s.Conn.Write(p)
	if err != nil {
		err = socketError{err}
	}
	return n, err
}

// certRequest notes what came of a broker's request for a client certificate.
// Alerts differ too much between servers and versions to tell by them.
type certRequest struct {
	sent, lacking atomic.Bool
}

// watch returns a copy of cfg that picks the same certificate and tells r.
func (r *certRequest) watch(cfg *tls.Config) *tls.Config {
	choose := cfg.GetClientCertificate
	if choose == nil {
		choose = func(info *tls.CertificateRequestInfo) (*tls.Certificate, error) {
			for i := range cfg.Certificates {
				if info.SupportsCertificate(&cfg.Certificates[i]) == nil {
					return &cfg.Certificates[i], nil
				}
			}
			return new(tls.Certificate), nil
		}
	}
	watched := cfg.Clone()
	watched.GetClientCertificate = func(info *tls.CertificateRequestInfo) (*tls.Certificate, error) {
		cert, err := choose(info)
		if err == nil && cert != nil {
			r.sent.Store(len(cert.Certificate) > 0)
			r.lacking.Store(len(cert.Certificate) == 0)
		}
		return cert, err
	}
	return watched
}

// explain adds what is known of the client certificate to a refusal or hang-up.
func (r *certRequest) explain(err error) error {
	switch {
	case !tlsRefusal(err) && !peerLeft(err):
		return err
	case r.lacking.Load():
		return fmt.Errorf("%w; the broker asked for a client certificate, and none that it accepts is configured", err)
	case r.sent.Load() && tlsRefusal(err):
		return fmt.Errorf("%w; the broker did not accept the client certificate", err)
	default:
		return err
	}
}
