package coordinator

import (
	"errors"
	"fmt"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/wire"
)

// firstSearchGrace is how long the first search may fail without a warning. A new
// cluster has no coordinator until it is first asked for one.
const firstSearchGrace = 10 * time.Second

const neverFoundCause = "the likely cause is that Kafka cannot create __consumer_offsets, " +
	"because it has fewer brokers than offsets.topic.replication.factor (3 by default)"

// search is the state of the lookup of the coordinator.
type search struct {
	stale, asking bool
	retry         backoff.Timer
	firstAsked    time.Time
	unhelpful     int       // answers that named no new coordinator
	rebootstrap   time.Time // the last one that has been acted on
}

// Rediscover says that the coordinator has moved or does not answer.
func (c *Client) Rediscover() { c.search.stale = true }

func (c *Client) searchDue(now time.Time) bool {
	return (c.addr == "" || c.search.stale) && !c.search.asking && c.search.retry.Due(now)
}

func (c *Client) find(now time.Time) {
	c.search.asking, c.search.stale = true, false
	c.search.firstAsked = backoff.Earlier(c.search.firstAsked, now)
	req := kmsg.NewPtrFindCoordinatorRequest()
	req.CoordinatorKey = c.cfg.Group
	via := c.cfg.Cluster.Via()
	call := wire.Call{Req: req, MaxVersion: 3}
	c.cfg.Network.Send(wire.Endpoint{Addr: via, Kind: wire.ConnControl}, call, func(now time.Time, reply wire.Reply) {
		c.search.asking = false
		addr, err := readAddress(reply)
		if reply.Err != nil {
			c.cfg.Cluster.Suspect(via)
			c.cfg.Cluster.Refresh() // which finds a broker that works sooner than one search after another
		} else if err != nil || addr == c.addr {
			c.noteUnhelpful(via)
		}
		if err != nil {
			c.notFound(now, fmt.Errorf("find the coordinator of group %s: %w", c.cfg.Group, fault.DeniedBy(via, err)))
		} else {
			c.found(addr)
		}
	})
}

// noteUnhelpful moves on from a broker that may be out of date. One such answer
// proves nothing: it follows every broken connection.
func (c *Client) noteUnhelpful(via string) {
	c.search.unhelpful++
	if c.search.unhelpful%2 == 0 {
		c.cfg.Cluster.AskAnother(via)
	}
}

func readAddress(reply wire.Reply) (string, error) {
	resp, ok := reply.Resp.(*kmsg.FindCoordinatorResponse)
	if !ok {
		return "", reply.Err
	}
	addr, err := wire.Address(resp.Host, resp.Port), fault.Code(resp.ErrorCode, resp.ErrorMessage)
	if err == nil && addr == "" {
		err = sarama.ErrConsumerCoordinatorNotAvailable
	}
	return addr, err
}

func (c *Client) found(addr string) {
	c.search.retry.Reset()
	c.moveTo(addr)
}

func (c *Client) moveTo(addr string) {
	if addr == c.addr {
		return
	}
	if c.addr != "" {
		c.cfg.Network.Drop(wire.Endpoint{Addr: c.addr, Kind: wire.ConnCoordinator})
		c.cfg.Network.Drop(wire.Endpoint{Addr: c.addr, Kind: wire.ConnJoin})
	}
	c.addr, c.err = addr, nil
}

func (c *Client) notFound(now time.Time, err error) {
	c.search.stale, c.err = true, err
	c.search.retry.Fail(now)
	switch {
	case errors.Is(err, sarama.ErrGroupAuthorizationFailed) || wire.Permanent(err):
		c.cfg.Refused(err)
	case c.addr != "":
		c.cfg.Warn("the coordinator cannot be found; retrying", err)
	case now.Sub(c.search.firstAsked) >= firstSearchGrace:
		if errors.Is(err, sarama.ErrConsumerCoordinatorNotAvailable) {
			c.err = fmt.Errorf("%w; %s", err, neverFoundCause)
		}
		c.cfg.Warn("the group has no coordinator; retrying", c.err)
	}
}
