package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/fault"
)

// dialer makes connections that are ready for requests. All workers share it.
type dialer struct {
	cfg       Config
	sasl      *sarama.Config // nil: none
	abandoned abandonedCalls
	identity  clusterIdentity
	loggedIn  atomic.Bool // a login has worked, on any broker
	answered  sync.Map    // the API keys that any broker has answered

	mu    sync.Mutex
	peers map[string]*peer // by address
}

func newDialer(cfg Config) *dialer {
	if cfg.Dial == nil {
		cfg.Dial = new(net.Dialer).DialContext
	}
	if cfg.DialTimeout <= 0 {
		cfg.DialTimeout = defaultDialTimeout
	}
	if cfg.RequestTimeout <= 0 {
		cfg.RequestTimeout = defaultRequestTimeout
	}
	if cfg.MaxFetchReply <= 0 {
		cfg.MaxFetchReply = defaultMaxFetchReply
	}
	d := &dialer{cfg: cfg, peers: map[string]*peer{}, identity: clusterIdentity{
		nodes: map[string]int32{}, misrouted: map[string]bool{}, foreignSince: map[string]time.Time{},
	}}
	if cfg.SASL != nil && cfg.SASL.Net.SASL.Enable {
		d.sasl = cfg.SASL
	}
	return d
}

func (d *dialer) peer(addr string) *peer {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.peers[addr] == nil {
		d.peers[addr] = new(peer)
	}
	return d.peers[addr]
}

func (d *dialer) allConns() (conns []*conn) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, p := range d.peers {
		conns = append(conns, p.conns()...)
	}
	return conns
}

// connect returns a connection that ends with ctx.
func (d *dialer) connect(ctx context.Context, addr string) (*conn, error) {
	deadline := time.Now().Add(d.cfg.DialTimeout)
	c, err := d.attempt(ctx, addr)
	for errors.Is(err, errRateLimited) && time.Until(deadline) > rateLimitPause && ctx.Err() == nil {
		sleep(ctx, rateLimitPause)
		c, err = d.attempt(ctx, addr)
	}
	if errors.Is(err, errLoginCut) {
		c, err = d.attempt(ctx, addr)
	}
	// Kafka answers wrong credentials with an error code, but some other brokers
	// hang up. So two hang-ups count as a refusal until a login has worked.
	if errors.Is(err, errLoginCut) && !d.loggedIn.Load() {
		return nil, refused(d.sasl, "the broker hung up on the credentials twice; check them", sarama.ErrSASLAuthenticationFailed)
	}
	return c, err
}

func (d *dialer) attempt(ctx context.Context, addr string) (*conn, error) {
	c, err := d.open(ctx, addr, d.cfg.ClientID, d.cfg.DialTimeout)
	if err != nil {
		return nil, err
	}
	if err := d.greet(c, addr); err != nil {
		c.close()
		return nil, d.explainGreeting(ctx, addr, err)
	}
	if d.sasl != nil {
		if err := d.login(c, addr); err != nil {
			c.close()
			return nil, err
		}
	}
	c.socket.timer.Stop()
	return c, nil
}

// open dials. The timeout applies to the dial, and then to each silence until the
// socket's timer is stopped.
func (d *dialer) open(ctx context.Context, addr, clientID string, timeout time.Duration) (*conn, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	deadline := time.Now().Add(timeout)
	dialCtx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	socket, err := await(dialCtx, &d.abandoned,
		func() (net.Conn, error) { return d.cfg.Dial(dialCtx, "tcp", addr) },
		func(late net.Conn) { _ = late.Close() })
	switch {
	case err != nil && !time.Now().Before(deadline):
		return nil, timedOut("the dial", d.cfg.DialTimeout)
	case errors.Is(err, errPanicked):
		return nil, fmt.Errorf("the dialer %w", err)
	case err != nil:
		return nil, err
	case socket == nil:
		return nil, errors.New("the dialer returned neither a connection nor an error")
	}
	return newConn(ctx, socket, d.peer(addr), clientID, timeout), nil
}

// greet does TLS, if it is configured, and ApiVersions.
func (d *dialer) greet(c *conn, addr string) error {
	var cert certRequest
	if d.cfg.TLS != nil {
		stop := d.watchHandshake(c, addr)
		err := d.startTLS(c, cert.watch(d.cfg.TLS), addr)
		stop()
		if err != nil {
			return c.explainFailure(cert.explain(handshakeError(err)), "the TLS handshake", d.cfg.DialTimeout)
		}
	}
	if err := c.negotiate(d.cfg.MaxRelease); err != nil {
		// Under TLS 1.3 a refusal of the client's certificate comes with the first read.
		if tlsRefusal(err) {
			err = fmt.Errorf("%w: %w", fault.ErrTLS, err)
		}
		return c.explainFailure(cert.explain(err), "the first request (ApiVersions)", d.cfg.DialTimeout)
	}
	d.peer(addr).gaveVersions.Store(true)
	return nil
}

// startTLS takes over cfg. The handshake gets its own goroutine, because
// cfg's callbacks are the user's code.
func (d *dialer) startTLS(c *conn, cfg *tls.Config, addr string) error {
	if cfg.ServerName == "" {
		cfg.ServerName, _, _ = net.SplitHostPort(addr)
	}
	stream := tls.Client(markedSocket{c.socket}, cfg)
	c.stream = stream
	_, err := await(c.ctx, &d.abandoned, func() (struct{}, error) { return struct{}{}, stream.HandshakeContext(c.ctx) }, nil)
	return err
}
