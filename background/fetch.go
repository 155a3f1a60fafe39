package background

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/wire"
)

// stuckAfter is how long Run may take nothing from a partition before its
// buffer is dropped in favour of others.
const stuckAfter = time.Second

// fetch sends the fetcher's requests.
func (l *Loop) fetch() {
	lookups, fetches := l.fetcher.Next(l.now)
	for _, lookup := range lookups {
		l.send(wire.Endpoint{Addr: lookup.Addr, Lane: wire.LaneControl}, lookup.Call, func(reply wire.Reply) {
			l.fetcher.HandleLookup(l.now, lookup, reply)
		})
	}
	for _, req := range fetches {
		l.sendFetch(req)
	}
	l.hearFetcher()
	for _, sub := range l.subs {
		l.makeRoom(sub)
	}
}

func (l *Loop) sendFetch(req *fetcher.Fetch) {
	l.io.Send(wire.Endpoint{Addr: req.Addr, Lane: wire.LaneFetch}, req.Call, func(raw wire.Reply) {
		// This runs on the connection's goroutine, so the loop parses nothing.
		reply := fetcher.FetchReply{Version: raw.Version, Err: raw.Err}
		if raw.Err == nil {
			var err error
			if reply.Fetch, err = batch.ParseFetch(raw.Body, raw.Version); err != nil {
				reply.Err = &fault.Broker{Addr: req.Addr, Err: err}
			}
			reply.Bytes = cap(raw.Buf.B)
		}
		l.complete(func() {
			l.noteConnection(req.Addr, reply.Err)
			l.fetcher.HandleFetch(l.now, req, reply)
			l.applyFetcherNews(l.fetcher.TakeNews(), raw.Buf)
			raw.Buf.Release()
		})
	})
}

func (l *Loop) hearFetcher() { l.applyFetcherNews(l.fetcher.TakeNews(), nil) }

// fetched returns the partition that the fetcher's one belongs to, or nil.
func (l *Loop) fetched(fp *fetcher.Partition) *partition {
	if p := l.parts[fp.TopicPartition]; p != nil && p.fetch == fp {
		return p
	}
	return nil
}

// applyFetcherNews must follow each call that can place a partition or deliver,
// before anything can give the partition another lease.
func (l *Loop) applyFetcherNews(news fetcher.News, buf *buffer.Buf) {
	for _, placed := range news.Placed {
		if p := l.fetched(placed.Partition); p != nil {
			l.placed(p, placed)
		} else if q := l.prober(placed.Partition); q != nil {
			l.probePlaced(q, placed)
		}
	}
	if len(news.Deliveries) > 0 {
		l.deliver(news.Deliveries, buf)
	}
	for _, fp := range news.Gaps {
		if p := l.fetched(fp); p != nil {
			l.postGap(p)
		}
	}
	for _, failure := range news.Failures {
		l.fetchFailed(failure)
	}
	for _, topic := range news.Unknown {
		l.doubt(topic)
	}
}

func (l *Loop) placed(p *partition, placed fetcher.Placed) {
	p.lease.Begin(placed.Offset)
	if placed.ByPolicy && !p.quiet && p.commit.Done.Offset < 0 {
		p.commit.Done = kafka.Checkpoint{Offset: placed.Offset, Epoch: -1}
		// "Latest" or an age would lead somewhere else the next time.
		if l.cfg.Fetch.Reset != fetcher.ResetEarliest {
			l.commitSoon(p)
		}
	}
}

func (l *Loop) deliver(deliveries []fetcher.Delivery, buf *buffer.Buf) {
	left := new(atomic.Int32)
	left.Store(int32(len(deliveries)))
	for _, d := range deliveries {
		p := l.fetched(d.Partition)
		chunk := &feed.Chunk{Lease: p.lease.Lease, From: d.From, End: d.End, Buf: buf, Left: left, ID: d.Ticket}
		buf.Retain()
		chunk.Decoder.Init(d.Data, buf, d.Aborted)
		p.sub.Feed.Push(chunk)
		p.sub.fed = true
	}
	for _, sub := range l.subs {
		if sub.fed {
			sub.fed = false
			sub.Feed.WakeReader()
		}
	}
}

func (l *Loop) fetchFailed(f fetcher.Failure) {
	fp := f.Partition
	err := fp.Fault(fp.Position(), f.Err)
	p := l.fetched(fp)
	switch {
	case p == nil:
		if q := l.prober(fp); q != nil {
			if q.err = err; f.Decision {
				l.answer(q, err)
			}
		}
	case errors.Is(err, sarama.ErrUnstableOffsetCommit): // a transaction is finishing
	case !f.Decision:
		l.warn("fetch "+p.Topic, "a partition cannot be read; retrying", err)
	case fault.Is(err, sarama.ErrTopicAuthorizationFailed, sarama.ErrGroupAuthorizationFailed) || wire.Permanent(err):
		l.report(p.sub, nil, "topic "+p.Topic, err) // one for all its partitions
	default:
		l.report(p.sub, p.lease.Lease, p.String(), err)
	}
}

func (l *Loop) onChunkRead(c *feed.Chunk) {
	if p := l.holder(c.Lease); p != nil {
		l.fetcher.Release(p.fetch, c.ID)
	}
}

func (l *Loop) onUnclogged(e events.CapacityAvailable) {
	if p := l.holder(e.Lease); p != nil {
		p.stuckAt = 0
		l.fetcher.SetClogged(p.fetch, false)
	}
}

// onUnreadable fetches a damaged batch again, later. The reader has the error.
func (l *Loop) onUnreadable(e events.Unreadable) {
	if p := l.holder(e.Lease); p != nil && p.lease.Gate()&lease.Halted == 0 {
		l.rewind(p)
		l.fetcher.Delay(l.now, p.fetch, e.Err, true)
		l.warn(p.String(), "a batch cannot be decoded", p.Fault(p.fetch.Position(), e.Err))
	}
}

// rewind drops a partition's buffer, to fetch it again from where the reader is.
// The reader may be further by now; it skips what it has seen.
func (l *Loop) rewind(p *partition) {
	p.sub.Feed.DropChunks(p.lease)
	p.sub.Feed.WakeReader()
	l.fetcher.Rewind(p.fetch, p.lease.Snapshot(0).Reached)
	l.again = true
}

// shed drops the buffers of the chosen partitions.
func (l *Loop) shed(sub *subscription, chosen func(*partition) bool) {
	for _, p := range l.partitions() {
		if p.sub == sub && p.fetch.Buffered() && chosen(p) {
			l.rewind(p)
		}
	}
}

// makeRoom drops the buffers of paused and stuck partitions while others wait
// for the room. It looks once a second, and at once after a Pause.
func (l *Loop) makeRoom(sub *subscription) {
	if !sub.share.Starved || sub.phase != feed.PhaseRunning {
		return
	}
	if sub.hasPaused {
		sub.hasPaused = false
		l.shed(sub, func(p *partition) bool { return p.lease.Gate()&lease.Paused != 0 })
	}
	if l.now.Before(sub.shedAt) {
		return
	}
	sub.shedAt = l.now.Add(stuckAfter)
	l.shed(sub, func(p *partition) bool {
		was := p.stuckAt
		p.stuckAt = p.lease.Taken()
		stuck := p.lease.BackPressured() && p.stuckAt == was
		if stuck {
			l.fetcher.SetClogged(p.fetch, true)
		}
		return stuck || p.lease.Gate()&lease.Paused != 0
	})
}
