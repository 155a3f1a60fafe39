// Package slowlink puts each broker behind a link with a round trip and a
// bandwidth. It wraps a dial function, so it serves any client, on kfake or on
// Kafka. It is exact in virtual time (testing/synctest), and works in real time.
//
//	network := slowlink.New(c.Dial, slowlink.Shape{RoundTrip: 60 * time.Millisecond, Rate: slowlink.Gbit})
//	defer network.Close()
//	// Pass network.Dial to the client.
//
// A dial takes one round trip. The connections to a broker share its link packet
// by packet, and only replies use up bandwidth. There is no loss, no slow start
// and no limit from socket buffers.
package slowlink

import (
	"context"
	"net"
	"sync"
	"time"
)

// Rates, in bytes a second.
const (
	Mbit = 125_000
	Gbit = 1000 * Mbit
)

// Shape describes a link. The zero value adds no delay.
type Shape struct {
	RoundTrip time.Duration
	// Rate is the bandwidth from the broker, in bytes a second. Zero is no limit.
	Rate int
	// Queue is how long a connection's next packet may wait for the link. In real time a
	// few milliseconds keep the link busy although timers are late.
	Queue time.Duration
}

// packetBytes is what the link carries in 10 ms, between an Ethernet frame and 64 KiB.
func (s Shape) packetBytes() int {
	if s.Rate == 0 {
		return 64 << 10
	}
	return min(max(s.Rate/100, 1500), 64<<10)
}

// DialFunc opens a connection.
type DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error)

// Network is one client's links to all brokers.
type Network struct {
	dial    DialFunc
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu       sync.Mutex
	shape    Shape
	shapes   map[string]Shape     // by address, where it differs
	freeAt   map[string]time.Time // when each link has sent all that it was given
	conns    int
	received int
}

// New returns a network in which every link has the given shape.
func New(dial DialFunc, shape Shape) *Network {
	n := &Network{dial: dial, shape: shape, shapes: map[string]Shape{}, freeAt: map[string]time.Time{}}
	n.ctx, n.cancel = context.WithCancel(context.Background())
	return n
}

// Reshape changes the links to some addresses, or all links if none is given. It
// applies to open connections too.
func (n *Network) Reshape(shape Shape, addrs ...string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(addrs) == 0 {
		n.shape = shape
		clear(n.shapes)
	}
	for _, addr := range addrs {
		n.shapes[addr] = shape
	}
}

// Received returns how many bytes the brokers have sent so far.
func (n *Network) Received() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.received
}

// Conns returns the number of open connections. One that the client has closed
// counts until the broker has heard of it.
func (n *Network) Conns() int {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.conns
}

// Close cuts every connection and waits for the network's goroutines. Call it
// after the client has stopped dialing.
func (n *Network) Close() {
	n.cancel()
	n.running.Wait()
}

// Dial connects to a broker over its link.
func (n *Network) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	if !sleepUntil(ctx, time.Now().Add(n.shapeOf(addr).RoundTrip)) {
		return nil, &net.OpError{Op: "dial", Net: network, Err: ctx.Err()}
	}
	broker, err := n.dial(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	theirs, ours := net.Pipe()
	n.countConns(1)
	n.running.Go(func() {
		defer n.countConns(-1)
		n.relay(addr, ours, broker)
	})
	return theirs, nil
}

func (n *Network) countConns(change int) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.conns += change
}

func (n *Network) shapeOf(addr string) Shape {
	n.mu.Lock()
	defer n.mu.Unlock()
	if shape, ok := n.shapes[addr]; ok {
		return shape
	}
	return n.shape
}

// book queues a reply's packet on a link. It returns when the link starts to send
// the packet, and when the packet arrives.
func (n *Network) book(addr string, size int) (start, arrival time.Time) {
	shape := n.shapeOf(addr)
	n.mu.Lock()
	defer n.mu.Unlock()
	start = time.Now()
	if n.freeAt[addr].After(start) {
		start = n.freeAt[addr]
	}
	end := start
	if shape.Rate > 0 {
		end = start.Add(time.Duration(size) * time.Second / time.Duration(shape.Rate))
	}
	n.freeAt[addr] = end
	n.received += size
	return start, end.Add(shape.RoundTrip / 2)
}
