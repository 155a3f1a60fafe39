package shareloop

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/metadata"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/wire"
)

const (
	// brokerPatience is how long Subscribe waits for any broker to answer.
	brokerPatience = time.Minute
	// joinPatience is how long it then waits for the coordinator, so that a refusal
	// can come from Subscribe. After that the member joins in the background.
	joinPatience = 10 * time.Second
)

var errNoAnswer = errors.New("no answer came in time")

// step is how far a call of Subscribe has come.
type step uint8

const (
	queued step = iota
	askingMetadata
	askingVersions
	joining
)

type subscribeCall struct {
	Subscribe
	step     step
	deadline time.Time
	// seq is the first metadata request that covers the topics.
	seq      uint64
	failures int
	err      error // the most telling failure so far
	// previous are the topics to go back to if the call fails while joining.
	previous []string
}

// serveCalls starts the first call, and ends those whose time has come.
func (g *group) serveCalls(now time.Time) {
	for len(g.calls) > 0 {
		call := g.calls[0]
		switch {
		case call.Abandoned():
			g.endCall(now, errNoAnswer)
		case call.step == queued:
			call.step, call.seq, call.deadline = askingMetadata, g.cluster.RefreshNow(), now.Add(brokerPatience)
		case call.step == joining && (g.member.Joined() || !now.Before(call.deadline)):
			g.endCall(now, nil)
			g.checkTopics()
		case !now.Before(call.deadline):
			g.endCall(now, errors.Join(fmt.Errorf("kloop: no answer within %v", brokerPatience), call.err))
		default:
			return
		}
	}
}

// endCall answers the first call. One that fails leaves the topics as they were.
func (g *group) endCall(now time.Time, err error) {
	call := g.calls[0]
	g.calls = slices.Delete(g.calls, 0, 1)
	if err != nil && call.step == joining {
		g.setTopics(now, call.previous)
	}
	if !call.Abandoned() {
		call.Done(err)
	}
}

// refuseCalls ends every call, because the consumer is closing.
func (g *group) refuseCalls() {
	for _, call := range g.calls {
		call.Done(fault.ErrClosed)
	}
	g.calls = nil
}

// refuseJoin fails the call that is waiting to join, and reports whether there is one.
func (g *group) refuseJoin(now time.Time, err error) bool {
	if len(g.calls) == 0 || g.calls[0].step != joining {
		return false
	}
	g.endCall(now, err)
	return true
}

// callHearsMetadata gives the outcome of a metadata request to the call that is
// waiting for it, and reports whether there is one.
func (g *group) callHearsMetadata(now time.Time, req *metadata.Request, err error) bool {
	if len(g.calls) == 0 || g.calls[0].step != askingMetadata || req.Seq < g.calls[0].seq {
		return false
	}
	call := g.calls[0]
	if err != nil {
		g.retryCall(now, call, err)
	} else if err := g.refusedTopic(call.Topics); err != nil {
		g.endCall(now, err)
	} else {
		g.askVersions(call, req.Addr)
	}
	return true
}

// retryCall asks the next broker, until all have failed.
func (g *group) retryCall(now time.Time, call *subscribeCall, err error) {
	call.failures++
	if !wire.Permanent(call.err) {
		call.err = err
	}
	if call.failures >= g.cluster.Brokers() && (call.failures > 1 || wire.Permanent(call.err)) {
		g.endCall(now, call.err)
		return
	}
	call.step = askingMetadata
	g.cluster.RefreshNow()
}

// askVersions makes sure that the broker can serve the member before it joins.
// Kafka 4.1 would let it in and then refuse every fetch.
func (g *group) askVersions(call *subscribeCall, addr string) {
	call.step = askingVersions
	request := wire.Call{Req: kmsg.NewPtrApiVersionsRequest(), MaxVersion: 2}
	g.net.Send(wire.Endpoint{Addr: addr, Kind: wire.ConnControl}, request, func(now time.Time, reply wire.Reply) {
		resp, answered := reply.Resp.(*kmsg.ApiVersionsResponse)
		switch {
		case len(g.calls) == 0 || g.calls[0] != call:
		case !answered:
			g.retryCall(now, call, reply.Err)
		case resp.ErrorCode == 0 && !slices.ContainsFunc(resp.ApiKeys, isShareFetch):
			g.endCall(now, &fault.Broker{Addr: addr, Err: fmt.Errorf("%w: %w", share.ErrUnsupported, sarama.ErrUnsupportedVersion)})
		default:
			call.step, call.previous, call.deadline = joining, g.topics, now.Add(joinPatience)
			g.setTopics(now, call.Topics)
		}
	})
}

func isShareFetch(api kmsg.ApiVersionsResponseApiKey) bool {
	return api.ApiKey == kmsg.ShareFetch.Int16() && api.MaxVersion >= share.Version
}
