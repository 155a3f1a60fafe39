package replay

import (
	"errors"
	"slices"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/tests/history"
)

// reader is the application's side of the feed, a step at a time.
type reader struct {
	writer    *feed.Writer
	feed      *feed.Reader
	leases    map[*lease.Progress]int64
	line      []*lease.Progress // those that may have chunks, in turn
	announced [partitions]bool

	holding *history.Event
	lease   *lease.Progress // of holding

	calling *feed.Callback
	told    []history.Partition // by calling
}

var callbackOps = map[feed.CallbackKind]history.Op{
	feed.OnAssigned: history.OnAssigned, feed.OnRevoked: history.OnRevoked,
	feed.OnLost: history.OnLost, feed.OnGap: history.OnGap,
}

// read takes one step, and reports whether there was one to take.
func (r *run) read() bool {
	switch callbacks := r.feed.Callbacks(); {
	case r.holding != nil:
		r.holding.Kind = history.Done
		r.record(*r.holding)
		if !r.lease.Mark(r.holding.Offset + 1) {
			r.reach("refused mark")
		}
		r.holding = nil
	case r.calling != nil:
		r.endCallback()
	case r.feed.TakeState().Probed:
		r.port.Post(events.ReaderAlive{Feed: &r.feed.Feed})
	case len(callbacks) > 0:
		r.beginCallback(callbacks[0])
	default:
		return r.take()
	}
	return true
}

// nextChunk returns a chunk of the next ready lease in turn.
func (r *reader) nextChunk() (*lease.Progress, *feed.Chunk) {
	for l := r.feed.NextArrival(); l != nil; l = r.feed.NextArrival() {
		if !slices.Contains(r.line, l) {
			r.line = append(r.line, l)
		}
	}
	for len(r.line) > 0 {
		l := r.line[0]
		r.line = r.line[1:]
		if c := r.feed.Head(l); c != nil && l.Ready() {
			r.line = append(r.line, l)
			return l, c
		}
	}
	return nil, nil
}

func (r *run) take() bool {
	lease, c := r.nextChunk()
	if c == nil {
		return false
	}
	cursor := &lease.Cursor
	if !cursor.Started {
		cursor.Started, cursor.Next = true, c.From
		r.leases[lease] = int64(len(r.leases) + 1)
	}
	if cursor.Next >= c.End || c.Buf == nil { // the latter is a gap
		if c.End > cursor.Next {
			cursor.Next = c.End
			lease.Pass(cursor.LastEnd, c.End)
		}
		r.feed.Finish(c)
		r.port.Enqueue(events.ChunkRead{Chunk: c})
		r.port.WakeIfStarved()
		return true
	}
	r.lease = lease
	r.holding = &history.Event{Kind: history.Deliver, Partition: name(lease.Partition), Offset: cursor.Next, Lease: r.leases[lease]}
	r.record(*r.holding)
	cursor.Next++
	cursor.LastEnd = cursor.Next
	lease.Take(cursor.Next)
	return true
}

func (r *run) beginCallback(cb *feed.Callback) {
	r.feed.Claim(cb)
	r.calling, r.told = cb, nil
	for _, tp := range cb.Partitions {
		if cb.Kind == feed.OnAssigned || r.announced[tp.Partition] {
			r.told = append(r.told, name(tp.Partition))
		}
		r.announced[tp.Partition] = r.announced[tp.Partition] && cb.Kind == feed.OnGap
	}
	if len(r.told) == 0 {
		return
	}
	e := history.Event{Kind: history.Call, G: 1, Op: callbackOps[cb.Kind], Partitions: r.told}
	if cb.Kind == feed.OnGap {
		e.Partition, e.Partitions, e.Offset, e.End = r.told[0], nil, cb.Gap.From, cb.Gap.To
	}
	r.reach(string(e.Op))
	r.record(e)
}

func (r *run) endCallback() {
	cb := r.calling
	r.calling = nil
	end := history.Event{Kind: history.Return, G: 1, Overdue: cb.Ctx.Err() != nil}
	var err error
	if r.faulty && r.rand.IntN(6) == 0 {
		r.reach("failed callback")
		err = errors.New("refused")
		end.Err = err.Error()
	}
	if end.Overdue {
		r.reach("overdue callback")
	}
	if len(r.told) > 0 {
		r.record(end)
	}
	for _, p := range r.told {
		r.announced[p.Index] = r.announced[p.Index] || cb.Kind == feed.OnAssigned && err == nil
	}
	r.port.Post(events.CallbackDone{Callback: cb, Err: err})
}
