// Package wire carries requests to brokers: dialling, TLS, SASL, version
// negotiation and framing. It knows nothing about groups and never retries.
package wire

import (
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/buffer"
)

// ConnKind is what a connection is used for. A broker answers each connection in
// order, so requests that wait must not share one with others.
type ConnKind uint8

// The kinds of connection.
const (
	ConnControl     ConnKind = iota // metadata and offset lookups
	ConnCoordinator                 // heartbeats and commits
	ConnJoin                        // JoinGroup and SyncGroup, which wait for other members
	ConnFetch                       // fetches, which wait for records
)

// Endpoint names one connection.
type Endpoint struct {
	Addr string
	Kind ConnKind
	// Index tells apart several connections of one kind to one address.
	Index int
}

// Call is a request and its limits. The sender must not touch Req until the
// reply has come.
type Call struct {
	// Req is nil to do no more than open and check the connection.
	Req kmsg.Request
	// The highest version in this range that the broker has is used.
	MinVersion, MaxVersion int16
	// Wait is how long the broker may hold the request on purpose. It is added
	// to the request timeout.
	Wait time.Duration
	// Tentative says that the address may be wrong or that another would do, so
	// no failure of the call is Permanent.
	Tentative bool
}

// Reply is the outcome of a Call: Err, or else Resp or Body.
type Reply struct {
	// Resp has the type that goes with the request. It is nil for Fetch and ShareFetch.
	Resp kmsg.Response
	// Body is their reply after its header, unparsed. It is a slice of Buf,
	// whose one reference passes to the receiver.
	Body []byte
	Buf  *buffer.Buf
	// Version is the version that was used.
	Version int16
	// Err is a *fault.Broker.
	Err error
}
