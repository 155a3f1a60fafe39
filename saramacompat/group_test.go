package saramacompat_test

import (
	"context"
	"log/slog"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/saramacompat"
	"github.com/kloop/kloop/tests/cluster"
)

// The two constructors have one type.
var constructors = map[string]func([]string, string, *sarama.Config) (sarama.ConsumerGroup, error){
	"sarama": sarama.NewConsumerGroup, "kloop": saramacompat.NewConsumerGroup,
}

func TestTheConstructorRefusesWhatSaramaRefuses(t *testing.T) {
	c := cluster.New(t)
	for name, construct := range constructors {
		var bad sarama.ConfigurationError
		_, err := construct(nil, "group", nil)
		require.ErrorAs(t, err, &bad, name)

		cfg := c.SaramaConfig()
		cfg.Consumer.Offsets.Initial = 5
		_, err = construct(c.Brokers(), "group", cfg)
		require.ErrorAs(t, err, &bad, name)
		require.ErrorContains(t, err, "Consumer.Offsets.Initial", name)
	}
}

func TestTheConstructorNeedsABrokerOnlyForFullMetadata(t *testing.T) {
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		link, cfg := c.Link(), sarama.NewConfig()
		construct := func() error {
			g, err := saramacompat.NewConsumerGroupWith(c.Brokers(), "group", cfg,
				kloop.WithDialer(link.Dial), kloop.WithLogger(slog.New(slog.DiscardHandler)))
			if err != nil {
				return err
			}
			return g.Close()
		}
		began := time.Now()
		require.NoError(t, construct())
		require.Less(t, time.Since(began), time.Second)
		link.Refuse()
		require.ErrorIs(t, construct(), sarama.ErrOutOfBrokers)
		require.Less(t, time.Since(began), 15*time.Second)

		link.Heal()
		link.BlackHole()
		cfg.Metadata.Timeout, began = 2*time.Second, time.Now()
		require.ErrorIs(t, construct(), sarama.ErrOutOfBrokers)
		require.Less(t, time.Since(began), 4*time.Second)
		cfg.Metadata.Full = false
		require.NoError(t, construct())
	})
}

func TestThePlainConstructorUsesTheBrokersBestProtocol(t *testing.T) {
	cluster.Run(t, func(t *testing.T, c *cluster.Cluster) {
		topic, groupID, cfg := c.Topic(1), c.Name("group"), c.SaramaConfig()
		cfg.Metadata.Full, cfg.Consumer.Offsets.Initial = true, sarama.OffsetOldest
		c.Fill(topic, 1)
		g, err := saramacompat.NewConsumerGroup(c.Brokers(), groupID, cfg)
		require.NoError(t, err)
		defer g.Close()
		require.NoError(t, g.Consume(c.Context(), []string{topic}, &handler{each: until(0)}))
		group := c.Group(groupID)
		require.Equal(t, c.AtLeast("4.0"), group.Protocol == "consumer")
		require.Equal(t, "range", group.Assignor)
	})
}

func TestConsumeRefusesBadCalls(t *testing.T) {
	ours(t, func(t *testing.T, e *env) {
		g, topics := e.group(), []string{e.Topic(1)}
		var none context.Context
		require.ErrorContains(t, g.Consume(none, topics, &handler{}), "ctx is nil")
		require.ErrorContains(t, g.Consume(e.Context(), topics, nil), "handler is nil")
		require.ErrorContains(t, g.Consume(e.Context(), []string{"a b"}, &handler{}), `"a b"`)
		nested := &handler{setup: func(session) error { return g.Consume(e.Context(), topics, &handler{}) }}
		require.ErrorContains(t, g.Consume(e.Context(), topics, nested), "from its own handler")
	})
}

func TestAPanicInSetupOrCleanupUnwindsConsumeAndLeavesTheGroupUsable(t *testing.T) {
	ours(t, func(t *testing.T, e *env) {
		g, topics := e.group(), []string{e.filled(1, 2)}
		boom := func(session) error { panic("boom") }
		for _, h := range []*handler{{setup: boom}, {cleanup: boom, each: until(0)}} {
			require.PanicsWithValue(t, "boom", func() { _ = g.Consume(e.Context(), topics, h) })
		}
		require.NoError(t, g.Consume(e.Context(), topics, &handler{each: until(1)}))
		require.Equal(t, offsets{0: 1}, e.Committed(e.groupID, topics[0]))
	})
}

