package fetcher

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/flow"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

// noSession is the session epoch of a fetch that has no session, or ends one.
const noSession = -1

// Fetch is a request for records. Those in flight ask for different partitions.
type Fetch struct {
	Request
	broker *broker
	conn   *connection
	named  []entry
	grant  *flow.Grant // nil if it only polls
	full   bool        // it starts a session
	sent   time.Time
}

// Node returns the id of the broker that the fetch is for.
func (f *Fetch) Node() int32 { return f.broker.node }

// Topics lists the topics that the fetch covers, including those that only its session
// names. It must be called before the reply is handled.
func (f *Fetch) Topics() (topics []string) {
	if f.conn == f.broker.main {
		return slices.Sorted(maps.Keys(f.broker.session.topics))
	}
	for _, e := range f.named {
		topics = append(topics, e.partition.Topic)
	}
	slices.Sort(topics)
	return slices.Compact(topics)
}

// plan sends the fetches that are due: first for the partitions that are behind, in
// the order that flow control gives, and then the long polls.
func (bs *brokers) plan(alarm *backoff.Alarm) {
	now := alarm.Now
	for bs.sendGrant(now) {
	}
	for _, b := range bs.all {
		if !b.throttled(now) {
			bs.sendPolls(now, b)
		}
		bs.adjustConnections(alarm, b)
		if b.partitions > 0 {
			alarm.Add(b.link.ThrottledUntil)
			alarm.Add(b.main.retry.At())
		}
		if b.needs[needCatchUp] > 0 {
			alarm.Add(b.link.NextGrantAt())
		}
	}
	bs.all = slices.DeleteFunc(bs.all, bs.retire)
}

// sendGrant sends one fetch for partitions that are behind, and reports whether it did.
func (bs *brokers) sendGrant(now time.Time) bool {
	var free []*flow.Link
	for _, b := range bs.all {
		if b.needs[needCatchUp] == 0 {
			continue
		}
		b.link.Connections = b.openExtras()
		if b.mainCatchesUp() {
			b.link.Connections++
		}
		if b.freeForGrant(now) != nil {
			free = append(free, b.link)
		}
	}
	grant := bs.flow.Next(now, free)
	if grant == nil {
		return false
	}
	b := bs.windows[grant.Parts[0].Window].route.broker
	if conn := b.freeForGrant(now); conn == b.main {
		bs.sendOnMain(now, b, grant)
	} else {
		bs.sendOnExtra(now, b, conn, grant, b.leftOut(now))
	}
	return true
}

func (bs *brokers) sendPolls(now time.Time, b *broker) {
	if b.main.free(now) && b.needs[needPoll] > b.session.polledElsewhere() {
		bs.sendOnMain(now, b, nil)
	}
	// Partitions that the long poll has left out go with the next grant, if one is to come.
	if conn := b.freeExtra(now); conn != nil && !b.link.Busy() {
		if leftOut := b.leftOut(now); len(leftOut) > 0 {
			bs.sendOnExtra(now, b, conn, nil, leftOut)
		}
	}
}

func (bs *brokers) sendOnMain(now time.Time, b *broker, grant *flow.Grant) {
	named, forgotten := b.session.update(bs.entries(grant))
	wait := b.pollWait(now, bs.cfg.MaxWait)
	if grant != nil {
		wait = bs.cfg.MaxWait // it is answered at once, unless the broker's storage is slow
	}
	f := &Fetch{broker: b, conn: b.main, named: named, grant: grant, full: b.session.epoch == 0, sent: now}
	req := bs.send(f, wait, b.needs[needPoll] > 0, b.session.byName)
	req.SessionID, req.SessionEpoch = b.session.id, b.session.epoch
	forget(req, forgotten)
}

// sendOnExtra uses no session: each of its partitions would change with every request.
func (bs *brokers) sendOnExtra(now time.Time, b *broker, conn *connection, grant *flow.Grant, polled []*Partition) {
	named, wait := bs.entries(grant), bs.cfg.MaxWait
	if grant == nil {
		wait = min(wait, briefWait)
	}
	for _, p := range polled {
		named = append(named, entry{p, p.window.PollBytes()})
	}
	byName := slices.ContainsFunc(named, func(e entry) bool { return e.partition.TopicID == kafka.TopicID{} })
	bs.send(&Fetch{broker: b, conn: conn, named: named, grant: grant, sent: now}, wait, len(polled) > 0, byName)
}

