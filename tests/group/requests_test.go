package group_test

import (
	"errors"
	"sync/atomic"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

const forever = -1

func is[R kmsg.Request](req kmsg.Request) bool {
	_, ok := req.(R)
	return ok
}

var (
	isCommit = is[*kmsg.OffsetCommitRequest]
	isFetch  = is[*kmsg.FetchRequest]
)

func isLeave(req kmsg.Request) bool {
	beat, ok := req.(*kmsg.ConsumerGroupHeartbeatRequest)
	return ok && beat.MemberEpoch < 0 || is[*kmsg.LeaveGroupRequest](req)
}

// isJoin leaves out a classic join that only asks for a member id.
func isJoin(req kmsg.Request) bool {
	if join, ok := req.(*kmsg.JoinGroupRequest); ok {
		return join.MemberID != "" || join.InstanceID != nil || join.Version < 4
	}
	beat, ok := req.(*kmsg.ConsumerGroupHeartbeatRequest)
	return ok && beat.MemberEpoch == 0
}

func isHeartbeat(req kmsg.Request) bool {
	beat, ok := req.(*kmsg.ConsumerGroupHeartbeatRequest)
	return ok && beat.MemberEpoch > 0 || is[*kmsg.HeartbeatRequest](req)
}

// isFull reports whether a KIP-848 heartbeat repeats all that the broker knows.
func isFull(beat *kmsg.ConsumerGroupHeartbeatRequest) bool {
	return beat.RebalanceTimeoutMillis > 0 && beat.SubscribedTopicNames != nil && beat.Topics != nil
}

func keyFor(e *kit.Env, classic kmsg.Key) kmsg.Key {
	if e.Classic() {
		return classic
	}
	return kmsg.ConsumerGroupHeartbeat
}

// sent counts the member's requests of one kind.
func (m *member) sent(match func(kmsg.Request) bool) (n int) {
	for _, req := range m.link.Requests() {
		if match(req.Body) {
			n++
		}
	}
	return n
}

// awaitHeartbeats lets time pass, for a test that something does not happen.
func (m *member) awaitHeartbeats(n int) {
	m.e.T.Helper()
	want := m.sent(isHeartbeat) + n
	m.e.Await("heartbeats", func() bool { return m.sent(isHeartbeat) >= want })
}

// commitsOf returns the offsets that the member has sent for a partition, in order.
func (m *member) commitsOf(partition int32) (sent []int64) {
	for _, req := range m.link.Requests() {
		commit, ok := req.Body.(*kmsg.OffsetCommitRequest)
		if !ok {
			continue
		}
		for _, topic := range commit.Topics {
			for _, p := range topic.Partitions {
				if p.Partition == partition {
					sent = append(sent, p.Offset)
				}
			}
		}
	}
	return sent
}

// evict removes a dynamic member behind its back, as the end of its session does.
func (m *member) evict() {
	e := m.e
	e.T.Helper()
	id := m.status().MemberID
	if e.Classic() {
		req := kmsg.NewPtrLeaveGroupRequest()
		req.Group, req.MemberID, req.Members = e.GroupID, id, []kmsg.LeaveGroupRequestMember{{MemberID: id}}
		resp, err := req.RequestWith(e.Context(), e.Admin())
		require.NoError(e.T, err)
		require.NoError(e.T, kerr.ErrorForCode(resp.ErrorCode))
		return
	}
	req := kmsg.NewPtrConsumerGroupHeartbeatRequest()
	req.Group, req.MemberID, req.MemberEpoch = e.GroupID, id, -1
	resp, err := req.RequestWith(e.Context(), e.Admin())
	require.NoError(e.T, err)
	require.NoError(e.T, kerr.ErrorForCode(resp.ErrorCode))
}

// failPartitions answers the next n requests with an error for the given
// partitions, or for all.
func failPartitions(e *kit.Env, key kmsg.Key, err *kerr.Error, n int, partitions ...int32) *kfake.FaultHandle {
	return e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{key}, Err: err, Count: n, Partitions: partitions})
}

const brokerMessage = "the broker explains itself"

// refusal is an error that kfake gives in place of a group request's reply.
type refusal struct {
	hits  atomic.Int32
	ended atomic.Bool
}

// refuse answers the next n matching heartbeats, joins or leaves with err.
func refuse(e *kit.Env, match func(kmsg.Request) bool, err *kerr.Error, n int32) *refusal {
	r, fake := &refusal{}, e.Kfake()
	fake.Control(func(req kmsg.Request) (kmsg.Response, error, bool) {
		if r.ended.Load() || r.hits.Load() == n || !match(req) {
			return nil, nil, false
		}
		fake.KeepControl()
		r.hits.Add(1)
		resp := req.ResponseKind()
		switch resp := resp.(type) {
		case *kmsg.ConsumerGroupHeartbeatResponse:
			resp.ErrorCode, resp.ErrorMessage = err.Code, new(brokerMessage)
		case *kmsg.HeartbeatResponse:
			resp.ErrorCode = err.Code
		case *kmsg.JoinGroupResponse:
			resp.ErrorCode = err.Code
		case *kmsg.LeaveGroupResponse:
			resp.ErrorCode = err.Code
		default:
			return nil, errors.New("not a group request"), true
		}
		return resp, nil, true
	})
	return r
}

func (r *refusal) await(e *kit.Env, hits int32) {
	e.T.Helper()
	e.Await("requests to be refused", func() bool { return r.hits.Load() >= hits })
}

// asSarama returns the value that the consumer's errors match.
func asSarama(err *kerr.Error) error { return sarama.KError(err.Code) }

func byName(errs ...*kerr.Error) map[string]*kerr.Error {
	named := map[string]*kerr.Error{}
	for _, err := range errs {
		named[err.Message] = err
	}
	return named
}

// refuseLookups answers the next n OffsetFetch requests with an error for the group.
func refuseLookups(e *kit.Env, err *kerr.Error, n int) *kfake.FaultHandle {
	return e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.OffsetFetch}, Group: e.GroupID, Err: err, Count: n})
}

// nextHeartbeat returns the first KIP-848 heartbeat after the n earliest.
func (m *member) nextHeartbeat(n int) *kmsg.ConsumerGroupHeartbeatRequest {
	m.e.T.Helper()
	m.e.Await("a heartbeat", func() bool { return len(m.heartbeats()) > n })
	return m.heartbeats()[n]
}

func (m *member) heartbeats() []*kmsg.ConsumerGroupHeartbeatRequest {
	return cluster.Sent[*kmsg.ConsumerGroupHeartbeatRequest](m.link.Requests())
}