func TestConsumeReturnsARefusalAndWorksOnceItIsLifted(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		var refuse atomic.Bool
		code := int16(sarama.ErrGroupAuthorizationFailed)
		e.Kfake().Control(func(req kmsg.Request) (kmsg.Response, error, bool) {
			e.Kfake().KeepControl()
			resp := req.ResponseKind()
			switch resp := resp.(type) {
			case *kmsg.ConsumerGroupHeartbeatResponse:
				resp.ErrorCode = code
			case *kmsg.JoinGroupResponse:
				resp.ErrorCode = code
			case *kmsg.HeartbeatResponse:
				resp.ErrorCode = code
			default:
				return nil, nil, false
			}
			return resp, nil, refuse.Load()
		})
		g, topics := e.group(), []string{e.filled(1, 2)}
		inSession := &handler{setup: func(session) error {
			refuse.Store(true)
			return nil
		}}
		require.NoError(t, g.Consume(e.Context(), topics, inSession))
		require.ErrorIs(t, context.Cause(inSession.session(0).Context()), sarama.ErrGroupAuthorizationFailed)
		require.ErrorIs(t, e.nextError(g), sarama.ErrGroupAuthorizationFailed)
		require.ErrorIs(t, g.Consume(e.Context(), topics, &handler{}), sarama.ErrGroupAuthorizationFailed)

		began := time.Now()
		require.ErrorIs(t, g.Consume(e.Context(), topics, &handler{}), sarama.ErrGroupAuthorizationFailed)
		require.GreaterOrEqual(t, time.Since(began), e.config.Consumer.Group.Rebalance.Retry.Backoff)

		refuse.Store(false)
		h := &handler{}
		go func() {
			for g.Consume(e.Context(), topics, h) == nil {
			}
		}()
		e.awaitClaims(h, 1)
	})
}

func TestAMissingTopicIsClaimedOnceItAppears(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		topic, h := e.Name("late"), &handler{}
		e.start(h, topic)
		e.Await("a session", func() bool { return h.story() == "setup" })
		e.CreateTopic(topic, 1)
		e.Fill(topic, 2)
		e.awaitCommitted(topic, offsets{0: 2})
	})
}

func TestAPausedOrBlockedClaimTakesNoMoreRecords(t *testing.T) {
	oursInVirtualTime(t, func(t *testing.T, e *env) {
		var taken atomic.Int64
		topic, proceed := e.Topic(1), make(chan struct{})
		h := &handler{each: func(session, claim, *message) error {
			<-proceed
			return nil
		}}
		r := e.start(h, topic, kloop.WithHooks(kloop.Hooks{OnRecords: func(_ kloop.TopicPartition, n, _ int) { taken.Add(int64(n)) }}))
		e.awaitClaims(h, 1)
		r.Pause(map[string][]int32{topic: {0}})
		e.Fill(topic, 8000)
		time.Sleep(time.Minute)
		require.Zero(t, taken.Load())

		r.Resume(map[string][]int32{topic: {0}})
		time.Sleep(10 * time.Minute) // past the max poll interval
		require.Less(t, taken.Load(), int64(6000))
		close(proceed)
		e.awaitRead(h, 0, 8000)
		require.Equal(t, 1, h.count("setup"))
	})
}

func TestABusyPartitionDoesNotWaitOutTheFetchesOfAnIdleOne(t *testing.T) {
	t.Parallel()
	cluster.RunFake(t, func(t *testing.T, c *cluster.Cluster) {
		const batches, size = 20, 2500
		e := newEnv(t, c, "classic", false)
		e.config.Consumer.MaxWaitTime, e.config.Consumer.Fetch.Default = 5*time.Second, 1024
		topic, producer := e.Topic(2), e.Producer()
		for range batches {
			producer.Produce(topic, make([]cluster.Record, size)...)
		}
		var began time.Time
		h := &handler{each: func(s session, c claim, msg *message) error {
			if msg.Offset == size*batches/2 {
				began = time.Now()
			}
			time.Sleep(time.Microsecond)
			return until(batches*size-1)(s, c, msg)
		}}
		require.NoError(t, e.group().Consume(e.Context(), []string{topic}, h))
		require.Less(t, time.Since(began), e.config.Consumer.MaxWaitTime)
	}, cluster.Nodes(1))
}