func (bs *brokers) entries(grant *flow.Grant) (entries []entry) {
	if grant == nil {
		return nil
	}
	for _, part := range grant.Parts {
		entries = append(entries, entry{bs.windows[part.Window], part.Bytes})
	}
	return entries
}

// send builds a fetch with no session, and adds it to the output.
func (bs *brokers) send(f *Fetch, wait time.Duration, polls, byName bool) *kmsg.FetchRequest {
	size := bs.flow.FetchBytes(f.broker.link, f.grant, polls)
	req := kmsg.NewPtrFetchRequest()
	req.ReplicaID, req.SessionEpoch = -1, noSession
	req.MaxWaitMillis, req.MinBytes, req.MaxBytes = int32(wait.Milliseconds()), int32(min(bs.cfg.MinBytes, size)), int32(size)
	if bs.cfg.ReadCommitted {
		req.IsolationLevel = 1
	}
	if !f.sent.Before(bs.noRackUntil) {
		req.Rack = bs.cfg.Rack
	}
	// The broker fills its reply in this order, so those served longest ago go first.
	slices.SortFunc(f.named, func(a, b entry) int {
		p, q := a.partition, b.partition
		return cmp.Or(p.window.CompareTurns(q.window), p.Compare(q.TopicPartition))
	})
	for _, e := range f.named {
		e.partition.fetch = f
		include(req, e)
	}

	f.conn.fetch, f.conn.to.Addr = f, bs.cluster.Addr(f.broker.node)
	f.To = f.conn.to
	f.Call = wire.Call{Req: req, MinVersion: 4, MaxVersion: 17, Wait: wait, Tentative: bs.cluster.Hinted(f.broker.node)}
	if byName {
		f.MaxVersion = 12
	}
	bs.agenda.out.Fetches = append(bs.agenda.out.Fetches, f)
	return req
}

func include(req *kmsg.FetchRequest, e entry) {
	p := e.partition
	if n := len(req.Topics); n == 0 || req.Topics[n-1].Topic != p.Topic {
		req.Topics = append(req.Topics, kmsg.FetchRequestTopic{Topic: p.Topic, TopicID: p.TopicID})
	}
	part := kmsg.NewFetchRequestTopicPartition()
	part.Partition, part.CurrentLeaderEpoch = p.Partition, p.route.leader.Epoch
	part.FetchOffset, part.PartitionMaxBytes = p.cursor.offset, int32(e.maxBytes)
	topic := &req.Topics[len(req.Topics)-1]
	topic.Partitions = append(topic.Partitions, part)
}

// retire reports whether a broker can be forgotten. One with a session is kept while
// it is in the cluster, so that its next fetch ends that session. Otherwise each
// eager rebalance would leave one more in the broker's small cache.
func (bs *brokers) retire(b *broker) bool {
	if b.partitions > 0 || b.main.fetch != nil || len(b.extras) > 0 {
		return false
	}
	b.session = session{id: b.session.id}
	return bs.cluster.Addr(b.node) == ""
}

func (bs *brokers) waitForReader() bool {
	return slices.ContainsFunc(bs.all, func(b *broker) bool { return b.needs[needReader]+b.needs[needCatchUp] > 0 })
}

// closeSessions uses the control connection, as the main one may be in a long poll. It
// leaves out the brokers that do not answer, as Close would wait for them in vain.
func (bs *brokers) closeSessions(now time.Time) (all []Request) {
	for _, b := range bs.all {
		addr := bs.cluster.Addr(b.node)
		if b.session.id == 0 || addr == "" || !b.answers(now) {
			continue
		}
		req := kmsg.NewPtrFetchRequest()
		req.ReplicaID, req.SessionID, req.SessionEpoch, req.MaxBytes = -1, b.session.id, noSession, 1
		all = append(all, Request{wire.Call{Req: req, MinVersion: 7, MaxVersion: 17}, wire.Endpoint{Addr: addr, Kind: wire.ConnControl}})
	}
	return all
}
