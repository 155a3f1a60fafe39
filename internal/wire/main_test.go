package wire

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/binary"
	"io"
	"math/big"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/internal/fault"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// client is a pool with one endpoint, and counts its dials.
type client struct {
	*Pool
	to    Endpoint
	dials atomic.Int32
}

// target is where a test's server listens.
type target struct {
	addr string
	dial func(ctx context.Context, network, addr string) (net.Conn, error)
}

func (to target) client(t testing.TB, cfg Config) *client {
	c := &client{to: Endpoint{Addr: to.addr}}
	cfg.Dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
		c.dials.Add(1)
		return to.dial(ctx, network, addr)
	}
	c.Pool = NewPool(cfg)
	t.Cleanup(c.Close)
	return c
}

func (c *client) start(call Call) <-chan Reply {
	replies := make(chan Reply, 1)
	c.Send(c.to, call, func(r Reply) { replies <- r })
	return replies
}

func (c *client) do(call Call) Reply { return <-c.start(call) }

func metadata() Call { return Call{Req: kmsg.NewPtrMetadataRequest(), MinVersion: 1, MaxVersion: 12} }

func fetch(wait time.Duration) Call {
	return Call{Req: kmsg.NewPtrFetchRequest(), MinVersion: 4, MaxVersion: 12, Wait: wait}
}

func requireFailure(t *testing.T, r Reply, is error, permanent bool, says string) {
	t.Helper()
	var broker *fault.Broker
	require.ErrorAs(t, r.Err, &broker)
	require.NotEmpty(t, broker.Addr)
	if is != nil {
		require.ErrorIs(t, r.Err, is)
	}
	require.ErrorContains(t, r.Err, says)
	require.Equal(t, permanent, Permanent(r.Err), "Permanent(%v)", r.Err)
	require.NotContains(t, r.Err.Error(), secret)
	require.Equal(t, Reply{Err: r.Err}, r)
}

func loopbackCluster(t testing.TB, opts ...kfake.Opt) target {
	cluster, err := kfake.NewCluster(append(opts, kfake.NumBrokers(1))...)
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	return target{cluster.ListenAddrs()[0], new(net.Dialer).DialContext}
}

func virtualCluster(t *testing.T, opts ...kfake.Opt) target {
	network := new(kfake.VirtualNetwork)
	to := loopbackCluster(t, append(opts, kfake.ListenFn(network.Listen), kfake.Ports(9092))...)
	to.dial = network.DialContext
	return to
}

// loopback serves each connection to a loopback port with serve.
func loopback(t testing.TB, serve func(net.Conn)) target {
	ln, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var wg sync.WaitGroup
	wg.Go(func() {
		for {
			conn, err := ln.Accept()
			if err != nil {
				return
			}
			wg.Go(func() { serve(conn); _ = conn.Close() })
		}
	})
	t.Cleanup(func() { _ = ln.Close(); wg.Wait() })
	return target{ln.Addr().String(), new(net.Dialer).DialContext}
}

// piped is loopback for virtual time.
func piped(serve func(net.Conn)) target {
	return target{"broker.test:9092", func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		go func() { serve(far); _ = far.Close() }()
		return near, nil
	}}
}

func silent(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) }

// request is what a scripted broker has read.
type request struct {
	kmsg.Request
	id   int32
	conn net.Conn
}

func (r request) reply(resp kmsg.Response) { r.write(appendReply(nil, r.id, resp)) }
func (r request) write(b []byte)           { _, _ = r.conn.Write(b) }
func (r request) hangUp()                  { _ = r.conn.Close() }
func (r request) ok()                      { r.reply(r.ResponseKind()) }

// frame returns a reply that claims length, whatever the payload.
func frame(length, id int32, payload ...byte) []byte {
	return append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(length)), uint32(id)), payload...)
}

// scripted answers ApiVersions and leaves every other request to handle.
func scripted(handle func(request)) func(net.Conn) {
	return func(conn net.Conn) {
		for {
			r, ok := readRequest(conn)
			if !ok {
				return
			}
			resp, ok := r.ResponseKind().(*kmsg.ApiVersionsResponse)
			if !ok {
				handle(r)
				continue
			}
			for _, key := range []kmsg.Key{kmsg.Fetch, kmsg.Metadata, kmsg.DescribeGroups, kmsg.SASLHandshake, kmsg.SASLAuthenticate} {
				resp.ApiKeys = append(resp.ApiKeys, kmsg.ApiVersionsResponseApiKey{ApiKey: key.Int16(), MaxVersion: key.Request().MaxVersion()})
			}
			r.reply(resp)
		}
	}
}

func readRequest(conn net.Conn) (request, bool) {
	var size uint32
	if binary.Read(conn, binary.BigEndian, &size) != nil || size > 1<<20 {
		return request{}, false
	}
	b := make([]byte, size)
	if _, err := io.ReadFull(conn, b); err != nil {
		return request{}, false
	}
	r := request{kmsg.RequestForKey(int16(binary.BigEndian.Uint16(b))), int32(binary.BigEndian.Uint32(b[4:])), conn}
	r.SetVersion(int16(binary.BigEndian.Uint16(b[2:])))
	b = b[10+binary.BigEndian.Uint16(b[8:]):]
	if r.IsFlexible() {
		b = b[1:]
	}
	return r, r.ReadFrom(b) == nil
}

const secret = "hunter2-s3cret"

func saslConfig(mechanism sarama.SASLMechanism, password string) *sarama.Config {
	cfg := sarama.NewConfig()
	cfg.Net.SASL.Enable, cfg.Net.SASL.Mechanism = true, mechanism
	cfg.Net.SASL.User, cfg.Net.SASL.Password = "reader", password
	return cfg
}

// selfSigned returns a certificate for loopback, and a pool that trusts it.
func selfSigned(t testing.TB, name string) ([]tls.Certificate, *x509.CertPool) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: name},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		DNSNames: []string{"localhost"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, &key.PublicKey, key)
	require.NoError(t, err)
	leaf, err := x509.ParseCertificate(der)
	require.NoError(t, err)
	pool := x509.NewCertPool()
	pool.AddCert(leaf)
	return []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}, pool
}
