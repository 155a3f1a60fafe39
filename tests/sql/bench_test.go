package sql_test

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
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
		{"statement per batch", insertArrays, 500, 60_000},
		{"statement per batch", insertArrays, 100, 20_000},
		{"statement per row", insertEach, 100, 4_000},
	} {
		b.Run(fmt.Sprintf("%s/%d", c.name, c.size), func(b *testing.B) {
			e := newEnv(b, kloopsql.Postgres, benchPartitions, cluster.Patience(time.Hour))
			e.exec("CREATE TABLE events (part INTEGER, pos BIGINT, value BYTEA, PRIMARY KEY (part, pos))")
			e.Fill(e.topic, c.records/benchPartitions)
			var sink, loop timing
			for b.Loop() {
				e.timeWrites(&sink, c.records, c.handle, func(consumer *kloop.Consumer, handle handler) error {
					return kloopsql.Sink(e.Context(), consumer, e.db, e.dialect, []string{e.topic}, handle, kloopsql.WithBatch(c.size, benchLinger))
				})
				e.timeWrites(&loop, c.records, c.handle, func(consumer *kloop.Consumer, handle handler) error {
					return e.atLeastOnce(consumer, c.size, handle)
				})
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(sink.rate(), "sink-rows/s")
			b.ReportMetric(loop.rate(), "loop-rows/s")
			b.ReportMetric(sink.rate()/loop.rate(), "ratio")
			b.ReportMetric(sink.medianRate()/loop.medianRate(), "median-ratio")
		})
	}
}

// timing measures each batch from its start to that of the next.
type timing struct {
	rows  int
	took  time.Duration
	rates []float64
}

func (t *timing) add(rows int, took time.Duration) {
	t.rows += rows
	t.took += took
	t.rates = append(t.rates, float64(rows)/took.Seconds())
}

func (t *timing) rate() float64 { return float64(t.rows) / t.took.Seconds() }

// medianRate is that of the median batch, which a busy machine disturbs less.
func (t *timing) medianRate() float64 { return slices.Sorted(slices.Values(t.rates))[len(t.rates)/2] }

// timeWrites runs a writer in a new group until it has written the topic.
func (e *env) timeWrites(t *timing, records int, handle handler, write func(*kloop.Consumer, handler) error) {
	e.exec("TRUNCATE events")
	c, err := kloop.NewConsumer(e.Brokers(), kloop.WithGroup(e.Name("group")))
	require.NoError(e.t, err)
	var lastStart time.Time
	lastRows, left := 0, records
	require.NoError(e.t, write(c, func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
		now := time.Now()
		if lastRows > 0 {
			t.add(lastRows, now.Sub(lastStart))
		}
		lastRows, lastStart = len(recs), now
		err := handle(ctx, tx, recs)
		left -= len(recs)
		if left == 0 && err == nil {
			return c.Close()
		}
		return err
	}))
	require.EqualValues(e.t, records, e.number("SELECT COUNT(*) FROM events"))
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
