// Package sql_test tests kloopsql on SQLite and, under tests/with-databases, on
// PostgreSQL and MariaDB. It is a module of its own, which keeps the drivers out of
// kloop's requirements.
package sql_test

import (
	"context"
	"database/sql"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopsql"
	"github.com/kloop/kloop/tests/cluster"
)

// TestMain turns the test binary into a sink when the fault run starts it again.
func TestMain(m *testing.M) {
	_ = mysql.SetLogger(&mysql.NopLogger{})
	if spec := os.Getenv(memberVariable); spec != "" {
		if err := runMember(spec); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	goleak.VerifyTestMain(m)
}

var (
	servers  = []kloopsql.Dialect{kloopsql.Postgres, kloopsql.MySQL}
	dialects = append(slices.Clone(servers), kloopsql.SQLite)
)

type handler = func(context.Context, *sql.Tx, []kloop.Record) error

// env is a cluster with a topic, a fresh group, and an empty database.
type env struct {
	*cluster.Cluster
	*database
	t     testing.TB
	topic string
	group string
}

func newEnv(t testing.TB, dialect kloopsql.Dialect, partitions int32, opts ...cluster.Option) *env {
	db := newDatabase(t, dialect)
	c := cluster.New(t, append([]cluster.Option{cluster.Patience(time.Minute)}, opts...)...)
	return &env{Cluster: c, database: db, t: t, topic: c.Topic(partitions), group: c.Name("group")}
}

// on runs a test for each dialect, with a topic of so many partitions.
func on(t *testing.T, dialects []kloopsql.Dialect, partitions int32, test func(*testing.T, *env)) {
	t.Helper()
	t.Parallel()
	for _, dialect := range dialects {
		t.Run(dialect.String(), func(t *testing.T) {
			t.Parallel()
			test(t, newEnv(t, dialect, partitions))
		})
	}
}

func (e *env) consumer(opts ...kloop.Option) *kloop.Consumer {
	base := []kloop.Option{
		kloop.WithGroup(e.group), kloop.WithHeartbeatInterval(200 * time.Millisecond), kloop.WithAutoCommit(100 * time.Millisecond),
		kloop.WithFetchWait(100*time.Millisecond, 1), kloop.WithLogger(slog.New(slog.NewTextHandler(e.t.Output(), nil))),
	}
	c, err := kloop.NewConsumer(e.Brokers(), append(base, opts...)...)
	require.NoError(e.t, err)
	e.t.Cleanup(func() { _ = c.Close() })
	return c
}

// running is a Sink on a goroutine of its own.
type running struct {
	*kloop.Consumer
	e     *env
	ended chan struct{}
	err   error // set before ended is closed
}

// sink starts a Sink with a consumer of its own.
func (e *env) sink(handle handler, opts ...kloopsql.Option) *running {
	return e.sinkWith(e.consumer(), e.db, handle, opts...)
}

func (e *env) sinkWith(c *kloop.Consumer, db *sql.DB, handle handler, opts ...kloopsql.Option) *running {
	r := &running{Consumer: c, e: e, ended: make(chan struct{})}
	go func() {
		defer close(r.ended)
		r.err = kloopsql.Sink(e.Context(), c, db, e.dialect, []string{e.topic}, handle, opts...)
	}()
	e.t.Cleanup(func() {
		_ = c.Close()
		if err := r.wait(); e.t.Failed() {
			e.t.Logf("Sink returned %v", err)
		}
	})
	return r
}

func (r *running) wait() error {
	<-r.ended
	return r.err
}

// stop requires Close to end the sink cleanly.
func (r *running) stop() {
	r.e.t.Helper()
	require.NoError(r.e.t, r.Close())
	require.NoError(r.e.t, r.wait())
}

// awaitBlocker waits until Status shows a batch that waits for a reason that accept likes.
func (r *running) awaitBlocker(accept func(error) bool) {
	r.e.t.Helper()
	r.e.Await("a blocker in Status", func() bool {
		status, err := r.Status(r.e.Context())
		require.NoError(r.e.t, err)
		return slices.ContainsFunc(status.Partitions, func(p kloop.PartitionStatus) bool {
			return p.Blocker != nil && p.Blocker.Err != nil && accept(p.Blocker.Err)
		})
	})
}

// insert is a handler that adds a row for each record to a table with no unique key,
// so that a repeat shows.
func insert(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
	values := make([]string, len(recs))
	for i, rec := range recs {
		values[i] = fmt.Sprintf("(%d, %d)", rec.Partition, rec.Offset)
	}
	_, err := tx.ExecContext(ctx, "INSERT INTO effects (part, pos) VALUES "+strings.Join(values, ", "))
	return err
}

// written returns the offsets that were inserted for a partition, in the order of their insertion.
func (e *env) written(partition int32) []int64 {
	e.t.Helper()
	return e.numbers(fmt.Sprintf("SELECT pos FROM effects WHERE part = %d ORDER BY seq", partition))
}

func (e *env) awaitRows(n int64) {
	e.t.Helper()
	e.Await(fmt.Sprintf("%d rows", n), func() bool { return e.number("SELECT COUNT(*) FROM effects") >= n })
}

// requireExactlyOnce waits until the mirror shows no lag, and then requires each record once, in order.
func (e *env) requireExactlyOnce() {
	e.t.Helper()
	e.awaitNoLag()
	for partition, end := range e.EndOffsets(e.topic) {
		require.Equal(e.t, span(0, end), e.written(partition), "partition %d", partition)
	}
}

func (e *env) awaitNoLag() {
	e.t.Helper()
	ends := e.EndOffsets(e.topic)
	e.Await("Kafka's offsets to show no lag", func() bool {
		committed := e.Committed(e.group, e.topic)
		for partition, end := range ends {
			if committed[partition] != end {
				return false
			}
		}
		return true
	})
}

// span returns the offsets from first up to, but without, end.
func span(first, end int64) (offsets []int64) {
	for offset := first; offset < end; offset++ {
		offsets = append(offsets, offset)
	}
	return offsets
}
