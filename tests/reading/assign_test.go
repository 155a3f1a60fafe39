package reading

import (
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestAssignWithoutAGroupNeverAsksForACoordinator(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(3, 5)
		var w witness
		c, ctx := e.loner(), e.Context()
		r := e.read(e.assign(c, topic, at(kloop.AtStart(), kloop.AtOffset(3)), w.listen()))
		recs := r.expect(topic, offsets{0: span(0, 5), 1: span(3, 5)})
		owned, err := c.Assignment(ctx)
		require.NoError(t, err)
		require.Equal(t, []kloop.TopicPartition{part(topic, 0), part(topic, 1)}, owned)
		status := e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready })
		require.Equal(t, kloop.StateIdle, status.State)

		require.NoError(t, c.Mark(recs...))
		require.ErrorIs(t, c.Commit(ctx), kloop.ErrNoGroup)
		require.ErrorIs(t, c.CommitOffsets(ctx, map[kloop.TopicPartition]kloop.Checkpoint{owned[0]: {Offset: 1}}), kloop.ErrNoGroup)
		_, err = c.Committed(ctx, owned...)
		require.ErrorIs(t, err, kloop.ErrNoGroup)

		require.NoError(t, c.Close())
		require.ElementsMatch(t, owned, w.assigned.all())
		require.ElementsMatch(t, owned, w.revoked.all())
		require.Zero(t, e.sent(kmsg.FindCoordinator))
		require.Empty(t, e.logs.all(), "all was well")
	})
}

func TestWhatNeedsAGroupSaysSo(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		c, ctx := e.loner(), e.Context()
		_, err := c.Subscribe(ctx, []string{topic})
		require.ErrorIs(t, err, kloop.ErrNoGroup)
		_, err = c.SubscribePattern(ctx, topic)
		require.ErrorIs(t, err, kloop.ErrNoGroup)
		_, err = c.Assign(ctx, map[kloop.TopicPartition]kloop.Position{part(topic, 0): kloop.AtCommitted()})
		require.ErrorIs(t, err, kloop.ErrNoGroup)

		e.read(e.assignAll(c, topic)).expect(topic, offsets{0: {0}})
		require.ErrorIs(t, c.Seek(ctx, part(topic, 0), kloop.AtCommitted()), kloop.ErrNoGroup)
	})
}

func TestAssignWithAGroupCommitsButNeverJoins(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 5)
		from := at(kloop.AtCommitted(), kloop.AtCommitted())
		first := e.member()
		e.read(e.assign(first, topic, from)).expect(topic, offsets{0: span(0, 5), 1: span(0, 5)})
		require.NoError(t, first.Close())
		require.Equal(t, e.EndOffsets(topic), e.Committed(e.GroupID, topic))
		require.Zero(t, e.sent(kmsg.JoinGroup)+e.sent(kmsg.ConsumerGroupHeartbeat)+e.sent(kmsg.LeaveGroup))

		e.Fill(topic, 2)
		e.read(e.assign(e.Consumer(), topic, from)).expect(topic, offsets{0: span(5, 7), 1: span(5, 7)})
	})
}

func TestAssignCannotCommitToAGroupThatHasMembers(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 5)
		e.read(e.Subscribe(e.Consumer(kloop.WithAutoCommit(0)), topic)).take(topic, 5)

		c := e.member(kloop.WithAutoCommit(0))
		r := e.read(e.assignAll(c, topic))
		require.ErrorIs(t, c.Commit(e.within(20*time.Second), r.take(topic, 5)...), sarama.ErrUnknownMemberId)
		require.Empty(t, e.Committed(e.GroupID, topic))
		e.Fill(topic, 1)
		r.expect(topic, offsets{0: {5}})
	})
}

func TestAssignAndSubscribeDoNotShareAConsumer(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		one, two := e.filled(1, 1), e.filled(1, 1)
		c, ctx := e.member(), e.Context()
		e.assignAll(c, one)
		_, err := c.Subscribe(ctx, []string{two})
		require.ErrorContains(t, err, "Assign")
		_, err = c.SubscribePattern(ctx, two)
		require.ErrorContains(t, err, "Assign")

		c = e.Consumer()
		r := e.read(e.Subscribe(c, two))
		_, err = c.Assign(ctx, map[kloop.TopicPartition]kloop.Position{part(one, 0): kloop.AtStart()})
		require.ErrorContains(t, err, "Assign")
		r.expect(two, offsets{0: {0}})
	})
}

