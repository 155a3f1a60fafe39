package replay

import (
	"io"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/tests/history"
)

// exchange is a request on its way to the broker, or its reply on the way back.
type exchange struct {
	to    wire.Endpoint
	call  wire.Call
	done  func(wire.Reply)
	due   time.Time // when a fetch with nothing to return is answered
	reply *wire.Reply
}

// Send implements background.IO.
func (r *run) Send(to wire.Endpoint, call wire.Call, done func(wire.Reply)) {
	if call.Req == nil { // it only opens a connection
		done(wire.Reply{})
		return
	}
	r.record(history.Event{Kind: history.Note, Text: "send " + kmsg.NameForKey(call.Req.Key())})
	switch req := call.Req.(type) {
	case *kmsg.FetchRequest:
		for _, p := range fetched(req) {
			r.record(history.Event{Kind: history.Fetch, Partition: name(p.Partition), Offset: p.FetchOffset})
		}
	case *kmsg.OffsetCommitRequest:
		for _, p := range req.Topics[0].Partitions {
			r.record(history.Event{Kind: history.Commit, Partition: name(p.Partition), Offset: p.Offset})
		}
	}
	r.exchanges = append(r.exchanges, &exchange{to: to, call: call, done: done, due: r.now.Add(call.Wait)})
}

// Drop implements background.IO.
func (r *run) Drop(to wire.Endpoint) {
	r.reach("connection replaced")
	r.cut(to, wire.ErrDropped)
}

// Go implements background.IO.
func (r *run) Go(job func()) { job() }

func (r *run) cut(to wire.Endpoint, cause error) {
	r.exchanges = slices.DeleteFunc(r.exchanges, func(x *exchange) bool {
		if x.to == to {
			x.done(wire.Reply{Err: &fault.Broker{Addr: brokerAddr, Err: cause}})
		}
		return x.to == to
	})
}

// networkMoves lists the next step of each connection's oldest exchange.
func (r *run) networkMoves() (moves []func()) {
	seen := map[wire.Endpoint]bool{}
	for _, x := range r.exchanges {
		first := !seen[x.to]
		seen[x.to] = true
		fetch, isFetch := x.call.Req.(*kmsg.FetchRequest)
		switch {
		case !first:
		case x.reply != nil:
			moves = append(moves, func() {
				r.exchanges = slices.DeleteFunc(r.exchanges, func(other *exchange) bool { return other == x })
				x.done(*x.reply)
			})
		case !isFetch || !r.idle(fetch) || !r.now.Before(x.due):
			moves = append(moves, func() { r.serve(x) })
		}
	}
	return moves
}

func (r *run) serve(x *exchange) {
	resp := r.answer(x.call.Req)
	resp.SetVersion(x.call.MaxVersion)
	x.reply = &wire.Reply{Resp: resp, Version: x.call.MaxVersion}
	if resp.Key() == kmsg.Fetch.Int16() {
		body := resp.AppendTo(nil)
		buf := buffer.Get(len(body))
		copy(buf.B, body)
		x.reply.Resp, x.reply.Body, x.reply.Buf = nil, buf.B, buf
	}
}

func (r *run) cutConnection() {
	if len(r.exchanges) == 0 {
		return
	}
	x := r.exchanges[r.rand.IntN(len(r.exchanges))]
	if x.reply != nil {
		r.reach("lost reply")
	}
	r.cut(x.to, io.EOF)
}
