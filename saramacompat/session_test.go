package saramacompat_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
)

func TestASessionIsSetupClaimsCleanupAndACommit(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic := e.filled(2, 5)
		e.config.Consumer.Offsets.AutoCommit.Interval = time.Hour
		h := &handler{cleanup: func(s session) error {
			assert.ErrorIs(t, context.Cause(s.Context()), context.Canceled)
			s.MarkOffset(topic, 1, 9, "from Cleanup")
			return nil
		}}
		r := e.start(h, topic)
		e.awaitRead(h, 0, 5)
		e.awaitRead(h, 1, 5)
		group := e.AwaitStable(e.groupID, 1)
		require.Equal(t, e.impl == "consumer", group.Protocol == "consumer")
		require.Equal(t, group.Members[0].ID, h.session(0).MemberID())
		require.Positive(t, h.session(0).GenerationID())
		require.Equal(t, map[string][]int32{topic: {0, 1}}, h.session(0).Claims())
		require.Empty(t, e.Committed(e.groupID, topic))

		require.NoError(t, r.stop())
		require.Equal(t, "setup claim@-2 claim@-2 end end cleanup", h.story())
		require.Equal(t, span(0, 5), h.offsets(0))
		require.Equal(t, offsets{0: 5, 1: 9}, e.Committed(e.groupID, topic))
		require.Equal(t, "from Cleanup", e.Commits(e.groupID, topic)[1].Metadata)
		require.Empty(t, e.Group(e.groupID).Members)
	})
}

type interceptor func(*message)

func (f interceptor) OnConsume(msg *message) { f(msg) }

func TestAMessageHasTheRecordsFieldsAndPassesEachInterceptor(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic, at := e.Topic(1), time.UnixMilli(time.Now().UnixMilli())
		e.Produce(topic,
			cluster.Record{Key: []byte("k"), Value: []byte("v"), Timestamp: at, Headers: []cluster.Header{{Key: "h", Value: []byte("1")}, {Key: "h"}}},
			cluster.Record{Key: []byte{}, Timestamp: at})
		suffix := func(s string) interceptor { return func(m *message) { m.Topic += s } }
		e.config.Consumer.Interceptors = []sarama.ConsumerInterceptor{suffix("-a"), interceptor(func(*message) { panic("boom") }), suffix("-b")}
		var got []message
		h := &handler{each: func(_ session, c claim, msg *message) error {
			assert.Equal(t, topic, c.Topic())
			assert.EqualValues(t, 2, c.HighWaterMarkOffset())
			if got = append(got, *msg); len(got) == 2 {
				return errDone
			}
			return nil
		}}
		require.NoError(t, e.group().Consume(e.Context(), []string{topic}, h))
		require.Equal(t, []message{
			{
				Topic: topic + "-a-b", Key: []byte("k"), Value: []byte("v"), Timestamp: at,
				Headers: []*sarama.RecordHeader{{Key: []byte("h"), Value: []byte("1")}, {Key: []byte("h")}},
			},
			{Topic: topic + "-a-b", Offset: 1, Key: []byte{}, Timestamp: at, Headers: []*sarama.RecordHeader{}},
		}, got)
	})
}

func TestTheDefaultsStartAtTheEndAndCommitAsTheyGo(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic := e.filled(1, 5)
		e.config.Consumer.Offsets = sarama.NewConfig().Consumer.Offsets
		h := &handler{each: func(s session, c claim, msg *message) error {
			assert.Greater(t, c.HighWaterMarkOffset(), msg.Offset)
			s.MarkMessage(msg, "")
			return nil
		}}
		r := e.start(h, topic)
		e.awaitClaims(h, 1)
		e.Fill(topic, 2)
		e.awaitCommitted(topic, offsets{0: 7})
		require.NoError(t, r.stop())
		require.Equal(t, span(5, 7), h.offsets(0))
		require.Equal(t, "setup claim@-1 end cleanup", h.story())
	})
}

func TestAClaimThatReturnsEndsTheSessionAndTheUnmarkedComeAgain(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic, g, failure := e.Topic(2), e.group(), errors.New("no database")
		e.Produce(topic, make([]cluster.Record, 10)...)
		first := &handler{each: func(s session, c claim, msg *message) error {
			if until(3)(s, c, msg) != nil {
				return failure
			}
			return nil
		}}
		require.NoError(t, g.Consume(e.Context(), []string{topic}, first))
		require.Equal(t, sarama.ErrSessionConsumeClaimExited, context.Cause(first.session(0).Context()))
		require.Equal(t, &sarama.ConsumerError{Topic: topic, Partition: 0, Err: failure}, e.nextError(g))
		require.Empty(t, first.running())

		second := &handler{each: until(9)}
		require.NoError(t, g.Consume(e.Context(), []string{topic}, second))
		require.Equal(t, span(3, 10), second.offsets(0))
		require.Equal(t, offsets{0: 9}, e.Committed(e.groupID, topic))

		first.session(0).MarkOffset(topic, 0, 5, "stale")
		first.session(0).Commit()
		require.Equal(t, offsets{0: 9}, e.Committed(e.groupID, topic))
	})
}

