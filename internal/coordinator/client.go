// Package coordinator finds a group's coordinator and carries requests to it. It
// has no goroutine, lock, clock or socket.
package coordinator

import (
	"errors"
	"fmt"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/wire"
)

// Network carries requests. It calls handle later, on the goroutine that drives
// the client.
type Network interface {
	Send(to wire.Endpoint, call wire.Call, handle func(now time.Time, reply wire.Reply))
	Drop(wire.Endpoint)
}

// Config is fixed for the life of a client.
type Config struct {
	Group   string
	Network Network
	Cluster *metadata.Cluster
	// Warn gets the failures that are being retried.
	Warn func(msg string, err error)
	// Refused gets the failures to find the coordinator that a retry cannot cure.
	Refused func(error)
}

// Request is a call to the coordinator.
type Request struct {
	wire.Call
	Kind wire.ConnKind
	// Joining marks a request that may create the member. A leave must follow it.
	Joining bool
}

// flight is a request that has no reply yet.
type flight struct {
	Request
	addr    string
	sent    time.Time
	dropped bool
}

// Client keeps one request in flight on each of its two connections. So a commit
// is stamped only when no heartbeat can change the epoch under it, and no leave
// overtakes a join.
type Client struct {
	cfg Config
	// addr stays in use while it is being looked up again: it is often still
	// right, and the broker that is asked may be the one that is stuck.
	addr   string
	search search
	err    error

	main, join *flight
	joinedAt   time.Time
	session    time.Duration
	deadline   deadline
}

// deadline says when a silent connection is replaced while something is ending.
type deadline struct {
	silence time.Duration // zero if nothing is ending
	joinBy  time.Time
	// mayReplace allows one replacement, so that a slow network is not cut again and again.
	mayReplace bool
}

// New returns a client that does not know its coordinator yet.
func New(cfg Config) *Client { return &Client{cfg: cfg} }

// Addr is the coordinator's address, or "".
func (c *Client) Addr() string { return c.addr }

// Err is why the coordinator cannot be found or reached, or nil.
func (c *Client) Err() error { return c.err }

// Joining reports whether a request that may create the member is in flight.
func (c *Client) Joining() bool {
	return c.main != nil && c.main.Joining || c.join != nil && c.join.Joining
}

// JoinedAt is when the last such request ended.
func (c *Client) JoinedAt() time.Time { return c.joinedAt }

// Silence is how long the heartbeat or commit in flight has had no reply.
func (c *Client) Silence(now time.Time) time.Duration {
	if c.main == nil {
		return 0
	}
	return now.Sub(c.main.sent)
}

// Tick replaces a silent connection, and looks for the coordinator if it is
// needed. A connection gets half of the session timeout, which leaves time to
// try another.
func (c *Client) Tick(now time.Time, session time.Duration, needed bool) {
	c.session = session
	if since := c.cfg.Cluster.RebootstrapSince(); since.After(c.search.rebootstrap) {
		c.search.rebootstrap = since
		c.moveTo("")
	}
	if at := c.replaceAt(); !at.IsZero() && !now.Before(at) {
		c.replaceSilent(now)
	}
	if needed && c.searchDue(now) {
		c.find(now)
	}
}

// Wake adds the times at which Tick will have work.
func (c *Client) Wake(alarm *backoff.Alarm) {
	alarm.Add(c.replaceAt())
	alarm.Add(c.search.retry.At())
}

func (c *Client) slot(conn wire.ConnKind) **flight {
	if conn == wire.ConnJoin {
		return &c.join
	}
	return &c.main
}

// CanSend reports whether the coordinator is known and a connection is free.
func (c *Client) CanSend(conn wire.ConnKind) bool { return c.addr != "" && *c.slot(conn) == nil }

// Send makes a request, after CanSend has allowed it. handle gets the reply, or
// the failure.
func (c *Client) Send(now time.Time, req Request, handle func(now time.Time, reply wire.Reply)) {
	slot := c.slot(req.Kind)
	*slot = &flight{Request: req, addr: c.addr, sent: now}
	c.cfg.Network.Send(wire.Endpoint{Addr: c.addr, Kind: req.Kind}, req.Call, func(now time.Time, reply wire.Reply) {
		*slot = nil
		if req.Joining {
			c.joinedAt = now
		}
		if !errors.Is(reply.Err, wire.ErrDropped) {
			c.err = reply.Err
		}
		handle(now, reply)
	})
}

// Abort drops the connection of the heartbeat or commit in flight, so that a
// request that has not gone out yet never does.
func (c *Client) Abort() {
	if c.main != nil && !c.main.dropped {
		c.main.dropped = true
		c.cfg.Network.Drop(wire.Endpoint{Addr: c.main.addr, Kind: wire.ConnCoordinator})
	}
}

// AbortJoin drops the connection of the JoinGroup or SyncGroup in flight.
func (c *Client) AbortJoin() {
	if c.join != nil {
		c.cfg.Network.Drop(wire.Endpoint{Addr: c.join.addr, Kind: wire.ConnJoin})
	}
}

// SetDeadline gives a silent connection up early enough for another to be tried
// before finishBy. A join is waited for until joinBy.
func (c *Client) SetDeadline(now, joinBy, finishBy time.Time) {
	silence := min(max(finishBy.Sub(now)/4, 200*time.Millisecond), 3*time.Second)
	if c.deadline.silence == 0 || silence < c.deadline.silence {
		c.deadline.silence, c.deadline.mayReplace = silence, true
	}
	c.deadline.joinBy = backoff.Earlier(c.deadline.joinBy, joinBy)
	c.search.retry.Reset()
}

// AllowReplacement lets the deadline replace one more connection, for the leave.
func (c *Client) AllowReplacement() { c.deadline.mayReplace = true }

// ClearDeadline undoes SetDeadline.
func (c *Client) ClearDeadline() { c.deadline = deadline{} }

// replaceAt is when the request in flight is given up, or zero.
func (c *Client) replaceAt() time.Time {
	if c.main == nil || c.main.dropped {
		return time.Time{}
	}
	at := c.main.sent.Add(c.session / 2)
	switch {
	case !c.deadline.mayReplace || c.deadline.silence == 0:
		return at
	case c.main.Joining:
		return backoff.Earlier(at, c.deadline.joinBy)
	default:
		return backoff.Earlier(at, c.main.sent.Add(c.deadline.silence))
	}
}

func (c *Client) replaceSilent(now time.Time) {
	addr := c.main.addr
	c.deadline.mayReplace = false
	c.err = &fault.Broker{Addr: addr, Err: fmt.Errorf("no reply for %v", c.Silence(now).Round(time.Millisecond))}
	c.cfg.Warn("the coordinator is silent; trying a new connection", c.err)
	c.Abort()
	// That broker would be asked next for the coordinator, and is likely to be as silent.
	if via := c.cfg.Cluster.Via(); via == addr || c.search.asking {
		c.cfg.Network.Drop(wire.Endpoint{Addr: via, Kind: wire.ConnControl})
		c.cfg.Cluster.Suspect(addr)
	}
}
