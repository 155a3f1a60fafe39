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
	closed chan struct{}

	socket *timedSocket
	stream net.Conn // the socket, or TLS over it
	frames frameReader
	format *kmsg.RequestFormatter
	out    []byte
	nextID int32

	versions       versions
	session        saslSession
	verified       bool // it is known to lead to the pool's cluster
	throttledUntil time.Time
}

// newConn takes over socket. Until the socket's timer is stopped, a silence of
// timeout ends the connection.
func newConn(ctx context.Context, socket net.Conn, to *peer, clientID string, timeout time.Duration) *conn {
	c := &conn{
		closed: make(chan struct{}),
		format: kmsg.NewRequestFormatter(kmsg.FormatterClientID(clientID)),
		nextID: firstCorrelationID,
	}
	c.ctx, c.cancel = context.WithCancelCause(ctx)
	c.socket = newTimedSocket(socket, timeout, func() { c.cancel(errExpired) })
	c.stream = c.socket
	to.open.Store(c, nil)
	context.AfterFunc(c.ctx, func() {
		defer close(c.closed)
		to.open.Delete(c)
		// Closing the TLS stream instead would write to a peer that may not be reading.
		_ = socket.Close()
	})
	return c
}

func (c *conn) close() {
	c.socket.timer.Stop()
	c.cancel(net.ErrClosed)
	<-c.closed
}

// explainFailure returns why I/O failed: err, unless this side closed the socket.
func (c *conn) explainFailure(err error, what string, timeout time.Duration) error {
	switch cause := context.Cause(c.ctx); {
	case cause == nil:
		return err
	case errors.Is(cause, errExpired):
		return timedOut(what, timeout)
	default:
		return cause
	}
}

// usable reports whether the connection can carry a request that the broker may
// hold for wait.
func (c *conn) usable(wait time.Duration, kind ConnKind) bool {
	idle := c.socket.silence()
	switch {
	case c.ctx.Err() != nil, idle > maxIdle, !c.session.hasRoomFor(wait):
		return false
	case kind == ConnJoin && idle > maxJoinIdle:
		return false
	case kind == ConnFetch && idle < busyWindow:
		return true
	default:
		return hasNoPendingData(c.socket.Conn)
	}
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
	c.socket.startTimer(timeout)
	if key := kmsg.Key(req.Key()); key == kmsg.Fetch || key == kmsg.ShareFetch {
		err = c.fetch(req, maxFetchReply, &reply)
	} else {
		reply.Resp, err = c.request(req, MaxReply)
	}
	if !c.socket.timer.Stop() {
		c.cancel(errExpired) // now, or the timer could end the next request instead
	}
	if err != nil {
		name := kmsg.NameForKey(req.Key())
		return Reply{}, c.explainFailure(fmt.Errorf("%s v%d: %w", name, version, err), name, timeout)
	}
	if t, ok := reply.Resp.(kmsg.ThrottleResponse); ok {
		// Before KIP-219 the broker has already served the time by delaying its reply.
		if ms, owed := t.Throttle(); owed && ms > 0 {
			c.throttledUntil = time.Now().Add(min(time.Duration(ms)*time.Millisecond, MaxThrottle))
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

// sleep waits for d, or until ctx ends.
func sleep(ctx context.Context, d time.Duration) {
	if d <= 0 {
		return
	}
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
