package background

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/coordinator"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/offsets"
	"github.com/kloop/kloop/internal/wire"
)

// lookups holds the callers that wait for a broker: for metadata, for the offsets
// of a log, or for committed offsets.
type lookups struct {
	*state
	report    *reporter
	coord     *coordinator.Client
	refresh   *offsetRefresh
	omissions offsets.Omissions

	callers   []*caller
	metadata  []*metadataLookup
	offsets   []*offsetsLookup
	committed []*committedLookup
}

// caller is a call of the application that has no answer yet.
type caller struct {
	abandoned func() bool
	reply     func(error)
	deadline  time.Time
	err       error // the latest failure
	answered  bool
}

// metadataLookup waits for metadata that is newer than the call. Its topics stay
// wanted until the caller has its answer.
type metadataLookup struct {
	*caller
	topics    []string
	allTopics bool
	feed      *feed.Feed // of a Subscribe
	// then runs when the metadata has come, and is nil afterwards.
	then     func()
	seq      uint64
	failures int
}

// offsetsLookup waits for the fetcher to find positions, in partitions that it
// never fetches.
type offsetsLookup struct {
	*caller
	waiting map[*fetcher.Partition]bool
	found   map[kafka.TopicPartition]int64
}

func (l *lookups) addCaller(abandoned func() bool, reply func(error)) *caller {
	c := &caller{abandoned: abandoned, reply: reply, deadline: l.now.Add(requestTimeout)}
	l.callers = append(l.callers, c)
	return c
}

// answer ends a caller's lookups. Only the first answer counts.
func (l *lookups) answer(c *caller, err error) {
	if c.answered {
		return
	}
	c.answered, l.resubscribe, l.again = true, true, true
	for _, q := range l.offsets {
		if q.caller == c {
			for fp := range q.waiting {
				l.fetcher.Remove(fp)
			}
		}
	}
	l.callers, l.metadata = unanswered(l.callers), unanswered(l.metadata)
	l.offsets, l.committed = unanswered(l.offsets), unanswered(l.committed)
	c.reply(err)
}

func (c *caller) isAnswered() bool { return c.answered }

// unanswered returns a new slice, so that a loop over the old one may answer.
func unanswered[T interface{ isAnswered() bool }](all []T) []T {
	return slices.DeleteFunc(slices.Clone(all), T.isAnswered)
}

// expire ends the lookups whose callers have left or whose time is up.
func (l *lookups) expire() {
	for _, c := range l.callers {
		if c.abandoned() {
			c.reply = func(error) {}
			l.answer(c, nil)
		} else if l.reached(c.deadline) {
			l.answer(c, errors.Join(fmt.Errorf("kloop: no answer within %v", requestTimeout), c.err, l.coord.Err()))
		}
	}
}

func (l *lookups) wake(alarm *backoff.Alarm) {
	for _, c := range l.callers {
		alarm.Add(c.deadline)
	}
	for _, q := range l.committed {
		alarm.Add(q.retry.At())
	}
}

func (l *lookups) awaitMetadata(q *metadataLookup) {
	q.seq, l.resubscribe = l.cluster.RefreshNow(), true
	l.metadata = append(l.metadata, q)
}

func (l *lookups) onMetadata(req *metadata.Request) {
	for _, q := range l.metadata {
		if then := q.then; then != nil && req.Seq >= q.seq && !q.abandoned() {
			q.then = nil
			then()
		}
	}
}

// onMetadataFailed fails the callers for whom every broker has been tried. A
// failure that may pass gets a second try even with one broker.
func (l *lookups) onMetadataFailed(req *metadata.Request, err error) {
	for _, q := range l.metadata {
		if q.then == nil || req.Seq < q.seq {
			continue
		}
		q.failures++
		if !wire.Permanent(q.err) {
			q.err = err
		}
		if q.failures >= l.cluster.Brokers() && (q.failures > 1 || wire.Permanent(q.err)) {
			l.answer(q.caller, q.err)
		} else {
			l.cluster.RefreshNow()
		}
	}
}

// failSubscribes fails the Subscribe that waits for a feed, or all for a nil feed.
func (l *lookups) failSubscribes(f *feed.Feed, err error) {
	for _, q := range l.metadata {
		if q.feed != nil && (f == nil || q.feed == f) {
			l.answer(q.caller, err)
		}
	}
}

// partitionCount returns the number of a topic's partitions, or why it has none.
func (l *lookups) partitionCount(topic string) (int, error) {
	switch t := l.cluster.Topic(topic); {
	case t != nil && t.Err != nil:
		return 0, &fault.Topic{Topic: topic, Err: t.Err}
	case !t.Exists():
		return 0, &fault.Topic{Topic: topic, Err: sarama.ErrUnknownTopicOrPartition}
	default:
		return len(t.Leaders), nil
	}
}

func (l *lookups) onPartitions(e events.Partitions) {
	var tps []kafka.TopicPartition
	c := l.addCaller(e.Abandoned, func(err error) { e.Send(tps, err) })
	l.awaitMetadata(&metadataLookup{caller: c, topics: []string{e.Topic}, then: func() {
		n, err := l.partitionCount(e.Topic)
		for i := range n {
			tps = append(tps, kafka.TopicPartition{Topic: e.Topic, Partition: int32(i)})
		}
		l.answer(c, err)
	}})
}

func (l *lookups) onOffsets(e events.Offsets) {
	q := &offsetsLookup{waiting: map[*fetcher.Partition]bool{}, found: map[kafka.TopicPartition]int64{}}
	if len(e.Partitions) == 0 {
		e.Send(q.found, nil)
		return
	}
	var topics []string
	for _, tp := range e.Partitions {
		topics = append(topics, tp.Topic)
	}
	q.caller = l.addCaller(e.Abandoned, func(err error) { e.Send(q.found, err) })
	l.offsets = append(l.offsets, q)
	l.awaitMetadata(&metadataLookup{caller: q.caller, topics: sortedSet(topics), then: func() {
		for _, tp := range e.Partitions {
			n, err := l.partitionCount(tp.Topic)
			if err == nil && int(tp.Partition) >= n {
				err = tp.Fault(-1, sarama.ErrUnknownTopicOrPartition)
			}
			if err != nil {
				l.answer(q.caller, err)
				return
			}
			fp := l.fetcher.Add(fetcher.Spec{TopicPartition: tp, From: kafka.At(e.Timestamp)})
			fp.Start()
			q.waiting[fp] = true
		}
	}})
}

func (l *lookups) onPlaced(placed fetcher.Placed) {
	for _, q := range l.offsets {
		if fp := placed.Partition; q.waiting[fp] {
			q.found[fp.TopicPartition] = placed.Offset
			delete(q.waiting, fp)
			l.fetcher.Remove(fp)
			if len(q.waiting) == 0 {
				l.answer(q.caller, nil)
			}
		}
	}
}

func (l *lookups) onFetcherFailed(f fetcher.Failure, err error) {
	for _, q := range l.offsets {
		if q.waiting[f.Partition] {
			q.err = err
			if f.Decision {
				l.answer(q.caller, err)
			}
		}
	}
}
