package wire

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/fault"
)

// dialer makes connections that are ready for requests. All links share it.
type dialer struct {
	cfg    Config
	sasl   *sarama.Config // nil: none
	strays strays
	// greeted holds the addresses that have answered ApiVersions. Their hang-ups
	// are not a TLS mismatch, so they are not probed for one.
	greeted sync.Map
	// admitted holds those that have answered a call, and so do not want SASL.
	admitted sync.Map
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
	d := &dialer{cfg: cfg}
	if cfg.SASL != nil && cfg.SASL.Net.SASL.Enable {
		d.sasl = cfg.SASL
	}
	return d
}

// connect returns a connection that ends with ctx. A hang-up alone does not
// tell a misconfigured client from a broker that is restarting, so it takes a
// second connection's evidence to call one permanent.
func (d *dialer) connect(ctx context.Context, addr string) (*conn, error) {
	deadline := time.Now().Add(d.cfg.DialTimeout)
	c, err := d.attempt(ctx, addr, deadline)
	if errors.Is(err, errLoginCut) {
		c, err = d.attempt(ctx, addr, deadline)
		if errors.Is(err, errLoginCut) {
			return nil, refused(d.sasl, "the broker hung up on the credentials twice; check them", sarama.ErrSASLAuthenticationFailed)
		}
	}
	return c, err
}

func (d *dialer) attempt(ctx context.Context, addr string, deadline time.Time) (*conn, error) {
	c, err := d.open(ctx, addr, d.cfg.ClientID, deadline)
	if err != nil {
		return nil, err
	}
	if err = d.greet(c, addr); err != nil {
		c.close()
		return nil, d.explainGreeting(ctx, addr, err)
	}
	if d.sasl != nil {
		if err = d.login(c, addr); err != nil {
			c.close()
			return nil, err
		}
	}
	c.timer.Stop()
	c.lastUsed = time.Now()
	return c, nil
}

// open dials. The connection ends at the deadline unless its timer is stopped.
func (d *dialer) open(ctx context.Context, addr, clientID string, deadline time.Time) (*conn, error) {
	dialCtx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	socket, err := await(dialCtx, &d.strays,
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
	return newConn(ctx, socket, clientID, deadline), nil
}

// greet does TLS, if it is configured, and ApiVersions.
func (d *dialer) greet(c *conn, addr string) error {
	var cert certRequest
	if d.cfg.TLS != nil {
		stop := d.watchHandshake(c, addr)
		err := d.startTLS(c, cert.watch(d.cfg.TLS), addr)
		stop()
		if err != nil {
			return c.blame(cert.explain(handshakeError(err)), "the TLS handshake", d.cfg.DialTimeout)
		}
	}
	if err := c.negotiate(); err != nil {
		// Under TLS 1.3 the verdict on the client's certificate comes with the first read.
		if tlsRefusal(err) {
			err = fmt.Errorf("%w: %w", fault.ErrTLS, err)
		}
		return c.blame(cert.explain(err), "the first request (ApiVersions)", d.cfg.DialTimeout)
	}
	d.greeted.Store(addr, struct{}{})
	return nil
}

// startTLS takes over cfg. The handshake runs apart because cfg's callbacks are
// the user's code.
func (d *dialer) startTLS(c *conn, cfg *tls.Config, addr string) error {
	if cfg.ServerName == "" {
		cfg.ServerName, _, _ = net.SplitHostPort(addr)
	}
	stream := tls.Client(markedSocket{c.socket}, cfg)
	c.stream = stream
	_, err := await(c.ctx, &d.strays, func() (struct{}, error) { return struct{}{}, stream.HandshakeContext(c.ctx) }, nil)
	return err
}
