package group_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

func TestEveryMethodWorksInsideACallback(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		var m *member
		other := e.Topic(1)
		calls := func(ctx context.Context, tps []kloop.TopicPartition) error {
			_, err := m.sub.Poll(ctx)
			assert.Error(t, err, "a read inside a read")
			_, committed := m.Committed(ctx, tps...)
			_, assignment := m.Assignment(ctx)
			_, status := m.Status(ctx)
			_, ends := m.Offsets(ctx, kloop.AtEnd(), tps...)
			return errors.Join(committed, assignment, status, ends, m.Pause(ctx, tps...), m.Resume(ctx, tps...),
				m.Seek(ctx, tps[0], kloop.AtOffset(2)), m.CommitOffsets(ctx, checkpoint(tps[0], 1)), m.Commit(ctx), m.Drain(ctx, tps...))
		}
		m = join(e, filled(e, 1, 5), setup{opts: with(cooperative()), on: kloop.Listener{
			OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) error {
				_, err := m.Subscribe(ctx, []string{other})
				return errors.Join(err, calls(ctx, tps))
			},
			OnRevoked: calls,
		}})
		require.NoError(t, m.loop(e.Context(), func(kloop.Record) { require.NoError(t, m.Close()) }))
		require.Equal(t, []int64{2}, offsetsOf(m.records.all()))
		require.NoError(t, m.Close())
		m.requireLeft(offsets{0: 1})
	})
}

func TestASecondReaderIsRefusedAndDisturbsNothing(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		m := join(e, filled(e, 1, 10), setup{})
		reader, body := m.readUpTo(3)
		_, err := m.sub.Poll(e.Context())
		require.ErrorIs(t, err, kloop.ErrBusy)
		require.ErrorIs(t, m.loop(e.Context(), nil), kloop.ErrBusy)
		require.EqualValues(t, 3, m.status().Partitions[0].Done)

		body.open()
		require.Equal(t, span(0, 10), offsetsOf(m.awaitRecords(10)))
		require.NoError(t, m.Close())
		require.NoError(t, reader.wait())
	})
}

func TestALateLookupDoesNotUndoASeek(t *testing.T) {
	each(t, kit.Run, map[string]kmsg.Key{"committed": kmsg.OffsetFetch, "reset": kmsg.ListOffsets}, func(t *testing.T, e *kit.Env, key kmsg.Key) {
		link := e.Link()
		late := link.HoldReply(key)
		m := join(e, filled(e, 1, 10), setup{link: link})
		m.read(nil)
		late.Wait()
		m.awaitOwned(1)
		require.NoError(t, m.Seek(e.Context(), m.tp(0), kloop.AtOffset(7)))

		late.Release()
		m.awaitDone(10)
		m.awaitHeartbeats(2)
		require.Equal(t, span(7, 10), offsetsOf(m.records.all()))
	})
}

func TestAFetchFromAnEndedLeaseDeliversNothing(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		link := e.Link()
		late := link.HoldReply(kmsg.Fetch)
		m := join(e, filled(e, 1, 10), setup{link: link})
		m.read(nil)
		late.Wait()
		require.NoError(t, m.sub.Unsubscribe(e.Context()))
		e.SetCommitted(e.GroupID, m.topic, offsets{0: 6})

		again := m.also(m.topic, setup{})
		again.read(nil)
		again.awaitDone(6)
		late.Release()
		require.Equal(t, span(6, 10), offsetsOf(again.awaitRecords(4)))
		require.Empty(t, m.records.all())
	})
}

func seeds(n uint64) map[string]uint64 {
	named := map[string]uint64{}
	for seed := range n {
		named[fmt.Sprint("seed ", seed)] = seed
	}
	return named
}

