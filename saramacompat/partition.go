package saramacompat

import (
	"context"
	"errors"
	"sync"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// partitionConsumer is a sarama.PartitionConsumer: a subscription to one partition, and
// a goroutine that moves its records to a channel.
type partitionConsumer struct {
	consumer *consumer
	shared   *kloop.Consumer
	tp       kloop.TopicPartition
	messages chan *sarama.ConsumerMessage
	errors   chan *sarama.ConsumerError

	ctx    context.Context // ends at AsyncClose
	cancel context.CancelFunc
	done   chan struct{} // closed after both channels

	end highWatermark

	mu     sync.Mutex
	paused bool
}

func newPartitionConsumer(c *consumer, tp kloop.TopicPartition) *partitionConsumer {
	p := &partitionConsumer{
		consumer: c, tp: tp, done: make(chan struct{}),
		messages: make(chan *sarama.ConsumerMessage, c.cfg.ChannelBufferSize),
		errors:   make(chan *sarama.ConsumerError, c.cfg.ChannelBufferSize),
	}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	return p
}

// start begins to read at offset.
func (p *partitionConsumer) start(offset int64) error {
	listener := kloop.Listener{
		// A pause applies only to an assigned partition, so an earlier one is repeated here.
		OnAssigned: func(context.Context, []kloop.TopicPartition) error {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.applyPause()
			return nil
		},
		// sarama never jumps to another offset.
		OnGap: func(_ context.Context, gap kloop.Gap) error { return gap.Cause },
	}
	sub, err := p.shared.Assign(p.ctx, map[kloop.TopicPartition]kloop.Position{p.tp: kloop.AtOffset(offset)}, kloop.WithListener(listener))
	if err != nil {
		p.finish()
		return err
	}
	go func() {
		defer p.finish()
		p.deliver(sub)
		_ = sub.Unsubscribe(context.Background()) // there is nothing to commit
	}()
	return nil
}

// finish closes the channels last, so that whoever sees that can consume the partition again.
func (p *partitionConsumer) finish() {
	p.cancel()
	p.consumer.remove(p)
	close(p.messages)
	close(p.errors)
	close(p.done)
}

// deliver sends messages until AsyncClose. As in sarama, it also stops when the offset is
// out of range, and goes on after any other error.
func (p *partitionConsumer) deliver(sub *kloop.Subscription) {
	cfg := p.consumer.cfg
	for p.ctx.Err() == nil {
		for rec, err := range sub.Records(p.ctx) {
			switch {
			case err == nil:
				msg := new(sarama.ConsumerMessage)
				setMessage(msg, &rec)
				p.end.next.Store(rec.Offset + 1)
				if !sendMessage(p.ctx, p.messages, msg, cfg.Consumer.Interceptors) {
					return
				}
			case p.ctx.Err() != nil:
				return
			case isOutOfRange(err):
				p.report(sarama.ErrOffsetOutOfRange)
				return
			default:
				p.report(err)
			}
		}
		_ = sleep(p.ctx, max(cfg.Consumer.Retry.Backoff, statusInterval)) // an error has ended the loop
	}
}

func isOutOfRange(err error) bool {
	return errors.Is(err, kloop.ErrRetention) || errors.Is(err, kloop.ErrPastEnd) ||
		errors.Is(err, kloop.ErrTruncated) || errors.Is(err, kloop.ErrTopicRecreated)
}

// report sends an error to the Errors channel. As in sarama, it waits if that is full.
func (p *partitionConsumer) report(err error) {
	if pe, named := errors.AsType[*kloop.PartitionError](err); named {
		err = pe.Err
	}
	named := &sarama.ConsumerError{Topic: p.tp.Topic, Partition: p.tp.Partition, Err: err}
	if !p.consumer.cfg.Consumer.Return.Errors {
		sarama.Logger.Println(named)
		return
	}
	select {
	case p.errors <- named:
	case <-p.ctx.Done():
	}
}

// Messages implements sarama.PartitionConsumer.
func (p *partitionConsumer) Messages() <-chan *sarama.ConsumerMessage { return p.messages }

// Errors implements sarama.PartitionConsumer.
func (p *partitionConsumer) Errors() <-chan *sarama.ConsumerError { return p.errors }

// AsyncClose implements sarama.PartitionConsumer.
func (p *partitionConsumer) AsyncClose() { p.cancel() }

// Close implements sarama.PartitionConsumer. It returns the errors that nobody has read.
func (p *partitionConsumer) Close() error {
	p.AsyncClose()
	var unread sarama.ConsumerErrors
	for err := range p.errors {
		unread = append(unread, err)
	}
	if len(unread) == 0 {
		return nil
	}
	return unread
}

// HighWaterMarkOffset implements sarama.PartitionConsumer.
func (p *partitionConsumer) HighWaterMarkOffset() int64 {
	if p.end.isStale() {
		p.consumer.updateEnds()
	}
	return p.end.get()
}

// Pause implements sarama.PartitionConsumer.
func (p *partitionConsumer) Pause() { p.setPaused(true) }

// Resume implements sarama.PartitionConsumer.
func (p *partitionConsumer) Resume() { p.setPaused(false) }

// IsPaused implements sarama.PartitionConsumer.
func (p *partitionConsumer) IsPaused() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.paused
}

func (p *partitionConsumer) setPaused(paused bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.paused = paused
	p.applyPause()
}

// applyPause tells the kloop consumer. The caller holds p.mu. An error means that the
// partition is not assigned yet, or that p is closed.
func (p *partitionConsumer) applyPause() {
	switch {
	case p.ctx.Err() != nil: // the partition may have a new partition consumer by now
	case p.paused:
		_ = p.shared.Pause(p.ctx, p.tp)
	default:
		_ = p.shared.Resume(p.ctx, p.tp)
	}
}
