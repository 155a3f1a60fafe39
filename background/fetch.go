package background

import (
	"errors"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/wire"
)

// sessionCloseWait is how long Close waits for the brokers to end the fetch sessions.
const sessionCloseWait = 500 * time.Millisecond

// fetching connects the fetcher to the network and to the readers.
type fetching struct {
	*state
	report    *reporter
	net       *network
	positions *positions
	lookups   *lookups
	topics    *topicWatch

	// closingSessions counts the requests of closeSessions that have not been answered.
	closingSessions  int
	sessionsClosedBy time.Time
}

// tick sends the fetcher's requests.
func (f *fetching) tick() {
	f.fetcher.Tick(f.now)
	f.applyFetcherOutput()
	for _, sub := range f.subs.list {
		f.evictIdleBuffers(sub)
	}
}

func (f *fetching) wake(alarm *backoff.Alarm) {
	f.fetcher.Wake(alarm)
	alarm.Add(f.sessionsClosedBy)
	for _, sub := range f.subs.list {
		alarm.Add(sub.buffers.nextCheck)
	}
}

// waitsForReader reports whether the loop should wake when a reader finishes a chunk.
func (f *fetching) waitsForReader() bool {
	return f.fetcher.WaitsForReader() || f.subs.has(func(sub *subscription) bool { return sub.ToEnd })
}

// applyFetcherOutput must follow each call that can place a partition or deliver,
// before anything can give the partition another lease.
func (f *fetching) applyFetcherOutput() { f.apply(f.fetcher.TakeOutput()) }

func (f *fetching) apply(out fetcher.Output) {
	for _, placed := range out.Placed {
		if p := f.parts.ofFetcher(placed.Partition); p != nil {
			f.positions.onPlaced(p, placed)
		} else {
			f.lookups.onPlaced(placed)
		}
	}
	for _, fp := range out.Unconfirmed {
		if p := f.parts.ofFetcher(fp); p != nil {
			f.positions.onUnconfirmed(p)
		}
	}
	if len(out.Deliveries) > 0 {
		f.deliver(out.Deliveries)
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
	for _, err := range out.Throttles {
		f.report.warn("fetches are throttled", err)
	}
	for _, to := range out.Unused {
		f.net.Drop(to)
	}
	for _, dial := range out.Dials {
		f.net.IO.Send(dial.To, dial.Call, func(reply wire.Reply) {
			f.net.onLoop(func() {
				if !dial.Extra {
					f.report.connection(dial.To.Addr, reply.Err)
				}
				f.fetcher.HandleDial(f.now, dial, reply.Err)
			})
		})
	}
	for _, lookup := range out.Lookups {
		f.net.Send(lookup.To, lookup.Call, func(now time.Time, reply wire.Reply) { f.fetcher.HandleLookup(now, lookup, reply) })
	}
	for _, req := range out.Fetches {
		f.sendFetch(req)
	}
}

func (f *fetching) sendFetch(req *fetcher.Fetch) {
	reportFetch := f.report.fetch(req)
	f.net.IO.Send(req.To, req.Call, func(raw wire.Reply) {
		// This runs on the connection's goroutine, so the loop parses nothing.
		reply := fetcher.FetchReply{Version: raw.Version, Buf: raw.Buf, Err: raw.Err}
		if raw.Err == nil {
			var err error
			reply.Fetch, err = batch.ParseFetch(raw.Body, raw.Version)
			if err != nil {
				reply.Err = &fault.Broker{Addr: req.To.Addr, Err: err}
			}
		}
		f.net.onLoop(func() {
			f.report.connection(req.To.Addr, reply.Err)
			f.fetcher.HandleFetch(f.now, req, reply)
			out := f.fetcher.TakeOutput()
			reportFetch(out.Deliveries, reply.Err)
			f.apply(out)
			raw.Buf.Release()
		})
	})
}

// closeSessions ends the fetch sessions, once Close has released every partition. A
// failure is not reported, since a broker evicts an unused session in the end.
func (f *fetching) closeSessions() {
	f.sessionsClosedBy = f.now.Add(sessionCloseWait)
	for _, req := range f.fetcher.CloseSessions(f.now) {
		f.closingSessions++
		f.net.IO.Send(req.To, req.Call, func(reply wire.Reply) {
			reply.Buf.Release()
			f.net.onLoop(func() { f.closingSessions-- })
		})
	}
}

func (f *fetching) sessionsClosed() bool {
	return f.closingSessions == 0 || f.reached(f.sessionsClosedBy)
}

// deliver queues a reply's chunks, and then wakes their readers.
func (f *fetching) deliver(deliveries []fetcher.Delivery) {
	fed := map[*feed.Writer]bool{}
	for _, d := range deliveries {
		p := f.parts.ofFetcher(d.Partition)
		chunk := &feed.Chunk{Lease: p.lease.Lease, From: d.From, End: d.End, Buf: d.Buf, ID: d.ID}
		chunk.Decoder.Init(d.Data, d.Buf, d.Aborted)
		p.lease.Fetched(lease.Sample{Offset: d.From, Time: batch.FirstTimestamp(d.Data)})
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
		p.fetch.Release(f.now, c.ID)
	}
}

func (f *fetching) onCapacityAvailable(e events.CapacityAvailable) {
	if p := f.parts.ofLease(e.Lease); p != nil {
		p.fetch.SetBackPressured(false)
	}
}

// onUnreadable fetches a damaged batch again, later. The reader has the error.
func (f *fetching) onUnreadable(e events.Unreadable) {
	if p := f.parts.ofLease(e.Lease); p != nil && p.lease.Gate()&lease.Halted == 0 {
		f.dropBuffer(p)
		p.fetch.Delay(f.now, e.Err, true)
		f.report.warn("a batch cannot be decoded", p.Fault(p.fetch.Position(), e.Err))
	}
}
