package cluster

import (
	"fmt"
	"sync"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
)

// Record is a record to produce. A nil Key or Value is null, not empty.
type Record struct {
	Partition  int32
	Key, Value []byte
	Headers    []Header
	Timestamp  time.Time // now, if zero
}

// Header is a record header.
type Header struct {
	Key   string
	Value []byte
}

// Codecs lists the five compression settings.
var Codecs = []sarama.CompressionCodec{
	sarama.CompressionNone, sarama.CompressionGZIP, sarama.CompressionSnappy,
	sarama.CompressionLZ4, sarama.CompressionZSTD,
}

// A ProducerOption changes the config of a [Producer].
type ProducerOption func(*sarama.Config)

// Codec sets the compression.
func Codec(codec sarama.CompressionCodec) ProducerOption {
	return func(cfg *sarama.Config) { cfg.Producer.Compression = codec }
}

// Transactional makes a producer that sends between Begin and Commit or Abort.
func Transactional(id string) ProducerOption {
	return func(cfg *sarama.Config) {
		cfg.Producer.Idempotent = true
		cfg.Producer.Transaction.ID = id
		cfg.Producer.Transaction.Retry.Max = 200
		cfg.Producer.Transaction.Retry.Backoff = 50 * time.Millisecond
	}
}

// Producer writes records with sarama, in order, for one goroutine at a time.
// It does not see partitions added to a topic after its first write there.
type Producer struct {
	c       *Cluster
	sarama  sarama.AsyncProducer // a SyncProducer shares channels between synctest bubbles
	close   func() error
	written map[topicPartition]bool // where the open transaction has written
}

type topicPartition struct {
	topic     string
	partition int32
}

// Producer returns a producer that is closed with the test.
func (c *Cluster) Producer(opts ...ProducerOption) *Producer {
	c.t.Helper()
	cfg := c.SaramaConfig()
	cfg.Net.MaxOpenRequests = 1
	cfg.Producer.Partitioner = sarama.NewManualPartitioner
	cfg.Producer.RequiredAcks = sarama.WaitForAll
	cfg.Producer.Return.Successes = true
	cfg.Producer.Retry.Max = 100
	cfg.Producer.Flush.Frequency = 2 * time.Millisecond
	for _, opt := range opts {
		opt(cfg)
	}
	if c.virtual && cfg.Producer.Compression == sarama.CompressionZSTD {
		cfg.Producer.CompressionLevel = c.zstdLevel()
	}
	producer, err := sarama.NewAsyncProducer(c.brokers, cfg)
	require.NoError(c.t, err, "start a producer")
	p := &Producer{c: c, sarama: producer, close: sync.OnceValue(producer.Close)}
	c.t.Cleanup(p.Close)
	return p
}

// Close closes the producer. It may be repeated.
func (p *Producer) Close() {
	p.c.t.Helper()
	require.NoError(p.c.t, p.close(), "close a producer")
}

// Produce writes records and returns their offsets. In virtual time one call
// takes 2 ms and makes one batch for each partition, up to the size limit of 1 MiB.
func (p *Producer) Produce(topic string, records ...Record) []int64 {
	p.c.t.Helper()
	offsets, err := p.TryProduce(topic, records...)
	require.NoError(p.c.t, err, "produce to %s", topic)
	return offsets
}

// TryProduce is Produce for use off the test's goroutine: it returns the first error.
func (p *Producer) TryProduce(topic string, records ...Record) ([]int64, error) {
	messages := make([]*sarama.ProducerMessage, len(records))
	for i, r := range records {
		m := &sarama.ProducerMessage{Topic: topic, Partition: r.Partition, Timestamp: r.Timestamp}
		if r.Key != nil {
			m.Key = sarama.ByteEncoder(r.Key)
		}
		if r.Value != nil {
			m.Value = sarama.ByteEncoder(r.Value)
		}
		for _, h := range r.Headers {
			m.Headers = append(m.Headers, sarama.RecordHeader{Key: []byte(h.Key), Value: h.Value})
		}
		messages[i] = m
	}
	if err := p.send(messages); err != nil {
		return nil, err
	}
	offsets := make([]int64, len(messages))
	for i, m := range messages {
		offsets[i] = m.Offset
		if p.written != nil {
			p.written[topicPartition{topic, m.Partition}] = true
		}
	}
	return offsets, nil
}

// send waits for the result of every message.
func (p *Producer) send(messages []*sarama.ProducerMessage) (err error) {
	unsent := messages
	for pending := len(messages); pending > 0; {
		var input chan<- *sarama.ProducerMessage
		var next *sarama.ProducerMessage
		if len(unsent) > 0 {
			input, next = p.sarama.Input(), unsent[0]
		}
		select {
		case input <- next:
			unsent = unsent[1:]
		case <-p.sarama.Successes():
			pending--
		case failure := <-p.sarama.Errors():
			pending--
			if err == nil {
				err = failure
			}
		}
	}
	return err
}

// Begin opens a transaction.
func (p *Producer) Begin() {
	p.c.t.Helper()
	require.NoError(p.c.t, p.sarama.BeginTxn(), "begin a transaction")
	p.written = map[topicPartition]bool{}
}

// Commit commits the transaction and waits for its markers.
func (p *Producer) Commit() {
	p.c.t.Helper()
	p.end("commit", p.sarama.CommitTxn)
}

// Abort aborts the transaction and waits for its markers.
func (p *Producer) Abort() {
	p.c.t.Helper()
	p.end("abort", p.sarama.AbortTxn)
}

// end waits for each log to grow, because Kafka answers before it writes the
// markers. Another writer in the same partition can end that wait early.
func (p *Producer) end(verb string, end func() error) {
	p.c.t.Helper()
	ends := map[topicPartition]int64{}
	for tp := range p.written {
		ends[tp] = p.c.EndOffsets(tp.topic)[tp.partition]
	}
	require.NoError(p.c.t, end(), "%s a transaction", verb)
	for tp, before := range ends {
		p.c.Await("a transaction marker in "+tp.topic, func() bool {
			return p.c.EndOffsets(tp.topic)[tp.partition] > before
		})
	}
	p.written = nil
}

// Produce is [Producer.Produce] on a producer of its own.
func (c *Cluster) Produce(topic string, records ...Record) []int64 {
	c.t.Helper()
	p := c.Producer()
	defer p.Close()
	return p.Produce(topic, records...)
}

// Fill appends n records to each partition of a topic that has no other writer.
// Each has no key, and the [Value] for its place.
func (c *Cluster) Fill(topic string, n int, opts ...ProducerOption) {
	c.t.Helper()
	ends := c.EndOffsets(topic)
	records := make([]Record, 0, n*len(ends))
	for i := range int64(n) {
		for partition := range int32(len(ends)) {
			records = append(records, Record{Partition: partition, Value: Value(partition, ends[partition]+i)})
		}
	}
	p := c.Producer(opts...)
	defer p.Close()
	p.Produce(topic, records...)
}

// Value returns the value that [Cluster.Fill] writes at an offset.
func Value(partition int32, offset int64) []byte {
	return fmt.Appendf(nil, "%d@%d", partition, offset)
}
