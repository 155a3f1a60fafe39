//go:build unix

package parallel_test

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func cpuTime(b *testing.B) time.Duration {
	b.Helper()
	var usage syscall.Rusage
	require.NoError(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// runOn starts a Run with the default buffer, and returns a function that closes the consumer.
func runOn(b *testing.B, c *cluster.Cluster, topic string, handle handler, opts ...kloop.RunOption) (stop func()) {
	b.Helper()
	consumer, err := kloop.NewConsumer(c.Brokers(), kloop.WithGroup(c.Name("group")), kloop.WithLogger(slog.New(slog.DiscardHandler)))
	require.NoError(b, err)
	sub, err := consumer.Subscribe(c.Context(), []string{topic})
	require.NoError(b, err)
	ended := make(chan error)
	go func() { ended <- sub.Run(c.Context(), handle, opts...) }()
	return func() {
		require.NoError(b, consumer.Close())
		require.NoError(b, <-ended)
	}
}

// BenchmarkCloseWithBusyWorkers reports the CPU time of a Close whose handlers return
// one after another, while more records wait for them.
func BenchmarkCloseWithBusyWorkers(b *testing.B) {
	for _, workers := range []int{1000, 10_000} {
		b.Run(fmt.Sprint(workers), func(b *testing.B) {
			c := cluster.New(b, cluster.Patience(time.Hour))
			topic := c.Topic(1)
			c.Fill(topic, 3*workers)
			var spent time.Duration
			for b.Loop() {
				var begun sync.WaitGroup
				begun.Add(workers)
				closing := make(chan struct{})
				stop := runOn(b, c, topic, func(_ context.Context, rec kloop.Record) error {
					if rec.Offset < int64(workers) {
						begun.Done()
					}
					<-closing
					time.Sleep(100*time.Millisecond + time.Duration(rec.Offset)*50*time.Microsecond)
					return nil
				}, kloop.WithWorkers(workers), unordered)
				begun.Wait()
				before := cpuTime(b)
				close(closing)
				stop()
				spent += cpuTime(b) - before
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(spent.Seconds()*1000/float64(b.N), "cpu-ms/close")
		})
	}
}

// BenchmarkKeysInBackoff reports how much of a core 20,000 keys take that each fail
// about once a second.
func BenchmarkKeysInBackoff(b *testing.B) {
	const keys = 20_000
	c := cluster.New(b, cluster.Patience(time.Hour))
	topic := c.Topic(1)
	c.Produce(topic, spread(1, keys, keys)...)
	var attempts atomic.Int64
	stop := runOn(b, c, topic, func(context.Context, kloop.Record) error {
		if attempts.Add(1) <= keys {
			time.Sleep(time.Millisecond) // spreads the first attempts out
		}
		return errBoom
	}, kloop.WithWorkers(20), byKey, kloop.WithMaxInFlight(keys), kloop.WithRetry(1000, time.Second, time.Second))
	defer stop()
	c.Await("every key to fail", func() bool { return attempts.Load() > 2*keys })
	before, first := cpuTime(b), attempts.Load()
	for b.Loop() {
		time.Sleep(2 * time.Second)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(100*float64(cpuTime(b)-before)/float64(b.Elapsed()), "%core")
	b.ReportMetric(float64(attempts.Load()-first)/b.Elapsed().Seconds(), "attempts/s")
}
