package fetcher

import (
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
)

const (
	// replicaLease is how long a preferred follower is used before the leader is
	// asked again, which bounds the harm of one that lags in silence.
	replicaLease = time.Minute
	// replicaPause is how long fetches stay on the leaders after a follower fails.
	replicaPause = 30 * time.Second
)

// broker is the fetch state of one node.
type broker struct {
	node  int32
	slots []*slot // those served longest ago first
	index map[kafka.TopicPartition]*slot
	names map[kafka.TopicID]string
	busy  bool
	retry backoff.Timer
	// futile counts the replies in a row that came early and brought nothing.
	futile int

	sessionID, sessionEpoch int32 // epoch 0 asks for a new session
	byName                  bool  // the session names topics, as before v13
	restarted               bool  // since the last request was made
}

// slot is a partition's place in a broker's session. It outlives the partition
// until the session has been told to forget it.
type slot struct {
	kafka.TopicPartition
	topicID kafka.TopicID
	broker  *broker
	part    *Partition

	// What the session has.
	inSession   bool
	offset      int64
	leaderEpoch int32

	wanted bool   // by the plan that is being made
	gen    uint64 // of part, if the request in flight covers it; else 0
	served bool
}

func (s *slot) live() bool { return s.part.slot == s }

// route follows the partition's leader, as the cluster now knows it.
func (f *Fetcher) route(p *Partition) {
	if leader := f.cluster.Leader(p.TopicPartition, p.TopicID); leader != p.leader {
		p.leader, p.replica = leader, -1
		if !p.Decision {
			p.retry.Reset()
		}
		switch p.stage {
		case stageReady, stageValidate:
			f.settle(p)
		case stageList:
			if p.query.purpose >= forLogStart && p.query.purpose <= forPastEnd {
				f.settle(p) // it may be a truncation after all
			} else {
				f.enter(p, stageList)
			}
		case stageIdle, stageCommitted, stageGap, stageRemoved:
		}
	}
	if f.cluster.Addr(p.replica) == "" {
		p.replica = -1
	}
	if p.leader.Node < 0 && !p.halted {
		f.cluster.Refresh()
	}
	f.seat(p)
}

// seat gives the partition a slot at the node that it is fetched from.
func (f *Fetcher) seat(p *Partition) {
	node := p.leader.Node
	if p.replica >= 0 {
		node = p.replica
	}
	if p.slot != nil && p.slot.broker.node == node {
		return
	}
	p.slot, f.changed = nil, true
	if node < 0 || p.Share == nil {
		return
	}
	b := f.broker(node)
	s := b.index[p.TopicPartition]
	if s == nil {
		s = &slot{TopicPartition: p.TopicPartition, topicID: p.TopicID, broker: b}
		b.slots, b.index[p.TopicPartition] = append(b.slots, s), s
	}
	if s.topicID != p.TopicID {
		s.topicID = p.TopicID
		b.restart()
	}
	s.part, s.gen, p.slot = p, 0, s
	b.names[p.TopicID] = p.Topic
}

func (f *Fetcher) broker(node int32) *broker {
	i := slices.IndexFunc(f.brokers, func(b *broker) bool { return b.node == node })
	if i < 0 {
		i = len(f.brokers)
		f.brokers = append(f.brokers, &broker{node: node, index: map[kafka.TopicPartition]*slot{}, names: map[kafka.TopicID]string{}})
	}
	return f.brokers[i]
}

// restart makes the next request a full one, which also closes the old session.
func (b *broker) restart() {
	b.sessionEpoch, b.restarted = 0, true
	for _, s := range b.slots {
		s.inSession = false
	}
}

// prefer moves a partition to the follower that its leader has named.
func (f *Fetcher) prefer(now time.Time, p *Partition, node int32) {
	if f.cluster.Addr(node) == "" {
		f.cluster.Refresh()
		f.noRackUntil = now.Add(replicaPause)
		return
	}
	p.replica, p.replicaUntil = node, now.Add(replicaLease)
	f.seat(p)
}

// leaveFollower goes back to the leader. The rack is left out for a while, or
// the leader would name the same follower again instead of sending records.
func (f *Fetcher) leaveFollower(now time.Time, p *Partition) {
	p.replica, f.noRackUntil = -1, now.Add(replicaPause)
	f.cluster.Refresh()
	f.seat(p)
}

// hint follows a leader that a reply has named, and reports whether it did.
func (f *Fetcher) hint(p *Partition, leader metadata.Leader) bool {
	if leader.Node < 0 || !f.cluster.Hint(p.TopicPartition, p.TopicID, leader) {
		return false
	}
	f.route(p)
	return true
}
