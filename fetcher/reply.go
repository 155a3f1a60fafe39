package fetcher

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/batch"
	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/flow"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/metadata"
)

const (
	// maxThrottle caps the pause that a broker can ask for.
	maxThrottle = time.Minute
	// throttleGrace is how long after its last records a broker's throttled, empty
	// replies are taken for a quota at work rather than for a stall.
	throttleGrace = 10 * time.Second
	// maxEmptyReplies is how many replies in a row may bring nothing before a
	// connection backs off, or a partition that is behind counts as failing.
	maxEmptyReplies = 4
)

var (
	errNoProgress = errors.New("the log has more records, but the broker sends none")
	errThrottled  = errors.New("the broker throttles fetches, as this client is over its quota")
)

// FetchReply is a parsed reply, or Err.
type FetchReply struct {
	*batch.Fetch
	Version int16
	Buf     *buffer.Buf // holds the records; the caller keeps its reference
	Err     error
}

// received is one partition's records, on their way to the reader.
type received struct {
	Delivery
	data flow.Data
}

func (bs *brokers) handle(now time.Time, req *Fetch, reply FetchReply) {
	b, conn := req.broker, req.conn
	conn.fetch, conn.usedAt, conn.failed = nil, now, reply.Err != nil
	bs.agenda.replan = true
	if req.grant != nil {
		req.grant.Done()
	}
	switch {
	case reply.Err != nil:
		bs.connectionFailed(now, req, reply.Err)
	case reply.ErrorCode != 0:
		bs.fetchRefused(now, req, fault.Code(reply.ErrorCode, nil))
		bs.pace(now, req, reply, false)
	default:
		if conn == b.main {
			b.session.advance(reply.SessionID)
		}
		records := bs.takeReply(now, req, reply)
		bs.deliver(now, req, reply.Buf, records)
		bs.pace(now, req, reply, len(records) > 0 || bs.sentToFollower(now, req))
	}
	for _, e := range req.named {
		req.finish(e.partition)
	}
}

// stands reports whether the request still asks for the partition's next records.
func (f *Fetch) stands(p *Partition) bool {
	return p.fetch == f || p.fetch == nil && f.conn == f.broker.main && f.broker.session.covers(p)
}

// finish ends the request's part in a partition, so that a reply which repeats the
// partition counts once.
func (f *Fetch) finish(p *Partition) {
	if !f.stands(p) {
		return
	}
	p.fetch = nil
	p.touch()
	if m := f.broker.session.memberOf(p); m != nil && f.conn == f.broker.main {
		m.asked.generation = 0
	}
}

// standing returns the partitions for which the request still stands.
func (f *Fetch) standing() (parts []*Partition) {
	if f.conn == f.broker.main {
		parts = f.broker.session.partitions()
	} else {
		for _, e := range f.named {
			parts = append(parts, e.partition)
		}
	}
	return slices.DeleteFunc(parts, func(p *Partition) bool { return !f.stands(p) })
}

func (bs *brokers) connectionFailed(now time.Time, req *Fetch, err error) {
	b := req.broker
	for _, p := range req.standing() {
		if p.route.follower >= 0 {
			bs.cluster.Suspect(req.To.Addr)
			bs.leaveFollower(now, p)
		} else {
			unreachable(now, bs.cluster, req.To.Addr, p, err)
		}
	}
	if req.conn == b.main {
		b.session.restart()
	} else {
		bs.extraFailed(now, b, req.conn)
	}
}

// fetchRefused handles an error of the whole reply.
func (bs *brokers) fetchRefused(now time.Time, req *Fetch, err error) {
	if s := &req.broker.session; req.conn == req.broker.main {
		s.id = 0
		s.restart()
		if !req.full && fault.Is(err, sarama.ErrFetchSessionIDNotFound, sarama.ErrInvalidFetchSessionEpoch, sarama.ErrFetchSessionTopicIDError) {
			return // the full request that follows cures it
		}
	}
	for _, p := range req.standing() {
		refused(now, bs.cluster, p, err)
	}
}

