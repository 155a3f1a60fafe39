package wire

import (
	"context"
	"crypto/tls"
	"maps"
	"net"
	"time"

	"github.com/IBM/sarama"
)

// Config says how to reach brokers. The pool keeps its pointers and only reads
// through them.
type Config struct {
	ClientID string
	// Dial opens a connection; nil means a net.Dialer. It is given the broker's
	// name each time, so names are resolved on every dial.
	Dial func(ctx context.Context, network, addr string) (net.Conn, error)
	// TLS is nil for plaintext. Its ServerName defaults to the host dialled.
	TLS *tls.Config
	// SASL is nil for none. Only its Net.SASL is used, and only if enabled. The
	// handshake is always version 1, which every supported broker has.
	SASL *sarama.Config
	// DialTimeout bounds the dial, and each silence during TLS, ApiVersions and
	// SASL. RequestTimeout, plus the call's Wait, bounds each silence during a call.
	DialTimeout, RequestTimeout time.Duration
	// MaxFetchReply is the size in bytes of the largest Fetch reply accepted.
	MaxFetchReply int
	// MaxRelease, unless it is zero, limits requests to the versions that it has.
	MaxRelease sarama.KafkaVersion
}

// Pool holds one connection and one goroutine for each endpoint in use. Its
// methods must all be called from one goroutine.
type Pool struct {
	dialer *dialer
	live   map[Endpoint]*worker
	// dropped holds the latest dropped worker of an endpoint until it has ended.
	dropped map[Endpoint]*worker
	closed  bool
}

// NewPool returns an empty pool. It does no I/O and starts no goroutine.
func NewPool(cfg Config) *Pool {
	return &Pool{dialer: newDialer(cfg), live: map[Endpoint]*worker{}, dropped: map[Endpoint]*worker{}}
}

// Send queues a call and never blocks. done runs exactly once, on an I/O
// goroutine, in the order of the endpoint's calls, and must not block for long.
// When a connection fails, so does every call queued for it. After Close, calls
// fail with ErrDropped. A broker's REBOOTSTRAP_REQUIRED closes every connection.
func (p *Pool) Send(to Endpoint, call Call, done func(Reply)) {
	if w := p.live[to]; w != nil {
		w.push(job{call, done})
		return
	}
	w := newWorker(p.dialer, to)
	w.push(job{call, done})
	previous := p.dropped[to]
	p.live[to] = w
	if p.closed {
		p.Drop(to)
	}
	go w.run(previous)
}

// Drop aborts an endpoint's connection or dial and fails its calls with
// ErrDropped. It never blocks. A later Send makes a new connection. If a reply
// was overdue, the other connections to the address that are silent are closed
// too, as after a timeout.
func (p *Pool) Drop(to Endpoint) {
	maps.DeleteFunc(p.dropped, func(_ Endpoint, w *worker) bool { return isClosed(w.ended) })
	if w := p.live[to]; w != nil {
		w.drop()
		delete(p.live, to)
		p.dropped[to] = w
	}
}

// Close drops every endpoint and returns when every done has run and every
// goroutine has ended. It gives up, after a short grace, only on a dialer, token
// provider or Kerberos login that ignores cancellation.
func (p *Pool) Close() {
	p.closed = true
	for to := range p.live {
		p.Drop(to)
	}
	for _, w := range p.dropped {
		<-w.ended
	}
	p.dialer.abandoned.wait(abandonedGrace)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
