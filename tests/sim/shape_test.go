package sim

import (
	"slices"
	"time"

	"github.com/kloop/kloop/tests/cluster/slowlink"
)

// packetBytes is the size of the pieces in which a large reply arrives.
const packetBytes = 4096

// path is the way from one member to one broker, which all their connections share.
// It is slowlink's model, on frames that the tap and the traps can still see.
type path struct {
	slowlink.Shape
	freeAt time.Time // when it has sent all that it was given
}

// reshape gives the way to each broker a new shape, so that they are uneven.
func (l *link) reshape() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, broker := range l.m.w.brokers {
		l.paths[broker].Shape = slowlink.Shape{
			RoundTrip: pick(l.dice, 2*time.Millisecond, 20*time.Millisecond, 60*time.Millisecond, 120*time.Millisecond),
			Rate:      pick(l.dice, slowlink.Mbit/2, slowlink.Mbit, 10*slowlink.Mbit, slowlink.Gbit),
		}
	}
}

// packets cuts a reply into the frames in which it arrives. A small reply slips in
// between the packets of large ones. The caller holds link.mu.
func (c *connection) packets(f frame) (frames []frame) {
	p := c.path
	if p.Rate == 0 || len(f.data) < backlogValueBytes {
		return []frame{f}
	}
	now := time.Now()
	busy := func(other *connection) bool {
		return other != c && other.broker == c.broker && other.busyUntil.After(now)
	}
	if slices.ContainsFunc(c.link.conns, busy) {
		c.link.m.w.reach("state several fetches in flight to a broker")
	}
	if p.freeAt.Before(now) {
		p.freeAt = now
	}
	latency := f.due.Sub(now)
	for data := range slices.Chunk(f.data, packetBytes) {
		p.freeAt = p.freeAt.Add(time.Duration(len(data)) * time.Second / time.Duration(p.Rate))
		frames = append(frames, frame{data: data, due: p.freeAt.Add(latency)})
	}
	frames[0].arrive, c.busyUntil = f.arrive, p.freeAt.Add(latency)
	return frames
}
