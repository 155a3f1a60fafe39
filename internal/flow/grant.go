package flow

import (
	"cmp"
	"slices"
	"time"
)

// priority orders the partitions that are behind. Within one, they take turns.
type priority uint8

const (
	wasQuiet  priority = iota // it was at the end of its log until now
	firstTurn                 // it has had no records yet
	ranEmpty                  // it has nothing buffered
	prefetch
	priorities
)

// place is a window's place in a queue. The zero value is none.
type place struct {
	priority priority
	serial   uint64
}

func (p place) compare(other place) int {
	return cmp.Or(cmp.Compare(p.priority, other.priority), cmp.Compare(p.serial, other.serial))
}

// queue holds the windows of one quota, link and priority. A window leaves it by
// changing its place; the entry is skipped when it reaches the front.
type queue []entry

type entry struct {
	window *Window
	place  place
}

func (w *Window) enqueue() {
	p := prefetch
	switch {
	case w.Buffered():
	case w.quiet:
		p = wasQuiet
	case w.unserved:
		p = firstTurn
	default:
		p = ranEmpty
	}
	if w.place.serial != 0 && w.place.priority == p {
		return
	}
	w.place = place{p, w.quota.controller.nextSerial()}
	queues := w.link.queues[w.quota]
	if queues == nil {
		queues = new([priorities]queue)
		w.link.queues[w.quota] = queues
	}
	queues[p] = append(queues[p], entry{w, w.place})
	queues[p].compact(w.quota.behind)
}

// compact removes the entries that were left, once they outnumber the others.
func (q *queue) compact(most int) {
	if len(*q) > 2*most+16 {
		*q = slices.DeleteFunc(*q, func(e entry) bool { return e.window.place != e.place })
	}
}

// first returns the quota's window whose turn it is on the link, or nil.
func (l *Link) first(q *Quota) *Window {
	queues := l.queues[q]
	if queues == nil {
		return nil
	}
	for p := range queues {
		for len(queues[p]) > 0 {
			e := queues[p][0]
			if e.window.place == e.place {
				return e.window
			}
			queues[p] = queues[p][1:]
		}
	}
	delete(l.queues, q)
	return nil
}

// Grant is memory that is set aside for one fetch of partitions that are behind.
type Grant struct {
	Link  *Link
	Bytes int // the sum of the parts
	Parts []Part
}

// Part is the most that a fetch asks for from one partition.
type Part struct {
	Window *Window
	Bytes  int
}

// Next returns a grant for one of the links that have a free connection, or nil.
// Each grant must be given back with Done.
func (c *Controller) Next(now time.Time, free []*Link) *Grant {
	var ready []*Window // for each quota that has room, the window whose turn it is
	for _, q := range c.quotas {
		w := q.first(now, free)
		q.outOfRoom = w != nil && !q.hasRoomFor(w)
		q.starvedInQueue = q.outOfRoom && !w.Buffered()
		if w != nil && !q.outOfRoom {
			ready = append(ready, w)
		}
	}
	if len(ready) == 0 {
		return nil
	}
	slices.SortFunc(ready, func(a, b *Window) int { return a.place.compare(b.place) })
	l := ready[0].link
	g, most := &Grant{Link: l}, c.grantBytes(l)
	for _, w := range ready {
		if w.link == l {
			g.fill(w.quota, most)
		}
	}
	l.inFlight++
	l.grantedAt = now
	return g
}

// fill takes a quota's windows from the front of the queue for as long as they fit.
// The last may get less than it wants, but not under half.
func (g *Grant) fill(q *Quota, most int) {
	for w := g.Link.first(q); w != nil; w = g.Link.first(q) {
		wanted, room := w.wanted(), min(most-g.Bytes, q.room(w))
		bytes := w.wholeBatches(min(wanted, room))
		if len(g.Parts) > 0 && (room < wanted/2 || bytes > room+room/32) {
			return
		}
		g.Parts = append(g.Parts, Part{w, bytes})
		g.Bytes += bytes
		q.reserved += bytes
		w.place, w.quiet = place{}, false
	}
}

// Done frees a grant's memory. Call it when the reply has come, or the fetch has failed.
func (g *Grant) Done() {
	for _, part := range g.Parts {
		part.Window.quota.reserved -= part.Bytes
	}
	g.Link.inFlight--
}

// first returns the window whose turn it is on any of the links, or nil.
func (q *Quota) first(now time.Time, links []*Link) (first *Window) {
	for _, l := range links {
		w := l.first(q)
		if w != nil && l.takesGrant(now) && (first == nil || w.place.compare(first.place) < 0) {
			first = w
		}
	}
	return first
}

// room is what is left for w. A long poll for partitions whose lag is not known may
// come back full, and must not take what is kept for the quiet ones.
func (q *Quota) room(w *Window) int {
	room := q.limit(w.place.priority) - q.used - q.reserved
	for _, l := range q.controller.links {
		if l.unknown > 0 {
			room -= q.controller.quotaBytes() / 8 / len(q.controller.links)
		}
	}
	if w.place.priority > firstTurn {
		// Partitions whose brokers answer first must not fill the quota before the others start.
		each := min(q.limit(prefetch)/(q.behind+q.unserved+1), startBytes)
		room -= min(q.unserved*each, q.controller.quotaBytes()/2)
	}
	return room
}

// hasRoomFor reports whether a grant that starts with w is worth a request. An empty
// quota always has room, so that a batch that is larger than it is still fetched.
func (q *Quota) hasRoomFor(w *Window) bool {
	if q.used+q.reserved == 0 {
		return true
	}
	half := w.wholeBatches(min(w.wanted(), q.controller.grantBytes(w.link)) / 2)
	if !w.Buffered() && q.reserved == 0 {
		// Slow partitions may hold the rest for long, so it takes what room there is.
		half = min(half, w.wholeBatches(max(q.controller.quotaBytes()/32, cutOffRatio*w.cutOff/2)))
	}
	if w.place.priority == wasQuiet {
		return q.room(w) >= half
	}
	return q.room(w) >= max(half, q.controller.quotaBytes()/32)
}

// grantBytes is the size of a grant such that every busy connection can have one,
// while the reader has another.
func (c *Controller) grantBytes(l *Link) int {
	grants := 1
	for _, other := range c.links {
		grants += min(other.Connections, other.behind)
	}
	return min(c.cfg.Budget/4*3/grants, c.cfg.fetchCap(), l.fetchBytes())
}
