package sql_test

import (
	"bytes"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
)

// proxy stands between sinks and a database server, and breaks their connections.
type proxy struct {
	addr string
	// down makes it hang up on new connections.
	down atomic.Bool
	trap atomic.Pointer[commitTrap]

	mu    sync.Mutex
	conns map[net.Conn]bool
	wg    sync.WaitGroup
}

// commitTrap cuts the connection that sends the next COMMIT.
type commitTrap struct {
	deliver bool // the server commits first, and only its answer is lost
	goDown  bool // the proxy is down from then on, so that the row cannot be read
	sprung  chan struct{}
}

func startProxy(t testing.TB, server string) *proxy {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	p := &proxy{addr: listener.Addr().String(), conns: map[net.Conn]bool{}}
	p.wg.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			p.wg.Go(func() { p.relay(conn, server) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		p.goDown()
		p.wg.Wait()
	})
	return p
}

// loseCommit sets a trap, and returns a channel that is closed once it has sprung.
func (p *proxy) loseCommit(deliver, goDown bool) <-chan struct{} {
	trap := &commitTrap{deliver, goDown, make(chan struct{})}
	p.trap.Store(trap)
	return trap.sprung
}

func (p *proxy) relay(client net.Conn, addr string) {
	defer client.Close()
	if !p.admit(client) {
		return
	}
	defer p.forget(client)
	server, err := net.Dial("tcp", addr)
	if err != nil {
		return
	}
	defer server.Close()

	var caught atomic.Pointer[commitTrap]
	p.wg.Go(func() {
		defer server.Close()
		pump(server, client, func(data []byte) bool {
			if !bytes.HasSuffix(bytes.ToLower(bytes.TrimSuffix(data, []byte{0})), []byte("commit")) {
				return true
			}
			trap := p.trap.Swap(nil)
			caught.Store(trap)
			return trap == nil || trap.deliver
		})
	})
	pump(client, server, func([]byte) bool { return caught.Load() == nil })
	if trap := caught.Load(); trap != nil {
		if trap.goDown {
			p.goDown()
		}
		close(trap.sprung)
	}
}

// pump copies until either side fails, or pass refuses some data.
func pump(to io.Writer, from io.Reader, pass func([]byte) bool) {
	buf := make([]byte, 32<<10)
	for {
		n, err := from.Read(buf)
		if err != nil || !pass(buf[:n]) {
			return
		}
		if _, err := to.Write(buf[:n]); err != nil {
			return
		}
	}
}

func (p *proxy) admit(conn net.Conn) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.down.Load() {
		return false
	}
	p.conns[conn] = true
	return true
}

func (p *proxy) forget(conn net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.conns, conn)
}

// cut closes every connection.
func (p *proxy) cut() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for conn := range p.conns {
		_ = conn.Close()
	}
}

func (p *proxy) goDown() {
	p.down.Store(true)
	p.cut()
}
