package sql_test

import (
	"context"
	"database/sql"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopsql"
	"github.com/kloop/kloop/tests/cluster"
)

var (
	errBoom    = errors.New("boom")
	onlySQLite = []kloopsql.Dialect{kloopsql.SQLite}
)

func TestEachRecordIsWrittenOnceAndInOrderThroughRebalances(t *testing.T) {
	on(t, dialects, 4, func(t *testing.T, e *env) {
		handle := func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
			assert.LessOrEqual(t, len(recs), 7)
			assert.Equal(t, recs[0].Partition, recs[len(recs)-1].Partition)
			return insert(ctx, tx, recs)
		}
		opts := []kloopsql.Option{kloopsql.WithBatch(7, 0), kloopsql.WithWorkers(3)}
		e.Fill(e.topic, 30)
		first := e.sink(handle, opts...)
		e.awaitRows(1)
		second := e.sink(handle, opts...)
		e.Fill(e.topic, 30)
		e.AwaitStable(e.group, 2)
		e.Fill(e.topic, 30)
		first.stop()
		e.Fill(e.topic, 30)
		e.requireExactlyOnce()
		second.stop()
	})
}

func TestAfterACrashTheRowDecidesAndKafkaIsBroughtUpToIt(t *testing.T) {
	on(t, dialects, 2, func(t *testing.T, e *env) {
		e.Fill(e.topic, 10)
		first := e.sinkWith(e.consumer(kloop.WithAutoCommit(time.Hour), kloop.WithProtocol(kloop.ProtocolClassic), kloop.WithSessionTimeout(time.Second)), e.db, insert)
		e.awaitRows(20)
		require.NoError(t, first.CloseContext(e.Context(), kloop.Abort()))
		require.NoError(t, first.wait())
		e.AwaitStable(e.group, 0)
		e.SetCommitted(e.group, e.topic, map[int32]int64{0: 3, 1: 0})

		e.sink(insert)
		e.requireExactlyOnce()
	})
}

func TestTheMirrorPassesTrailingMarkersAndNeedsNoAutoCommit(t *testing.T) {
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		p := e.Producer(cluster.Transactional(e.Name("txn")))
		p.Begin()
		p.Produce(e.topic, cluster.Record{}, cluster.Record{})
		p.Commit()
		for range 2 {
			s := e.sinkWith(e.consumer(kloop.WithAutoCommit(0), kloop.WithReadCommitted()), e.db, insert)
			e.Await("all to be done", func() bool {
				status, err := s.Status(e.Context())
				return err == nil && len(status.Partitions) == 1 && status.Partitions[0].Done == 3
			})
			s.stop()
			require.Equal(t, map[int32]int64{0: 3}, e.Committed(e.group, e.topic))
			require.Equal(t, span(0, 2), e.written(0))
		}
	})
}

func TestWithNoRowItStartsFromTheGroupsOffsetOrThePolicy(t *testing.T) {
	on(t, dialects, 2, func(t *testing.T, e *env) {
		e.Fill(e.topic, 10)
		e.SetCommitted(e.group, e.topic, map[int32]int64{0: 6})
		e.sinkWith(e.consumer(kloop.WithOffsetReset(kloop.ResetLatest)), e.db, insert)
		e.awaitNoLag()
		e.Fill(e.topic, 2)
		e.awaitNoLag()
		require.Equal(t, span(6, 12), e.written(0))
		require.Equal(t, span(10, 12), e.written(1))
	})
}

func TestARecreatedTopicIsReportedAndWrittenFromItsStart(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 5)
		first := e.sink(insert)
		e.awaitRows(5)
		first.stop()
		e.DeleteTopic(e.topic)
		e.CreateTopic(e.topic, 1)
		e.Fill(e.topic, 8)

		refuse := kloopsql.WithListener(kloop.Listener{OnGap: func(_ context.Context, gap kloop.Gap) error { return gap.Cause }})
		require.ErrorIs(t, e.sink(insert, refuse).wait(), kloop.ErrTopicRecreated)
		require.EqualValues(t, 5, e.number("SELECT next_offset FROM kloop_offsets"))

		e.sink(insert)
		e.awaitNoLag()
		require.Equal(t, append(span(0, 5), span(0, 8)...), e.written(0))
	})
}

func TestTheRowFollowsATruncation(t *testing.T) {
	if cluster.IsReal() {
		t.Skip("needs the embedded cluster")
	}
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 10)
		e.sink(insert)
		e.awaitRows(10)
		e.FeignTruncation(e.topic, 6)
		e.awaitRows(14)
		require.Equal(t, append(span(0, 10), span(6, 10)...), e.written(0))
	})
}

func TestABatchThatWaitedThroughATruncationDoesNotMoveTheRowPastTheNewRecords(t *testing.T) {
	if cluster.IsReal() {
		t.Skip("needs the embedded cluster")
	}
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		var jumped atomic.Bool
		onGap := kloopsql.WithListener(kloop.Listener{OnGap: func(context.Context, kloop.Gap) error {
			jumped.Store(true)
			return nil
		}})
		e.Fill(e.topic, 10)
		s := e.sink(func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
			if recs[0].Offset == 5 && !jumped.Load() {
				return errBoom
			}
			return insert(ctx, tx, recs)
		}, onGap, kloopsql.WithBatch(5, time.Second), kloopsql.WithRetry(2, time.Hour, time.Hour))
		s.awaitBlocker(func(err error) bool { return errors.Is(err, errBoom) })
		e.FeignTruncation(e.topic, 3)
		e.awaitNoLag()
		require.Equal(t, append(span(0, 5), span(3, 10)...), e.written(0))
	})
}

