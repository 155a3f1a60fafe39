package fetcher

import (
	"errors"
	"slices"
	"time"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/flow"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
)

const (
	// followerTime is how long a preferred follower is used before the leader is
	// asked again, which bounds the harm of one that lags in silence.
	followerTime = time.Minute
	// followerPause is how long fetches stay on the leaders after a follower fails.
	followerPause = 30 * time.Second
	// electionTime is how long a partition may have no leader before it counts as failing.
	electionTime = 10 * time.Second
)

var errNoLeader = errors.New("the metadata names no leader")

// route says where a partition is fetched from.
type route struct {
	leader        metadata.Leader
	follower      int32 // the preferred replica, or -1
	followerUntil time.Time
	broker        *broker // the follower's or else the leader's; nil if there is none
	// leaderlessSince is set while it should be read and has no leader.
	leaderlessSince time.Time
}

// brokers routes partitions to brokers, plans the fetches and takes their replies.
type brokers struct {
	cfg     Config
	cluster *metadata.Cluster
	flow    *flow.Controller
	agenda  *agenda

	all     []*broker
	windows map[*flow.Window]*Partition
	topics  map[kafka.TopicID]string // replies name topics by id
	// noRackUntil keeps fetches on the leaders after a follower has failed.
	noRackUntil time.Time
}

func newBrokers(cfg Config, cluster *metadata.Cluster, control *flow.Controller, a *agenda) *brokers {
	return &brokers{
		cfg: cfg, cluster: cluster, flow: control, agenda: a,
		windows: map[*flow.Window]*Partition{}, topics: map[kafka.TopicID]string{},
	}
}

func (bs *brokers) add(p *Partition) {
	if p.window != nil {
		bs.windows[p.window] = p
		bs.topics[p.TopicID] = p.Topic
	}
	bs.route(p)
}

func (bs *brokers) remove(p *Partition) {
	bs.moveTo(p, -1)
	delete(bs.windows, p.window)
}

// keepTopicsOf forgets the names of all other topics.
func (bs *brokers) keepTopicsOf(parts []*Partition) {
	bs.topics = map[kafka.TopicID]string{}
	for _, p := range parts {
		bs.topics[p.TopicID] = p.Topic
	}
}

// route follows the partition's leader, as the cluster now knows it.
func (bs *brokers) route(p *Partition) {
	r := &p.route
	if leader := bs.cluster.Leader(p.TopicPartition, p.TopicID); leader != r.leader {
		r.leader, r.follower = leader, -1
		if !p.Failing.Decision {
			p.Failing.retry.Reset()
		}
		switch {
		case p.stage == stageReady || p.stage == stageValidate || p.stage == stageConfirm:
			p.checkPosition()
		case p.stage == stageList && p.search.afterOutOfRange():
			p.checkPosition() // it may be a truncation after all
		case p.stage == stageList:
			p.enter(stageList)
		}
	}
	if r.leader.Node < 0 && !p.state.has(halted) {
		bs.cluster.Refresh()
	}
	if bs.cluster.Addr(r.follower) == "" {
		r.follower = -1
		bs.moveTo(p, r.leader.Node)
	}
}

func (bs *brokers) find(node int32) *broker {
	if i := slices.IndexFunc(bs.all, func(b *broker) bool { return b.node == node }); i >= 0 {
		return bs.all[i]
	}
	return nil
}

// moveTo has the partition fetched from a node, or from none if that is -1.
func (bs *brokers) moveTo(p *Partition, node int32) {
	from := p.route.broker
	if p.window == nil || from != nil && from.node == node {
		return
	}
	if from != nil {
		p.window.Close()
		from.leave(p)
		if from.partitions == 0 {
			bs.flow.RemoveLink(from.link)
		}
	}
	p.route.broker, p.need, p.fetch = nil, needNothing, nil
	p.touch()
	if node < 0 {
		return
	}
	to := bs.find(node)
	if to == nil {
		to = newBroker(node)
		bs.all = append(bs.all, to)
	}
	if to.partitions == 0 {
		bs.flow.AddLink(to.link)
	}
	to.partitions++
	to.needs[p.need]++
	p.route.broker = to
}

// assess works out what a partition needs next, and adds the time at which that
// will change by itself. A partition that a request names waits for the reply.
func (bs *brokers) assess(recheck *backoff.Alarm, p *Partition) {
	now, r := recheck.Now, &p.route
	if p.fetch != nil {
		return
	}
	checkLeader(recheck, p)
	if r.broker == nil {
		return
	}
	if r.follower >= 0 && !now.Before(r.followerUntil) {
		r.follower = -1
		bs.moveTo(p, r.leader.Node)
	}
	if r.follower >= 0 {
		recheck.Add(r.followerUntil)
	}
	if r.broker.adopt(p) {
		return
	}
	need := p.passGate(now, r.broker.link)
	switch need {
	case needRetry:
		recheck.Add(p.Failing.retry.At())
	case needNothing, needResume, needReader:
		p.forgetPassingFailure()
	case needPosition, needPoll, needCatchUp, needs:
	}
	r.broker.setNeed(now, p, need)
}

// checkLeader makes a partition fail that should be read and has had no leader for
// longer than an election takes.
func checkLeader(recheck *backoff.Alarm, p *Partition) {
	r := &p.route
	wanted := p.window != nil && p.state.has(started) && !p.state.has(halted|paused) && !p.cursor.atLimit()
	if r.broker != nil || !wanted {
		r.leaderlessSince = time.Time{}
		if errors.Is(p.Failing.Err, errNoLeader) {
			p.clearFailure()
		}
		return
	}
	if r.leaderlessSince.IsZero() {
		r.leaderlessSince = recheck.Now
	}
	due := r.leaderlessSince.Add(electionTime)
	recheck.Add(due)
	if p.Failing.Err == nil && !recheck.Now.Before(due) {
		p.fail(recheck.Now, errNoLeader, false)
		p.Failing.Since = r.leaderlessSince
	}
}

// useFollower moves a partition to the follower that its leader has named.
func (bs *brokers) useFollower(now time.Time, p *Partition, node int32) {
	if bs.cluster.Addr(node) == "" {
		bs.leaveFollower(now, p)
		return
	}
	p.route.follower, p.route.followerUntil = node, now.Add(followerTime)
	bs.moveTo(p, node)
}

// leaveFollower goes back to the leader. The rack is left out for a while, or
// the leader would name the same follower again instead of sending records.
func (bs *brokers) leaveFollower(now time.Time, p *Partition) {
	p.route.follower, bs.noRackUntil = -1, now.Add(followerPause)
	bs.cluster.Refresh()
	bs.moveTo(p, p.route.leader.Node)
}

// followHint goes to a leader that a reply has named, and reports whether it did.
func (bs *brokers) followHint(p *Partition, leader metadata.Leader) bool {
	if leader.Node < 0 || !bs.cluster.Hint(p.TopicPartition, p.TopicID, leader) {
		return false
	}
	bs.route(p)
	return true
}
