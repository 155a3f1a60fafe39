package reading

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func (e *env) awaitCaughtUp(sub *kloop.Subscription) {
	e.T.Helper()
	select {
	case <-sub.CaughtUp():
	case <-e.Context().Done():
		e.T.Fatal("the subscription never caught up")
	}
}

func caughtUp(sub *kloop.Subscription) bool {
	select {
	case <-sub.CaughtUp():
		return true
	default:
		return false
	}
}

// requireBehind gives a subscription ten virtual seconds in which not to catch up.
func (e *env) requireBehind(sub *kloop.Subscription) {
	e.T.Helper()
	require.False(e.T, caughtUp(sub))
	time.Sleep(10 * time.Second)
	require.False(e.T, caughtUp(sub))
}

func TestCaughtUpFollowsTheLastRecordAndReadingGoesOn(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 300)
		e.AddPartitions(topic, 1) // stays empty
		sub := e.assignTopic(e.loner(), topic, kloop.AtStart())
		r := e.read(sub)
		e.awaitCaughtUp(sub)
		require.Len(t, r.fresh(topic), 600)
		r.take(topic, 600)

		e.Fill(topic, 1)
		r.expect(topic, offsets{0: {300}, 1: {300}, 2: {0}})
	})
}

func TestCaughtUpWaitsForTheHandlerAndNotForLaterRecords(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 3)
		sub := e.Subscribe(e.member(), topic)
		e.requireBehind(sub) // with no reader
		e.Fill(topic, 1)

		ctx, cancel := context.WithCancel(e.Context())
		release, ended := make(chan struct{}), make(chan error)
		go func() {
			ended <- sub.Run(ctx, func(ctx context.Context, rec kloop.Record) error {
				switch {
				case rec.Offset == 3:
					<-ctx.Done()
				case rec.Offset == 1 && rec.Partition == 1:
					<-release
				}
				return nil
			}, kloop.WithWorkers(8), kloop.WithOrder(kloop.Unordered))
		}()
		e.requireBehind(sub)
		close(release)
		e.awaitCaughtUp(sub)
		cancel()
		require.ErrorIs(t, <-ended, context.Canceled)
	})
}

func TestCaughtUpWaitsForManualMarks(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 3), e.loner()
		sub := e.assignAll(c, topic, kloop.WithManualMarks())
		recs := e.read(sub).take(topic, 3)
		require.NoError(t, c.Ack(recs[0], recs[2]))
		e.requireBehind(sub)
		require.NoError(t, c.Ack(recs[1]))
		require.True(t, caughtUp(sub))
	})
}

func TestCaughtUpPassesMarkersAndAnAbortedTailAndStopsAtAnOpenTransaction(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		topic := e.Topic(3)
		p := e.Producer(cluster.Transactional(e.Name("txn")))
		p.Begin()
		p.Produce(topic, cluster.Record{Partition: 0}, cluster.Record{Partition: 1})
		p.Commit()
		p.Begin()
		p.Produce(topic, cluster.Record{Partition: 1}, cluster.Record{Partition: 2})
		p.Abort()
		p.Begin()
		p.Produce(topic, cluster.Record{Partition: 0})

		sub := e.assignTopic(e.loner(kloop.WithReadCommitted()), topic, kloop.AtStart())
		r := e.read(sub)
		e.awaitCaughtUp(sub)
		require.Equal(t, offsets{0: {0}, 1: {0}}, offsetsOf(r.fresh(topic)))
		p.Abort()
	})
}

func TestCaughtUpPassesCompactedHolesAndTails(t *testing.T) {
	inGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 20)
		e.serve(part(topic, 0), seal(batchOf(0, 5, 1, 3)), seal(batchOf(8, 10)), seal(batchOf(12, 20, 12, 15)))
		sub := e.Subscribe(e.member(), topic)
		r := e.read(sub)
		e.awaitCaughtUp(sub)
		require.Equal(t, offsets{0: {1, 3, 12, 15}}, offsetsOf(r.fresh(topic)))
	})
}

func TestCaughtUpNeedsNoRecord(t *testing.T) {
	alone(t, func(_ *testing.T, e *env) {
		expired := e.filled(1, 5)
		e.DeleteRecords(expired, 0, 5)
		c := e.loner()
		for topic, from := range map[string]kloop.Position{e.Topic(2): kloop.AtStart(), expired: kloop.AtOffset(0), e.filled(2, 5): kloop.AtEnd()} {
			sub := e.assignTopic(c, topic, from)
			e.read(sub)
			e.awaitCaughtUp(sub)
		}
	})
}

func TestAPositionPastTheEndHasNotCaughtUp(t *testing.T) {
	aloneOnFake(t, func(t *testing.T, e *env) {
		topic, c := e.filled(1, 3), e.loner()
		sub := e.assignTopic(c, topic, kloop.AtOffset(50), kloop.WithManualMarks())
		sub.CaughtUp()
		recs := e.read(sub).take(topic, 3)
		e.requireBehind(sub)
		require.NoError(t, c.Mark(recs...))
		e.awaitCaughtUp(sub)
	})
}

func TestAMissingTopicHasNotCaughtUp(t *testing.T) {
	aloneOnFake(t, func(_ *testing.T, e *env) {
		sub := e.assignTopic(e.loner(), "later", kloop.AtStart())
		e.read(sub)
		e.requireBehind(sub)
		e.CreateTopic("later", 1)
		e.awaitCaughtUp(sub)
	})
}

func TestEveryMemberCatchesUpWithItsOwnShareEvenIfThatIsNothing(t *testing.T) {
	inFakeGroup(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 3)
		first := e.Subscribe(e.member(), topic)
		r := e.read(first)
		e.awaitCaughtUp(first)
		require.Len(t, r.fresh(topic), 3)

		second := e.Subscribe(e.Consumer(), topic)
		e.read(second)
		e.awaitCaughtUp(second)
	})
}

func TestAfterCloseCaughtUpTellsWhetherItWas(t *testing.T) {
	alone(t, func(t *testing.T, e *env) {
		c := e.loner()
		whole, half := e.assignTopic(c, e.filled(2, 3), kloop.AtStart(), kloop.WithReadToEnd()), e.assignTopic(c, e.filled(1, 3), kloop.AtStart())
		for _, err := range whole.Records(e.Context()) {
			require.NoError(t, err)
		}
		e.Poll(half, 3) // and still holds them
		require.NoError(t, c.Close())
		require.True(t, caughtUp(whole))
		require.False(t, caughtUp(half))
		require.False(t, caughtUp(nil))
	})
}
