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
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/offsets"
)

// patience is how long a call that needs a broker is retried.
const patience = time.Minute

// query is a caller that waits for a broker.
type query struct {
	abandoned func() bool
	reply     func(error)
	deadline  time.Time
	retry     backoff.Timer
	err       error // the latest failure
	answered  bool

	// It waits for metadata from request seq on, if onMetadata is set.
	onMetadata func()
	topics     []string
	all        bool
	seq        uint64
	failures   int
	feed       *feed.Feed // of a Subscribe

	// It waits for committed offsets, if onCommitted is set.
	onCommitted func(map[kafka.TopicPartition]offsets.Found)
	partitions  []kafka.TopicPartition

	// It waits for these to be placed.
	probes map[*fetcher.Partition]bool
	listed map[kafka.TopicPartition]int64
}

func (l *Loop) newQuery(topics []string, abandoned func() bool, reply func(error)) *query {
	q := &query{abandoned: abandoned, reply: reply, deadline: l.now.Add(patience), topics: topics}
	q.seq, l.resubscribe = l.cluster.RefreshNow(), true
	l.queries = append(l.queries, q)
	return q
}

func (l *Loop) answer(q *query, err error) {
	if q.answered {
		return
	}
	q.answered, l.resubscribe, l.again = true, true, true
	l.queries = slices.DeleteFunc(l.queries, func(other *query) bool { return other == q })
	for probe := range q.probes {
		l.fetcher.Remove(probe)
	}
	q.reply(err)
}

func (l *Loop) expireQueries() {
	for _, q := range slices.Clone(l.queries) {
		if q.abandoned() {
			q.reply = func(error) {}
			l.answer(q, nil)
		} else if !l.now.Before(q.deadline) {
			l.answer(q, errors.Join(fmt.Errorf("kloop: no answer within %v", patience), q.err, l.coord.err))
		}
	}
}

// refusedTopic returns the error of a topic that may not be read.
func (l *Loop) refusedTopic(topics []string) error {
	for _, name := range topics {
		if t := l.cluster.Topic(name); t != nil && fault.Is(t.Err, sarama.ErrTopicAuthorizationFailed, sarama.ErrInvalidTopic) {
			return &fault.Topic{Topic: name, Err: t.Err}
		}
	}
	return nil
}

// existing returns the number of a topic's partitions, or why it has none.
func (l *Loop) existing(topic string) (int, error) {
	t := l.cluster.Topic(topic)
	switch {
	case t != nil && t.Err != nil:
		return 0, &fault.Topic{Topic: topic, Err: t.Err}
	case !t.Exists():
		return 0, &fault.Topic{Topic: topic, Err: sarama.ErrUnknownTopicOrPartition}
	}
	return len(t.Leaders), nil
}

func (l *Loop) onPartitions(e events.Partitions) {
	var tps []kafka.TopicPartition
	q := l.newQuery([]string{e.Topic}, e.Abandoned, func(err error) { e.Send(tps, err) })
	q.onMetadata = func() {
		n, err := l.existing(e.Topic)
		for i := range n {
			tps = append(tps, kafka.TopicPartition{Topic: e.Topic, Partition: int32(i)})
		}
		l.answer(q, err)
	}
}

func (l *Loop) onOffsets(e events.Offsets) {
	listed := map[kafka.TopicPartition]int64{}
	if len(e.Partitions) == 0 {
		e.Send(listed, nil)
		return
	}
	var topics []string
	for _, tp := range e.Partitions {
		topics = append(topics, tp.Topic)
	}
	q := l.newQuery(sortedSet(topics), e.Abandoned, func(err error) { e.Send(listed, err) })
	q.probes, q.listed = map[*fetcher.Partition]bool{}, listed
	q.onMetadata = func() {
		for _, tp := range e.Partitions {
			n, err := l.existing(tp.Topic)
			if err == nil && int(tp.Partition) >= n {
				err = tp.Fault(-1, sarama.ErrUnknownTopicOrPartition)
			}
			if err != nil {
				l.answer(q, err)
				return
			}
			probe := l.fetcher.Add(fetcher.Spec{TopicPartition: tp, From: kafka.At(e.Timestamp)})
			l.fetcher.Start(probe)
			q.probes[probe] = true
		}
	}
}

// prober returns the query that a partition was added for, or nil.
func (l *Loop) prober(probe *fetcher.Partition) *query {
	if i := slices.IndexFunc(l.queries, func(q *query) bool { return q.probes[probe] }); i >= 0 {
		return l.queries[i]
	}
	return nil
}

func (l *Loop) probePlaced(q *query, placed fetcher.Placed) {
	q.listed[placed.Partition.TopicPartition] = placed.Offset
	delete(q.probes, placed.Partition)
	if l.fetcher.Remove(placed.Partition); len(q.probes) == 0 {
		l.answer(q, nil)
	}
}

func (l *Loop) onCommitted(e events.Committed) {
	if l.cfg.Member.Group == "" {
		e.Done(fault.ErrNoGroup)
		return
	}
	points := map[kafka.TopicPartition]kafka.Checkpoint{}
	tps := e.Partitions
	if len(tps) == 0 {
		parts, _ := l.ownedOrAll(nil)
		for _, p := range parts {
			tps = append(tps, p.TopicPartition)
		}
	}
	if len(tps) == 0 {
		e.Send(points, nil)
		return
	}
	q := &query{abandoned: e.Abandoned, reply: func(err error) { e.Send(points, err) }, deadline: l.now.Add(patience), partitions: tps}
	l.queries = append(l.queries, q)
	q.onCommitted = func(found map[kafka.TopicPartition]offsets.Found) {
		var again []kafka.TopicPartition
		for _, tp := range q.partitions {
			switch f := found[tp]; {
			case f.Err == nil && f.Offset >= 0:
				points[tp] = f.Checkpoint
			case f.Err == nil:
			case errors.Is(f.Err, sarama.ErrUnknownTopicOrPartition) && (l.parts[tp] == nil || l.parts[tp].deleted):
			case f.Retry:
				q.err, again = tp.Fault(-1, f.Err), append(again, tp)
			default:
				l.answer(q, tp.Fault(-1, f.Err))
				return
			}
		}
		q.retry.Fail(l.now)
		if q.partitions = again; len(again) == 0 {
			l.answer(q, nil)
		}
	}
}

func (l *Loop) wantsCommitted() bool {
	return slices.ContainsFunc(l.queries, func(q *query) bool { return q.onCommitted != nil })
}

func (l *Loop) failCommitted(err error) {
	for _, q := range slices.Clone(l.queries) {
		if q.onCommitted != nil {
			l.answer(q, err)
		}
	}
}
