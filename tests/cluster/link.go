package cluster

import (
	"context"
	"net"
	"slices"
	"sync"
	"syscall"
)

// Link is the network between one client and the cluster, which a test can
// watch and break. It reads the protocol, so the client must not use TLS.
//
// Methods that take broker addresses act on all brokers when given none.
type Link struct {
	c     *Cluster
	sent  recorder
	wg    sync.WaitGroup
	ended chan struct{} // closed when the test is over

	mu      sync.Mutex
	relays  map[*relay]struct{}
	traps   []*Trap
	outages []outage
	changed chan struct{} // closed and replaced when outages changes
	dials   int
}

type outage struct {
	brokers []string
	refuse  bool // else silent
}

// covers compares ports, since one loopback broker goes by several host names.
func covers(brokers []string, addr string) bool {
	_, port, _ := net.SplitHostPort(addr)
	return len(brokers) == 0 || slices.ContainsFunc(brokers, func(broker string) bool {
		_, p, _ := net.SplitHostPort(broker)
		return p == port
	})
}

// Link returns a new, healthy link. Give each client its own.
func (c *Cluster) Link() *Link {
	l := &Link{c: c, ended: make(chan struct{}), relays: map[*relay]struct{}{}, changed: make(chan struct{})}
	c.t.Cleanup(func() {
		l.Refuse()
		close(l.ended)
		l.wg.Wait()
	})
	return l
}

// Dial connects to a broker over the link. Pass it to kloop.WithDialer.
func (l *Link) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	l.mu.Lock()
	l.dials++
	l.mu.Unlock()
	if !l.awaitPassage(addr, ctx.Done()) {
		return nil, &net.OpError{Op: "dial", Net: network, Err: ctx.Err()}
	}
	broker, err := l.c.Dial(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if o, ok := l.outageAt(addr); ok && o.refuse {
		_ = broker.Close()
		return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.ECONNREFUSED}
	}
	return l.startRelay(addr, broker), nil
}

// Requests returns what the client has written so far, in order, whether or not
// it reached a broker.
func (l *Link) Requests() []Request { return l.sent.snapshot() }

// Dials returns how often the client has tried to connect.
func (l *Link) Dials() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.dials
}

// Conns returns the number of open connections. One that was closed stops
// counting shortly afterwards.
func (l *Link) Conns() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.relays)
}

// Cut closes the connections to the brokers. The client may dial again.
func (l *Link) Cut(brokers ...string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cut(brokers)
}

// Refuse closes the connections to the brokers and refuses new ones until Heal.
func (l *Link) Refuse(brokers ...string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.cut(brokers)
	l.setOutages(append(l.outages, outage{brokers: brokers, refuse: true}))
}

// BlackHole makes the brokers silent until Heal: writes succeed, nothing
// arrives at either end, and dials hang.
func (l *Link) BlackHole(brokers ...string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.setOutages(append(l.outages, outage{brokers: brokers}))
}

// Heal ends every Refuse and BlackHole. As with TCP, what was held up on a
// connection that the client has kept open now arrives.
func (l *Link) Heal() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.setOutages(nil)
}

// awaitPassage waits while addr is in a black hole. It is false if the wait was
// given up.
func (l *Link) awaitPassage(addr string, giveUp <-chan struct{}) bool {
	for {
		l.mu.Lock()
		o, ok := l.outageAt(addr)
		changed := l.changed
		l.mu.Unlock()
		if !ok || o.refuse {
			return true
		}
		select {
		case <-changed:
		case <-giveUp:
			return false
		}
	}
}

// The methods below need l.mu.

func (l *Link) cut(brokers []string) {
	for r := range l.relays {
		if covers(brokers, r.addr) {
			r.close()
		}
	}
}

func (l *Link) setOutages(outages []outage) {
	l.outages = outages
	close(l.changed)
	l.changed = make(chan struct{})
}

// outageAt returns the latest outage that covers addr.
func (l *Link) outageAt(addr string) (outage, bool) {
	for _, o := range slices.Backward(l.outages) {
		if covers(o.brokers, addr) {
			return o, true
		}
	}
	return outage{}, false
}
