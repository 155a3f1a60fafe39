package sql_test

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopsql"
)

func isUnavailable(err error) bool { return errors.Is(err, kloopsql.ErrUnavailable) }

func TestADatabaseThatIsAwayIsWaitedForAndShowsInStatus(t *testing.T) {
	on(t, servers, 2, func(t *testing.T, e *env) {
		proxy, dsn := e.proxied()
		proxy.goDown()
		e.Fill(e.topic, 5)
		s := e.sinkWith(e.consumer(), e.open(dsn), insert, kloopsql.WithOnFailure(insertNegated))
		e.Await("the outage in Status", func() bool {
			status, err := s.Status(e.Context())
			return err == nil && isUnavailable(status.LastError)
		})
		proxy.down.Store(false)
		e.requireExactlyOnce()

		proxy.goDown()
		e.Fill(e.topic, 5)
		s.awaitBlocker(isUnavailable)
		proxy.down.Store(false)
		e.requireExactlyOnce()

		proxy.goDown()
		e.Fill(e.topic, 5)
		s.awaitBlocker(isUnavailable)
		s.stop()
	})
}

func TestAnOutageLimitEndsSink(t *testing.T) {
	on(t, servers, 1, func(t *testing.T, e *env) {
		proxy, dsn := e.proxied()
		e.Fill(e.topic, 5)
		s := e.sinkWith(e.consumer(), e.open(dsn), insert, kloopsql.WithOutageLimit(100*time.Millisecond), kloopsql.WithOnFailure(insertNegated))
		e.awaitRows(5)
		proxy.goDown()
		e.Fill(e.topic, 5)
		require.ErrorIs(t, s.wait(), kloopsql.ErrUnavailable)
		e.sink(insert)
		e.requireExactlyOnce()
	})
}

func TestAnErrorOnACutConnectionIsAnOutage(t *testing.T) {
	on(t, servers, 1, func(t *testing.T, e *env) {
		proxy, dsn := e.proxied()
		e.Fill(e.topic, 3)
		cutInHandler, cutInOnFailure := sync.OnceFunc(proxy.cut), sync.OnceFunc(proxy.cut)
		e.sinkWith(e.consumer(), e.open(dsn), func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
			cutInHandler()
			return failAt(errBoom, 1)(ctx, tx, recs)
		}, kloopsql.WithBatch(1, 0), kloopsql.WithOnFailure(func(ctx context.Context, tx *sql.Tx, rec kloop.Record, err error) error {
			cutInOnFailure()
			return insertNegated(ctx, tx, rec, err)
		}))
		e.awaitNoLag()
		require.Equal(t, []int64{0, -1, 2}, e.written(0))
	})
}

func TestACommitWithAnUnknownOutcomeTakesEffectOnce(t *testing.T) {
	on(t, servers, 1, func(t *testing.T, e *env) {
		proxy, dsn := e.proxied()
		e.Fill(e.topic, 3)
		s := e.sinkWith(e.consumer(), e.open(dsn), insert)
		e.requireExactlyOnce()
		for _, fault := range []struct{ deliver, goDown bool }{{true, false}, {false, false}, {true, true}, {false, true}} {
			t.Logf("%+v", fault)
			sprung := proxy.loseCommit(fault.deliver, fault.goDown)
			e.Fill(e.topic, 3)
			<-sprung
			if fault.goDown {
				s.awaitBlocker(isUnavailable)
				proxy.down.Store(false)
			}
			e.Fill(e.topic, 1)
			e.requireExactlyOnce()
		}
	})
}

func TestARefusedLoginEndsSink(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		dsn, cause := strings.Replace(e.dsn, "test.db", "missing/test.db", 1), "unable to open"
		switch e.dialect {
		case kloopsql.Postgres:
			dsn, cause = strings.Replace(e.dsn, "postgres@", "stranger@", 1), "stranger"
		case kloopsql.MySQL:
			dsn, cause = strings.Replace(e.dsn, "root@", "root:wrong@", 1), "Access denied"
		case kloopsql.SQLite:
		}
		require.ErrorContains(t, e.sinkWith(e.consumer(), e.open(dsn), insert).wait(), cause)

		closed := e.open(e.dsn)
		require.NoError(t, closed.Close())
		require.ErrorContains(t, e.sinkWith(e.consumer(), closed, insert).wait(), "database is closed")
	})
}

func TestThePoolGetsItsConnectionsBackUnchanged(t *testing.T) {
	on(t, servers, 1, func(t *testing.T, e *env) {
		e.db.SetMaxOpenConns(1)
		query := "SELECT @@SESSION.wait_timeout"
		if e.dialect == kloopsql.Postgres {
			query = "SELECT setting::bigint FROM pg_settings WHERE name = 'idle_in_transaction_session_timeout'"
		}
		before := e.number(query)
		e.Fill(e.topic, 1)
		e.sink(insert)
		e.requireExactlyOnce()
		require.Equal(t, before, e.number(query))
	})
}
