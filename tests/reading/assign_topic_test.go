package reading

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func (e *env) assignTopic(c *kloop.Consumer, topic string, from kloop.Position, opts ...kloop.SubscribeOption) *kloop.Subscription {
	e.T.Helper()
	sub, err := c.AssignTopic(e.Context(), topic, from, opts...)
	require.NoError(e.T, err)
	return sub
}

// watchful returns a consumer with no group that, on real Kafka, finds new partitions quickly.
func (e *env) watchful() *kloop.Consumer {
	if cluster.IsReal() {
		return e.loner(kloop.WithMetadataMaxAge(500 * time.Millisecond))
	}
	return e.loner()
}

func TestAssignTopicReadsSeveralTopicsWithNoGroup(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		first, second, c := e.filled(3, 2), e.filled(1, 4), e.loner()
		a, b := e.read(e.assignTopic(c, first, kloop.AtStart())), e.read(e.assignTopic(c, second, kloop.AtOffset(3)))
		a.expect(first, offsets{0: {0, 1}, 1: {0, 1}, 2: {0, 1}})
		b.expect(second, offsets{0: {3}})
	})
}

func TestAssignTopicReadsAnAddedPartitionFromItsStart(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 5), e.watchful()
		r := e.read(e.assignTopic(c, topic, kloop.AtEnd()))
		e.awaitPosition(c, part(topic, 0), 5)
		start := time.Now()
		e.AddPartitions(topic, 1)
		e.Fill(topic, 2)
		r.expect(topic, offsets{0: {5, 6}, 1: {0, 1}})
		require.Less(t, time.Since(start), 30*time.Second)
	})
}

func TestAssignTopicReadsATopicThatIsMadeLaterFromItsStart(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.Name("later")
		sub := e.assignTopic(e.watchful(), topic, kloop.AtEnd())
		e.CreateTopic(topic, 2)
		e.Fill(topic, 2)
		e.read(sub).expect(topic, offsets{0: {0, 1}, 1: {0, 1}})
	})
}

func TestAssignTopicFollowsATopicThatIsMadeAgainWithFewerPartitions(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		e.NeedVersion("2.8")
		topic, c := e.filled(2, 5), e.loner()
		var w witness
		r := e.read(e.assignTopic(c, topic, kloop.AtStart(), w.listen()))
		r.expect(topic, offsets{0: span(0, 5), 1: span(0, 5)})
		e.refill(topic, 7)
		r.expect(topic, offsets{0: span(0, 7)})
		w.requireGaps(t, gap(topic, 0, 5, 0, kloop.ErrTopicRecreated))
		e.AwaitStatus(c, "one partition, and none missing", func(s kloop.Status) bool {
			return len(s.Partitions) == 1 && len(s.MissingTopics) == 0
		})
	})
}

func TestAssignTopicRefusesBadArguments(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 1), e.loner()
		_, err := c.AssignTopic(e.Context(), "", kloop.AtStart())
		require.ErrorContains(t, err, "topic name is empty")
		_, err = c.AssignTopic(e.Context(), topic, kloop.Position{})
		require.ErrorContains(t, err, "Position is zero")
		_, err = c.AssignTopic(e.Context(), topic, kloop.AtCommitted())
		require.ErrorIs(t, err, kloop.ErrNoGroup)

		e.assignTopic(c, topic, kloop.AtStart())
		_, err = c.AssignTopic(e.Context(), topic, kloop.AtStart())
		require.ErrorContains(t, err, "another subscription has it")

		member := e.member()
		e.Subscribe(member, topic)
		_, err = member.AssignTopic(e.Context(), "other", kloop.AtStart())
		require.ErrorContains(t, err, "cannot share a consumer")
	})
}
