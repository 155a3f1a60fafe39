package reading

import (
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// write appends one record to partition 0, where it must get the given offset.
func (e *env) write(p *cluster.Producer, topic string, offsets ...int64) {
	e.T.Helper()
	for _, offset := range offsets {
		require.Equal(e.T, []int64{offset}, p.Produce(topic, cluster.Record{Value: cluster.Value(0, offset)}))
	}
}

// commitAbortCommit makes this log: 0 1 commit, 3 4 abort, 6 7 commit, 9 abort.
func (e *env) commitAbortCommit() string {
	topic, p := e.Topic(1), e.Producer(cluster.Transactional(e.Name("txn")))
	for i, written := range [][]int64{{0, 1}, {3, 4}, {6, 7}, {9}} {
		p.Begin()
		e.write(p, topic, written...)
		if i%2 == 0 {
			p.Commit()
		} else {
			p.Abort()
		}
	}
	return topic
}

func (e *env) awaitNoLag(c *kloop.Consumer, tp kloop.TopicPartition, end int64) {
	e.T.Helper()
	e.awaitPartition(c, tp, "to have no lag", func(p kloop.PartitionStatus) bool {
		return p.Position == end && p.End == end && p.Lag == 0
	})
}

func TestOnlyCommittedDataIsReadAndLagReachesZero(t *testing.T) {
	for name, tc := range map[string]struct {
		option kloop.Option
		want   []int64
	}{
		"WithReadCommitted": {kloop.WithReadCommitted(), []int64{0, 1, 6, 7}},
		"by default":        {kloop.Option{}, []int64{0, 1, 3, 4, 6, 7, 9}},
	} {
		t.Run(name, func(t *testing.T) {
			inGroup(t, func(t *testing.T, e *env) {
				topic := e.commitAbortCommit()
				c := e.member(tc.option)
				r := e.read(e.Subscribe(c, topic))
				e.awaitNoLag(c, part(topic, 0), 11)
				r.expect(topic, offsets{0: tc.want})
				require.NoError(t, c.Close())
				require.Equal(t, map[int32]cluster.Commit{0: {Offset: 11}}, e.Commits(e.GroupID, topic))
			})
		})
	}
}

func TestAFetchMayStartAnywhereAmongTransactions(t *testing.T) {
	for name, size := range map[string]int{"in one reply": 1 << 20, "a batch at a time": 1} {
		t.Run(name, func(t *testing.T) {
			alone(t, func(t *testing.T, e *env) {
				topic := e.commitAbortCommit()
				c := e.loner(kloop.WithReadCommitted(), kloop.WithFetchBytes(size, 1<<20))
				r := e.read(e.assign(c, topic, at(kloop.AtEnd())))
				e.awaitPosition(c, part(topic, 0), 11)
				for start := range int64(11) {
					require.NoError(t, c.Seek(e.Context(), part(topic, 0), kloop.AtOffset(start)))
					e.awaitNoLag(c, part(topic, 0), 11)
					want := offsets{}
					for _, offset := range []int64{0, 1, 6, 7} {
						if offset >= start {
							want[0] = append(want[0], offset)
						}
					}
					r.expect(topic, want)
				}
			})
		})
	}
}

func TestTheAbortedListMayComeInAnyOrder(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.commitAbortCommit()
		var reversed atomic.Bool
		e.tap.rewriteFetched(func(_ *fetch, _ kloop.TopicPartition, p *fetchedPartition) {
			if slices.Reverse(p.AbortedTransactions); len(p.AbortedTransactions) > 1 {
				reversed.Store(true)
			}
		})
		c := e.loner(kloop.WithReadCommitted())
		r := e.read(e.assignAll(c, topic))
		e.awaitNoLag(c, part(topic, 0), 11)
		r.expect(topic, offsets{0: {0, 1, 6, 7}})
		require.True(t, reversed.Load())
	})
}

func TestAnOpenTransactionHoldsBackAllThatFollowsIt(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 1)
		tp := part(topic, 0)
		kept, dropped := e.Producer(cluster.Transactional(e.Name("txn"))), e.Producer(cluster.Transactional(e.Name("txn")))
		kept.Begin()
		dropped.Begin()
		e.write(kept, topic, 1)
		e.write(dropped, topic, 2)
		e.write(e.Producer(), topic, 3)
		e.write(kept, topic, 4)

		c := e.loner(kloop.WithReadCommitted())
		r := e.read(e.assignAll(c, topic))
		e.awaitNoLag(c, tp, 1)
		r.expect(topic, offsets{0: {0}})
		end, err := c.Offsets(e.Context(), kloop.AtEnd(), tp)
		require.NoError(t, err)
		require.Equal(t, int64(1), end[tp], "the end is the last stable offset")

		dropped.Abort()
		kept.Commit()
		r.expect(topic, offsets{0: {1, 3, 4}})
		e.awaitNoLag(c, tp, 7)
	})
}

func TestAMarkOnTheLastRecordCommitsPastTheMarkersBehindIt(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.commitAbortCommit()
		c := e.member(kloop.WithReadCommitted())
		recs := e.read(e.Subscribe(c, topic, kloop.WithManualMarks())).expect(topic, offsets{0: {0, 1, 6, 7}})
		e.awaitPosition(c, part(topic, 0), 11)

		require.NoError(t, c.Commit(e.Context(), recs[2]))
		require.Equal(t, map[int32]int64{0: 7}, e.Committed(e.GroupID, topic))
		require.NoError(t, c.Commit(e.Context(), recs[3]))
		require.Equal(t, map[int32]int64{0: 11}, e.Committed(e.GroupID, topic))
	})
}