func TestAPartitionBelongsToOneAssignAtATime(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		one, two := e.filled(1, 3), e.filled(1, 3)
		c := e.loner()
		sub := e.assignAll(c, one)
		first, second := e.read(sub), e.read(e.assignAll(c, two))
		first.expect(one, offsets{0: span(0, 3)})
		second.expect(two, offsets{0: span(0, 3)})
		_, err := c.Assign(e.Context(), map[kloop.TopicPartition]kloop.Position{part(one, 0): kloop.AtStart()})
		require.ErrorContains(t, err, one)

		require.NoError(t, sub.Unsubscribe(e.Context()))
		e.read(e.assign(c, one, at(kloop.AtOffset(1)))).expect(one, offsets{0: span(1, 3)})
		require.Empty(t, second.fresh(one))
	})
}

func TestAnAssignedPartitionIsReadOnceItExists(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.Name("late")
		c := e.loner()
		r := e.read(e.assign(c, topic, at(kloop.AtStart(), kloop.AtStart())))
		e.AwaitStatus(c, "the topic to be missed", func(s kloop.Status) bool { return len(s.MissingTopics) == 1 })

		e.CreateTopic(topic, 1)
		e.Fill(topic, 2)
		r.expect(topic, offsets{0: span(0, 2)})
		e.AddPartitions(topic, 1)
		e.Fill(topic, 2)
		r.expect(topic, offsets{0: span(2, 4), 1: span(0, 2)})
	})
}

func TestPartitionsAndOffsetsNeedNoSubscription(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic, now := e.hourly(3)
		empty := part(e.Topic(1), 0)
		e.DeleteRecords(topic, 1, 8)
		c, ctx := e.loner(), e.Context()
		tps, err := c.Partitions(ctx, topic)
		require.NoError(t, err)
		require.Equal(t, []kloop.TopicPartition{part(topic, 0), part(topic, 1), part(topic, 2)}, tps)

		for position, want := range map[kloop.Position][3]int64{
			kloop.AtStart():                       {0, 8, 0},
			kloop.AtEnd():                         {10, 10, 10},
			kloop.AtTime(now.Add(-2 * time.Hour)): {8, 8, 8},
			kloop.AtTime(now):                     {10, 10, 10},
		} {
			got, err := c.Offsets(ctx, position, tps[0], tps[1], tps[2], empty, tps[0])
			require.NoError(t, err)
			require.Equal(t, map[kloop.TopicPartition]int64{tps[0]: want[0], tps[1]: want[1], tps[2]: want[2], empty: 0}, got)
		}
		got, err := c.Offsets(ctx, kloop.AtEnd())
		require.NoError(t, err)
		require.Empty(t, got)

		e.AddPartitions(topic, 1)
		tps, err = c.Partitions(ctx, topic)
		require.NoError(t, err)
		require.Len(t, tps, 4, "the answer is the broker's, not a cache's")
		require.Empty(t, e.tap.fetches())
	})
}

func TestPartitionsAndOffsetsNameWhatDoesNotExist(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic, missing := e.Topic(1), e.Name("missing")
		c, ctx := e.loner(), e.within(20*time.Second)
		_, err := c.Partitions(ctx, missing)
		require.ErrorIs(t, err, sarama.ErrUnknownTopicOrPartition)
		var typed *kloop.TopicError
		require.ErrorAs(t, err, &typed)
		require.Equal(t, missing, typed.Topic)

		_, err = c.Offsets(ctx, kloop.AtEnd(), part(missing, 0))
		require.ErrorIs(t, err, sarama.ErrUnknownTopicOrPartition)
		require.ErrorContains(t, err, missing)
		_, err = c.Offsets(ctx, kloop.AtEnd(), part(topic, 0), part(topic, 7))
		requirePartitionError(t, err, part(topic, 7), sarama.ErrUnknownTopicOrPartition)
	})
}

func TestOffsetsFollowsALeaderChangeAndReportsARefusal(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 4)
		c, tp := e.loner(), part(topic, 0)
		for node := range int32(3) {
			e.lead(topic, 0, node)
			e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.ListOffsets}, Err: kerr.NotLeaderForPartition, Count: 2})
			got, err := c.Offsets(e.Context(), kloop.AtEnd(), tp)
			require.NoError(t, err)
			require.Equal(t, int64(4), got[tp])
		}

		e.failLookups(kerr.TopicAuthorizationFailed, 0)
		_, err := c.Offsets(e.within(5*time.Second), kloop.AtEnd(), tp)
		require.ErrorIs(t, err, sarama.ErrTopicAuthorizationFailed)
	}, cluster.Nodes(3))
}