// pace puts the next fetch off if the broker asks for it, or keeps answering early with nothing.
func (bs *brokers) pace(now time.Time, req *Fetch, reply FetchReply, progress bool) {
	conn, throttle := req.conn, min(time.Duration(reply.ThrottleMillis)*time.Millisecond, maxThrottle)
	if throttle > 0 {
		if link := req.broker.link; now.Add(throttle).After(link.ThrottledUntil) {
			link.ThrottledUntil = now.Add(throttle)
		}
		err := &fault.Broker{Addr: req.To.Addr, Err: fmt.Errorf("%w: paused for %v", errThrottled, throttle)}
		bs.agenda.out.Throttles = append(bs.agenda.out.Throttles, err)
	}
	if progress || throttle > 0 || now.Sub(req.sent) >= req.Wait/2 {
		conn.emptyReplies = 0
		conn.retry.Reset()
		return
	}
	conn.emptyReplies++
	if conn.emptyReplies > maxEmptyReplies {
		conn.retry.Fail(now)
	}
}

// sentToFollower reports whether the reply has moved a partition to a follower. That is
// no progress while followers fail, or the partition would go back and forth with no pause.
func (bs *brokers) sentToFollower(now time.Time, req *Fetch) bool {
	return !now.Before(bs.noRackUntil) && slices.ContainsFunc(req.named, func(e entry) bool {
		return e.partition.route.follower >= 0 && e.partition.route.broker != req.broker
	})
}

// takeReply takes each partition's part of a reply, and returns the records.
func (bs *brokers) takeReply(now time.Time, req *Fetch, reply FetchReply) (records []received) {
	for _, n := range reply.Nodes {
		bs.cluster.AddNode(n.ID, n.Host, n.Port)
	}
	find, hasRecords := req.finder(), false
	for i := range reply.Partitions {
		data := &reply.Partitions[i]
		tp := kafka.TopicPartition{Topic: data.Topic, Partition: data.Index}
		if reply.Version >= 13 {
			tp.Topic = bs.topics[data.TopicID]
		}
		// A broker sends the first batch of a reply whatever its size. Later ones may not fit.
		mayNotFit := hasRecords
		hasRecords = hasRecords || data.Data != nil
		p, m := find(tp)
		if p == nil || reply.Version >= 13 && data.TopicID != p.TopicID {
			continue
		}
		if data.ErrorCode == 0 {
			bs.noteEnd(now, req, p, m, data)
		}
		if req.stands(p) {
			req.finish(p)
			records = bs.takePartition(now, p, data, mayNotFit, records)
		}
	}
	for _, e := range req.named {
		if p := e.partition; req.stands(p) {
			bs.takeOmitted(now, req, reply, p, hasRecords)
		}
	}
	return records
}

// finder returns a function that finds a partition of the request, and its member
// if the request has a session.
func (f *Fetch) finder() func(kafka.TopicPartition) (*Partition, *member) {
	if f.conn == f.broker.main {
		return func(tp kafka.TopicPartition) (*Partition, *member) {
			if m := f.broker.session.members[tp]; m != nil {
				return m.asked.Partition, m
			}
			return nil, nil
		}
	}
	named := make(map[kafka.TopicPartition]*Partition, len(f.named))
	for _, e := range f.named {
		named[e.partition.TopicPartition] = e.partition
	}
	return func(tp kafka.TopicPartition) (*Partition, *member) { return named[tp], nil }
}

// noteEnd takes the log's end even from a reply that no longer stands, since a
// session reports each end only once.
func (bs *brokers) noteEnd(now time.Time, req *Fetch, p *Partition, m *member, data *batch.Partition) {
	end := max(data.HighWatermark, -1)
	if bs.cfg.ReadCommitted && data.LastStable >= 0 {
		end = data.LastStable
	}
	if m != nil {
		m.end = end
	}
	if req.stands(p) || p.route.broker == req.broker && end > p.End {
		p.setEnd(now, end)
		p.state |= endReported
		p.touch()
	}
}