func TestASeekBackRepeatsNothing(t *testing.T) {
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 10)
		s := e.sink(insert, kloopsql.WithBatch(4, 0))
		e.awaitRows(10)
		require.NoError(t, s.Seek(e.Context(), kloop.TopicPartition{Topic: e.topic}, kloop.AtOffset(1)))
		e.Fill(e.topic, 3)
		e.requireExactlyOnce()
	})
}

func TestAnOperatorRewindsByChangingTheRow(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 10)
		e.sink(insert)
		e.awaitRows(10)
		e.exec("UPDATE kloop_offsets SET next_offset = 7, leader_epoch = -1, fence = fence + 1")
		e.Fill(e.topic, 2)
		e.awaitRows(15)
		require.Equal(t, append(span(0, 10), span(7, 12)...), e.written(0))
	})
}

func TestCloseLetsTheTransactionFinish(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 10)
		c := e.consumer()
		s := e.sinkWith(c, e.db, func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
			return errors.Join(c.Close(), insert(ctx, tx, recs))
		}, kloopsql.WithBatch(4, time.Minute))
		require.NoError(t, s.wait())
		require.Equal(t, span(0, 4), e.written(0))
		require.Equal(t, map[int32]int64{0: 4}, e.Committed(e.group, e.topic))
	})
}

func TestTheEndOfTheContextRollsBackAndGivesThePartitionsUp(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 3)
		ctx, cancel := context.WithCancel(e.Context())
		err := kloopsql.Sink(ctx, e.consumer(), e.db, e.dialect, []string{e.topic}, func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
			defer cancel()
			return insert(ctx, tx, recs)
		})
		require.ErrorIs(t, err, context.Canceled)
		require.Empty(t, e.written(0))
		e.sink(insert)
		e.requireExactlyOnce()
	})
}

func TestTheEndOfTheContextEndsAWaitToFollowAGap(t *testing.T) {
	if cluster.IsReal() {
		t.Skip("needs the embedded cluster")
	}
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		pool := e.open(e.dsn)
		pool.SetMaxOpenConns(1)
		e.Fill(e.topic, 10)
		ctx, cancel := context.WithCancel(e.Context())
		defer cancel()
		c, result := e.consumer(), make(chan error, 1)
		go func() { result <- kloopsql.Sink(ctx, c, pool, e.dialect, []string{e.topic}, insert) }()
		e.awaitNoLag()

		held, err := pool.Conn(e.Context())
		require.NoError(t, err)
		defer held.Close()
		waits := pool.Stats().WaitCount
		e.FeignTruncation(e.topic, 6)
		e.Await("the row's move to wait for a connection", func() bool { return pool.Stats().WaitCount > waits })
		cancel()
		e.Await("Sink to return", func() bool { return len(result) > 0 })
		require.ErrorIs(t, <-result, context.Canceled)
	})
}

func TestTheListenerHearsOfEachPartition(t *testing.T) {
	on(t, onlySQLite, 2, func(t *testing.T, e *env) {
		var assigned, revoked atomic.Int64
		count := func(n *atomic.Int64) func(context.Context, []kloop.TopicPartition) error {
			return func(_ context.Context, tps []kloop.TopicPartition) error {
				n.Add(int64(len(tps)))
				return nil
			}
		}
		e.Fill(e.topic, 1)
		s := e.sink(insert, kloopsql.WithListener(kloop.Listener{OnAssigned: count(&assigned), OnRevoked: count(&revoked)}))
		e.awaitRows(2)
		s.stop()
		require.Equal(t, []int64{2, 2}, []int64{assigned.Load(), revoked.Load()})
	})
}

func TestBadArgumentsAreRefusedByName(t *testing.T) {
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		ctx, c, topics := e.Context(), e.consumer(), []string{e.topic}
		loner, err := kloop.NewConsumer(e.Brokers())
		require.NoError(t, err)
		defer loner.Close()
		require.ErrorIs(t, kloopsql.Sink(ctx, loner, e.db, e.dialect, topics, insert), kloop.ErrNoGroup)
		require.ErrorContains(t, kloopsql.Sink(ctx, nil, e.db, e.dialect, topics, insert), "consumer is nil")
		require.ErrorContains(t, kloopsql.Sink(ctx, c, nil, e.dialect, topics, insert), "db is nil")
		require.ErrorContains(t, kloopsql.Sink(ctx, c, e.db, 0, topics, insert), "dialect")
		require.ErrorContains(t, kloopsql.Sink(ctx, c, e.db, e.dialect, nil, insert), "topics is empty")
		require.ErrorContains(t, kloopsql.Sink(ctx, c, e.db, e.dialect, topics, nil), "handle is nil")
		for name, opt := range map[string]kloopsql.Option{
			"table": kloopsql.WithTable(""), "WithBatch: size": kloopsql.WithBatch(0, 0), "WithBatch: linger": kloopsql.WithBatch(1, -1),
			"WithWorkers": kloopsql.WithWorkers(0), "WithRetry": kloopsql.WithRetry(0, 0, 0), "WithOnFailure": kloopsql.WithOnFailure(nil),
			"WithIsolation": kloopsql.WithIsolation(sql.LevelLinearizable), "WithIdleTimeout": kloopsql.WithIdleTimeout(0),
			"WithOutageLimit": kloopsql.WithOutageLimit(0),
		} {
			require.ErrorContains(t, kloopsql.Sink(ctx, c, e.db, e.dialect, topics, insert, opt), name)
		}
	})
}
