package sim

import (
	"cmp"
	"context"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// mishap is what befalls one request or its reply.
type mishap string

const (
	droppedReply mishap = "dropped reply" // the connection closes in its place
	lostReply    mishap = "lost reply"    // nothing comes
	lateReply    mishap = "late reply"
	lateRequest  mishap = "late request"
	shortLog     mishap = "truncation" // the reply says that the log ends sooner
	rebootstrap  mishap = "REBOOTSTRAP_REQUIRED"
	omission     mishap = "omission" // OffsetFetch leaves every partition out
)

// trap is a mishap that waits for the next request with one of its keys.
type trap struct {
	keys   []kmsg.Key
	mishap mishap
	delay  time.Duration
	cut    int64 // of a shortLog
	// harmful says that it may cost the member its partitions.
	harmful bool
}

// link is the network between one member and the brokers.
type link struct {
	m    *member
	dice *dice

	mu    sync.Mutex
	tap   tap
	conns []*connection
	// committing are the connections that a commit was sent on since the last release.
	committing  []*connection
	traps       []trap
	silentUntil time.Time
	lastDue     time.Time // of any request
	dead        bool
	paths       map[string]*path // by broker
	odd         oddities
}

type connection struct {
	link     *link
	broker   string
	path     *path
	up, down *stream
	// pending are the requests that have no reply yet. Guarded by link.mu.
	pending []exchange
	// outdated is set if a partition was released after a commit was sent here.
	// Guarded by link.mu.
	outdated bool
	// halfOpen says that it carries nothing, and busyUntil is when its last large reply
	// has arrived. Guarded by link.mu.
	halfOpen  bool
	busyUntil time.Time
}

type exchange struct {
	req  kmsg.Request
	trap trap
}

func (l *link) dial(ctx context.Context, _, addr string) (net.Conn, error) {
	l.mu.Lock()
	way := cmp.Or(l.paths[addr], &path{})
	wait := time.Until(l.due(way.RoundTrip))
	l.mu.Unlock()
	if !sleep(ctx, wait) {
		return nil, ctx.Err()
	}
	c := &connection{link: l, broker: addr, path: way, up: newStream(), down: newStream()}
	p := l.m.w.ports[addr]
	l.mu.Lock()
	refused := l.dead || p == nil
	if !refused {
		l.conns = append(l.conns, c)
	}
	l.mu.Unlock()
	if refused {
		return nil, syscall.ECONNREFUSED
	}
	p.sockets <- &socket{stream: c.up, addr: p.addr, write: c.reply, close: c.brokerClose}
	return &socket{stream: c.down, addr: p.addr, write: c.request, close: c.hangUp}, nil
}

// due returns when something that is sent now arrives. The caller holds mu.
func (l *link) due(delay time.Duration) time.Time {
	wait := max(time.Until(l.silentUntil), 0) + delay
	return time.Now().Add(wait + time.Duration(l.dice.n(3))*time.Millisecond)
}

func (c *connection) request(data []byte) bool {
	l := c.link
	x := exchange{req: parseRequest(data)}
	l.mu.Lock()
	if l.dead {
		l.mu.Unlock()
		return false
	}
	if i := slices.IndexFunc(l.traps, func(t trap) bool { return slices.Contains(t.keys, kmsg.Key(x.req.Key())) }); i >= 0 {
		x.trap = l.traps[i]
		l.traps = slices.Delete(l.traps, i, i+1)
		l.m.w.fault(string(x.trap.mishap), "%s of %s, by %v", kmsg.NameForKey(x.req.Key()), l.m.name, x.trap.delay)
		if x.trap.harmful {
			waits := requestTimeout
			if key := kmsg.Key(x.req.Key()); key == kmsg.JoinGroup || key == kmsg.SyncGroup {
				waits += maxPoll
			}
			l.m.w.impair(l.m.name, max(x.trap.delay, waits))
		}
	}
	granted := len(l.tap.granted)
	if l.tap.sent(c.broker, x.req); len(l.tap.granted) < granted {
		l.outdateCommits()
	}
	if x.req.Key() == kmsg.OffsetCommit.Int16() && !slices.Contains(l.committing, c) {
		l.committing = append(l.committing, c)
	}
	if c.halfOpen {
		l.mu.Unlock()
		return true
	}
	c.pending = append(c.pending, x)
	f := frame{data: data, due: l.due(c.path.RoundTrip/2 + x.trap.delayIf(lateRequest)), request: true}
	if f.due.After(l.lastDue) {
		l.lastDue = f.due
	}
	l.mu.Unlock()
	return c.up.send(f)
}

// outdateCommits loses the late commits that a member has stopped waiting for.
// Kafka refuses one that arrives after its partition has gone, where kfake stores
// it over the next owner's. The caller holds mu.
func (l *link) outdateCommits() {
	for _, c := range l.committing {
		c.outdated = slices.ContainsFunc(c.pending, func(x exchange) bool { return x.req.Key() == kmsg.OffsetCommit.Int16() })
		if c.outdated && !slices.Contains(l.conns, c) {
			c.up.abort()
		}
	}
	l.committing = nil
}

func (c *connection) reply(data []byte) bool {
	l := c.link
	l.mu.Lock()
	x := c.pending[0]
	c.pending = c.pending[1:]
	if x.trap.mishap == shortLog {
		data = shorten(x.req, data, x.trap.cut)
	}
	data = c.distort(x, data)
	f := frame{data: data, due: l.due(c.path.RoundTrip/2 + x.trap.delayIf(lateReply))}
	if resp := parseReply(x.req, data); resp != nil {
		l.tap.answered(x.req, resp)
		f.arrive = func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.tap.heard(resp)
		}
	}
	var frames []frame
	if !c.halfOpen {
		frames = c.packets(f)
	}
	l.mu.Unlock()
	c.up.change(func() { c.up.owed = max(c.up.owed-1, 0) })
	switch x.trap.mishap {
	case droppedReply:
		c.cut()
	case lostReply:
	default:
		for _, f := range frames {
			c.down.send(f)
		}
	}
	return true
}

func (t trap) delayIf(m mishap) time.Duration {
	if t.mishap == m {
		return t.delay
	}
	return 0
}

// hangUp is the member's close. As with TCP, what it has written still arrives.
func (c *connection) hangUp() {
	c.down.abort()
	c.up.end()
	l := c.link
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.halfOpen && slices.Contains(l.conns, c) {
		l.m.w.recoverAfter(l.m.name, 0)
	}
	l.conns = slices.DeleteFunc(l.conns, func(other *connection) bool { return other == c })
	if c.outdated {
		c.up.abort()
	}
}

func (c *connection) brokerClose() {
	c.up.abort()
	c.up.change(func() { c.up.owed = 0 })
	c.down.end()
}

func (c *connection) cut() {
	c.down.abort()
	c.up.abort()
}

// open returns the connections that the member has not closed.
func (l *link) open() []*connection {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.conns)
}

func (l *link) change(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f()
}

// sleep reports false if ctx ends first.
func sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

// delayed reports whether a request of the member's is still on its way.
func (l *link) delayed() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return !time.Now().After(l.lastDue)
}
