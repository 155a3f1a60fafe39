package background

import (
	"errors"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/wire"
	"github.com/kloop/kloop/membership"
)

const (
	// Under the classic protocol only metadata shows new partitions and topics.
	classicMaxAge = 15 * time.Second
	defaultMaxAge = 5 * time.Minute
	// deletedAfter is how long a topic must be missing to count as deleted. A
	// broker that has just started may not know it yet.
	deletedAfter = 2 * time.Second
	// doubtLimit is how long commits wait for metadata about a doubted topic.
	doubtLimit = 250 * time.Millisecond
)

// doubt holds a topic's commits back until metadata shows that it is still the
// same topic. Before Kafka 4.2 a commit names it, and would land on a new one.
type doubt struct {
	seq   uint64
	until time.Time
}

func (l *Loop) doubt(topic string) {
	if _, known := l.doubts[topic]; known {
		return
	}
	l.doubts[topic] = doubt{l.cluster.RefreshNow(), l.now.Add(doubtLimit)}
	l.holdCommits()
}

func (l *Loop) expireDoubts() {
	n := len(l.doubts)
	if maps.DeleteFunc(l.doubts, func(_ string, d doubt) bool { return !l.now.Before(d.until) }); len(l.doubts) < n {
		l.holdCommits()
	}
}

func (l *Loop) holdCommits() {
	for _, p := range l.partitions() {
		_, doubted := l.doubts[p.Topic]
		p.commit.Held = doubted || l.cluster.Topic(p.Topic).Missing()
	}
}

// wantMetadata tells the cluster which topics matter.
func (l *Loop) wantMetadata() {
	topics, all := slices.Clone(l.watched), false
	for _, sub := range l.subs {
		topics, all = append(topics, sub.Topics...), all || sub.Match != nil
	}
	for _, q := range l.queries {
		topics, all = append(topics, q.topics...), all || q.all
	}
	if all {
		// A reply for all topics only leaves a deleted one out.
		for _, p := range l.partitions() {
			topics = append(topics, p.Topic)
		}
	}
	l.cluster.Want(sortedSet(topics), all)
	switch {
	case l.cfg.MetadataMaxAge > 0:
		l.cluster.MaxAge = l.cfg.MetadataMaxAge
	case l.classic && l.member != nil:
		l.cluster.MaxAge = classicMaxAge
	default:
		l.cluster.MaxAge = defaultMaxAge
	}
}

func (l *Loop) refreshMetadata() {
	if l.resubscribe || len(l.subs)+len(l.queries) == 0 {
		l.again = l.again || l.resubscribe
		return
	}
	if req := l.cluster.Next(l.now); req != nil {
		l.send(wire.Endpoint{Addr: req.Addr, Lane: wire.LaneControl}, req.Call, func(reply wire.Reply) { l.onMetadata(req, reply) })
	}
}

func (l *Loop) onMetadata(req *metadata.Request, reply wire.Reply) {
	gone, err := l.cluster.Handle(l.now, req, reply)
	if err != nil {
		l.noMetadata(req, err)
		return
	}
	for _, addr := range gone {
		l.io.Drop(wire.Endpoint{Addr: addr, Lane: wire.LaneControl})
		l.io.Drop(wire.Endpoint{Addr: addr, Lane: wire.LaneFetch})
	}
	maps.DeleteFunc(l.doubts, func(_ string, d doubt) bool { return req.Seq >= d.seq })
	l.holdCommits()
	l.revokeDeleted()
	l.fetcher.Reroute()
	for _, q := range slices.Clone(l.queries) {
		if then := q.onMetadata; then != nil && req.Seq >= q.seq && !q.abandoned() {
			q.onMetadata = nil
			then()
		}
	}
	l.checkTopics()
	l.resubscribe, l.reassign = true, true
	if leader, ok := l.member.(membership.Leader); ok && !slices.ContainsFunc(l.partitions(), l.vanishing) {
		counts := map[string]int32{}
		for _, name := range l.cluster.Names() {
			counts[name] = int32(len(l.cluster.Topic(name).Leaders))
		}
		leader.Metadata(req.Sent, req.Topics, counts)
	}
}

// vanishing reports whether a partition's topic is missing, but not yet for long
// enough to count as deleted. A classic group must not rebalance on that: the
// revocation would have no commit.
func (l *Loop) vanishing(p *partition) bool {
	return !p.deleted && l.cluster.Topic(p.Topic).Missing()
}

// noMetadata fails the callers for whom every broker has been tried. A failure
// that may pass gets a second try even with one broker.
func (l *Loop) noMetadata(req *metadata.Request, err error) {
	l.reports.last = err
	for _, q := range slices.Clone(l.queries) {
		if q.onMetadata == nil || req.Seq < q.seq {
			continue
		}
		if q.failures++; !wire.Permanent(q.err) {
			q.err = err
		}
		if q.failures >= l.cluster.Brokers() && (q.failures > 1 || wire.Permanent(q.err)) {
			l.answer(q, q.err)
		} else {
			l.cluster.RefreshNow()
		}
	}
}

// revokeDeleted revokes the partitions of topics that are gone, with no commit.
func (l *Loop) revokeDeleted() {
	for _, p := range l.partitions() {
		t := l.cluster.Topic(p.Topic)
		if t.Missing() {
			l.cluster.Refresh()
		}
		replaced := t.Exists() && metadata.Differ(t.ID, p.fetch.TopicID)
		if !p.deleted && (replaced || t.Missing() && l.now.Sub(t.MissingSince) >= deletedAfter) {
			p.deleted = true
			l.recall(p, sarama.ErrUnknownTopicOrPartition)
			l.warn("deleted "+p.Topic, "a topic has been deleted", &fault.Topic{Topic: p.Topic, Err: sarama.ErrUnknownTopicOrPartition})
			l.revoke(p, l.rebalanceLimits(p.sub))
		}
	}
}

// checkTopics reports the subscribed topics that cannot be read, and keeps asking.
func (l *Loop) checkTopics() {
	for _, sub := range l.subs {
		if !sub.wants() {
			continue
		}
		for _, name := range sub.Topics {
			if t := l.cluster.Topic(name); t != nil && t.Err != nil {
				l.cluster.Refresh()
				if errors.Is(t.Err, sarama.ErrTopicAuthorizationFailed) {
					l.report(sub, nil, "topic "+name, &fault.Topic{Topic: name, Err: t.Err})
				}
			}
		}
		missing := l.missing(sub)
		if len(missing) > 0 {
			l.cluster.Refresh()
		}
		if len(missing) > 0 && !slices.Equal(missing, sub.missing) {
			l.log.Warn("a topic or partition does not exist; it will be read once it does", slog.Any("missing", missing))
		}
		sub.missing = missing
	}
}

// missing lists what a subscription names and the cluster lacks.
func (l *Loop) missing(sub *subscription) (names []string) {
	for _, name := range sub.Topics {
		if l.cluster.Topic(name).Missing() {
			names = append(names, name)
		}
	}
	for tp := range sub.From {
		if t := l.cluster.Topic(tp.Topic); t.Exists() && int(tp.Partition) >= len(t.Leaders) {
			names = append(names, tp.String())
		}
	}
	return sortedSet(names)
}
