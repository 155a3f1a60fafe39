package fetcher

import "slices"

const (
	// chunkOverhead is charged for each delivery, for the structures around it.
	chunkOverhead = 512
	// maxTickets bounds the deliveries that wait in one partition.
	maxTickets = 16
)

// Share is one subscription's equal part of the budget, so that a subscription
// that is not being read starves no other. It is fetched for while it uses no
// more than half of its part; the other half is room for the replies in flight.
type Share struct {
	// Starved is set while a partition with nothing buffered waits for room.
	Starved bool
	used    int
}

// load is a fetch reply. It is in memory, whole, until the last of its
// deliveries has been released.
type load struct {
	bytes  int
	claims []*claim
	live   int // claims that have tickets
}

// claim charges a load to a share.
type claim struct {
	load    *load
	share   *Share
	tickets int
}

type ticket struct {
	id    uint64
	bytes int
	claim *claim // nil for a delivery with no data
}

// AddShare makes room for one more subscription.
func (f *Fetcher) AddShare() *Share {
	share := &Share{}
	f.shares = append(f.shares, share)
	return share
}

// RemoveShare gives a share's part to the others.
func (f *Fetcher) RemoveShare(share *Share) {
	f.shares, f.changed = slices.DeleteFunc(f.shares, func(s *Share) bool { return s == share }), true
}

// Overdrawn reports whether a share uses more than its part, as it may when
// another has just been added.
func (f *Fetcher) Overdrawn(share *Share) bool { return share.used > f.part() }

// Used is the memory that deliveries hold.
func (f *Fetcher) Used() int { return f.used }

// Buffered reports whether the partition has deliveries out.
func (p *Partition) Buffered() bool { return len(p.tickets) > 0 }

func (f *Fetcher) part() int { return f.cfg.Budget / max(len(f.shares), 1) }

func (f *Fetcher) spent(share *Share) bool { return share.used > f.part()/2 }

// fetchBytes is the size of one reply, such that one from each broker fits.
func (f *Fetcher) fetchBytes() int {
	return max(min(f.part()/3/max(len(f.brokers), 1), f.cfg.MaxBytes), 1)
}

// full reports whether a partition has enough waiting behind what is being read.
func (f *Fetcher) full(p *Partition) bool {
	return len(p.tickets) >= 2 && p.buffered >= f.cfg.PartitionBytes || len(p.tickets) >= maxTickets
}

func (f *Fetcher) deliver(d Delivery, from *load) {
	p := d.Partition
	t := ticket{id: f.nextSerial(), bytes: len(d.Data)}
	if from != nil {
		t.claim = f.claim(from, p.Share)
		t.claim.tickets++
		f.used += chunkOverhead
		p.Share.used += chunkOverhead
	}
	p.tickets, p.buffered, d.Ticket = append(p.tickets, t), p.buffered+t.bytes, t.id
	f.news.Deliveries = append(f.news.Deliveries, d)
}

func (f *Fetcher) claim(l *load, share *Share) *claim {
	for _, c := range l.claims {
		if c.share == share {
			return c
		}
	}
	if l.live++; l.live == 1 {
		f.used += l.bytes
	}
	share.used += l.bytes
	c := &claim{load: l, share: share}
	l.claims = append(l.claims, c)
	return c
}

// Release says that the reader has finished a delivery. One that was dropped
// meanwhile is ignored.
func (f *Fetcher) Release(p *Partition, id uint64) {
	if len(p.tickets) > 0 && p.tickets[0].id == id {
		f.refund(p, p.tickets[0])
		p.tickets = slices.Delete(p.tickets, 0, 1)
	}
}

func (f *Fetcher) drop(p *Partition) {
	for _, t := range p.tickets {
		f.refund(p, t)
	}
	p.tickets = nil
}

func (f *Fetcher) refund(p *Partition, t ticket) {
	p.buffered -= t.bytes
	f.changed = true
	c := t.claim
	if c == nil {
		return
	}
	f.used -= chunkOverhead
	c.share.used -= chunkOverhead
	if c.tickets--; c.tickets > 0 {
		return
	}
	c.share.used -= c.load.bytes
	if c.load.live--; c.load.live == 0 {
		f.used -= c.load.bytes
	}
}