// meddle makes one call at random. Any error will do.
func meddle(ctx context.Context, rng *rand.Rand, m *member) {
	tp := m.tp(rng.Int32N(3))
	if rng.IntN(4) == 0 {
		ctx = cancelled()
	}
	var rec kloop.Record
	if recs := m.records.all(); len(recs) > 0 {
		rec = recs[rng.IntN(len(recs))]
	}
	switch n := rng.IntN(100); {
	case n < 15:
		_ = m.Commit(ctx, rec)
	case n < 30:
		_ = m.Mark(rec)
	case n < 40:
		_ = m.CommitOffsets(ctx, checkpoint(tp, rng.Int64N(20)))
	case n < 55:
		_ = m.Seek(ctx, tp, kloop.AtOffset(rng.Int64N(20)))
	case n < 62:
		_ = m.Pause(ctx, tp)
	case n < 75:
		_ = m.Resume(ctx, tp)
	case n < 82:
		_, _ = m.Committed(ctx)
	case n < 90:
		_, _ = m.Status(ctx)
	case n < 96:
		if sub, err := m.Subscribe(ctx, []string{"absent"}); err == nil {
			_ = sub.Unsubscribe(ctx)
		}
	case n < 97:
		_ = m.sub.Stop(ctx)
	case n < 99:
		_ = m.sub.Unsubscribe(ctx)
	default:
		_ = m.CloseContext(ctx)
	}
}

func TestNoOrderOfCallsPanicsHangsOrBreaksTheCallbacksRules(t *testing.T) {
	each(t, kit.RunFake, seeds(8), func(t *testing.T, e *kit.Env, seed uint64) {
		var m *member
		inside := rand.New(rand.NewPCG(seed, 100))
		callback := func(ctx context.Context, _ []kloop.TopicPartition) error {
			meddle(ctx, inside, m)
			return nil
		}
		m = join(e, filled(e, 3, 20), setup{on: kloop.Listener{OnAssigned: callback, OnRevoked: callback, OnLost: callback}})
		body := rand.New(rand.NewPCG(seed, 101))
		tasks := []*task{m.read(func(kloop.Record) {
			time.Sleep(50 * time.Millisecond)
			if body.IntN(5) == 0 {
				meddle(e.Context(), body, m)
			}
		})}
		for i := range uint64(3) {
			rng := rand.New(rand.NewPCG(seed, i))
			tasks = append(tasks, start(e, func() error {
				for range 12 {
					time.Sleep(time.Duration(rng.IntN(4)) * 250 * time.Millisecond)
					meddle(e.Context(), rng, m)
				}
				_ = m.Close()
				return nil
			}))
		}
		time.Sleep(time.Second)
		other := join(e, m.topic, setup{})
		other.read(nil)

		began := time.Now()
		for _, k := range tasks {
			require.NoError(t, k.wait())
		}
		require.Less(t, time.Since(began), 20*time.Second, "a call waited for a timeout")
		require.Empty(t, m.owns())
		require.NoError(t, other.Close())
		require.Empty(t, e.Group(e.GroupID).Members)
	})
}

func TestMembersThatComeAndGoReadEveryRecordOnceAndInOrder(t *testing.T) {
	setups := map[string]setup{"default": {}, "cooperative": {opts: with(cooperative())}, "no listener": {deaf: true}}
	each(t, kit.Run, setups, func(t *testing.T, e *kit.Env, s setup) {
		const partitions, rounds, perRound = 6, 6, 10
		topic, rng := e.Topic(partitions), rand.New(rand.NewPCG(3, 4))
		var seen list[kloop.Record]
		var members []*member
		for round := range rounds {
			m := join(e, topic, s)
			m.read(func(rec kloop.Record) {
				seen.add(rec)
				if !cluster.IsReal() {
					time.Sleep(200 * time.Millisecond) // so that handovers meet held records
				}
			})
			members = append(members, m)
			e.Fill(topic, perRound)
			e.AwaitStatus(m.Consumer, "a share", func(s kloop.Status) bool { return len(s.Partitions) > 0 })
			if round >= 2 {
				i := rng.IntN(len(members))
				require.NoError(t, members[i].Close())
				members = slices.Delete(members, i, i+1)
			}
		}
		e.Await("every record", func() bool { return seen.len() >= partitions*rounds*perRound })
		for _, m := range members {
			require.NoError(t, m.Close())
		}
		for p := range int32(partitions) {
			require.Equal(t, span(0, rounds*perRound), offsetsOf(within(seen.all(), members[0].tp(p))), "partition %d", p)
		}
		require.Equal(t, e.EndOffsets(topic), e.Committed(e.GroupID, topic))
	})
}
