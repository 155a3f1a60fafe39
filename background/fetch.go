package background

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/wire"
)

// stuckAfter is how long Run may take nothing from a partition before its
// buffer is dropped in favour of others.
const stuckAfter = time.Second

// fetching connects the fetcher to the network and to the readers.
type fetching struct {
	*state
	report    *reporter
	net       *network
	positions *positions
	lookups   *lookups
	topics    *topicWatch
}

// bufferState is what evictIdleBuffers knows of one subscription.
type bufferState struct {
	nextCheck   time.Time
	newlyPaused bool
	// taken is how far the reader had come in each partition at the last check.
	taken map[*partition]int64
}

// tick sends the fetcher's requests.
func (f *fetching) tick() {
	lookups, fetches := f.fetcher.Next(f.now)
	for _, lookup := range lookups {
		f.net.Send(wire.Endpoint{Addr: lookup.Addr, Lane: wire.LaneControl}, lookup.Call, func(now time.Time, reply wire.Reply) {
			f.fetcher.HandleLookup(now, lookup, reply)
		})
	}
	for _, req := range fetches {
		f.sendFetch(req)
	}
	f.applyFetcherOutput()
	for _, sub := range f.subs.list {
		f.evictIdleBuffers(sub)
	}
}

func (f *fetching) wake(alarm *backoff.Alarm) {
	f.fetcher.Wake(alarm)
	for _, sub := range f.subs.list {
		alarm.Add(sub.buffers.nextCheck)
	}
}

// waitsForReader reports whether the loop should wake when a reader finishes a chunk.
func (f *fetching) waitsForReader() bool {
	return f.fetcher.Starved() || f.subs.has(func(sub *subscription) bool { return sub.ToEnd })
}

func (f *fetching) sendFetch(req *fetcher.Fetch) {
	reportFetch := f.report.fetch(req)
	f.net.IO.Send(wire.Endpoint{Addr: req.Addr, Lane: wire.LaneFetch}, req.Call, func(raw wire.Reply) {
		// This runs on the connection's goroutine, so the loop parses nothing.
		reply := fetcher.FetchReply{Version: raw.Version, Err: raw.Err}
		if raw.Err == nil {
			var err error
			reply.Fetch, err = batch.ParseFetch(raw.Body, raw.Version)
			if err != nil {
				reply.Err = &fault.Broker{Addr: req.Addr, Err: err}
			}
			reply.Bytes = cap(raw.Buf.B)
		}
		f.net.onLoop(func() {
			f.report.connection(req.Addr, reply.Err)
			f.fetcher.HandleFetch(f.now, req, reply)
			out := f.fetcher.TakeNews()
			reportFetch(out.Deliveries, reply.Err)
			f.apply(out, raw.Buf)
			raw.Buf.Release()
		})
	})
}

// applyFetcherOutput must follow each call that can place a partition or deliver,
// before anything can give the partition another lease.
func (f *fetching) applyFetcherOutput() { f.apply(f.fetcher.TakeNews(), nil) }

func (f *fetching) apply(out fetcher.News, buf *buffer.Buf) {
	for _, placed := range out.Placed {
		if p := f.parts.ofFetcher(placed.Partition); p != nil {
			f.positions.onPlaced(p, placed)
		} else {
			f.lookups.onPlaced(placed)
		}
	}
	if len(out.Deliveries) > 0 {
		f.deliver(out.Deliveries, buf)
	}
	for _, fp := range out.Gaps {
		if p := f.parts.ofFetcher(fp); p != nil {
			f.positions.onGap(p)
		}
	}
	for _, failure := range out.Failures {
		f.onFailure(failure)
	}
	for _, topic := range out.Unknown {
		f.topics.holdCommits(topic)
	}
}

