package saramacompat_test

import (
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

func TestUnderOffsetNewestATopicThatWasMissingIsReadFromItsStart(t *testing.T) {
	ours(t, func(t *testing.T, e *env) {
		e.config.Consumer.Offsets.Initial = sarama.OffsetNewest
		old, late, link, h := e.filled(2, 5), e.Name("late"), e.Link(), &handler{}
		e.startAll(h, []string{old, late}, kloop.WithDialer(link.Dial))
		e.awaitClaims(h, 2)

		link.BlackHole() // so that the messages are there before the group hears of the topic
		e.CreateTopic(late, 1)
		e.Fill(late, 10)
		link.Heal()
		e.awaitCommitted(late, offsets{0: 10})
		require.Equal(t, span(0, 10), h.offsets(0))
		require.Empty(t, h.offsets(1), "the topic that existed starts at its end")
	})
}

func TestUnderOffsetNewestARecreatedTopicIsReadFromItsStart(t *testing.T) {
	for name, tc := range map[string]struct {
		absence time.Duration
		// A leader that is not ready lets the claim start before the gap is found.
		leaderNotReady bool
	}{
		"at once":                   {},
		"later":                     {absence: 20 * time.Second},
		"at once, leader not ready": {leaderNotReady: true},
		"later, leader not ready":   {absence: 20 * time.Second, leaderNotReady: true},
	} {
		t.Run(name, func(t *testing.T) {
			oursInVirtualTime(t, func(t *testing.T, e *env) {
				e.NeedVersion("3.1")
				e.config.Consumer.Offsets.Initial = sarama.OffsetNewest
				topic, link, h := e.filled(1, 2), e.Link(), &handler{}
				e.start(h, topic, kloop.WithDialer(link.Dial))
				e.awaitClaims(h, 1)
				e.Fill(topic, 1)
				e.awaitCommitted(topic, offsets{0: 3})

				e.DeleteTopic(topic)
				time.Sleep(tc.absence)
				link.BlackHole()
				e.CreateTopic(topic, 1)
				e.Fill(topic, 5)
				if tc.leaderNotReady {
					e.Kfake().Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.ListOffsets}, Err: kerr.NotLeaderForPartition, When: asksForStart})
				}
				link.Heal()
				e.awaitCommitted(topic, offsets{0: 5})
				require.Equal(t, append([]int64{2}, span(0, 5)...), h.offsets(0))
			})
		})
	}
}

func asksForStart(req kmsg.Request) bool {
	return req.(*kmsg.ListOffsetsRequest).Topics[0].Partitions[0].Timestamp == sarama.OffsetOldest
}
