package background

import (
	"errors"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/coordinator"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/offsets"
	"github.com/kloop/kloop/internal/wire"
)

// committedLookup waits for a group's committed offsets.
type committedLookup struct {
	*caller
	waiting []kafka.TopicPartition
	found   map[kafka.TopicPartition]kafka.Checkpoint
	retry   backoff.Timer
}

func (l *lookups) onCommitted(e events.Committed) {
	q := &committedLookup{waiting: e.Partitions, found: map[kafka.TopicPartition]kafka.Checkpoint{}}
	if len(e.Partitions) == 0 {
		for _, p := range l.parts.filter((*partition).live) {
			q.waiting = append(q.waiting, p.TopicPartition)
		}
	}
	switch {
	case l.cfg.Member.Group == "":
		e.Done(fault.ErrNoGroup)
	case len(q.waiting) == 0:
		e.Send(q.found, nil)
	default:
		q.caller = l.addCaller(e.Abandoned, func(err error) { e.Send(q.found, err) })
		l.committed = append(l.committed, q)
	}
}

// sendCommitted asks for the committed offsets that partitions, callers and the
// refresh wait for, and reports whether there were any.
func (l *lookups) sendCommitted() bool {
	refreshing, tps := l.refresh.TakeDue(l.now)
	starting := l.fetcher.WantsCommitted(l.now)
	for _, asked := range starting {
		tps = append(tps, asked.Partition.TopicPartition)
	}
	var due []*committedLookup
	for _, q := range l.committed {
		if q.retry.Due(l.now) {
			due, tps = append(due, q), append(tps, q.waiting...)
		}
	}
	if len(tps) == 0 {
		return false
	}
	lookup := offsets.NewLookup(l.cfg.Member.Group, tps)
	l.coord.Send(l.now, coordinator.Request{Call: lookup.Call, Kind: wire.ConnCoordinator}, func(now time.Time, reply wire.Reply) {
		found, rediscover := lookup.Read(reply, l.omissions)
		if rediscover {
			l.coord.Rediscover()
		}
		for _, asked := range starting {
			tp := asked.Partition.TopicPartition
			f := found[tp]
			if asked.Stands() && f.Err == nil && asked.Partition.PreviousTopic == nil {
				p := l.parts.get(tp)
				p.setCommitted(f.Checkpoint)
				p.loadRanges(f.Checkpoint)
			}
			f.Err = fault.DeniedBy(l.coord.Addr(), f.Err)
			l.fetcher.Committed(now, asked, f)
		}
		l.refresh.Found(refreshing, found)
		for _, q := range unanswered(due) {
			l.takeCommitted(q, found)
		}
	})
	return true
}

func (l *lookups) takeCommitted(q *committedLookup, found map[kafka.TopicPartition]offsets.Found) {
	var again []kafka.TopicPartition
	for _, tp := range q.waiting {
		f, p := found[tp], l.parts.get(tp)
		switch {
		case f.Err == nil && f.Offset >= 0:
			q.found[tp] = offsets.WithoutRanges(f.Checkpoint)
		case f.Err == nil:
		case errors.Is(f.Err, sarama.ErrUnknownTopicOrPartition) && (p == nil || p.deleted):
		case f.Retry:
			q.err, again = tp.Fault(-1, f.Err), append(again, tp)
		default:
			l.answer(q.caller, tp.Fault(-1, f.Err))
			return
		}
	}
	q.waiting = again
	q.retry.Fail(l.now)
	if len(again) == 0 {
		l.answer(q.caller, nil)
	}
}

// coordinatorRefused takes a failure to find the coordinator that no retry can cure.
func (l *lookups) coordinatorRefused(err error) {
	if errors.Is(err, sarama.ErrGroupAuthorizationFailed) {
		l.report.toAllReaders("group", err)
	}
	for _, q := range l.committed {
		l.answer(q.caller, err)
	}
}
