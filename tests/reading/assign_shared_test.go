package reading

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
)

func TestAssignCallsShareATopicButNotAPartition(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic, c := e.filled(3, 2), e.loner()
		assign := func(partitions ...int32) (*kloop.Subscription, error) {
			from := map[kloop.TopicPartition]kloop.Position{}
			for _, partition := range partitions {
				from[part(topic, partition)] = kloop.AtStart()
			}
			return c.Assign(e.Context(), from)
		}
		first, err := assign(0)
		require.NoError(t, err)
		_, err = assign(0, 1)
		require.ErrorContains(t, err, topic+": partition 0: another subscription has it")
		second, err := assign(1, 2)
		require.NoError(t, err)

		e.read(first).expect(topic, offsets{0: span(0, 2)})
		r := e.read(second)
		r.expect(topic, offsets{1: span(0, 2), 2: span(0, 2)})

		require.NoError(t, first.Unsubscribe(e.Context()))
		e.Fill(topic, 1)
		r.expect(topic, offsets{1: {2}, 2: {2}})
		again, err := assign(0)
		require.NoError(t, err)
		e.read(again).expect(topic, offsets{0: span(0, 3)})
	})
}

func TestAtEndReadsAPartitionThatWasMissingFromItsStart(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		old, late, c := e.filled(1, 5), e.Name("late"), e.loner()
		sub, err := c.Assign(e.Context(), map[kloop.TopicPartition]kloop.Position{
			part(old, 0): kloop.AtEnd(), part(late, 0): kloop.AtEnd(),
		})
		require.NoError(t, err)
		r := e.read(sub)
		e.awaitPosition(c, part(old, 0), 5)

		e.link.BlackHole() // so that the records are there before the consumer hears of the topic
		e.CreateTopic(late, 1)
		e.Fill(late, 3)
		e.link.Heal()
		r.expect(late, offsets{0: span(0, 3)})
		require.Empty(t, r.fresh(old))
	})
}
