package offsets

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/wire"
)

func TestACommitIsRepeatedWhileAnOlderOneMayStillArrive(t *testing.T) {
	var q Queue
	now, e := time.Unix(1e9, 0), NewEntry(kafka.TopicPartition{Topic: "t"}, kafka.TopicID{})
	accepted := wire.Reply{Resp: &kmsg.OffsetCommitResponse{Topics: []kmsg.OffsetCommitResponseTopic{{
		Topic: "t", Partitions: []kmsg.OffsetCommitResponseTopicPartition{{}},
	}}}}
	commit := func(offset int64, reply wire.Reply) {
		now, e.Done.Offset = now.Add(10*time.Second), offset
		q.Ask(e)
		q.Handle(now, q.Next(now, Stamp{}), reply)
	}

	commit(13, wire.Reply{Err: &fault.Broker{Err: io.EOF}})
	commit(13, accepted)
	q.Repair(now, e)
	require.False(t, e.Pending(), "the stray would change nothing")

	e = NewEntry(e.TopicPartition, e.TopicID) // the partition has gone and come back
	q.Repair(now, e)
	require.False(t, e.Pending(), "nothing is known to be committed")

	commit(24, accepted)
	q.Repair(now.Add(strayLife), e)
	require.False(t, e.Pending(), "the stray is too old to arrive")
	q.Repair(now, e)
	require.True(t, e.Pending())
}
