package cluster

import (
	"encoding/binary"
	"net"
	"sync"
)

// sendBuffer is how many requests a client can write to a stalled connection
// before a write blocks. It stands in for the kernel's buffer.
const sendBuffer = 256

// relay carries one connection of a Link, frame by frame.
type relay struct {
	link           *Link
	addr           string
	client, broker net.Conn
	queue          chan outgoing
	hungUp         chan struct{} // closed when the client's side has ended

	mu         sync.Mutex
	replyTraps map[int32]*Trap // by correlation id
}

type outgoing struct {
	frame []byte
	hold  *Trap
}

// startRelay returns the client's end of a new relay. It needs l.mu.
func (l *Link) startRelay(addr string, broker net.Conn) net.Conn {
	theirs, ours := net.Pipe()
	r := &relay{
		link: l, addr: addr, client: ours, broker: broker,
		queue: make(chan outgoing, sendBuffer), hungUp: make(chan struct{}), replyTraps: map[int32]*Trap{},
	}
	l.relays[r] = struct{}{}
	l.wg.Go(r.readRequests)
	l.wg.Go(r.forwardRequests)
	l.wg.Go(r.forwardReplies)
	return theirs
}

func (r *relay) close() {
	_ = r.client.Close()
	_ = r.broker.Close()
}

func (r *relay) readRequests() {
	defer close(r.queue)
	defer close(r.hungUp)
	for {
		frame, err := readFrame(r.client)
		if err != nil {
			return
		}
		req, err := parseRequest(r.addr, frame)
		if err != nil {
			r.link.c.t.Errorf("cluster: a client sent %s a malformed request: %v", r.addr, err)
			return
		}
		r.link.sent.add(req)
		out := outgoing{frame: frame}
		if trap := r.link.takeTrap(req); trap != nil && trap.kind == holdRequest {
			out.hold = trap
		} else if trap != nil {
			r.mu.Lock()
			r.replyTraps[req.correlation] = trap
			r.mu.Unlock()
		}
		select {
		case r.queue <- out:
		case <-r.link.ended:
			return
		}
	}
}

// forwardRequests outlives the client's side, so that a request written just
// before a hang-up still arrives.
func (r *relay) forwardRequests() {
	for out := range r.queue {
		if out.hold != nil && !out.hold.spring(r.hungUp) || !r.link.awaitPassage(r.addr, r.hungUp) {
			break
		}
		if _, err := r.broker.Write(out.frame); err != nil {
			break
		}
	}
	r.close()
	r.link.mu.Lock()
	defer r.link.mu.Unlock()
	delete(r.link.relays, r)
}

func (r *relay) forwardReplies() {
	defer r.close()
	for {
		frame, err := readFrame(r.broker)
		// A black hole also hides that the broker has hung up.
		if !r.link.awaitPassage(r.addr, r.hungUp) || err != nil {
			return
		}
		correlation := int32(binary.BigEndian.Uint32(frame[4:]))
		r.mu.Lock()
		trap := r.replyTraps[correlation]
		delete(r.replyTraps, correlation)
		r.mu.Unlock()
		if trap != nil && (!trap.spring(r.hungUp) || !r.link.awaitPassage(r.addr, r.hungUp)) {
			return
		}
		// If the client has gone, forwardRequests ends the relay.
		_, _ = r.client.Write(frame)
	}
}
