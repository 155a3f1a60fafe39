package saramacompat

import (
	"context"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// NewConsumer replaces [sarama.NewConsumer]. kloop reads the messages, and a sarama
// client of the consumer's own looks up topics, partitions and starting offsets.
// Close also closes any partition consumers that are still open.
func NewConsumer(addrs []string, config *sarama.Config) (sarama.Consumer, error) {
	client, err := sarama.NewClient(addrs, config)
	if err != nil {
		return nil, err
	}
	c, err := newConsumer(client, fixedBrokers(addrs), nil)
	if err != nil {
		_ = client.Close() // err says more
		return nil, err
	}
	c.ownsClient = true
	return c, nil
}

// NewConsumerFromClient replaces [sarama.NewConsumerFromClient]. The consumer takes the
// client's config and broker addresses, and fetches on its own connections. As with
// sarama, closing it leaves the client and the partition consumers open.
func NewConsumerFromClient(client sarama.Client) (sarama.Consumer, error) {
	return NewConsumerFromClientWith(client)
}

// NewConsumerFromClientWith is NewConsumerFromClient with options for what a sarama
// config cannot say, such as [kloop.WithHooks] or [kloop.WithLogger].
func NewConsumerFromClientWith(client sarama.Client, opts ...kloop.Option) (sarama.Consumer, error) {
	if err := checkClient(client); err != nil {
		return nil, err
	}
	c, err := newConsumer(client, brokersOf(client), opts)
	if err != nil {
		return nil, err
	}
	return c, nil
}

// consumer is a sarama.Consumer. Each of its partition consumers is one Assign call.
type consumer struct {
	cfg        *settings
	client     sarama.Client
	ownsClient bool
	brokers    brokerList

	mu         sync.Mutex
	partitions map[kloop.TopicPartition]*partitionConsumer
	paused     map[kloop.TopicPartition]bool
	// shared serves all the partition consumers. It exists only while there are some,
	// because sarama lets a program drop a consumer from a client without closing it.
	shared *kloop.Consumer
}

func newConsumer(client sarama.Client, brokers brokerList, extra []kloop.Option) (*consumer, error) {
	cfg, err := newSettings("", client.Config())
	if err != nil {
		return nil, err
	}
	cfg.Consumer.Group.InstanceId = "" // the config may also serve a group
	cfg.addConfig()
	cfg.add(extra...)
	// sarama never resets an offset, and lets a channel go unread for any length of time.
	cfg.add(kloop.WithOffsetReset(kloop.ResetNone), kloop.WithAutoCommit(0), kloop.WithMaxPollInterval(time.Duration(math.MaxInt64)))
	if err := cfg.checkOptions(); err != nil {
		return nil, err
	}
	return &consumer{
		cfg: cfg, client: client, brokers: brokers,
		partitions: map[kloop.TopicPartition]*partitionConsumer{}, paused: map[kloop.TopicPartition]bool{},
	}, nil
}

// Topics implements sarama.Consumer.
func (c *consumer) Topics() ([]string, error) { return c.client.Topics() }

// Partitions implements sarama.Consumer.
func (c *consumer) Partitions(topic string) ([]int32, error) { return c.client.Partitions(topic) }

// ConsumePartition implements sarama.Consumer.
func (c *consumer) ConsumePartition(topic string, partition int32, offset int64) (sarama.PartitionConsumer, error) {
	newest, err := c.client.GetOffset(topic, partition, sarama.OffsetNewest)
	if err != nil {
		return nil, err
	}
	oldest, err := c.client.GetOffset(topic, partition, sarama.OffsetOldest)
	if err != nil {
		return nil, err
	}
	switch {
	case offset == sarama.OffsetNewest:
		offset = newest
	case offset == sarama.OffsetOldest:
		offset = oldest
	case offset < oldest || offset > newest:
		return nil, sarama.ErrOffsetOutOfRange
	}

	p := newPartitionConsumer(c, kloop.TopicPartition{Topic: topic, Partition: partition})
	p.end.update(newest)
	if err := c.add(p); err != nil {
		return nil, err
	}
	if err := p.start(offset); err != nil {
		return nil, err
	}
	return p, nil
}

// add registers a partition consumer, and gives it the shared kloop consumer.
func (c *consumer) add(p *partitionConsumer) error {
	addrs, err := c.brokers()
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.client.Closed() {
		return sarama.ErrClosedClient
	}
	if c.partitions[p.tp] != nil {
		return sarama.ConfigurationError("That topic/partition is already being consumed") // sarama's text, which programs compare
	}
	if c.shared == nil {
		c.shared, err = c.cfg.newConsumer(addrs)
		if err != nil {
			return err
		}
	}
	p.shared, p.paused = c.shared, c.paused[p.tp]
	c.partitions[p.tp] = p
	return nil
}

// remove undoes add, and closes the kloop consumer after its last partition.
func (c *consumer) remove(p *partitionConsumer) {
	c.mu.Lock()
	delete(c.partitions, p.tp)
	last := len(c.partitions) == 0
	if last {
		c.shared = nil
	}
	c.mu.Unlock()
	if last {
		_ = p.shared.Close() // it has nothing to commit and no group to leave
	}
}

func (c *consumer) allPartitions() []*partitionConsumer {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Collect(maps.Values(c.partitions))
}

// HighWaterMarks implements sarama.Consumer.
func (c *consumer) HighWaterMarks() map[string]map[int32]int64 {
	c.updateEnds()
	marks := map[string]map[int32]int64{}
	for _, p := range c.allPartitions() {
		if marks[p.tp.Topic] == nil {
			marks[p.tp.Topic] = map[int32]int64{}
		}
		marks[p.tp.Topic][p.tp.Partition] = p.end.get()
	}
	return marks
}

// updateEnds brings the high watermark of every partition consumer up to date.
func (c *consumer) updateEnds() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.shared == nil {
		return
	}
	status, err := c.shared.Status(context.Background())
	if err != nil {
		return
	}
	for _, partition := range status.Partitions {
		if p := c.partitions[partition.TopicPartition]; p != nil {
			p.end.update(partition.End)
		}
	}
}

// Close implements sarama.Consumer.
func (c *consumer) Close() error {
	defer c.cfg.metrics.unregister()
	if !c.ownsClient {
		return nil
	}
	err := c.client.Close() // first, so that no partition consumer can be added
	open := c.allPartitions()
	for _, p := range open {
		p.AsyncClose()
	}
	for _, p := range open {
		<-p.done
	}
	return err
}
