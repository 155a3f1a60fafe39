package saramacompat_test

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestARebalanceFollowsTheStrategyAndLosesNothing(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic, first, second := e.filled(4, 5), &handler{}, &handler{}
		e.config.Consumer.Offsets.AutoCommit.Interval = time.Hour
		awaitAll := func(n int) {
			for p := range int32(4) {
				e.Await("every message", func() bool { return len(first.offsets(p))+len(second.offsets(p)) >= n })
			}
		}
		a := e.start(first, topic)
		awaitAll(5)
		s := first.session(0)
		generation := s.GenerationID()

		b := e.start(second, topic)
		e.awaitClaims(second, 2)
		e.awaitClaims(first, 2)
		if e.cooperative {
			require.Equal(t, "setup claim@-2 claim@-2 claim@-2 claim@-2 end end", first.story())
			require.NoError(t, s.Context().Err())
			require.Equal(t, map[string][]int32{topic: first.running()}, s.Claims())
			require.Greater(t, s.GenerationID(), generation)
		} else {
			require.Equal(t, "setup claim@-2 claim@-2 claim@-2 claim@-2 end end end end cleanup setup claim@5 claim@5", first.story())
			require.Equal(t, sarama.ErrRebalanceInProgress, context.Cause(s.Context()))
		}
		require.Equal(t, "setup claim@5 claim@5", second.story())

		e.Fill(topic, 5)
		awaitAll(10)
		require.NoError(t, b.stop())
		e.awaitClaims(first, 4)
		e.Fill(topic, 5)
		awaitAll(15)
		if e.cooperative {
			require.Equal(t, 1, first.count("setup"))
		} else {
			require.Equal(t, 3, first.count("setup"))
		}
		require.NoError(t, a.stop())
		for p := range int32(4) {
			require.Equal(t, span(0, 15), slices.Sorted(slices.Values(append(first.offsets(p), second.offsets(p)...))))
		}
		require.Equal(t, e.EndOffsets(topic), e.Committed(e.groupID, topic))
	})
}

// lingerer is a handler whose claims do not return until they are let go.
type lingerer struct {
	handler
	closed chan int32
	letGo  chan struct{}
}

func newLingerer() (*lingerer, func()) {
	l := &lingerer{closed: make(chan int32, 16), letGo: make(chan struct{})}
	return l, sync.OnceFunc(func() { close(l.letGo) })
}

func (l *lingerer) ConsumeClaim(s session, c claim) error {
	err := l.handler.ConsumeClaim(s, c)
	l.closed <- c.Partition()
	<-l.letGo
	s.MarkOffset(c.Topic(), c.Partition(), 1, "late")
	return err
}

func TestRetainedClaimsFlowWhileARevokedOneFinishes(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		if !e.cooperative {
			t.Skip("an eager rebalance retains no claim")
		}
		first, letGo := newLingerer()
		defer letGo()
		topic, second := e.Topic(2), &handler{}
		e.start(first, topic)
		e.awaitClaims(&first.handler, 2)
		e.start(second, topic)
		e.awaitClaims(&first.handler, 1)
		revoked := <-first.closed

		e.Fill(topic, 3)
		e.awaitRead(&first.handler, 1-revoked, 3)
		require.Empty(t, second.running())
		letGo()
		e.awaitRead(second, revoked, 2)
		require.Equal(t, span(1, 3), second.offsets(revoked), "the last mark was committed")
	})
}

func TestAMemberWithoutPartitionsStillHasASession(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic, first, second := e.Topic(1), &handler{}, &handler{}
		e.start(first, topic)
		e.awaitClaims(first, 1)
		e.start(second, topic)
		e.Await("a session without claims", func() bool {
			return second.story() == "setup" && len(second.session(0).Claims()) == 0 ||
				first.story() == "setup claim@-2 end cleanup setup" && len(second.running()) == 1
		})
	})
}

func TestPartitionsThatStaySkipNothingUnderOffsetNewest(t *testing.T) {
	ours(t, func(t *testing.T, e *env) {
		e.config.Consumer.Offsets.Initial = sarama.OffsetNewest
		topic := e.filled(2, 5)
		h := &handler{each: func(session, claim, *message) error { return nil }}
		e.start(h, topic)
		e.awaitClaims(h, 2)
		e.Fill(topic, 2)
		e.awaitRead(h, 0, 2)
		e.awaitRead(h, 1, 2)

		other := &handler{}
		e.start(other, topic)
		e.awaitClaims(other, 1)
		kept, want := 1-other.running()[0], []int64{5, 6, 5, 6, 7}
		if e.cooperative {
			want = want[2:]
		}
		e.Fill(topic, 1)
		e.awaitRead(h, kept, len(want))
		require.Equal(t, want, h.offsets(kept))
	})
}

