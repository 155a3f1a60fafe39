//go:build unix

package chaos

import (
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// proxy stands between the members and the nodes, at the addresses that the
// nodes advertise. Like a load balancer, it accepts a connection to a node that
// is down, and then hangs up.
type proxy struct {
	mu    sync.Mutex
	conns map[net.Conn]bool
	wg    sync.WaitGroup
}

func startProxy(t *testing.T) *proxy {
	p := &proxy{conns: map[net.Conn]bool{}}
	t.Cleanup(func() {
		p.cut()
		p.wg.Wait()
	})
	nodes := strings.Split(os.Getenv("KAFKA_LISTEN_PROXY"), ",")
	for i, addr := range strings.Split(os.Getenv("KAFKA_BROKERS_PROXY"), ",") {
		listener, err := net.Listen("tcp", addr)
		require.NoError(t, err)
		t.Cleanup(func() { _ = listener.Close() })
		p.wg.Go(func() {
			for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
				p.wg.Go(func() { p.relay(conn, nodes[i]) })
			}
		})
	}
	return p
}

func (p *proxy) relay(client net.Conn, addr string) {
	defer func() { _ = client.Close() }()
	node, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	p.mu.Lock()
	p.conns[client] = true
	p.mu.Unlock()
	p.wg.Go(func() {
		_, _ = io.Copy(node, client)
		_ = node.Close()
	})
	_, _ = io.Copy(client, node)
	p.mu.Lock()
	delete(p.conns, client)
	p.mu.Unlock()
}

// cut closes every connection.
func (p *proxy) cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for conn := range p.conns {
		_ = conn.Close()
	}
}
