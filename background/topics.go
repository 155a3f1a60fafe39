package background

import (
	"cmp"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/wire"
)

const (
	// deletedAfter is how long a topic must be missing to count as deleted. A
	// broker that has just started may not know it yet.
	deletedAfter = 2 * time.Second
	// maxCommitHold is how long commits wait for metadata about a topic.
	maxCommitHold = 250 * time.Millisecond
	// forgetAfter is how long the position in a topic is kept once the topic is
	// neither known nor named by a subscription.
	forgetAfter = 10 * time.Minute
)

// topicWatch keeps the metadata fresh, and acts on topics that are missing,
// deleted or made again.
type topicWatch struct {
	*state
	report    *reporter
	net       *network
	lifecycle *lifecycle
	lookups   *lookups
	// groupTopics are those that a classic leader must know for the whole group.
	groupTopics []string
	commitHolds map[string]commitHold
}

// commitHold keeps a topic's commits back until metadata shows that it is still
// the same topic. Before Kafka 4.2 a commit names it, and would land on a new one.
type commitHold struct {
	seq   uint64 // of the first metadata request that can tell
	until time.Time
}

func newTopicWatch(s *state, report *reporter, net *network, lifecycle *lifecycle, lookups *lookups) *topicWatch {
	return &topicWatch{state: s, report: report, net: net, lifecycle: lifecycle, lookups: lookups, commitHolds: map[string]commitHold{}}
}

// topicIsMissing reports whether a partition's topic is missing, but not yet for
// long enough to count as deleted. A classic group must not rebalance on that: the
// revocation would have no commit.
func (s *state) topicIsMissing(p *partition) bool {
	return !p.deleted && s.cluster.Topic(p.Topic).Missing()
}

// holdCommits is called for a topic that may have been deleted.
func (w *topicWatch) holdCommits(topic string) {
	if _, held := w.commitHolds[topic]; !held {
		w.commitHolds[topic] = commitHold{w.cluster.RefreshNow(), w.now.Add(maxCommitHold)}
		w.applyCommitHolds()
	}
}

func (w *topicWatch) expireCommitHolds() {
	before := len(w.commitHolds)
	maps.DeleteFunc(w.commitHolds, func(_ string, h commitHold) bool { return w.reached(h.until) })
	if len(w.commitHolds) < before {
		w.applyCommitHolds()
	}
}

func (w *topicWatch) applyCommitHolds() {
	for _, p := range w.parts.all() {
		_, held := w.commitHolds[p.Topic]
		p.commit.Held = held || w.cluster.Topic(p.Topic).Missing()
	}
}

func (w *topicWatch) setGroupTopics(topics []string) {
	if !slices.Equal(topics, w.groupTopics) {
		w.groupTopics = slices.Clone(topics)
		w.updateWanted()
	}
}

// updateWanted tells the cluster which topics matter.
func (w *topicWatch) updateWanted() {
	topics, all := slices.Clone(w.groupTopics), false
	for _, sub := range w.subs.list {
		topics, all = append(topics, sub.Topics...), all || sub.Match != nil
	}
	for _, q := range w.lookups.metadata {
		topics, all = append(topics, q.topics...), all || q.allTopics
	}
	if all {
		// A reply for all topics only leaves a deleted one out.
		for _, p := range w.parts.all() {
			topics = append(topics, p.Topic)
		}
	}
	w.cluster.Want(sortedSet(topics), all)
	age := w.assignment.rules().metadataAge
	if w.subs.has(func(sub *subscription) bool { return sub.WholeTopic != nil }) {
		age = classicMetadataAge // only metadata shows AssignTopic its new partitions
	}
	w.cluster.MaxAge = cmp.Or(w.cfg.MetadataMaxAge, age)
}

// refresh sends the Metadata request that is due.
func (w *topicWatch) refresh() {
	if w.resubscribe {
		w.again = true // the wanted topics must be brought up to date first
		return
	}
	if len(w.subs.list)+len(w.lookups.callers) == 0 {
		return
	}
	if req := w.cluster.Next(w.now); req != nil {
		to := wire.Endpoint{Addr: req.Addr, Kind: wire.ConnControl}
		w.net.Send(to, req.Call, func(_ time.Time, reply wire.Reply) { w.onMetadata(req, reply) })
	}
}

