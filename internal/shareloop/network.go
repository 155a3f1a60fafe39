package shareloop

import (
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/wire"
)

// completion is the outcome of I/O, to be applied on the loop.
type completion struct {
	events.Message
	apply func(now time.Time)
}

// network sends requests, and brings their replies back to the loop.
type network struct {
	pool     *wire.Pool
	port     *events.Port
	cluster  *metadata.Cluster
	maxBatch int
	decoders map[string]*decoder // by address
}

// Send implements coordinator.Network.
func (n *network) Send(to wire.Endpoint, call wire.Call, handle func(time.Time, wire.Reply)) {
	sent := time.Now()
	n.pool.Send(to, call, func(reply wire.Reply) {
		n.port.Post(completion{apply: func(now time.Time) {
			n.observe(to.Addr, call, now.Sub(sent), reply.Err)
			handle(now, reply)
		}})
	})
}

// observe reports a request to the hooks.
func (n *network) observe(addr string, call wire.Call, took time.Duration, err error) {
	if log := n.port.Notifier; log.WantsRequests() {
		log.Request(notify.Request{APIKey: call.Req.Key(), Broker: n.cluster.NodeAt(addr), Took: took, Err: err})
	}
}

// Drop implements coordinator.Network.
func (n *network) Drop(to wire.Endpoint) { n.pool.Drop(to) }

func sessionEndpoint(addr string) wire.Endpoint {
	return wire.Endpoint{Addr: addr, Kind: wire.ConnFetch}
}

// sendShare sends a request of a share session.
func (n *network) sendShare(req *share.Request, handle func(time.Time, share.Reply, []delivery)) {
	d := n.decoders[req.Addr]
	if d == nil {
		d = &decoder{scratch: batch.Scratch{MaxBatch: n.maxBatch}}
		n.decoders[req.Addr] = d
	}
	n.pool.Send(sessionEndpoint(req.Addr), req.Call, func(raw wire.Reply) {
		reply, deliveries := d.decode(req, raw)
		n.port.Post(completion{apply: func(now time.Time) {
			n.observe(req.Addr, req.Call, now.Sub(req.Sent), raw.Err)
			handle(now, reply, deliveries)
		}})
	})
}

func (n *network) dropShare(addr string) {
	n.pool.Drop(sessionEndpoint(addr))
	delete(n.decoders, addr)
}
