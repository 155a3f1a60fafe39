package wire

import (
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

var errOtherSilent = errors.New("the connection was replaced, because another one to this broker went silent")

// peer is what all the connections to one address have learned about it.
type peer struct {
	// gaveVersions is set once it has answered ApiVersions. After that, a hang-up
	// is not a TLS mismatch.
	gaveVersions atomic.Bool
	// gaveReply is set once it has answered a call. After that, a hang-up does
	// not mean that it wants SASL.
	gaveReply atomic.Bool

	open sync.Map // of *conn keys
}

func (p *peer) conns() (conns []*conn) {
	for key := range p.open.Range {
		if c, ok := key.(*conn); ok {
			conns = append(conns, c)
		}
	}
	return conns
}

// closeSilent closes each connection that has received nothing for the given
// time. Whatever silenced one connection, such as a frozen broker or a NAT that
// lost its table, has probably silenced these too, and each of them would take a
// timeout of its own to find out.
func (p *peer) closeSilent(atLeast time.Duration) {
	for _, c := range p.conns() {
		if c.socket.silence() >= atLeast {
			c.cancel(errOtherSilent)
		}
	}
}
