package fetcher

import (
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/flow"
	"github.com/kloop/kloop/internal/wire"
)

const (
	// extraIdle is how long an extra connection that is not wanted stays open, so
	// that bursts of records do not cost a dial each.
	extraIdle = 5 * time.Second
	// extraRetry is how long no extra connection is tried after one has failed.
	extraRetry = 10 * time.Second
)

// Dial opens a fetch connection ahead of its use. Its call has no request.
type Dial struct {
	Request
	// Extra is set if reading goes on without the connection, so that its failure needs no report.
	Extra  bool
	broker *broker
	conn   *connection
	sent   time.Time
}

// connection carries one fetch at a time.
type connection struct {
	to     wire.Endpoint // with the address of the last request
	fetch  *Fetch        // in flight
	open   bool          // it has answered; the main one always counts as open
	failed bool          // its last fetch got no reply
	usedAt time.Time
	retry  backoff.Timer
	// emptyReplies counts the replies in a row that came early and brought nothing.
	emptyReplies int
}

// newConnection gives each node connections of its own, since several nodes can
// share an address and their long polls must not wait for each other.
func (b *broker) newConnection(number int) *connection {
	return &connection{to: wire.Endpoint{Kind: wire.ConnFetch, Index: int(b.node)*flow.MaxConnections + number}}
}

// newExtra adds an extra connection under the lowest number that is free.
func (b *broker) newExtra() *connection {
	conn := b.newConnection(1)
	for slices.ContainsFunc(b.extras, func(c *connection) bool { return c.to.Index == conn.to.Index }) {
		conn.to.Index++
	}
	b.extras = append(b.extras, conn)
	return conn
}

func (c *connection) free(now time.Time) bool { return c.open && c.fetch == nil && c.retry.Due(now) }

// adjustConnections opens the connections that are wanted, and closes the extra ones
// that are idle and are not. An extra one gets partitions only once it is open, so
// that none waits for a dial, or fails because the broker takes no more connections.
func (bs *brokers) adjustConnections(alarm *backoff.Alarm, b *broker) {
	now := alarm.Now
	if b.main.to.Addr == "" && b.needs[needPosition] > 0 {
		bs.dial(now, b, b.main)
	}
	wanted := b.link.WantedConnections(now)
	if b.needs[needPoll] == 0 {
		wanted-- // the main one serves
	}
	wanted = min(max(wanted, 0), flow.MaxConnections-1)
	for len(b.extras) < wanted && !now.Before(b.dialAt) && !b.throttled(now) {
		bs.dial(now, b, b.newExtra())
	}
	for len(b.extras) > wanted {
		last := b.extras[len(b.extras)-1]
		closeAt := last.usedAt.Add(extraIdle)
		if last.fetch != nil || b.partitions > 0 && now.Before(closeAt) {
			alarm.Add(closeAt)
			break
		}
		bs.closeExtra(b, last)
	}
	for _, conn := range b.extras {
		alarm.Add(conn.retry.At())
	}
}

func (bs *brokers) dial(now time.Time, b *broker, conn *connection) {
	conn.to.Addr, conn.usedAt = bs.cluster.Addr(b.node), now
	req := Request{wire.Call{Tentative: bs.cluster.Hinted(b.node)}, conn.to}
	bs.agenda.out.Dials = append(bs.agenda.out.Dials, &Dial{Request: req, Extra: conn != b.main, broker: b, conn: conn, sent: now})
}

// HandleDial takes the outcome of a dial.
func (f *Fetcher) HandleDial(now time.Time, d *Dial, err error) {
	f.agenda.replan = true
	if err == nil {
		d.broker.link.MeasureRoundTrip(now, now.Sub(d.sent)/2) // a handshake takes at least two
	}
	switch {
	case !slices.Contains(d.broker.extras, d.conn): // the main one, or one that was given up
	case err != nil:
		f.brokers.extraFailed(now, d.broker, d.conn)
	default:
		d.conn.open, d.conn.usedAt = true, now
	}
}

func (bs *brokers) extraFailed(now time.Time, b *broker, conn *connection) {
	bs.closeExtra(b, conn)
	b.dialAt = now.Add(extraRetry)
}

func (bs *brokers) closeExtra(b *broker, conn *connection) {
	b.extras = slices.DeleteFunc(b.extras, func(c *connection) bool { return c == conn })
	bs.agenda.out.Unused = append(bs.agenda.out.Unused, conn.to)
}

// closeMoved closes the connections to addresses that their nodes no longer have.
func (bs *brokers) closeMoved() {
	for _, b := range bs.all {
		for _, conn := range append([]*connection{b.main}, b.extras...) {
			if conn.to.Addr != "" && conn.to.Addr != bs.cluster.Addr(b.node) {
				bs.agenda.out.Unused = append(bs.agenda.out.Unused, conn.to)
			}
		}
	}
}
