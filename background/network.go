package background

import (
	"time"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/wire"
)

// IO does the loop's waiting. None of its methods blocks.
type IO interface {
	// Send and Drop are those of wire.Pool.
	Send(wire.Endpoint, wire.Call, func(wire.Reply))
	Drop(wire.Endpoint)
	// Go runs a job on another goroutine.
	Go(func())
}

// completion is the outcome of I/O, to be applied on the loop.
type completion struct {
	events.Message
	apply func()
}

// network is IO whose results come back to the loop as events.
type network struct {
	IO
	turn   *turn
	port   *events.Port
	report *reporter
}

// onLoop runs apply in the loop's next turn. Any goroutine may call it.
func (n *network) onLoop(apply func()) { n.port.Post(completion{apply: apply}) }

// Send makes a request, and calls handle on the loop.
func (n *network) Send(to wire.Endpoint, call wire.Call, handle func(time.Time, wire.Reply)) {
	sent := n.turn.now
	n.IO.Send(to, call, func(reply wire.Reply) {
		n.onLoop(func() {
			n.report.connection(to.Addr, reply.Err)
			n.report.request(to.Addr, call.Req, reply, sent)
			handle(n.turn.now, reply)
		})
	})
}