// takePartition moves the position past the partition's records, and appends them.
func (bs *brokers) takePartition(now time.Time, p *Partition, data *batch.Partition, mayNotFit bool, records []received) []received {
	if err := fault.Code(data.ErrorCode, nil); err != nil {
		bs.partitionRefused(now, p, data, err)
		return records
	}
	c, span := &p.cursor, data.Span
	redirected := data.PreferredReplica >= 0 && p.route.follower < 0 && data.PreferredReplica != p.route.leader.Node
	if redirected {
		bs.useFollower(now, p, data.PreferredReplica)
	}
	from, end := c.offset, min(span.End, c.limit)
	switch {
	case end > from:
		c.advance(end, span.Epochs, p.route.leader.Epoch)
		p.clearFailure()
		records = append(records, received{
			Delivery{Partition: p, From: from, End: end, Data: data.Data, Aborted: data.Aborted},
			flow.Data{Bytes: len(data.Data), Batches: span.Batches, CutOff: span.CutOff, Left: p.cursor.bytesLeft(p.End, len(data.Data), end-from)},
		})
	case span.Err != nil:
		p.fail(now, span.Err, true)
		return records
	case !p.cursor.lag(p.End).IsBehind():
		p.clearFailure()
	case mayNotFit:
		p.window.Missed()
	case !redirected:
		bs.noProgress(now, p, errNoProgress)
	}
	// The log may have been truncated. A follower's or a new leader's end can also
	// lag for a moment, which ListOffsets waits out.
	if p.End >= 0 && p.End <= c.offset && c.offset < c.firstEnd {
		p.list(forLowerEnd, kafka.Latest)
	}
	return records
}

// takeOmitted handles a partition that the request named and the reply did not. A
// session leaves out those with nothing new to say, and a throttled reply has none.
func (bs *brokers) takeOmitted(now time.Time, req *Fetch, reply FetchReply, p *Partition, mayNotFit bool) {
	throttled := reply.ThrottleMillis > 0
	m := req.broker.session.memberOf(p)
	if req.conn == req.broker.main && m.end >= 0 && !req.full && !throttled && (!mayNotFit || p.End < 0) {
		p.setEnd(now, m.end)
	}
	switch {
	case !p.cursor.lag(p.End).IsBehind():
		p.clearFailure()
	case mayNotFit:
		p.window.Missed()
	case !throttled:
		bs.noProgress(now, p, errNoProgress)
	case now.Sub(req.broker.recordsAt) > throttleGrace:
		bs.noProgress(now, p, errThrottled)
	}
}

// noProgress counts a reply that had room for the partition's records and lacked them.
func (bs *brokers) noProgress(now time.Time, p *Partition, cause error) {
	p.Failing.emptyReplies++
	switch {
	case p.Failing.emptyReplies < maxEmptyReplies:
	case p.route.follower >= 0:
		bs.leaveFollower(now, p)
	default:
		bs.cluster.Refresh()
		p.fail(now, &fault.Broker{Addr: bs.cluster.Addr(p.route.leader.Node), Err: cause}, false)
	}
}

func (bs *brokers) partitionRefused(now time.Time, p *Partition, data *batch.Partition, err error) {
	if bs.followHint(p, metadata.Leader{Node: data.LeaderID, Epoch: data.LeaderEpoch}) {
		return
	}
	switch {
	case p.route.follower >= 0: // only the leader's word counts, above all on what is in range
		bs.leaveFollower(now, p)
	case errors.Is(err, sarama.ErrOffsetOutOfRange):
		p.list(forLogStart, kafka.Earliest)
	default:
		refused(now, bs.cluster, p, err)
	}
}

// deliver charges a reply's records to the budget, and hands them to the reader. If
// one partition's would keep the whole reply in memory for long, each gets a copy.
func (bs *brokers) deliver(now time.Time, req *Fetch, buf *buffer.Buf, records []received) {
	if len(records) == 0 {
		return
	}
	req.broker.recordsAt = now
	if req.grant != nil {
		req.broker.link.Measure(len(buf.B), now.Sub(req.sent), 0)
	} else if slices.ContainsFunc(records, func(r received) bool { return r.data.Left > 0 }) {
		req.broker.link.Measure(len(buf.B), now.Sub(req.sent), req.Wait)
	}

	shared := &flow.Memory{Bytes: cap(buf.B)}
	split := slices.ContainsFunc(records, func(r received) bool { return r.Partition.window.WouldPin(now, len(r.Data), shared.Bytes) })
	if split {
		buf.Escape() // a pool would keep it in memory, outside the budget
	}
	for _, r := range records {
		memory := shared
		if split {
			r.Buf = buffer.Get(len(r.Data))
			copy(r.Buf.B, r.Data)
			r.Data, memory = r.Buf.B, &flow.Memory{Bytes: cap(r.Buf.B)}
		} else {
			r.Buf = buf
			buf.Retain()
		}
		r.ID = r.Partition.window.Fill(now, r.data, memory)
		bs.agenda.out.Deliveries = append(bs.agenda.out.Deliveries, r.Delivery)
	}
}
