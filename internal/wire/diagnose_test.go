package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
)

func TestAPortThatIsNotKafkaIsNamed(t *testing.T) {
	web := httptest.NewServer(http.NotFoundHandler())
	defer web.Close()
	greeting := func(b []byte) target {
		return loopback(t, func(conn net.Conn) { _, _ = conn.Write(b); silent(conn) })
	}
	for says, to := range map[string]target{
		"an HTTP server": {web.Listener.Addr().String(), new(net.Dialer).DialContext},
		"an SSH server":  greeting([]byte("SSH-2.0-x\r\n")),
		"in text":        greeting([]byte("-ERR unknown command\r\n")),
		"correlation id": greeting(pattern(64)),
		"too large":      greeting(frame(MaxSetupReply+1, firstCorrelationID)),
		"malformed":      greeting(frame(5, firstCorrelationID, 0)),
	} {
		requireFailure(t, to.client(t, Config{}).do(metadata()), fault.ErrNotKafka, true, says)
	}
}

func TestTLSWorksOrNamesWhatIsWrong(t *testing.T) {
	serverCert, serverCA := selfSigned(t, "broker")
	clientCert, clientCA := selfSigned(t, "client")
	forged, _ := selfSigned(t, "client")
	stranger, _ := selfSigned(t, "stranger")
	for _, version := range []uint16{tls.VersionTLS12, tls.VersionTLS13} {
		to := loopbackCluster(t, kfake.TLS(&tls.Config{
			Certificates: serverCert, ClientCAs: clientCA, ClientAuth: tls.RequireAndVerifyClientCert, MaxVersion: version,
		}))
		good := &tls.Config{RootCAs: serverCA, Certificates: clientCert}
		require.NoError(t, to.client(t, Config{TLS: good}).do(metadata()).Err)
		require.Empty(t, good.ServerName, "the caller's config is left alone")

		panics := func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { panic("boom") }
		for says, cfg := range map[string]*tls.Config{
			"this port wants TLS":                   nil,
			"certificate is not trusted":            {RootCAs: clientCA},
			"not other.test":                        {RootCAs: serverCA, ServerName: "other.test"},
			"asked for a client certificate":        {RootCAs: serverCA},
			"none that it accepts":                  {RootCAs: serverCA, Certificates: stranger},
			"did not accept the client certificate": {RootCAs: serverCA, Certificates: forged},
			"panicked: boom":                        {RootCAs: serverCA, GetClientCertificate: panics},
		} {
			requireFailure(t, to.client(t, Config{TLS: cfg}).do(metadata()), fault.ErrTLS, true, says)
		}
	}
}

func TestATLSAlertInPlaceOfAReplyMeansThatThePortWantsTLS(t *testing.T) {
	c := piped(func(conn net.Conn) {
		r, _ := readRequest(conn)
		r.write([]byte{0x15, 3, 3, 0, 2, 2, 0x50})
	}).client(t, Config{})
	requireFailure(t, c.do(metadata()), fault.ErrTLS, true, "this port wants TLS")
}

func TestTLSAgainstAPlaintextPortIsNamed(t *testing.T) {
	cfg := Config{TLS: &tls.Config{}}
	t.Run("it hangs up", func(t *testing.T) {
		c := loopback(t, scripted(request.ok)).client(t, cfg)
		requireFailure(t, c.do(metadata()), fault.ErrTLS, true, "speaks plaintext")
	})
	t.Run("it waits for more", func(t *testing.T) {
		synctest.Test(t, func(t *testing.T) {
			c := piped(func(conn net.Conn) { scripted(request.ok)(conn); silent(conn) }).client(t, cfg)
			start := time.Now()
			requireFailure(t, c.do(metadata()), fault.ErrTLS, true, "speaks plaintext")
			require.Equal(t, stalledHandshake, time.Since(start))
		})
	})
}

func TestAListenerThatWantsSASLIsNamed(t *testing.T) {
	c := loopbackCluster(t, kfake.EnableSASL()).client(t, Config{})
	requireFailure(t, c.do(metadata()), fault.ErrAuthentication, true, "wants SASL (PLAIN, SCRAM-SHA-256, SCRAM-SHA-512)")

	c = loopback(t, scripted(request.hangUp)).client(t, Config{})
	requireFailure(t, c.do(metadata()), nil, false, "may want SASL")
}

type brokenTunnel struct{ net.Conn }

func (brokenTunnel) Write([]byte) (int, error) { return 0, errors.New("the tunnel is down") }

func TestARestartingBrokerIsNotAPermanentFailure(t *testing.T) {
	refusing := target{"broker.test:9092", func(context.Context, string, string) (net.Conn, error) {
		return nil, &net.OpError{Op: "dial", Err: syscall.ECONNREFUSED}
	}}
	for _, to := range []target{
		refusing,
		{"broker.test:9092", func(context.Context, string, string) (net.Conn, error) {
			near, _ := net.Pipe()
			return brokenTunnel{near}, nil
		}},
		loopback(t, func(net.Conn) {}),
		loopback(t, func(conn net.Conn) { _ = conn.(*net.TCPConn).SetLinger(0) }),
		loopback(t, func(conn net.Conn) { _, _ = io.ReadFull(conn, make([]byte, 1)) }),
	} {
		for _, cfg := range []Config{{}, {TLS: &tls.Config{}}, {SASL: saslConfig("PLAIN", secret)}} {
			requireFailure(t, to.client(t, cfg).do(metadata()), nil, false, "")
		}
	}
}

// cutting is a broker that lists mechanisms though it wants none, and hangs up on
// the other requests whose numbers are in cut.
func cutting(t *testing.T, cut func(n int32) bool) target {
	var requests atomic.Int32
	return loopback(t, scripted(func(r request) {
		switch resp, handshake := r.ResponseKind().(*kmsg.SASLHandshakeResponse); {
		case handshake:
			resp.ErrorCode, resp.SupportedMechanisms = int16(sarama.ErrUnsupportedSASLMechanism), []string{"PLAIN"}
			r.reply(resp)
		case cut(requests.Add(1)):
			r.hangUp()
		default:
			r.ok()
		}
	}))
}

func TestABurstOfHangUpsIsNotBlamedOnSASL(t *testing.T) {
	for _, burst := range []int32{1, 2} {
		r := cutting(t, func(n int32) bool { return n <= burst }).client(t, Config{}).do(metadata())
		requireFailure(t, r, nil, false, "closed the connection")
		require.NotContains(t, r.Err.Error(), "SASL")
	}
}

func TestAnAddressThatHasAnsweredIsNeverBlamedOnSASL(t *testing.T) {
	c := cutting(t, func(n int32) bool { return n > 1 }).client(t, Config{})
	require.NoError(t, c.do(metadata()).Err)
	c.to.Kind = ConnFetch
	r := c.do(metadata())
	requireFailure(t, r, nil, false, "closed the connection")
	require.NotContains(t, r.Err.Error(), "SASL")
	require.EqualValues(t, 2, c.dials.Load(), "it is not probed")
}
