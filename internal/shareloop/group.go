package shareloop

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/coordinator"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/wire"
)

// sessionTimeout is the least that a broker allows a share group by default.
const sessionTimeout = 45 * time.Second

// group works out which partitions to fetch, and from whom: it keeps the topics,
// their metadata and the member's place in the group.
type group struct {
	net     *network
	log     *reporter
	reader  Reader
	cluster *metadata.Cluster
	coord   *coordinator.Client
	member  *share.Member

	topics []string
	// calls are the waiting calls of Subscribe. The first is being served.
	calls []*subscribeCall
	// changed is set when the partitions to fetch may have changed.
	changed bool

	// A member that does not read would keep partitions from the others, so it is
	// away from the group once it has not been seen for maxAway.
	maxAway time.Duration
	seenAt  time.Time
	away    bool
	left    bool // for good
}

// setTopics subscribes the member to topics, which may be none.
func (g *group) setTopics(now time.Time, topics []string) {
	g.topics, g.changed, g.seenAt, g.away = topics, true, now, false
	g.member.Subscribe(topics)
	g.reader.SetTopics(topics)
	g.reader.SetFatal(nil)
}

// readerSeen notes that the application reads.
func (g *group) readerSeen(now time.Time) {
	g.seenAt = now
	if g.away && !g.left {
		g.away = false
		g.member.Subscribe(g.topics)
	}
}

// leave takes the member out of the group for good.
func (g *group) leave(now, by time.Time) {
	g.left = true
	g.member.Subscribe(nil)
	g.coord.SetDeadline(now, by.Add(-minLeave), by)
	g.coord.AllowReplacement()
}

// tick sends the requests that are due.
func (g *group) tick(now time.Time) {
	g.serveCalls(now)
	if g.member.Joined() && !now.Before(g.seenAt.Add(g.maxAway)) {
		g.away = true
		g.member.Subscribe(nil)
		g.log.warn("leaving the group until the application reads again",
			fmt.Errorf("no record was asked for within the max poll interval of %v", g.maxAway))
	}
	g.refreshMetadata(now)
	g.coord.Tick(now, sessionTimeout, g.member.Active())
	if !g.coord.CanSend(wire.ConnCoordinator) {
		return
	}
	isJoin := g.member.Status().Epoch == 0 && !g.left
	if call := g.member.Next(now); call != nil {
		g.coord.Send(now, coordinator.Request{Call: *call, Kind: wire.ConnCoordinator, Joining: isJoin}, g.onHeartbeat)
	}
}

func (g *group) onHeartbeat(now time.Time, reply wire.Reply) {
	verdict := g.member.Handle(now, reply)
	g.changed = true
	err := fault.DeniedBy(g.coord.Addr(), g.member.Status().Err)
	switch verdict {
	case share.Accepted:
	case share.Retrying:
		g.warnOnceJoined(err)
	case share.Rediscover:
		g.coord.Rediscover()
		if wire.Permanent(err) {
			g.refused(err)
		} else if !errors.Is(err, wire.ErrDropped) {
			g.warnOnceJoined(err)
		}
	case share.Refused:
		g.refused(err)
	case share.Failed:
		if !g.refuseJoin(now, err) {
			g.log.warn("the consumer has lost its group for good", err)
			g.reader.SetFatal(err)
		}
	}
}

// warnOnceJoined leaves out what a new cluster says while it sets its coordinator up.
func (g *group) warnOnceJoined(err error) {
	starting := fault.Is(err, sarama.ErrOffsetsLoadInProgress, sarama.ErrNotCoordinatorForConsumer, sarama.ErrConsumerCoordinatorNotAvailable)
	if !starting || !g.member.Status().LastHeartbeat.IsZero() {
		g.log.warn("a heartbeat failed; retrying", err)
	}
}

// refused gives a refusal to the Subscribe that caused it, or else to the reader.
func (g *group) refused(err error) {
	if !g.refuseJoin(g.log.now, err) {
		g.log.report(err)
	}
}

func (g *group) refreshMetadata(now time.Time) {
	wanted := g.topics
	if len(g.calls) > 0 {
		wanted = slices.Compact(slices.Sorted(slices.Values(slices.Concat(wanted, g.calls[0].Topics))))
	}
	if len(wanted) == 0 {
		return
	}
	g.cluster.Want(wanted, false)
	req := g.cluster.Next(now)
	if req == nil {
		return
	}
	g.net.Send(wire.Endpoint{Addr: req.Addr, Kind: wire.ConnControl}, req.Call, func(now time.Time, reply wire.Reply) {
		gone, err := g.cluster.Handle(now, req, reply)
		for _, addr := range gone {
			g.net.Drop(wire.Endpoint{Addr: addr, Kind: wire.ConnControl})
		}
		switch {
		case errors.Is(err, metadata.ErrSuperseded):
		case g.callHearsMetadata(now, req, err):
		case err == nil:
			g.checkTopics()
		case wire.Permanent(err):
			g.log.report(err)
		default:
			g.log.warn("a metadata request failed; retrying", err)
		}
		g.changed = g.changed || err == nil
	})
}

// checkTopics reports the topics that cannot be read.
func (g *group) checkTopics() {
	if err := g.refusedTopic(g.topics); err != nil {
		g.log.report(err)
		g.cluster.Refresh()
	}
	if missing := g.missingTopics(); len(missing) > 0 {
		g.log.warn("a topic does not exist; it is read once it appears",
			&fault.Topic{Topic: missing[0], Err: sarama.ErrUnknownTopicOrPartition})
	}
}

func (g *group) refusedTopic(topics []string) error {
	for _, name := range topics {
		if t := g.cluster.Topic(name); t != nil && fault.Is(t.Err, sarama.ErrTopicAuthorizationFailed, sarama.ErrInvalidTopic) {
			return &fault.Topic{Topic: name, Err: t.Err}
		}
	}
	return nil
}

func (g *group) missingTopics() []string {
	return slices.DeleteFunc(slices.Clone(g.topics), func(name string) bool { return !g.cluster.Topic(name).Missing() })
}

// takeTargets returns the partitions to fetch, if they may have changed. It asks
// for metadata while that lacks one of them or its leader.
func (g *group) takeTargets() (targets []share.Target, changed bool) {
	if !g.changed {
		return nil, false
	}
	g.changed = false
	for _, id := range g.member.Assignment() {
		name := g.cluster.Name(id.TopicID)
		if name == "" {
			g.cluster.Refresh()
		}
		if !slices.Contains(g.topics, name) {
			continue
		}
		leader := g.cluster.Leader(kafka.TopicPartition{Topic: name, Partition: id.Index}, id.TopicID)
		if leader.Node < 0 {
			g.cluster.Refresh()
		}
		targets = append(targets, share.Target{Topic: name, PartitionID: id, Leader: g.cluster.Addr(leader.Node)})
	}
	return targets, true
}

func (g *group) wake(alarm *backoff.Alarm) {
	g.cluster.Wake(alarm)
	g.coord.Wake(alarm)
	g.member.Wake(alarm)
	alarm.Add(g.seenAt.Add(g.maxAway))
	if len(g.calls) > 0 {
		alarm.Add(g.calls[0].deadline)
	}
}