// deliver queues a reply's chunks, and then wakes their readers.
func (f *fetching) deliver(deliveries []fetcher.Delivery, buf *buffer.Buf) {
	left := new(atomic.Int32)
	left.Store(int32(len(deliveries)))
	fed := map[*feed.Writer]bool{}
	for _, d := range deliveries {
		p := f.parts.ofFetcher(d.Partition)
		chunk := &feed.Chunk{Lease: p.lease.Lease, From: d.From, End: d.End, Buf: buf, Left: left, ID: d.Ticket}
		buf.Retain()
		chunk.Decoder.Init(d.Data, buf, d.Aborted)
		p.sub.Feed.Push(chunk)
		fed[p.sub.Feed] = true
	}
	for w := range fed {
		w.WakeReader()
	}
}

func (f *fetching) onFailure(failure fetcher.Failure) {
	fp := failure.Partition
	p, err := f.parts.ofFetcher(fp), fp.Fault(fp.Position(), failure.Err)
	switch {
	case p == nil:
		f.lookups.onFetcherFailed(failure, err)
	case errors.Is(err, sarama.ErrUnstableOffsetCommit): // a transaction is finishing
	case !failure.Decision:
		f.report.warn("a partition cannot be read; retrying", err)
	case fault.Is(err, sarama.ErrTopicAuthorizationFailed, sarama.ErrGroupAuthorizationFailed) || wire.Permanent(err):
		f.report.toReader(p.sub, nil, "topic "+p.Topic, err) // one for all its partitions
	default:
		f.report.toReader(p.sub, p.lease.Lease, p.String(), err)
	}
}

func (f *fetching) onChunkRead(c *feed.Chunk) {
	if p := f.parts.ofLease(c.Lease); p != nil {
		f.fetcher.Release(p.fetch, c.ID)
	}
}

func (f *fetching) onCapacityAvailable(e events.CapacityAvailable) {
	if p := f.parts.ofLease(e.Lease); p != nil {
		delete(p.sub.buffers.taken, p)
		f.fetcher.SetClogged(p.fetch, false)
	}
}

// onUnreadable fetches a damaged batch again, later. The reader has the error.
func (f *fetching) onUnreadable(e events.Unreadable) {
	if p := f.parts.ofLease(e.Lease); p != nil && p.lease.Gate()&lease.Halted == 0 {
		f.dropBuffer(p)
		f.fetcher.Delay(f.now, p.fetch, e.Err, true)
		f.report.warn("a batch cannot be decoded", p.Fault(p.fetch.Position(), e.Err))
	}
}

// dropBuffer drops a partition's buffer, to fetch it again from where the reader
// is. The reader may be further by now; it skips what it has seen.
func (f *fetching) dropBuffer(p *partition) {
	p.sub.Feed.DropChunks(p.lease)
	p.sub.Feed.WakeReader()
	f.fetcher.Rewind(p.fetch, p.lease.Snapshot(0).Reached)
	f.again = true
}

// dropOverdrawnBuffers makes room for a subscription that has just been added.
func (f *fetching) dropOverdrawnBuffers() {
	for _, p := range f.parts.filter(func(p *partition) bool { return p.fetch.Buffered() && f.fetcher.Overdrawn(p.sub.share) }) {
		f.dropBuffer(p)
	}
}

// evictIdleBuffers drops the buffers of paused and stuck partitions while others
// wait for the room. It looks once a second, and at once after a Pause.
func (f *fetching) evictIdleBuffers(sub *subscription) {
	b := &sub.buffers
	due := !f.now.Before(b.nextCheck)
	if !sub.share.Starved || sub.phase != feed.PhaseRunning || !due && !b.newlyPaused {
		return
	}
	b.newlyPaused = false
	before := b.taken
	if due {
		b.nextCheck, b.taken = f.now.Add(stuckAfter), map[*partition]int64{}
	}
	for _, p := range f.parts.filter(func(p *partition) bool { return p.sub == sub && p.fetch.Buffered() }) {
		stuck := false
		if due {
			b.taken[p] = p.lease.Taken()
			stuck = p.lease.BackPressured() && b.taken[p] == before[p]
		}
		if stuck {
			f.fetcher.SetClogged(p.fetch, true)
		}
		if stuck || p.lease.Gate()&lease.Paused != 0 {
			f.dropBuffer(p)
		}
	}
}
