package parallel_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// model knows which records have been finished. Offset o has key o % keys.
type model struct {
	t    *testing.T
	keys int64

	mu       sync.Mutex
	random   *rand.Rand
	finished [][]bool
	left     int
}

func (m *model) roll(n int) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.random.IntN(n)
}

func (m *model) finish(rec kloop.Record) {
	m.mu.Lock()
	defer m.mu.Unlock()
	done := m.finished[rec.Partition]
	assert.Equal(m.t, cluster.Value(rec.Partition, rec.Offset), rec.Value)
	assert.False(m.t, done[rec.Offset], "%d@%d came again", rec.Partition, rec.Offset)
	assert.True(m.t, rec.Offset < m.keys || done[rec.Offset-m.keys], "%d@%d passed a record of its key", rec.Partition, rec.Offset)
	done[rec.Offset] = true
	m.left--
}

func (m *model) handle(ctx context.Context, rec kloop.Record) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(time.Duration(m.roll(20)) * time.Millisecond):
	}
	if m.roll(10) == 0 {
		return errBoom
	}
	m.finish(rec)
	return nil
}

// read runs a reader of a random kind until it fails or ctx ends.
func (m *model) read(ctx context.Context, sub *kloop.Subscription) error {
	switch m.roll(4) {
	case 0:
		for rec, err := range sub.Records(ctx) {
			if err == nil {
				err = m.handle(ctx, rec)
			}
			if err != nil {
				return err
			}
		}
	case 1:
		for recs, err := range sub.Batches(ctx, 1+m.roll(30), 50*time.Millisecond) {
			if err != nil || m.roll(3) == 0 {
				return errors.Join(err, errBoom)
			}
			for _, rec := range recs {
				m.finish(rec)
			}
		}
	default:
		return sub.Run(ctx, m.handle, kloop.WithWorkers(1+m.roll(8)), kloop.WithOrder(kloop.Order(m.roll(2))),
			kloop.WithMaxInFlight(1+m.roll(40)), kloop.WithRetry(2, 10*time.Millisecond, 10*time.Millisecond))
	}
	return nil
}

func TestReadersThatFailInTurnFinishEachRecordOnceAndInKeyOrder(t *testing.T) {
	t.Parallel()
	for seed := range uint64(4) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			kit.RunFake(t, func(t *testing.T, e *kit.Env) {
				const partitions, each, keys = 3, 200, 7
				m := &model{t: t, keys: keys, random: rand.New(rand.NewPCG(seed, 0)), left: partitions * each}
				for range partitions {
					m.finished = append(m.finished, make([]bool, each))
				}
				topic, producer := e.Topic(partitions), e.Producer(cluster.Codec(cluster.Codecs[seed%4]))
				for recs := range slices.Chunk(spread(partitions, each, keys), 60) {
					producer.Produce(topic, recs...)
				}
				c := e.Consumer(kloop.WithBufferBytes(4 << 10))
				sub := e.Subscribe(c, topic, kloop.WithBufferReuse())
				awaitOwned(e, c, partitions)
				spawn(e, func(ctx context.Context) error {
					for c.Pause(ctx, part(topic, int32(m.roll(partitions)))) == nil {
						time.Sleep(time.Duration(m.roll(100)) * time.Millisecond)
						_ = c.Resume(ctx, part(topic, 0), part(topic, 1), part(topic, 2))
					}
					return nil
				})

				for m.left > 0 && !t.Failed() {
					ctx, cancel := context.WithTimeout(e.Context(), time.Duration(1+m.roll(500))*time.Millisecond)
					err := m.read(ctx, sub)
					cancel()
					require.NoError(t, e.Context().Err(), "%d records never came", m.left)
					require.True(t, errors.Is(err, errBoom) || errors.Is(err, context.DeadlineExceeded), "the reader ended with %v", err)
					for _, p := range status(e, c).Partitions {
						want := slices.Index(append(m.finished[p.Partition][:each:each], false), false)
						require.EqualValues(t, want, max(p.Done, 0), "partition %d", p.Partition)
						require.Zero(t, p.InFlight)
					}
				}
				require.NoError(t, c.Close())
				requireAllCommitted(e, topic)
			})
		})
	}
}
