package membership

import (
	"io"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

var ordersID = [16]byte{7}

// beats scripts the coordinator's side of a KIP-848 member.
type beats struct {
	*Consumer
	t    *testing.T
	now  time.Time
	sent *Request
}

func newBeats(t *testing.T, instance string) *beats {
	b := &beats{t: t, now: time.Unix(1e9, 0), Consumer: NewConsumer(Config{
		Group: "g", MemberID: "me", InstanceID: instance, SessionTimeout: 45 * time.Second, RebalanceTimeout: time.Minute,
	})}
	b.Subscribe(Subscription{Topics: []string{"orders"}})
	return b
}

// due returns the heartbeat that is due now, or nil.
func (b *beats) due() *kmsg.ConsumerGroupHeartbeatRequest {
	b.Tick(b.now)
	if b.sent = b.Next(b.now, wire.ConnCoordinator); b.sent == nil {
		return nil
	}
	req, _ := b.sent.Req.(*kmsg.ConsumerGroupHeartbeatRequest)
	return req
}

// next moves time on to the next heartbeat.
func (b *beats) next() *kmsg.ConsumerGroupHeartbeatRequest {
	for {
		if req := b.due(); req != nil {
			return req
		}
		alarm := backoff.Alarm{Now: b.now}
		b.Wake(&alarm)
		require.False(b.t, alarm.At.IsZero(), "no heartbeat will ever be due")
		b.now = alarm.At
	}
}

// accept answers with an assignment, or with none if partitions is nil.
func (b *beats) accept(epoch int32, partitions []int32) {
	resp := &kmsg.ConsumerGroupHeartbeatResponse{MemberEpoch: epoch, HeartbeatIntervalMillis: 5000}
	if partitions != nil {
		resp.Assignment = &kmsg.ConsumerGroupHeartbeatResponseAssignment{
			Topics: []kmsg.ConsumerGroupHeartbeatResponseAssignmentTopic{{TopicID: ordersID, Partitions: partitions}},
		}
	}
	b.Handle(b.now, b.sent, wire.Reply{Resp: resp})
}

func (b *beats) refuse(code sarama.KError) {
	b.Handle(b.now, b.sent, wire.Reply{Resp: &kmsg.ConsumerGroupHeartbeatResponse{ErrorCode: int16(code)}})
}

// settle joins, takes the partitions and acknowledges them.
func (b *beats) settle(partitions ...int32) {
	b.next()
	b.accept(1, partitions)
	for p := range b.Target() {
		b.Hold(p)
	}
	b.next()
	b.accept(1, nil)
	b.TakeOutput()
}

func TestConsumerJoinsWithAnEmptyOwnedListAndNullIDs(t *testing.T) {
	join := newBeats(t, "").due()
	require.Zero(t, join.MemberEpoch)
	require.Equal(t, "me", join.MemberID)
	require.Equal(t, []kmsg.ConsumerGroupHeartbeatRequestTopic{}, join.Topics)
	require.Nil(t, join.InstanceID)
	require.Nil(t, join.RackID)
	require.EqualValues(t, 60_000, join.RebalanceTimeoutMillis)
}

func TestConsumerClaimsAPartitionUntilItIsReleased(t *testing.T) {
	b := newBeats(t, "")
	b.settle(0, 1, 1, -4)
	require.Len(t, b.Target(), 2)

	b.next()
	b.accept(1, []int32{0})
	require.Nil(t, b.due(), "nothing is acknowledged while the revocation is under way")
	b.next()
	b.Handle(b.now, b.sent, wire.Reply{Err: io.EOF})
	require.Equal(t, []int32{0, 1}, b.next().Topics[0].Partitions, "a full request follows a failure")
	b.accept(1, nil)

	b.Release(Partition{TopicID: ordersID, Index: 1})
	require.Equal(t, []int32{0}, b.due().Topics[0].Partitions)
}

func TestConsumerAsksOftenOnlyForAWhileAfterANewEpoch(t *testing.T) {
	b := newBeats(t, "")
	b.settle(0)
	start, count := b.now, 0
	for b.next(); b.now.Sub(start) < 10*time.Second; b.next() {
		b.accept(1, nil)
		count++
	}
	require.Equal(t, 20, count)
	b.accept(1, nil)
	last := b.now
	require.Nil(t, b.next().Topics)
	require.Equal(t, 5*time.Second, b.now.Sub(last))
}

func TestConsumerIgnoresAReplyFromBeforeItsSessionLapsed(t *testing.T) {
	b := newBeats(t, "")
	b.settle(0)
	b.next()
	b.now = b.now.Add(45 * time.Second)
	b.Tick(b.now)
	require.Error(t, b.TakeOutput().Lost)

	b.accept(1, []int32{0})
	require.Empty(t, b.Target())
	require.Zero(t, b.due().MemberEpoch)
}

func TestConsumerLeavesBeforeJoiningOverItsOwnEntry(t *testing.T) {
	b := newBeats(t, "host-1")
	start := b.now
	for b.Status().State != StateFailed {
		require.Zero(t, b.next().MemberEpoch)
		if b.refuse(sarama.ErrUnreleasedInstanceID); b.Status().State != StateFailed {
			require.EqualValues(t, epochStatic, b.next().MemberEpoch)
			b.refuse(sarama.ErrFencedInstancedId)
		}
	}
	require.ErrorIs(t, b.TakeOutput().Fatal, sarama.ErrUnreleasedInstanceID)
	require.InDelta(t, 52, b.now.Sub(start).Seconds(), 5, "a live twin is given up on after about a session")
}

func TestConsumerLeavesOnlyAfterItsJoinIsAnswered(t *testing.T) {
	b := newBeats(t, "")
	b.due()
	b.Close(kafka.LeaveDefault)
	require.Nil(t, b.Next(b.now, wire.ConnCoordinator))
	b.accept(1, []int32{0})
	require.EqualValues(t, epochLeave, b.due().MemberEpoch)
	b.refuse(sarama.ErrUnknownMemberId)
	require.Equal(t, StateClosed, b.Status().State)
}
