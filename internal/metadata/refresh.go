package metadata

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/wire"
)

// calmAfter is how long refreshes must have paused for their backoff to start over.
const calmAfter = 5 * time.Second

var errNoBrokers = errors.New("the metadata names no broker")

// refresher is the part of a Cluster that schedules requests.
type refresher struct {
	// MaxAge is how often to refresh with no other cause.
	MaxAge time.Duration

	wanted []string
	all    bool
	via    string // the broker to ask

	stale, urgent bool
	flight        bool
	seq           uint64
	retry         backoff.Timer
	answered      time.Time
	failures      int // in a row
}

// Request is one Metadata request.
type Request struct {
	wire.Call
	Addr   string
	Topics []string // covered for sure, also when all were asked for
	Seq    uint64
	Sent   time.Time
}

// Want sets the topics to keep track of, sorted, or all of them.
func (c *Cluster) Want(topics []string, all bool) {
	grown := all && !c.all || slices.ContainsFunc(topics, func(t string) bool {
		_, wanted := slices.BinarySearch(c.wanted, t)
		return !wanted && c.topics[t] == nil
	})
	c.wanted, c.all = topics, all
	if grown {
		c.RefreshNow()
	}
}

// Refresh asks for new metadata, with backoff while it is asked for again and again.
func (c *Cluster) Refresh() { c.stale = true }

// RefreshNow asks for new metadata at once. It returns the Seq of the first
// request that is sent after the call.
func (c *Cluster) RefreshNow() uint64 {
	c.stale, c.urgent = true, true
	return c.seq + 1
}

// Via is the broker to ask for anything that any broker knows.
func (c *Cluster) Via() string { return c.via }

// Brokers counts the addresses that a round of failures goes through.
func (c *Cluster) Brokers() int { return len(c.candidates()) }

// candidates lists the known brokers and then the seeds, so that a cluster whose
// every address has changed is found again.
func (c *Cluster) candidates() []string {
	var addrs []string
	for _, node := range slices.Sorted(maps.Keys(c.nodes)) {
		addrs = append(addrs, c.nodes[node])
	}
	seen := map[string]bool{}
	return slices.DeleteFunc(append(addrs, c.seeds...), func(addr string) bool {
		dup := seen[addr]
		seen[addr] = true
		return dup
	})
}

func (c *Cluster) expiry() time.Time {
	if c.answered.IsZero() || len(c.wanted) == 0 && !c.all {
		return time.Time{}
	}
	return c.answered.Add(c.MaxAge)
}

// Next returns the request that is due, or nil.
func (c *Cluster) Next(now time.Time) *Request {
	if at := c.expiry(); !at.IsZero() && !now.Before(at) && !c.flight {
		c.stale = true
	}
	if c.flight || !c.stale || !c.urgent && !c.retry.Due(now) {
		return nil
	}
	if c.failures == 0 && now.Sub(c.answered) > calmAfter {
		c.retry.Reset()
	}
	c.flight, c.stale, c.urgent = true, false, false
	c.seq++
	req := kmsg.NewPtrMetadataRequest() // AllowAutoTopicCreation stays false
	if !c.all {
		req.Topics = make([]kmsg.MetadataRequestTopic, len(c.wanted))
		for i, topic := range c.wanted {
			req.Topics[i].Topic = &topic
		}
	}
	// v7, of Kafka 2.1, is the first with leader epochs.
	call := wire.Call{Req: req, MinVersion: 7, MaxVersion: 13}
	return &Request{Call: call, Addr: c.via, Topics: c.wanted, Seq: c.seq, Sent: now}
}

// Handle takes a reply. It returns the addresses that have left the cluster, or
// the failure, after which the next broker is asked.
func (c *Cluster) Handle(now time.Time, req *Request, reply wire.Reply) (gone []string, err error) {
	c.flight = false
	err = reply.Err
	if resp, ok := reply.Resp.(*kmsg.MetadataResponse); ok {
		if err = fault.Code(resp.ErrorCode, nil); err == nil && len(resp.Brokers) == 0 {
			err = errNoBrokers
		}
		if err == nil {
			c.failures, c.answered = 0, now
			c.retry.Fail(now)
			return c.absorb(now, req, resp), nil
		}
		err = &fault.Broker{Addr: req.Addr, Err: err}
	}
	c.Suspect(req.Addr)
	c.stale = true
	if c.failures++; c.failures%c.Brokers() == 0 {
		c.retry.Fail(now)
	} else {
		c.urgent = true
	}
	return nil, err
}

// Wake adds the time of the next refresh.
func (c *Cluster) Wake(alarm *backoff.Alarm) {
	if c.stale {
		alarm.Add(c.retry.At())
	}
	alarm.Add(c.expiry())
}

// Suspect says that a broker has failed. If it is the one to ask, the next is.
func (c *Cluster) Suspect(addr string) {
	if c.via == addr {
		addrs := c.candidates()
		c.via = addrs[(slices.Index(addrs, addr)+1)%len(addrs)]
	}
}