func (w *topicWatch) wake(alarm *backoff.Alarm) {
	w.cluster.Wake(alarm)
	for _, h := range w.commitHolds {
		alarm.Add(h.until)
	}
}

func (w *topicWatch) onMetadata(req *metadata.Request, reply wire.Reply) {
	gone, err := w.cluster.Handle(w.now, req, reply)
	if errors.Is(err, metadata.ErrSuperseded) {
		return
	}
	if errors.Is(err, sarama.ErrRebootstrapRequired) {
		w.fetcher.Reroute() // no leader has an address now
	}
	if err != nil {
		w.report.last = err
		w.lookups.onMetadataFailed(req, err)
		return
	}
	for _, addr := range gone {
		w.net.Drop(wire.Endpoint{Addr: addr, Kind: wire.ConnControl})
		w.net.Drop(wire.Endpoint{Addr: addr, Kind: wire.ConnFetch})
	}
	maps.DeleteFunc(w.commitHolds, func(_ string, h commitHold) bool { return req.Seq >= h.seq })
	w.applyCommitHolds()
	w.revokeDeleted()
	maps.DeleteFunc(w.parts.released, func(tp kafka.TopicPartition, last lastPosition) bool {
		return w.reached(last.at.Add(forgetAfter)) && !w.cluster.Topic(tp.Topic).Exists() && w.subs.namedBy(tp.Topic) == nil
	})
	w.fetcher.Reroute()
	w.lookups.onMetadata(req)
	for _, sub := range w.subs.list {
		if sub.wantsPartitions() {
			w.checkTopics(sub)
		}
	}
	w.resubscribe, w.reassign = true, true
	if leader := w.assignment.rules().leader; leader != nil && !slices.ContainsFunc(w.parts.all(), w.topicIsMissing) {
		counts := map[string]int32{}
		for _, name := range w.cluster.Names() {
			counts[name] = int32(len(w.cluster.Topic(name).Leaders))
		}
		leader.Metadata(req.Sent, req.Topics, counts)
	}
}

// revokeDeleted revokes the partitions of topics that are gone, with no commit.
func (w *topicWatch) revokeDeleted() {
	for _, p := range w.parts.all() {
		t := w.cluster.Topic(p.Topic)
		if t.Missing() {
			w.cluster.Refresh()
		}
		replaced := t.Exists() && metadata.Differ(t.ID, p.commit.TopicID)
		if !p.deleted && (replaced || t.Missing() && w.now.Sub(t.MissingSince) >= deletedAfter) {
			w.report.warn("a topic has been deleted", &fault.Topic{Topic: p.Topic, Err: sarama.ErrUnknownTopicOrPartition})
			w.lifecycle.revokeDeleted(p)
		}
	}
}

// checkTopics reports a subscription's topics that cannot be read, and keeps asking.
func (w *topicWatch) checkTopics(sub *subscription) {
	var missing []string
	for _, name := range sub.Topics {
		switch t := w.cluster.Topic(name); {
		case t.Missing():
			missing = append(missing, name)
		case t != nil && t.Err != nil:
			w.cluster.Refresh()
			if errors.Is(t.Err, sarama.ErrTopicAuthorizationFailed) {
				w.report.toReader(sub, nil, "topic "+name, &fault.Topic{Topic: name, Err: t.Err})
			}
		}
	}
	for tp := range sub.From {
		if t := w.cluster.Topic(tp.Topic); t.Exists() && int(tp.Partition) >= len(t.Leaders) {
			missing = append(missing, tp.String())
		}
	}
	missing = sortedSet(missing)
	if len(missing) > 0 {
		w.cluster.Refresh()
		if !slices.Equal(missing, sub.missing) {
			w.report.log.Warn("a topic or partition does not exist; it will be read once it does", slog.Any("missing", missing))
		}
	}
	sub.missing = missing
}
