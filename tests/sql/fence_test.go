package sql_test

import (
	"context"
	"database/sql"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopsql"
	"github.com/kloop/kloop/tests/cluster"
)

// zombie returns a consumer that, once its link is silent, is out of the group in a
// second or two but believes for 45 s that it owns its partitions.
func (e *env) zombie() (*kloop.Consumer, *cluster.Link) {
	e.NeedVersion("4.0")
	e.SetSessionTimeout(e.group, 2*time.Second)
	link := e.Link()
	return e.consumer(kloop.WithDialer(link.Dial), kloop.WithProtocol(kloop.ProtocolConsumer)), link
}

func TestAZombieWritesNothingAndDoesNotClaimAgain(t *testing.T) {
	on(t, dialects, 1, func(t *testing.T, e *env) {
		c, link := e.zombie()
		pool := e.open(e.dsn)
		pool.SetMaxOpenConns(1)
		e.Fill(e.topic, 5)
		old := e.sinkWith(c, pool, insert)
		e.requireExactlyOnce()

		// It stands still with records in hand, for want of a connection.
		held, err := pool.Conn(e.Context())
		require.NoError(t, err)
		waits := pool.Stats().WaitCount
		e.Fill(e.topic, 5)
		e.Await("the next batch", func() bool { return pool.Stats().WaitCount > waits })
		link.BlackHole()
		e.sink(insert)
		e.requireExactlyOnce()
		fence := e.number("SELECT fence FROM kloop_offsets")

		require.NoError(t, held.Close())
		old.awaitBlocker(func(err error) bool { return strings.Contains(err.Error(), "has not confirmed") })
		require.Equal(t, fence, e.number("SELECT fence FROM kloop_offsets"))
		link.Heal()
		e.AwaitStable(e.group, 2)
		e.Fill(e.topic, 5)
		e.requireExactlyOnce()
		old.stop()
	})
}

func TestAnOwnerThatALateClaimHasFencedGoesOnAndClaimsAfterACommit(t *testing.T) {
	on(t, dialects, 2, func(t *testing.T, e *env) {
		link := e.Link()
		e.Fill(e.topic, 5)
		e.sinkWith(e.consumer(kloop.WithDialer(link.Dial)), e.db, insert)
		e.requireExactlyOnce()

		e.exec("UPDATE kloop_offsets SET fence = 100 WHERE partition_id = 0")
		commit := link.HoldReply(kmsg.OffsetCommit)
		e.Produce(e.topic, cluster.Record{Partition: 0})
		commit.Wait()
		e.Produce(e.topic, cluster.Record{Partition: 1})
		e.awaitRows(11)
		require.Equal(t, span(0, 5), e.written(0))
		require.EqualValues(t, 100, e.number("SELECT fence FROM kloop_offsets WHERE partition_id = 0"))

		commit.Release()
		e.requireExactlyOnce()
		require.EqualValues(t, 101, e.number("SELECT fence FROM kloop_offsets WHERE partition_id = 0"))
	})
}

func TestAProcessThatStopsInATransactionDoesNotKeepTheRow(t *testing.T) {
	on(t, servers, 1, func(t *testing.T, e *env) {
		c, link := e.zombie()
		stopped, wake := make(chan struct{}), make(chan struct{})
		wakeUp := sync.OnceFunc(func() { close(wake) })
		defer wakeUp()
		stop := sync.OnceFunc(func() {
			close(stopped)
			<-wake
		})
		e.Fill(e.topic, 5)
		old := e.sinkWith(c, e.open(e.dsn), func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error {
			defer stop()
			return insert(ctx, tx, recs)
		}, kloopsql.WithIdleTimeout(time.Second))
		<-stopped
		link.BlackHole()

		e.sink(insert)
		e.requireExactlyOnce()
		wakeUp()
		link.Heal()
		e.AwaitStable(e.group, 2)
		old.stop()
		e.requireExactlyOnce()
	})
}
