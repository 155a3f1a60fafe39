package metadata

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/wire"
)

const (
	// backoffResetAfter is how long refreshes must have paused for their backoff to start over.
	backoffResetAfter = 5 * time.Second
	// stagger is how long a broker may take before the next one is asked as well.
	// The one that gave the latest metadata gets staggerWorking.
	stagger        = time.Second
	staggerWorking = 10 * time.Second
	// maxUnchanged is how many answers in a row may change nothing, while something
	// is wrong, before the broker is suspected of being out of date.
	maxUnchanged = 2
)

// ErrSuperseded comes from Handle for a request that another broker has answered first.
var ErrSuperseded = errors.New("another broker has answered first")

var errNoBrokers = errors.New("the metadata names no broker")

// need says when the next request is due.
type need uint8

const (
	needNone need = iota
	needAfterBackoff
	needNow
)

// refresher is the part of a Cluster that schedules requests.
type refresher struct {
	// MaxAge is how often to refresh with no other cause.
	MaxAge time.Duration

	wanted []string
	all    bool

	need     need
	inFlight []*Request // oldest first; the first answer settles them all
	asked    []string   // since there was last none in flight
	seq      uint64
	retry    backoff.Timer
	answered time.Time
	failures int // in this round of the brokers
	// complaints counts the answers in a row that changed nothing and were
	// followed by Refresh. unchanged says that the latest one changed nothing.
	complaints int
	unchanged  bool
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

// Refresh says that the metadata seems to be wrong. New metadata is fetched, with
// backoff if this goes on, and from another broker if the answers do not change.
func (c *Cluster) Refresh() {
	c.need = max(c.need, needAfterBackoff)
	if c.unchanged {
		c.unchanged = false
		c.complaints++
	}
}

// RefreshNow asks for new metadata at once. It returns the Seq of the first
// request that is sent after the call.
func (c *Cluster) RefreshNow() uint64 {
	c.need = needNow
	return c.seq + 1
}

// rebootstrap forgets every broker but the seeds (KIP-1102).
func (c *Cluster) rebootstrap(now time.Time) {
	c.setNodes(nil)
	c.working = ""
	c.rebootstrapSince = backoff.Earlier(c.rebootstrapSince, now)
	if !slices.Contains(c.seeds, c.next) {
		c.next = c.seeds[0]
	}
}

func (c *Cluster) expiry() time.Time {
	if c.answered.IsZero() || len(c.wanted) == 0 && !c.all {
		return time.Time{}
	}
	return c.answered.Add(c.MaxAge)
}

// Next returns the request that is due, or nil.
func (c *Cluster) Next(now time.Time) *Request {
	if len(c.inFlight) > 0 {
		addr, at := c.nextStaggered()
		if addr == "" || now.Before(at) {
			return nil
		}
		c.next = addr
		return c.request(now)
	}
	if at := c.expiry(); !at.IsZero() && !now.Before(at) {
		c.need = max(c.need, needAfterBackoff)
	}
	if c.need == needNone || c.need == needAfterBackoff && !c.retry.Due(now) {
		return nil
	}
	if now.Sub(c.retry.At()) > backoffResetAfter {
		c.retry.Reset()
	}
	if c.complaints >= maxUnchanged && c.working != "" && len(c.nodes) > 0 {
		c.complaints, c.next = 0, after(c.addresses(), c.working)
	}
	c.need, c.asked = needNone, nil
	return c.request(now)
}

// nextStaggered returns whom to ask besides those in flight, and when, or "". All
// the seeds may be asked at once, but only two of the known brokers, since a slow
// answer may just be a large one.
func (c *Cluster) nextStaggered() (addr string, at time.Time) {
	if len(c.inFlight) == 0 || len(c.inFlight) > 1 && len(c.nodes) > 0 {
		return "", time.Time{}
	}
	newest := c.inFlight[len(c.inFlight)-1]
	addr = after(c.candidates(), c.asked[len(c.asked)-1])
	if slices.Contains(c.asked, addr) {
		return "", time.Time{}
	}
	if newest.Addr == c.working {
		return addr, newest.Sent.Add(staggerWorking)
	}
	return addr, newest.Sent.Add(stagger)
}

func (c *Cluster) request(now time.Time) *Request {
	c.seq++
	req := kmsg.NewPtrMetadataRequest() // AllowAutoTopicCreation stays false
	if !c.all {
		req.Topics = make([]kmsg.MetadataRequestTopic, len(c.wanted))
		for i, topic := range c.wanted {
			req.Topics[i].Topic = &topic
		}
	}
	// v7 is that of Kafka 2.1. While one broker works, no other's failure needs a decision.
	call := wire.Call{Req: req, MinVersion: 7, MaxVersion: 13, Tentative: c.working != "" && c.working != c.next}
	sent := &Request{Call: call, Addr: c.next, Topics: c.wanted, Seq: c.seq, Sent: now}
	c.inFlight, c.asked = append(c.inFlight, sent), append(c.asked, c.next)
	return sent
}

// Handle takes a reply. It returns the addresses that are no longer in use, or
// the failure, after which the next broker is asked. A failure may also make the
// Cluster forget its brokers; see RebootstrapSince.
func (c *Cluster) Handle(now time.Time, req *Request, reply wire.Reply) (gone []string, err error) {
	i := slices.Index(c.inFlight, req)
	if i < 0 {
		return nil, ErrSuperseded
	}
	c.inFlight = slices.Delete(c.inFlight, i, i+1)
	resp, answered := reply.Resp.(*kmsg.MetadataResponse)
	switch {
	case !answered:
		return nil, c.fail(now, req, reply.Err)
	case len(resp.Brokers) == 0:
		return nil, c.fail(now, req, &fault.Broker{Addr: req.Addr, Err: errNoBrokers})
	}

	oldNodes, oldTopics := c.nodes, c.topics
	gone = c.setNodes(resp.Brokers)
	c.setTopics(now, req, resp)
	c.unchanged = maps.Equal(oldNodes, c.nodes) && maps.EqualFunc(oldTopics, c.topics, sameTopic)
	if !c.unchanged {
		c.complaints = 0
	}
	if len(oldNodes) == 0 {
		for _, slower := range c.inFlight {
			gone = append(gone, slower.Addr)
		}
	}
	c.inFlight, c.next, c.working = nil, req.Addr, req.Addr
	c.failures, c.answered, c.rebootstrapSince = 0, now, time.Time{}
	c.retry.Fail(now)
	return gone, nil
}

// fail moves on to the next broker at once, and backs off after trying them all.
func (c *Cluster) fail(now time.Time, req *Request, err error) error {
	fromSeeds := errors.Is(err, sarama.ErrRebootstrapRequired)
	if fromSeeds {
		c.rebootstrap(now)
	}
	c.Suspect(req.Addr)
	c.failures++
	switch {
	case len(c.inFlight) > 0:
	case fromSeeds, c.failures >= c.Brokers():
		c.need = max(c.need, needAfterBackoff)
		c.failures = 0
		c.retry.Fail(now)
	default:
		c.need = needNow
	}
	return err
}

// Wake adds the time of the next refresh.
func (c *Cluster) Wake(alarm *backoff.Alarm) {
	if c.need != needNone {
		alarm.Add(c.retry.At())
	}
	_, staggered := c.nextStaggered()
	alarm.Add(staggered)
	alarm.Add(c.expiry())
}
