package wire

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// firstCorrelationID is "\r\n\r\n". A server of a text protocol, HTTP above all,
// is silent until it sees the end of a line; this makes it show itself at once.
const firstCorrelationID = 0x0d0a0d0a

// errExpired is the cause with which a connection's timer ends it.
var errExpired = errors.New("timed out")

// conn is one connection, used by one goroutine. When its context ends the
// socket is closed. That is how both timeouts and Drop interrupt I/O, and it
// works on a dialer's connection that has no deadlines.
type conn struct {
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer
	closed chan struct{}

	socket net.Conn
	stream net.Conn // the socket, or TLS over it
	frames frameReader
	format *kmsg.RequestFormatter
	out    []byte
	nextID int32

	versions     versions
	lastUsed     time.Time
	throttled    time.Time // no request before this
	sessionStart time.Time
	session      time.Duration // 0: the SASL session does not end
}

// newConn takes over socket, and closes it at the deadline unless c.timer is
// stopped first.
func newConn(ctx context.Context, socket net.Conn, clientID string, deadline time.Time) *conn {
	c := &conn{
		closed: make(chan struct{}),
		socket: socket,
		stream: socket,
		format: kmsg.NewRequestFormatter(kmsg.FormatterClientID(clientID)),
		nextID: firstCorrelationID,
	}
	c.ctx, c.cancel = context.WithCancelCause(ctx)
	c.timer = time.AfterFunc(time.Until(deadline), func() { c.cancel(errExpired) })
	context.AfterFunc(c.ctx, func() {
		defer close(c.closed)
		// Not the TLS stream, whose Close writes to a peer that may not be reading.
		_ = socket.Close()
	})
	return c
}

func (c *conn) close() {
	c.timer.Stop()
	c.cancel(net.ErrClosed)
	<-c.closed
}

// blame returns why I/O failed: err, unless this side closed the socket.
func (c *conn) blame(err error, what string, timeout time.Duration) error {
	switch cause := context.Cause(c.ctx); {
	case cause == nil:
		return err
	case errors.Is(cause, errExpired):
		return timedOut(what, timeout)
	default:
		return cause
	}
}

func (c *conn) waitOutThrottle() {
	if c.throttled.IsZero() {
		return
	}
	t := time.NewTimer(time.Until(c.throttled))
	defer t.Stop()
	c.throttled = time.Time{}
	select {
	case <-t.C:
	case <-c.ctx.Done():
	}
}

// usable reports whether the connection can carry a request that the broker may
// hold for wait.
func (c *conn) usable(wait time.Duration, lane Lane) bool {
	idle := time.Since(c.lastUsed)
	if c.ctx.Err() != nil || idle > maxIdle {
		return false
	}
	if percent := c.session / 100; percent > 0 &&
		time.Since(c.sessionStart) > max(percent*sessionUsable-wait, percent*sessionFresh) {
		return false
	}
	return lane == LaneFetch && idle < busyWindow || quiet(c.socket)
}

// call negotiates a version, sends the request and reads its reply.
func (c *conn) call(call Call, timeout time.Duration, maxFetchReply int) (Reply, error) {
	req := call.Req
	version, err := c.versions.pick(req.Key(), call.MinVersion, min(call.MaxVersion, req.MaxVersion()))
	if err != nil {
		return Reply{}, err
	}
	req.SetVersion(version)
	timeout = max(timeout+call.Wait, timeout, call.Wait) // whatever the sign or size of Wait

	reply := Reply{Version: version}
	c.timer.Reset(timeout)
	if req.Key() == kmsg.Fetch.Int16() {
		err = c.fetch(req, maxFetchReply, &reply)
	} else {
		reply.Resp, err = c.request(req, MaxReply)
	}
	if !c.timer.Stop() {
		c.cancel(errExpired) // now, or the timer could end the next request instead
	}
	if err != nil {
		name := kmsg.NameForKey(req.Key())
		return Reply{}, c.blame(fmt.Errorf("%s: %w", name, err), name, timeout)
	}
	c.lastUsed = time.Now()
	if t, ok := reply.Resp.(kmsg.ThrottleResponse); ok {
		// Before KIP-219 the broker has already served the time by delaying its reply.
		if ms, owed := t.Throttle(); owed && ms > 0 {
			c.throttled = c.lastUsed.Add(min(time.Duration(ms)*time.Millisecond, MaxThrottle))
		}
	}
	return reply, nil
}

func (c *conn) fetch(req kmsg.Request, limit int, reply *Reply) error {
	id, err := c.write(req)
	if err != nil {
		return err
	}
	reply.Buf, reply.Body, err = c.frames.readPooled(c.stream, id, req.IsFlexible(), limit)
	return err
}

// request sends req, whose version is set, and decodes its reply.
func (c *conn) request(req kmsg.Request, limit int) (kmsg.Response, error) {
	id, err := c.write(req)
	if err != nil {
		return nil, err
	}
	payload, err := c.frames.read(c.stream, id, limit)
	if err != nil {
		return nil, err
	}
	return decode(req, payload)
}

// write sends req in one piece and returns its correlation id.
func (c *conn) write(req kmsg.Request) (int32, error) {
	id := c.nextID
	c.nextID = max(id+1, 0)
	frame := c.format.AppendRequest(c.out[:0], req, id)
	if frame == nil {
		return id, errUnencodable
	}
	if cap(frame) <= maxKeptRequest {
		c.out = frame
	}
	if _, err := c.stream.Write(frame); err != nil {
		if peerLeft(err) {
			return id, fmt.Errorf("%w: %w (%w)", errUnsent, errHungUp, err)
		}
		return id, fmt.Errorf("%w: %w", errUnsent, err)
	}
	return id, nil
}
