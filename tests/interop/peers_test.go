package interop_test

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
)

// A peer prepares another library's consumer, which can then join many times.
type peer func(g *group, name string) (join func() (leave func()))

func javaClassic(assignor string) peer {
	return java("group.protocol=classic", fmt.Sprint("heartbeat.interval.ms=", heartbeat.Milliseconds()),
		"partition.assignment.strategy=org.apache.kafka.clients.consumer."+assignor)
}

func java(settings ...string) peer {
	return func(g *group, name string) func() func() {
		var reading sync.WaitGroup
		g.t.Cleanup(reading.Wait) // runs once the process has been killed
		stdin, stdout := startJava(g.t, g.Cluster, "Member.java", append([]string{
			g.topic, "bootstrap.servers=" + g.Bootstrap(), "group.id=" + g.id, "client.id=" + name, "auto.offset.reset=earliest",
		}, settings...)...)
		closed := make(chan struct{}, 1)
		reading.Go(func() {
			defer close(closed)
			for stdout.Scan() {
				var partition int32
				var offset int64
				if stdout.Text() == "closed" {
					closed <- struct{}{}
				} else if _, err := fmt.Sscan(stdout.Text(), &partition, &offset); assert.NoError(g.t, err, stdout.Text()) {
					g.ledger.note(name, partition, offset)
				}
			}
		})
		toggle := func() {
			_, err := fmt.Fprintln(stdin)
			require.NoError(g.t, err)
		}
		return func() func() {
			toggle()
			return func() {
				toggle()
				_, alive := <-closed
				require.True(g.t, alive, "Member.java has ended")
			}
		}
	}
}

func franz(opts ...kgo.Opt) peer {
	return func(g *group, name string) func() func() {
		return func() func() {
			client, err := kgo.NewClient(append([]kgo.Opt{
				kgo.SeedBrokers(g.Brokers()...), kgo.ClientID(name), kgo.DisableClientMetrics(),
				kgo.ConsumerGroup(g.id), kgo.ConsumeTopics(g.topic), kgo.HeartbeatInterval(heartbeat),
				kgo.FetchMaxWait(heartbeat), kgo.BlockRebalanceOnPoll(),
			}, opts...)...)
			require.NoError(g.t, err)
			return g.runPeer(func(ctx context.Context) {
				fetches := client.PollFetches(ctx)
				defer client.AllowRebalance()
				if err := fetches.Err(); !errors.Is(err, context.Canceled) {
					assert.NoError(g.t, err, name)
				}
				for rec := range fetches.RecordsAll() {
					g.ledger.note(name, rec.Partition, rec.Offset)
				}
			}, client.Close)
		}
	}
}

func saramaWith(strategy func() sarama.BalanceStrategy) peer {
	return func(g *group, name string) func() func() {
		return func() func() {
			cfg := g.SaramaConfig()
			cfg.ClientID = name
			cfg.Consumer.Offsets.Initial = sarama.OffsetOldest
			cfg.Consumer.Group.Session.Timeout, cfg.Consumer.Group.Heartbeat.Interval = 150*heartbeat, heartbeat
			cfg.Consumer.Group.Rebalance.Retry.Max, cfg.Consumer.Group.Rebalance.Retry.Backoff = 100, heartbeat
			cfg.Consumer.Group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{strategy()}
			consumer, err := sarama.NewConsumerGroup(g.Brokers(), g.id, cfg)
			require.NoError(g.t, err)
			return g.runPeer(func(ctx context.Context) {
				if err := consumer.Consume(ctx, []string{g.topic}, saramaHandler{name, g.ledger}); ctx.Err() == nil {
					assert.NoError(g.t, err, name)
				}
			}, func() { assert.NoError(g.t, consumer.Close(), name) })
		}
	}
}

// runPeer calls read again and again. leave stops that and calls closePeer.
func (g *group) runPeer(read func(context.Context), closePeer func()) (leave func()) {
	ctx, cancel := context.WithCancel(g.Context())
	var reading sync.WaitGroup
	reading.Go(func() {
		for ctx.Err() == nil && !g.t.Failed() {
			read(ctx)
		}
	})
	leave = sync.OnceFunc(func() {
		cancel()
		reading.Wait()
		closePeer()
	})
	g.t.Cleanup(leave)
	return leave
}

type saramaHandler struct {
	name   string
	ledger *ledger
}

func (saramaHandler) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (saramaHandler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (h saramaHandler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for msg := range claim.Messages() {
		h.ledger.note(h.name, msg.Partition, msg.Offset)
		session.MarkMessage(msg, "")
	}
	return nil
}