func TestItSharesAGroupWithSarama(t *testing.T) {
	matrix(t, inRealTime, func(t *testing.T, e *env) {
		if e.impl == "consumer" && !cluster.IsReal() {
			t.Skip("kfake cannot mix the protocols in one group")
		}
		topic, theirs, mine := e.Topic(2), &handler{}, &handler{}
		old := *e
		old.impl = "sarama"
		leader := old.start(theirs, topic)
		e.awaitClaims(theirs, 2)
		e.start(mine, topic)
		e.awaitClaims(mine, 1)
		e.awaitClaims(theirs, 1)
		moved := mine.running()[0]
		e.Fill(topic, 3)
		e.awaitRead(theirs, 1-moved, 3)
		require.NoError(t, leader.stop())
		e.awaitClaims(mine, 2)
		e.Fill(topic, 1)
		e.awaitCommitted(topic, offsets{0: 4, 1: 4})
		require.Equal(t, span(0, 4), mine.offsets(moved))
		require.Equal(t, span(3, 4), mine.offsets(1-moved))
	}, "classic", "consumer")
}

func TestAClaimThatOutstaysTheRebalanceTimeoutCommitsNothing(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		e.config.Consumer.Group.Rebalance.Timeout = 5 * time.Second
		first, letGo := newLingerer()
		defer letGo()
		topic, second := e.Topic(2), &handler{}
		r := e.start(first, topic)
		e.awaitClaims(&first.handler, 2)
		e.start(second, topic)
		e.Await("a partition to move", func() bool { return len(second.running()) > 0 })
		moved := second.running()[0]
		letGo()
		e.Await("the end of the session", func() bool { return first.count("cleanup") > 0 })
		if e.cooperative {
			require.Same(t, sarama.ErrRebalanceTimedOut, e.nextError(r))
			require.Same(t, sarama.ErrRebalanceTimedOut, <-r.ended)
		}
		require.ErrorIs(t, e.nextError(r), kloop.ErrNotAssigned)
		require.NotContains(t, e.Committed(e.groupID, topic), moved)
	})
}

func TestALostSessionCannotCommitOrRenewItsGenerationWhenThePartitionComesBack(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		h, letGo := newLingerer()
		defer letGo()
		topic, link := e.filled(1, 5), e.Link()
		h.each = func(session, claim, *message) error { return nil }
		e.start(h, topic, kloop.WithDialer(link.Dial))
		e.awaitRead(&h.handler, 0, 5)
		s := h.session(0)
		generation := s.GenerationID()

		link.BlackHole()
		e.awaitClaims(&h.handler, 0)
		require.Equal(t, sarama.ErrUnknownMemberId, context.Cause(s.Context()))
		e.AwaitStable(e.groupID, 0)
		e.SetCommitted(e.groupID, topic, offsets{0: 4})
		link.Cut()
		link.Heal()
		time.Sleep(time.Minute)
		require.Equal(t, generation, s.GenerationID())

		letGo()
		e.awaitRead(&h.handler, 0, 6)
		require.Equal(t, "setup claim@-2 end cleanup setup claim@4", h.story())
		require.Equal(t, offsets{0: 4}, e.Committed(e.groupID, topic))
	})
}

func TestAGroupThatStopsConsumingGivesItsPartitionsUp(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		topic, g := e.filled(1, 3), e.group()
		require.NoError(t, g.Consume(e.Context(), []string{topic}, &handler{each: until(1)}))
		time.Sleep(e.config.Consumer.Group.Session.Timeout - time.Second)
		require.Len(t, e.Group(e.groupID).Members, 1)
		time.Sleep(2 * time.Second)
		require.Empty(t, e.Group(e.groupID).Members)

		h := &handler{each: until(2)}
		require.NoError(t, g.Consume(e.Context(), []string{topic}, h))
		require.Equal(t, span(1, 3), h.offsets(0))
	})
}

func TestARecreatedTopicEndsTheSessionAndIsReadFromItsStart(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		e.NeedVersion("3.1")
		topic, h := e.filled(1, 5), &handler{}
		r := e.start(h, topic)
		e.awaitCommitted(topic, offsets{0: 5})
		e.DeleteTopic(topic)
		e.CreateTopic(topic, 1)
		e.Produce(topic, make([]cluster.Record, 2)...)
		e.awaitCommitted(topic, offsets{0: 2})
		require.Equal(t, append(span(0, 5), 0, 1), h.offsets(0))
		r.cancel()
		require.NoError(t, <-r.ended)
	})
}
