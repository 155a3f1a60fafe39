package group_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// shortRetention makes the embedded cluster delete offsets after ten minutes.
var shortRetention = []cluster.Option{cluster.Patience(time.Hour), cluster.Kfake(kfake.BrokerConfigs(map[string]string{
	"offset.retention.ms": "600000", "offsets.retention.check.interval.ms": "10000",
}))}

func TestTheOffsetOfAQuietPartitionOutlivesItsRetention(t *testing.T) {
	starts := map[string]func(*kit.Env, *kloop.Consumer, string) *kloop.Subscription{
		"Subscribe": func(e *kit.Env, c *kloop.Consumer, topic string) *kloop.Subscription { return e.Subscribe(c, topic) },
		"Assign": func(e *kit.Env, c *kloop.Consumer, topic string) *kloop.Subscription {
			sub, err := c.Assign(e.Context(), map[kloop.TopicPartition]kloop.Position{{Topic: topic}: kloop.AtCommitted()})
			require.NoError(e.T, err)
			return sub
		},
	}
	for name, subscribe := range starts {
		t.Run(name, func(t *testing.T) {
			kit.RunFake(t, func(t *testing.T, e *kit.Env) {
				topic := filled(e, 1, 5)
				first := e.Consumer()
				sub := subscribe(e, first, topic)
				e.Poll(sub, 5)
				quiet, cancel := context.WithTimeout(e.Context(), 11*time.Minute)
				defer cancel()
				_, err := sub.Poll(quiet)
				require.ErrorIs(t, err, context.DeadlineExceeded)
				require.NoError(t, first.Close())

				e.Fill(topic, 2)
				<-time.After(70 * time.Second)
				require.Equal(t, span(5, 7), offsetsOf(e.Poll(subscribe(e, e.Consumer(), topic), 2)))
			}, shortRetention...)
		})
	}
}

func TestAStoredOffsetIsCommittedAgainUnchangedAtAssignment(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		first := join(e, filled(e, 1, 3), setup{manual: true})
		first.read(nil)
		first.awaitRecords(3)
		require.NoError(t, first.CommitOffsets(e.Context(), map[kloop.TopicPartition]kloop.Checkpoint{first.tp(0): {Offset: 3, Metadata: "note"}}))
		require.NoError(t, first.Close())
		before := e.Commits(e.GroupID, first.topic)

		second := join(e, first.topic, setup{})
		second.read(nil)
		e.Await("the refresh", func() bool { return len(second.commitsOf(0)) > 0 })
		require.NoError(t, second.Close())
		require.Equal(t, []int64{3}, second.commitsOf(0))
		require.Equal(t, before, e.Commits(e.GroupID, first.topic))
	})
}

func TestARefreshNeverMovesAnOffsetThatSomeoneElseWrote(t *testing.T) {
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		e := kit.NewEnv(t, c, kloop.ProtocolAuto)
		m := newMember(e, setup{})
		m.topic = filled(e, 1, 5)
		sub, err := m.Assign(e.Context(), map[kloop.TopicPartition]kloop.Position{m.tp(0): kloop.AtCommitted()})
		require.NoError(t, err)
		start(e, func() error { return sub.Run(e.Context(), func(context.Context, kloop.Record) error { return nil }) })
		m.awaitStored(offsets{0: 5})

		e.SetCommitted(e.GroupID, m.topic, offsets{0: 2})
		<-time.After(5 * time.Minute)
		require.Equal(t, offsets{0: 2}, m.stored())
		require.Contains(t, m.commitsOf(0), int64(2), "the operator's offset is kept from expiring too")
	})
}

func TestOffsetsAreRefreshedOnlyWhereTheConsumerCommitsThem(t *testing.T) {
	type refreshCase struct {
		opts          []kloop.Option
		groupMetadata bool
		refreshed     bool
	}
	each(t, kit.RunFake, map[string]refreshCase{
		"by default":            {refreshed: true},
		"turned off":            {opts: with(kloop.WithOffsetRefresh(false))},
		"without auto-commit":   {opts: with(kloop.WithAutoCommit(0))},
		"asked for":             {opts: with(kloop.WithAutoCommit(0), kloop.WithOffsetRefresh(true)), refreshed: true},
		"after a GroupMetadata": {groupMetadata: true},
	}, func(t *testing.T, e *kit.Env, c refreshCase) {
		topic := filled(e, 1, 3)
		e.SetCommitted(e.GroupID, topic, offsets{0: 3})
		m := join(e, topic, setup{opts: c.opts})
		if c.groupMetadata {
			m.awaitAssignment(1)
			_, err := m.GroupMetadata(e.Context())
			require.NoError(t, err)
		}
		m.read(nil)
		<-time.After(150 * time.Second)
		if c.refreshed {
			require.Equal(t, []int64{3, 3, 3}, m.commitsOf(0))
		} else {
			require.Empty(t, m.commitsOf(0))
		}
	})
}

func TestGroupMetadataWaitsForARefreshInFlight(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic := filled(e, 1, 3)
		e.SetCommitted(e.GroupID, topic, offsets{0: 3})
		m := join(e, topic, setup{})
		refresh := m.link.HoldRequest(kmsg.OffsetCommit)
		m.read(nil)
		refresh.Wait()

		asked := start(e, func() error {
			_, err := m.GroupMetadata(e.Context())
			return err
		})
		settle(e)
		require.True(t, asked.running(), "the refresh could undo a transaction that starts now")
		refresh.Release()
		require.NoError(t, asked.wait())
	})
}

func TestNoTransactionStartsWhileALostRefreshMayArrive(t *testing.T) {
	kit.RunFake(t, func(t *testing.T, e *kit.Env) {
		topic := filled(e, 1, 3)
		e.SetCommitted(e.GroupID, topic, offsets{0: 3})
		m := join(e, topic, setup{opts: with(kloop.WithAutoCommit(0), kloop.WithOffsetRefresh(true))})
		refresh := m.link.DropReply(kmsg.OffsetCommit)
		m.read(nil)
		refresh.Wait()

		_, err := m.GroupMetadata(e.Context())
		require.ErrorContains(t, err, "could still undo a transaction")
		<-time.After(61 * time.Second)
		_, err = m.GroupMetadata(e.Context())
		require.NoError(t, err)
	})
}
