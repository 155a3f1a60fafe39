package sql_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopsql"
)

// failAt returns a handler that inserts, and then fails with err if it has one of the offsets.
func failAt(err error, offsets ...int64) handler {
	return func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
		if err := insert(ctx, tx, recs); err != nil {
			return err
		}
		if slices.ContainsFunc(recs, func(rec kloop.Record) bool { return slices.Contains(offsets, rec.Offset) }) {
			return err
		}
		return nil
	}
}

// insertNegated notes a bad record by its negated offset.
func insertNegated(ctx context.Context, tx *sql.Tx, rec kloop.Record, _ error) error {
	rec.Offset = -rec.Offset
	return insert(ctx, tx, []kloop.Record{rec})
}

func TestAHandlersErrorEndsSinkWithNothingLost(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 12)
		c := e.consumer()
		err := e.sinkWith(c, e.db, failAt(errBoom, 5), kloopsql.WithBatch(4, time.Minute)).wait()
		require.ErrorIs(t, err, errBoom)
		require.ErrorContains(t, err, e.topic+"/0")
		require.Equal(t, span(0, 4), e.written(0))

		e.sinkWith(c, e.db, insert)
		e.requireExactlyOnce()
	})
}

func TestAPanicRollsBack(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 3)
		require.PanicsWithValue(t, errBoom, func() {
			_ = kloopsql.Sink(e.Context(), e.consumer(), e.db, e.dialect, []string{e.topic}, func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
				assert.NoError(t, insert(ctx, tx, recs))
				panic(errBoom)
			})
		})
		e.sink(insert)
		e.requireExactlyOnce()
	})
}

func TestABatchGetsItsAttemptsAndNoMore(t *testing.T) {
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		var calls []int64
		err := e.sink(func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
			calls = append(calls, recs[0].Offset)
			if len(calls) == 3 {
				return insert(ctx, tx, recs)
			}
			return errBoom
		}, kloopsql.WithBatch(1, 0), kloopsql.WithRetry(3, time.Millisecond, time.Millisecond)).wait()
		require.ErrorIs(t, err, errBoom)
		require.Equal(t, []int64{0, 0, 0, 1, 1, 1}, calls)
		require.Equal(t, span(0, 1), e.written(0))
	})
}

func TestAHandlerMayFilterItsBatchInPlace(t *testing.T) {
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 4)
		e.sink(func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
			even := slices.DeleteFunc(recs, func(rec kloop.Record) bool { return rec.Offset%2 == 1 })
			if kloop.Attempt(ctx) == 1 {
				return errBoom
			}
			return insert(ctx, tx, even)
		}, kloopsql.WithBatch(4, time.Minute), kloopsql.WithRetry(2, 0, 0))
		e.awaitNoLag()
		require.Equal(t, []int64{0, 2}, e.written(0))
	})
}

func TestOnlyBadRecordsGoToOnFailureEachInAFreshTransaction(t *testing.T) {
	for name, failure := range map[string]error{"plain": errBoom, "permanent": kloop.Permanent(errBoom)} {
		t.Run(name, func(t *testing.T) {
			on(t, dialects, 1, func(t *testing.T, e *env) {
				e.Fill(e.topic, 10)
				e.sink(failAt(failure, 3, 9), kloopsql.WithRetry(2, 0, 0), kloopsql.WithOnFailure(
					func(ctx context.Context, tx *sql.Tx, rec kloop.Record, err error) error {
						assert.ErrorIs(t, err, errBoom)
						return insertNegated(ctx, tx, rec, err)
					}))
				e.awaitNoLag()
				require.Equal(t, []int64{0, 1, 2, -3, 4, 5, 6, 7, 8, -9}, e.written(0))
				require.EqualValues(t, 10, e.number("SELECT next_offset FROM kloop_offsets"))
			})
		})
	}
}

func TestAnErrorFromOnFailureEndsSinkAtTheBadRecord(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 10)
		stop := errors.New("stop")
		err := e.sink(failAt(errBoom, 3), kloopsql.WithOnFailure(func(ctx context.Context, tx *sql.Tx, rec kloop.Record, err error) error {
			return errors.Join(insertNegated(ctx, tx, rec, err), stop)
		})).wait()
		require.ErrorIs(t, err, stop)
		require.Equal(t, span(0, 3), e.written(0))
		require.EqualValues(t, 3, e.number("SELECT next_offset FROM kloop_offsets"))
	})
}

