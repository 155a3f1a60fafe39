package background

import (
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/wire"
)

// request tells the OnRequest hook about any request but a fetch.
func (r *reporter) request(addr string, req kmsg.Request, reply wire.Reply, sent time.Time) {
	if !r.log.WantsRequests() {
		return
	}
	done := notify.Request{APIKey: req.Key(), Broker: r.cluster.NodeAt(addr), Took: r.now.Sub(sent), Err: reply.Err}
	switch req := req.(type) {
	case *kmsg.JoinGroupRequest:
		done.JoinsGroup = true
	case *kmsg.ConsumerGroupHeartbeatRequest:
		done.JoinsGroup = req.MemberEpoch == 0
	}
	switch resp := reply.Resp.(type) {
	case *kmsg.JoinGroupResponse:
		done.Err = fault.Code(resp.ErrorCode, nil)
	case *kmsg.SyncGroupResponse:
		done.Err = fault.Code(resp.ErrorCode, nil)
	case *kmsg.ConsumerGroupHeartbeatResponse:
		done.Err = fault.Code(resp.ErrorCode, resp.ErrorMessage)
	}
	r.log.Request(done)
}

// fetch starts to observe a fetch for the OnRequest hook. Call done with its outcome.
func (r *reporter) fetch(req *fetcher.Fetch) (done func([]fetcher.Delivery, error)) {
	if !r.log.WantsRequests() {
		return func([]fetcher.Delivery, error) {}
	}
	sent := r.now
	report := notify.Request{APIKey: kmsg.Fetch.Int16(), Broker: req.Node(), Topics: req.Topics()}
	return func(deliveries []fetcher.Delivery, err error) {
		report.Took, report.Err = r.now.Sub(sent), err
		for _, d := range deliveries {
			if len(d.Data) > 0 {
				report.Fetched = append(report.Fetched, notify.Fetched{TopicPartition: d.Partition.TopicPartition, From: d.From, To: d.End, Bytes: len(d.Data)})
			}
		}
		r.log.Request(report)
	}
}
