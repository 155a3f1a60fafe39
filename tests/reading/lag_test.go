package reading

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// A session reports a partition's end once, and leaves it out from then on.
func TestTheEndIsKnownWhenAnIdlePartitionComesBackAtOnce(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 3), e.loner(kloop.WithFetchWait(time.Second, 1))
		for range 2 {
			sub := e.assign(c, topic, at(kloop.AtOffset(3)))
			e.read(sub)
			e.awaitPartition(c, part(topic, 0), "to show its end", func(p kloop.PartitionStatus) bool { return p.End == 3 && p.Lag == 0 })
			e.awaitFetches(1)
			require.NoError(t, sub.Unsubscribe(e.Context()))
		}
	}, cluster.Nodes(1))
}

func TestLagKeepsRisingWhileAPartitionIsHeldBack(t *testing.T) {
	for name, holdBack := range map[string]func(*env, *kloop.Consumer, *kloop.Subscription, kloop.TopicPartition){
		"paused": func(e *env, c *kloop.Consumer, sub *kloop.Subscription, tp kloop.TopicPartition) {
			e.Poll(sub, 1)
			require.NoError(e.T, c.Pause(e.Context(), tp))
		},
		"a reader that has stalled": func(e *env, _ *kloop.Consumer, sub *kloop.Subscription, _ kloop.TopicPartition) {
			e.Poll(sub, 1)
		},
		"a handler that hangs": func(e *env, _ *kloop.Consumer, sub *kloop.Subscription, _ kloop.TopicPartition) {
			ctx, cancel := context.WithCancel(e.Context())
			ended := make(chan error)
			go func() {
				ended <- sub.Run(ctx, func(ctx context.Context, _ kloop.Record) error {
					<-ctx.Done()
					return ctx.Err()
				}, kloop.WithWorkers(2), kloop.WithMaxInFlight(4))
			}()
			e.T.Cleanup(func() {
				cancel()
				require.ErrorIs(e.T, <-ended, context.Canceled)
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) {
				topic, c := e.filled(1, 10), e.loner(kloop.WithBufferBytes(64<<10), kloop.WithMaxPollRecords(1))
				tp, sub := part(topic, 0), e.assignAll(c, topic)
				holdBack(e, c, sub, tp)
				for round := range int64(2) {
					e.fillBatches(topic, 0, 20, 10, 1000)
					e.awaitPartition(c, tp, "to show the new end", func(p kloop.PartitionStatus) bool { return p.End == 210+200*round })
				}
				status := e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready })
				require.NotEqual(t, kloop.GateOpen, status.Partitions[0].Gate)
			})
		})
	}
}

func TestAPartitionThatIsBehindAndGetsNoRecordsIsNeitherSilentNorReady(t *testing.T) {
	for name, tc := range map[string]struct {
		withhold func(*kmsg.FetchResponse)
		cause    string
	}{
		"no records": {func(resp *kmsg.FetchResponse) {
			for _, topic := range resp.Topics {
				for i := range topic.Partitions {
					topic.Partitions[i].RecordBatches = nil
				}
			}
		}, "sends none"},
		"no partitions": {func(resp *kmsg.FetchResponse) { resp.SessionID, resp.Topics = 0, nil }, "sends none"},
		"throttled":     {func(resp *kmsg.FetchResponse) { resp.ThrottleMillis, resp.SessionID, resp.Topics = 1000, 0, nil }, "throttles"},
	} {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic, c := e.filled(1, 3), e.loner()
				stop := rewrite(e.tap, tc.withhold)
				r := e.read(e.assignAll(c, topic))
				e.requireCalm()
				status, err := c.Status(e.Context())
				require.NoError(t, err)
				require.False(t, status.Ready)
				require.Contains(t, status.Reason, tc.cause)
				require.EqualValues(t, 3, status.Partitions[0].Lag)
				e.awaitLog(tc.cause)

				stop()
				r.expect(topic, offsets{0: span(0, 3)})
				e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready })
			})
		})
	}
}

func TestAThrottleShowsInStatus(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 3), e.loner()
		stop := rewrite(e.tap, func(resp *kmsg.FetchResponse) { resp.ThrottleMillis = 5000 })
		e.read(e.assignAll(c, topic)).expect(topic, offsets{0: span(0, 3)})
		e.awaitGate(c, part(topic, 0), "throttled")
		status := e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready })
		require.ErrorContains(t, status.LastError, "paused for 5s")

		stop()
		e.awaitGate(c, part(topic, 0), kloop.GateOpen)
	})
}

func TestAPartitionThatStaysWithoutALeaderIsNeitherSilentNorReady(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 3), e.loner()
		elect := e.hideLeader(0)
		r := e.read(e.assignAll(c, topic))
		time.Sleep(5 * time.Second)
		require.Empty(t, e.logs.all(), "an election is routine")

		status := e.AwaitStatus(c, "the stall to show", func(s kloop.Status) bool { return !s.Ready })
		require.Contains(t, status.Reason, "no leader")
		require.Equal(t, kloop.GateNoLeader, status.Partitions[0].Gate)
		e.awaitLog("no leader")

		require.NoError(t, c.Pause(e.Context(), part(topic, 0)))
		e.AwaitStatus(c, "readiness while paused", func(s kloop.Status) bool { return s.Ready })
		require.NoError(t, c.Resume(e.Context(), part(topic, 0)))
		elect()
		r.expect(topic, offsets{0: span(0, 3)})
		e.AwaitStatus(c, "readiness", func(s kloop.Status) bool { return s.Ready })
	})
}
