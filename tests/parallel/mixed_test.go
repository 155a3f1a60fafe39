package parallel_test

import (
	"context"
	"errors"
	"math/rand/v2"
	"reflect"
	"sync"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// Handlers fail and time out, while an operator pauses partitions and skips their
// blockers, and a second member comes and goes.
func TestNoRecordIsLostWhenEveryKindOfWaitMeetsPausesSkipsAndRebalances(t *testing.T) {
	eachOrder(t, func(t *testing.T, e *kit.Env, opts ...kloop.RunOption) {
		const partitions, each = 3, 60
		topic := e.Topic(partitions)
		e.Produce(topic, spread(partitions, each, 7)...)
		var over sync.Map // of partition and offset
		handle := func(ctx context.Context, rec kloop.Record) error {
			assert.Equal(t, string(cluster.Value(rec.Partition, rec.Offset)), string(rec.Value))
			switch n := rec.Offset + int64(kloop.Attempt(ctx)); {
			case rec.Offset%25 == 24:
				return errBoom // until it is skipped
			case n%7 == 0:
				return kloop.RetryAfter(errBoom, 5*time.Millisecond)
			case n%19 == 0:
				<-ctx.Done()
				return ctx.Err()
			}
			over.Store([2]int64{int64(rec.Partition), rec.Offset}, true)
			return nil
		}
		member := func() (*kloop.Consumer, *task) {
			c, limiter := e.Consumer(cooperative, kloop.WithAutoCommit(100*time.Millisecond)), rate.NewLimiter(300, 3)
			return c, run(e, e.Subscribe(c, topic, kloop.WithBufferReuse()), handle, append(opts,
				kloop.WithRetry(1<<30, time.Millisecond, 50*time.Millisecond), kloop.WithHandlerTimeout(10*time.Millisecond),
				kloop.WithLimiter(func(kloop.Record) *rate.Limiter { return limiter }),
				kloop.WithNotBefore(func(rec kloop.Record) time.Time {
					return time.Now().Add(time.Duration(rec.Offset%3) * time.Millisecond)
				}))...)
		}
		c, running := member()
		dice := rand.New(rand.NewPCG(1, 2))
		operate := func(skips bool) {
			for _, p := range status(e, c).Partitions {
				change := []func(context.Context, ...kloop.TopicPartition) error{c.Pause, c.Resume, c.Resume}[dice.IntN(3)]
				if err := change(e.Context(), p.TopicPartition); !errors.Is(err, kloop.ErrNotAssigned) {
					require.NoError(t, err)
				}
				if b := p.Blocker; skips && b != nil && b.Offset%25 == 24 && c.Skip(e.Context(), p.TopicPartition, b.Offset) == nil {
					over.Store([2]int64{int64(p.Partition), b.Offset}, true)
				}
			}
		}
		other, otherRunning := member()
		e.Await("the second member's share", func() bool {
			operate(false)
			return len(status(e, other).Partitions) > 0
		})
		require.NoError(t, other.Close())
		require.NoError(t, otherRunning.wait())
		e.Await("every record to be committed", func() bool {
			operate(true)
			return reflect.DeepEqual(e.EndOffsets(topic), e.Committed(e.GroupID, topic))
		})
		require.NoError(t, c.Close())
		require.NoError(t, running.wait())
		for i := range int64(partitions * each) {
			_, found := over.Load([2]int64{i / each, i % each})
			require.True(t, found, "partition %d, offset %d", i/each, i%each)
		}
	})
}

func TestRunForgetsThePartitionsOfADeletedTopic(t *testing.T) {
	eachWorkerCount(t, func(t *testing.T, e *kit.Env, workers kloop.RunOption) {
		gone, stays, c, seen := filled(e, 1, 1), e.Topic(1), e.Consumer(), newSignal(e)
		sub, err := c.Subscribe(e.Context(), []string{gone, stays})
		require.NoError(t, err)
		var given weak.Pointer[byte] // the handler's context, which Run keeps with the partition
		later := newJournal(e)
		run(e, sub, func(ctx context.Context, rec kloop.Record) error {
			if rec.Topic == gone {
				given = weak.Make((*byte)(reflect.ValueOf(ctx).UnsafePointer()))
				seen.fire()
				return nil
			}
			return later.handle(ctx, rec)
		}, workers)
		seen.await("the record")
		require.False(t, collected(given))
		e.DeleteTopic(gone)
		awaitOwned(e, c, 1)
		e.Fill(stays, 1)
		later.await(1)
		settle()
		require.True(t, collected(given))
	})
}
