package cluster

import (
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kversion"
)

// Kfake returns the embedded cluster, to inject faults. It fails the test on
// real Kafka: use [RunFake] or [Fake].
func (c *Cluster) Kfake() *kfake.Cluster {
	c.t.Helper()
	require.NotNil(c.t, c.fake, "this test needs kfake: use RunFake or Fake")
	return c.fake
}

// Requests returns what kfake has received so far, in order, from all clients
// but the harness. It fails the test on real Kafka, where [Link.Requests] works.
func (c *Cluster) Requests() []Request {
	c.t.Helper()
	c.Kfake()
	return c.seen.snapshot()
}

func (c *Cluster) startFake() {
	c.t.Helper()
	listen := net.Listen
	if c.virtual {
		network := new(kfake.VirtualNetwork)
		c.dial, listen = network.DialContext, numberPorts(network)
	}
	opts := []kfake.Opt{
		kfake.NumBrokers(c.cfg.nodes),
		kfake.GroupMinSessionTimeout(500 * time.Millisecond),
		kfake.BrokerConfigs(map[string]string{"group.consumer.heartbeat.interval.ms": "500"}),
		kfake.ListenFn(func(network, addr string) (net.Listener, error) {
			ln, err := listen(network, addr)
			if err != nil {
				return nil, err
			}
			if c.cfg.serverTLS != nil {
				ln = tls.NewListener(ln, c.cfg.serverTLS)
			}
			return tappedListener{ln, &c.seen}, nil
		}),
	}
	if c.cfg.version != "" {
		versions := kversion.FromString(c.cfg.version)
		require.NotNil(c.t, versions, "cannot cap kfake to unknown Kafka release %q", c.cfg.version)
		opts = append(opts, kfake.MaxVersions(versions))
	}
	if c.cfg.sasl {
		opts = append(opts, kfake.EnableSASL(), kfake.Superuser("PLAIN", clientID, clientID))
	}
	fake, err := kfake.NewCluster(append(opts, c.cfg.kfake...)...)
	require.NoError(c.t, err)
	c.t.Cleanup(fake.Close)
	c.fake, c.brokers = fake, fake.ListenAddrs()
}

// numberPorts listens on a virtual network, which takes port 0 literally.
func numberPorts(virtual *kfake.VirtualNetwork) func(network, addr string) (net.Listener, error) {
	var used atomic.Int32
	return func(network, addr string) (net.Listener, error) {
		if strings.HasSuffix(addr, ":0") {
			addr = fmt.Sprintf("localhost:%d", 19091+used.Add(1))
		}
		return virtual.Listen(network, addr)
	}
}

// tappedListener records requests as the broker reads them. A kfake control
// function would miss the client id, and any request that another one answers.
type tappedListener struct {
	net.Listener
	seen *recorder
}

func (l tappedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &tappedConn{Conn: conn, broker: l.Addr().String(), seen: l.seen}, nil
}

type tappedConn struct {
	net.Conn
	broker string
	seen   *recorder
	buf    []byte // the start of a frame
}

func (c *tappedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.buf = append(c.buf, p[:n]...)
	for len(c.buf) >= 4 {
		size := binary.BigEndian.Uint32(c.buf)
		if size > maxFrame {
			// Kafka hangs up, as on a TLS hello; kfake would allocate that much.
			return 0, errFrameSize
		}
		if len(c.buf) < 4+int(size) {
			break
		}
		req, parseErr := parseRequest(c.broker, c.buf[:4+size])
		if parseErr != nil {
			return 0, parseErr
		}
		if req.ClientID != clientID {
			c.seen.add(req)
		}
		c.buf = c.buf[4+size:]
	}
	return n, err
}
