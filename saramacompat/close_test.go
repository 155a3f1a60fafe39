package saramacompat_test

import (
	"sync"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
)

func TestCloseIsSafeInsideTheHandler(t *testing.T) {
	for _, place := range []string{"Setup", "ConsumeClaim", "Cleanup", "interceptor"} {
		t.Run(place, func(t *testing.T) {
			ours(t, func(t *testing.T, e *env) {
				var g sarama.ConsumerGroup
				closeIn := func(here string) error {
					if here != place {
						return nil
					}
					return g.Close()
				}
				e.config.Consumer.Interceptors = []sarama.ConsumerInterceptor{
					interceptor(func(*message) { assert.NoError(t, closeIn("interceptor")) }),
				}
				topic := e.filled(1, 3)
				h := &handler{
					setup: func(session) error { return closeIn("Setup") },
					each: func(session, claim, *message) error {
						assert.NoError(t, closeIn("ConsumeClaim"))
						if place == "Cleanup" {
							return errDone
						}
						return nil
					},
					cleanup: func(s session) error {
						defer s.MarkOffset(topic, 0, 2, "")
						return closeIn("Cleanup")
					},
				}
				g = e.group()
				require.NoError(t, g.Consume(e.Context(), []string{topic}, h))
				require.Equal(t, 1, h.count("cleanup"))
				require.Equal(t, offsets{0: 2}, e.Committed(e.groupID, topic))
				require.Empty(t, e.Group(e.groupID).Members, "Consume returns after the leave")
				require.NoError(t, g.Close())
			})
		})
	}
}

func TestCloseIsSafeInTheMiddleOfARebalance(t *testing.T) {
	ours(t, func(t *testing.T, e *env) {
		topic, second := e.filled(2, 3), &handler{}
		g, h := e.group(), &closer{}
		h.group = g
		ended := make(chan error, 1)
		go func() { ended <- g.Consume(e.Context(), []string{topic}, h) }()
		e.awaitRead(&h.handler, 0, 3)
		e.awaitRead(&h.handler, 1, 3)
		e.start(second, topic)
		require.NoError(t, <-ended)
		require.NoError(t, g.Close())
		require.Equal(t, offsets{0: 3, 1: 3}, e.Committed(e.groupID, topic))
		e.awaitClaims(second, 2)
	})
}

// closer closes its group when a claim ends.
type closer struct {
	handler
	group sarama.ConsumerGroup
}

func (c *closer) ConsumeClaim(s session, claim claim) error {
	_ = c.handler.ConsumeClaim(s, claim)
	return c.group.Close()
}

func TestEveryCloseWaitsForTheLastCommit(t *testing.T) {
	ours(t, func(t *testing.T, e *env) {
		topic, h := e.filled(1, 3), &handler{}
		r := e.start(h, topic)
		e.awaitRead(h, 0, 3)
		var closers sync.WaitGroup
		for range 8 {
			closers.Go(func() {
				assert.NoError(t, r.Close())
				assert.Equal(t, 1, h.count("cleanup"))
				r.PauseAll()
			})
		}
		closers.Wait()
		require.Equal(t, offsets{0: 3}, e.Committed(e.groupID, topic))
	})
}

func TestCloseEndsAJoinThatGetsNoAnswer(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		link, h := e.Link(), &handler{}
		lookup := link.HoldReply(kmsg.FindCoordinator)
		r := e.start(h, e.Topic(1), kloop.WithDialer(link.Dial))
		lookup.Wait()
		require.NoError(t, r.Close())
		require.Same(t, sarama.ErrClosedConsumerGroup, <-r.ended)
		require.Empty(t, h.story())
	})
}

func TestCloseLeavesAStuckHandlerBehindAndCommitsItsMarks(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		e.config.Consumer.Offsets.AutoCommit.Interval = time.Hour
		h, letGo := newLingerer()
		defer letGo()
		topic := e.filled(1, 3)
		r := e.start(h, topic)
		e.awaitRead(&h.handler, 0, 3)
		began := time.Now()
		require.Same(t, sarama.ErrRebalanceTimedOut, r.Close())
		require.WithinDuration(t, began.Add(e.config.Consumer.Group.Rebalance.Timeout), time.Now(), 2*time.Second)
		require.Equal(t, offsets{0: 3}, e.Committed(e.groupID, topic))
		require.Empty(t, e.Group(e.groupID).Members)
		letGo()
		require.Same(t, sarama.ErrClosedConsumerGroup, <-r.ended)
		require.Equal(t, 1, h.count("cleanup"))
	})
}

func TestCloseSaysWhatItCouldNotCommit(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		e.config.Consumer.Offsets.AutoCommit.Interval = time.Hour
		e.config.Consumer.Return.Errors = false
		topic, link, h := e.filled(1, 3), e.Link(), &handler{}
		r := e.start(h, topic, kloop.WithDialer(link.Dial))
		e.awaitRead(h, 0, 3)
		link.BlackHole()
		began := time.Now()
		err := r.Close()
		require.Less(t, time.Since(began), 25*time.Second)
		var named *kloop.PartitionError
		require.ErrorAs(t, err, &named)
		require.Equal(t, kloop.TopicPartition{Topic: topic}, named.TopicPartition)
		require.Equal(t, err, r.Close())
	})
}