func TestACommitThatTheDatabaseRefusesIsTheRecordsFault(t *testing.T) {
	on(t, []kloopsql.Dialect{kloopsql.Postgres, kloopsql.SQLite}, 1, func(t *testing.T, e *env) {
		e.exec("CREATE TABLE parents (id BIGINT PRIMARY KEY)")
		e.exec("CREATE TABLE children (parent BIGINT REFERENCES parents DEFERRABLE INITIALLY DEFERRED)")
		e.exec("INSERT INTO parents VALUES (0), (2)")
		e.Fill(e.topic, 3)
		e.sink(func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
			for _, rec := range recs {
				if _, err := tx.ExecContext(ctx, "INSERT INTO children VALUES ($1)", rec.Offset); err != nil {
					return err
				}
			}
			return insert(ctx, tx, recs)
		}, kloopsql.WithOnFailure(insertNegated))
		e.awaitNoLag()
		require.Equal(t, []int64{0, -1, 2}, e.written(0))
	})
}

func TestAHandlerMayNotEndTheTransaction(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 4)
		err := e.sink(func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
			return errors.Join(insert(ctx, tx, recs), tx.Commit())
		}, kloopsql.WithOnFailure(insertNegated)).wait()
		require.ErrorContains(t, err, "leave Commit and Rollback to Sink")
		e.sink(insert)
		e.requireExactlyOnce()
	})
}

// collide runs two partitions' handlers so that, the first time, each has done
// before when the other does after.
func collide(e *env, before, after func(partition int32) string, opts ...kloopsql.Option) {
	e.exec("CREATE TABLE counters (id INTEGER PRIMARY KEY, n INTEGER NOT NULL)")
	e.exec("INSERT INTO counters VALUES (0, 0), (1, 0)")
	e.Fill(e.topic, 1)
	var calls atomic.Int32
	var both sync.WaitGroup
	both.Add(2)
	e.sink(func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
		_, err := tx.ExecContext(ctx, before(recs[0].Partition))
		if calls.Add(1) <= 2 {
			both.Done()
			both.Wait()
		}
		if err == nil {
			_, err = tx.ExecContext(ctx, after(recs[0].Partition))
		}
		if err != nil {
			return fmt.Errorf("count: %w", err)
		}
		return insert(ctx, tx, recs)
	}, append(opts, kloopsql.WithWorkers(2))...)
	e.requireExactlyOnce()
	require.Greater(e.t, calls.Load(), int32(2))
}

func increment(id int32) string {
	return fmt.Sprintf("UPDATE counters SET n = n + 1 WHERE id = %d", id)
}

func TestADeadlockIsRetried(t *testing.T) {
	on(t, servers, 2, func(t *testing.T, e *env) {
		collide(e, increment, func(partition int32) string { return increment(1 - partition) })
		require.Equal(t, []int64{2, 2}, e.numbers("SELECT n FROM counters"))
	})
}

func TestASerializationFailureIsRetried(t *testing.T) {
	on(t, servers, 2, func(t *testing.T, e *env) {
		readAll := func(int32) string { return "SELECT SUM(n) FROM counters" }
		collide(e, readAll, increment, kloopsql.WithIsolation(sql.LevelSerializable))
		require.Equal(t, []int64{1, 1}, e.numbers("SELECT n FROM counters"))
	})
}

func TestALockedSQLiteFileIsWaitedFor(t *testing.T) {
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		s := e.sinkWith(e.consumer(), e.open(strings.Replace(e.dsn, "busy_timeout(5000)", "busy_timeout(0)", 1)), insert)
		e.awaitRows(1)
		tx, err := e.db.Begin()
		require.NoError(t, err)
		_, err = tx.Exec("DELETE FROM effects")
		require.NoError(t, err)
		e.Fill(e.topic, 1)
		s.awaitBlocker(func(err error) bool { return assert.ErrorContains(t, err, "database is locked") })
		require.NoError(t, tx.Rollback())
		e.requireExactlyOnce()
	})
}

func TestAConflictInOnFailureIsTriedAgainAfterAPause(t *testing.T) {
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 2)
		var calls []time.Time
		s := e.sink(failAt(errBoom, 1), kloopsql.WithBatch(1, 0), kloopsql.WithOnFailure(
			func(ctx context.Context, tx *sql.Tx, rec kloop.Record, err error) error {
				calls = append(calls, time.Now())
				if len(calls) <= 4 {
					return errors.New("database is locked")
				}
				return insertNegated(ctx, tx, rec, err)
			}))
		e.awaitNoLag()
		s.stop()
		require.Equal(t, []int64{0, -1}, e.written(0))
		require.GreaterOrEqual(t, calls[4].Sub(calls[0]), 200*time.Millisecond)
	})
}

func TestSkipIsRefused(t *testing.T) {
	on(t, onlySQLite, 1, func(t *testing.T, e *env) {
		e.Fill(e.topic, 1)
		s := e.sink(failAt(errBoom, 0), kloopsql.WithRetry(2, time.Hour, time.Hour))
		s.awaitBlocker(func(err error) bool { return errors.Is(err, errBoom) })
		require.Error(t, s.Skip(e.Context(), kloop.TopicPartition{Topic: e.topic}, 0))
		s.stop()
		e.sink(insert)
		e.requireExactlyOnce()
	})
}
