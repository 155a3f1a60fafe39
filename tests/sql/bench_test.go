package sql_test

import (
	"context"
	"database/sql"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopsql"
	"github.com/kloop/kloop/tests/cluster"
)

const (
	benchPartitions = 4
	benchLinger     = 10 * time.Millisecond
)

// BenchmarkSinkBesideALoop writes one topic to PostgreSQL with Sink and with a
// hand-written at-least-once loop, in turns, with the same inserts and batch size.
func BenchmarkSinkBesideALoop(b *testing.B) {
	for _, c := range []struct {
		name          string
		handle        handler
		size, records int
	}{
		{"statement per batch", insertArrays, 500, 100_000},
		{"statement per batch", insertArrays, 100, 40_000},
		{"statement per row", insertEach, 100, 8_000},
	} {
		b.Run(fmt.Sprintf("%s/%d", c.name, c.size), func(b *testing.B) {
			e := newEnv(b, kloopsql.Postgres, benchPartitions, cluster.Patience(time.Hour))
			e.exec("CREATE TABLE events (part INTEGER, pos BIGINT, value BYTEA, PRIMARY KEY (part, pos))")
			e.Fill(e.topic, c.records/benchPartitions)
			var sink, loop time.Duration
			for b.Loop() {
				sink += e.timeWrites(c.records, c.handle, func(consumer *kloop.Consumer, handle handler) error {
					return kloopsql.Sink(e.Context(), consumer, e.db, e.dialect, []string{e.topic}, handle, kloopsql.WithBatch(c.size, benchLinger))
				})
				loop += e.timeWrites(c.records, c.handle, func(consumer *kloop.Consumer, handle handler) error {
					return e.atLeastOnce(consumer, c.size, handle)
				})
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(b.N*c.records)/sink.Seconds(), "sink-rows/s")
			b.ReportMetric(float64(b.N*c.records)/loop.Seconds(), "loop-rows/s")
			b.ReportMetric(loop.Seconds()/sink.Seconds(), "ratio")
		})
	}
}

// timeWrites runs a writer in a new group. It returns the time from the first batch to the last.
func (e *env) timeWrites(records int, handle handler, write func(*kloop.Consumer, handler) error) time.Duration {
	e.exec("TRUNCATE events")
	c, err := kloop.NewConsumer(e.Brokers(), kloop.WithGroup(e.Name("group")))
	require.NoError(e.t, err)
	var first, last time.Time
	left := records
	require.NoError(e.t, write(c, func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
		if first.IsZero() {
			first = time.Now()
		}
		err := handle(ctx, tx, recs)
		left -= len(recs)
		if left == 0 && err == nil {
			last = time.Now()
			return c.Close()
		}
		return err
	}))
	require.EqualValues(e.t, records, e.number("SELECT COUNT(*) FROM events"))
	return last.Sub(first)
}

func (e *env) atLeastOnce(c *kloop.Consumer, size int, handle handler) error {
	ctx := e.Context()
	sub, err := c.Subscribe(ctx, []string{e.topic})
	if err != nil {
		return err
	}
	for recs, err := range sub.Batches(ctx, size, benchLinger) {
		if err != nil {
			return err
		}
		tx, err := e.db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		if err := handle(ctx, tx, recs); err != nil {
			_ = tx.Rollback()
			return err
		}
		if err := tx.Commit(); err != nil {
			return err
		}
	}
	return nil
}

func insertArrays(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
	partitions, offsets, values := make([]int32, len(recs)), make([]int64, len(recs)), make([][]byte, len(recs))
	for i, rec := range recs {
		partitions[i], offsets[i], values[i] = rec.Partition, rec.Offset, rec.Value
	}
	_, err := tx.ExecContext(ctx, "INSERT INTO events SELECT * FROM unnest($1::int[], $2::bigint[], $3::bytea[])", partitions, offsets, values)
	return err
}

func insertEach(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
	for _, rec := range recs {
		if _, err := tx.ExecContext(ctx, "INSERT INTO events VALUES ($1, $2, $3)", rec.Partition, rec.Offset, rec.Value); err != nil {
			return err
		}
	}
	return nil
}