func TestConsumeReturnsTheErrorsOfSetupAndCleanup(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic, g, failure := e.filled(1, 1), e.group(), errors.New("no database")
		fail := func(session) error { return failure }
		h := &handler{setup: fail}
		require.Same(t, failure, g.Consume(e.Context(), []string{topic}, h))
		require.Equal(t, "setup cleanup", h.story())

		require.Same(t, failure, g.Consume(e.Context(), []string{topic}, &handler{cleanup: fail, each: until(0)}))
		require.Same(t, failure, g.Close(), "the last error that nobody read")
	})
}

func TestErrorsStaysEmptyUnlessAskedFor(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		e.config.Consumer.Return.Errors = false
		g := e.group()
		h := &handler{each: func(session, claim, *message) error { return errors.New("no database") }}
		require.NoError(t, g.Consume(e.Context(), []string{e.filled(1, 1)}, h))
		require.Empty(t, g.Errors())
		require.NoError(t, g.Close())
	})
}

func TestCloseEndsTheSessionAndRefusesAnother(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic, h := e.filled(1, 3), &handler{}
		r := e.start(h, topic)
		e.awaitRead(h, 0, 3)
		require.NoError(t, r.Close())
		require.Equal(t, "setup claim@-2 end cleanup", h.story())
		require.Equal(t, offsets{0: 3}, e.Committed(e.groupID, topic))
		require.Empty(t, e.Group(e.groupID).Members)
		require.Same(t, sarama.ErrClosedConsumerGroup, <-r.ended)
		_, open := <-r.Errors()
		require.False(t, open)
		require.NoError(t, r.Close())
	})
}

func TestConsumeRefusesNoTopicsAndAnEndedContext(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		g, h := e.group(), &handler{}
		require.EqualError(t, g.Consume(e.Context(), nil, h), "no topics provided")
		ctx, cancel := context.WithCancel(e.Context())
		cancel()
		require.ErrorIs(t, g.Consume(ctx, []string{e.Topic(1)}, h), context.Canceled)
		require.Empty(t, h.story())
	})
}

func TestTheNextConsumeMayNameOtherTopics(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		g := e.group()
		for _, topic := range []string{e.filled(1, 3), e.filled(1, 3)} {
			h := &handler{each: until(2)}
			require.NoError(t, g.Consume(e.Context(), []string{topic}, h))
			require.Equal(t, map[string][]int32{topic: {0}}, h.session(0).Claims())
			require.Equal(t, offsets{0: 2}, e.Committed(e.groupID, topic))
		}
	})
}

func TestABlockedClaimHoldsUpNoOther(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		const n = 5000
		topic, proceed := e.filled(2, n), make(chan struct{})
		h := &handler{each: func(_ session, _ claim, msg *message) error {
			if msg.Partition == 0 {
				<-proceed
			}
			return nil
		}}
		r := e.start(h, topic)
		e.awaitRead(h, 1, n)
		close(proceed)
		e.awaitRead(h, 0, n)
		require.NoError(t, r.stop())
		require.Equal(t, span(0, n), h.offsets(0))
		require.Equal(t, span(0, n), h.offsets(1))
	})
}

func TestAPauseOutlastsItsSessionUntilResume(t *testing.T) {
	compare(t, func(t *testing.T, e *env) {
		topic, g := e.Topic(2), e.group()
		ctx, cancel := context.WithCancel(e.Context())
		first, second, ended := &handler{}, &handler{}, make(chan error, 2)
		go func() {
			ended <- g.Consume(ctx, []string{topic}, first)
			ended <- g.Consume(e.Context(), []string{topic}, second)
		}()
		e.awaitClaims(first, 2)
		g.PauseAll()
		g.Resume(map[string][]int32{topic: {1, 7}, "other": {0}})
		cancel()
		e.awaitClaims(second, 2)
		for round := 1; round <= 3; round++ {
			e.Fill(topic, 1)
			e.awaitRead(second, 1, round)
		}
		require.Empty(t, second.offsets(0))
		g.ResumeAll()
		e.awaitRead(second, 0, 3)
		require.NoError(t, errors.Join(g.Close(), <-ended, <-ended))
	})
}
