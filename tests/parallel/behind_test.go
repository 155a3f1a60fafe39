package parallel_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// aged returns a topic whose records were written so long ago, all in one batch.
func aged(e *kit.Env, ages ...time.Duration) string {
	e.T.Helper()
	topic, recs := e.Topic(1), make([]cluster.Record, len(ages))
	for i, age := range ages {
		recs[i].Timestamp = time.Now().Add(-age)
	}
	e.Produce(topic, recs...)
	return topic
}

func requireBehind(e *kit.Env, c *kloop.Consumer, want time.Duration) {
	e.T.Helper()
	require.InDelta(e.T, want.Minutes(), status(e, c).Partitions[0].Behind.Minutes(), 1)
}

func TestBehindIsTheAgeOfTheOldestRecordThatIsNotDone(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, c := aged(e, 3*time.Hour, time.Hour, 2*time.Hour, -time.Hour), e.Consumer()
		recs := e.Poll(e.Subscribe(c, topic, manual), 4)
		requireBehind(e, c, 3*time.Hour)
		require.NoError(t, c.Ack(recs[0]))
		requireBehind(e, c, time.Hour)
		require.NoError(t, c.Ack(recs[1]))
		requireBehind(e, c, 2*time.Hour)
		require.NoError(t, c.Ack(recs[2]))
		require.Zero(t, status(e, c).Partitions[0].Behind, "a timestamp in the future is no age")
	})
}

func TestBehindGrowsWhileAHandlerHoldsARecordAndIsZeroWhenCaughtUp(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		topic, c, s := aged(e, 2*time.Hour, time.Hour, 0), e.Consumer(), newStall(e, at(0, 1))
		run(e, e.Subscribe(c, topic), s.handle, workers)
		s.begun.await(2)
		time.Sleep(4 * time.Minute)
		requireBehind(e, c, 64*time.Minute)
		s.release.fire()
		require.Zero(t, awaitDone(e, c, part(topic, 0), 3).Behind)
	})
}

func TestBehindCountsRecordsThatTheReaderHasNotTaken(t *testing.T) {
	t.Parallel()
	for name, paused := range map[string]bool{"fetched": false, "not fetched": true} {
		t.Run(name, func(t *testing.T) {
			kit.RunFake(t, func(t *testing.T, e *kit.Env) {
				topic, c := aged(e, 24*time.Hour), e.Consumer(kloop.WithMaxPollInterval(time.Hour))
				require.NoError(t, c.Mark(e.Poll(e.Subscribe(c, topic), 1)...))
				if paused {
					require.NoError(t, c.Pause(e.Context(), part(topic, 0)))
				}
				time.Sleep(5 * time.Minute)
				require.Zero(t, status(e, c).Partitions[0].Behind)
				e.Fill(topic, 1)
				time.Sleep(5 * time.Minute)
				requireBehind(e, c, 5*time.Minute)
			})
		})
	}
}
