package cluster

import (
	"slices"
	"sync"

	"github.com/twmb/franz-go/pkg/kmsg"
)

type trapKind int

const (
	holdRequest trapKind = iota
	holdReply
	dropReply
)

// A Trap catches one request: the next that the client writes with the trap's
// API key and for which all its conditions hold. Conditions must not block or
// call the Link.
type Trap struct {
	c    *Cluster
	kind trapKind
	key  kmsg.Key
	when []func(kmsg.Request) bool

	request  Request // set before sprung is closed
	sprung   chan struct{}
	released chan struct{}
	release  sync.Once
}

// HoldRequest keeps a request from the broker until Release, and with it the
// later ones on its connection. It is lost if the client hangs up first.
func (l *Link) HoldRequest(key kmsg.Key, when ...func(kmsg.Request) bool) *Trap {
	return l.setTrap(holdRequest, key, when)
}

// HoldReply lets the broker handle a request and keeps the reply from the client
// until Release, and with it the later ones on its connection. Without a
// Release, the client sees a broker that has gone silent.
func (l *Link) HoldReply(key kmsg.Key, when ...func(kmsg.Request) bool) *Trap {
	return l.setTrap(holdReply, key, when)
}

// DropReply lets the broker handle a request and closes the connection in place
// of the reply.
func (l *Link) DropReply(key kmsg.Key, when ...func(kmsg.Request) bool) *Trap {
	return l.setTrap(dropReply, key, when)
}

// Sprung is closed once the request or reply is held or dropped.
func (t *Trap) Sprung() <-chan struct{} { return t.sprung }

// Wait returns the request once the trap has sprung. It fails the test if
// [Cluster.Context] ends first.
func (t *Trap) Wait() Request {
	t.c.t.Helper()
	select {
	case <-t.sprung:
	case <-t.c.ctx.Done():
		t.c.t.Fatalf("cluster: the trap for %s never sprang", t.key.Name())
	}
	return t.request
}

// Release passes on what is held, now or when the trap springs. It may be
// repeated, from any goroutine.
func (t *Trap) Release() { t.release.Do(func() { close(t.released) }) }

func (l *Link) setTrap(kind trapKind, key kmsg.Key, when []func(kmsg.Request) bool) *Trap {
	t := &Trap{c: l.c, kind: kind, key: key, when: when, sprung: make(chan struct{}), released: make(chan struct{})}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.traps = append(l.traps, t)
	return t
}

// takeTrap removes and returns the oldest trap that catches req, or nil.
func (l *Link) takeTrap(req Request) *Trap {
	l.mu.Lock()
	defer l.mu.Unlock()
	rejects := func(cond func(kmsg.Request) bool) bool { return !cond(req.Body) }
	for i, t := range l.traps {
		if t.key == req.Key() && !slices.ContainsFunc(t.when, rejects) {
			l.traps = slices.Delete(l.traps, i, i+1)
			t.request = req
			return t
		}
	}
	return nil
}

// spring reports whether the frame may go on.
func (t *Trap) spring(giveUp <-chan struct{}) bool {
	close(t.sprung)
	if t.kind == dropReply {
		return false
	}
	select {
	case <-t.released:
		return true
	case <-giveUp:
		return false
	}
}
