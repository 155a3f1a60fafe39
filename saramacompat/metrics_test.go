package saramacompat_test

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/rcrowley/go-metrics"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
)

// awaitCount waits until a meter, counter or histogram has counted something.
func (e *env) awaitCount(name string) {
	e.t.Helper()
	e.Await("the metric "+name, func() bool {
		metric, ok := e.config.MetricRegistry.Get(name).(interface{ Count() int64 })
		return ok && metric.Count() > 0
	})
}

func TestAGroupFeedsSaramasMetricsUntilClose(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		registry := metrics.NewRegistry()
		e.config.MetricRegistry = registry
		prefix := e.Name("orders")
		topic := prefix + ".v1"
		e.CreateTopic(topic, 1)
		e.Fill(topic, 10)
		r := e.start(&handler{}, topic)
		e.awaitCommitted(topic, offsets{0: 10})

		leader, err := e.client().Leader(topic, 0)
		require.NoError(t, err)
		for _, name := range []string{"consumer-fetch-rate", "incoming-byte-rate", "request-rate", "response-rate", "protocol-requests-rate-1", "request-latency-in-ms"} {
			e.awaitCount(name)
			e.awaitCount(fmt.Sprint(name, "-for-broker-", leader.ID()))
		}
		e.awaitCount("consumer-fetch-rate-for-topic-" + prefix + "_v1")
		e.awaitCount("consumer-group-join-total-" + e.groupID)
		if e.impl != "consumer" {
			e.awaitCount("consumer-group-sync-total-" + e.groupID)
			e.awaitCount("consumer-group-join-failed-" + e.groupID) // the broker first asks for a member id
			require.Zero(t, registry.Get("consumer-group-sync-failed-"+e.groupID).(metrics.Counter).Count())
		}
		require.EqualValues(t, 10, registry.Get("consumer-batch-size").(metrics.Histogram).Sum())
		require.Greater(t, registry.Get("consumer-fetch-response-size").(metrics.Histogram).Max(), int64(10*len(cluster.Value(0, 0))))

		require.NoError(t, r.stop())
		require.Nil(t, registry.Get("consumer-group-join-total-"+e.groupID))
	})
}

func TestAConsumerFeedsSaramasMetricsUntilClose(t *testing.T) {
	onBothLibraries(t, func(t *testing.T, e *env, lib library) {
		e.config.MetricRegistry = metrics.NewRegistry()
		topic, c := e.filled(1, 10), e.consumer(lib)
		p := e.consumePartition(c, topic, 0, 0)
		e.awaitCount("consumer-batch-size")
		e.awaitCount("consumer-fetch-rate")
		require.NoError(t, p.Close())
		require.NoError(t, c.Close())
		require.Nil(t, e.config.MetricRegistry.Get("consumer-batch-size"))
	})
}

func TestAMeterGivesTheRateOfAnIdleTopicsFetchesAndDecays(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		e.config.MetricRegistry = metrics.NewRegistry()
		e.config.Consumer.MaxWaitTime, e.config.Consumer.Group.Heartbeat.Interval = 500*time.Millisecond, 3*time.Second
		topic, h := e.Topic(1), &handler{}
		r := e.start(h, topic)
		time.Sleep(time.Minute)
		meter := e.config.MetricRegistry.Get("consumer-fetch-rate-for-topic-" + topic).(metrics.Meter)
		require.InDelta(t, 2, meter.Rate1(), 0.2)
		require.InDelta(t, 2, meter.RateMean(), 0.2)

		r.PauseAll()
		time.Sleep(time.Minute)
		require.InDelta(t, 2/math.E, meter.Rate1(), 0.2)
	})
}
