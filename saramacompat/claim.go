package saramacompat

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// maxBacklog is how many messages may wait for a claim's channel before its
// partition is paused, so that a slow claim holds up no other.
const maxBacklog = 2000

var errRevoked = errors.New("saramacompat: the partition was revoked")

// claim is a sarama.ConsumerGroupClaim. The session pushes records to its backlog,
// and a goroutine of its own feeds them to the handler.
type claim struct {
	session *session
	tp      kloop.TopicPartition
	ctx     context.Context
	cancel  context.CancelCauseFunc
	done    chan struct{} // closed when the handler and the feeder have ended

	mark     mark
	initial  int64
	messages chan *sarama.ConsumerMessage
	arrived  chan struct{}
	end      atomic.Int64
	// endStale is set when records have come since end was asked for.
	endStale atomic.Bool

	mu      sync.Mutex
	backlog [][]sarama.ConsumerMessage
	// count and bytes measure the backlog.
	count, bytes int
	start        int64 // the offset of its Seek
	reading      bool  // from its Seek until the feeder ends
	fed          bool  // has had a record
	paused       bool  // by the application
	flowing      bool  // what the consumer was last told
}

func newClaim(s *session, tp kloop.TopicPartition) *claim {
	c := &claim{
		session: s, tp: tp, done: make(chan struct{}), arrived: make(chan struct{}, 1),
		messages: make(chan *sarama.ConsumerMessage, s.cfg.ChannelBufferSize),
	}
	c.ctx, c.cancel = context.WithCancelCause(s.ctx)
	return c
}

func (c *claim) run() {
	s, g := c.session, c.session.group
	var feeder sync.WaitGroup
	defer close(c.done)
	defer feeder.Wait()
	defer func() {
		if !errors.Is(context.Cause(c.ctx), errRevoked) && g.life.Err() == nil {
			s.cancel(sarama.ErrSessionConsumeClaimExited)
		}
		c.cancel(nil)
	}()
	if c.ctx.Err() != nil || g.life.Err() != nil {
		return
	}
	// A partition that cannot start, as for want of a leader, disturbs no other.
	for err := c.begin(); err != nil; err = c.begin() {
		if c.ctx.Err() == nil && !errors.Is(err, kloop.ErrNotAssigned) {
			g.errors.reportFor(c.tp, err)
		}
		if sleep(c.ctx, max(s.cfg.Consumer.Retry.Backoff, statusEvery)) != nil {
			return
		}
	}
	feeder.Go(c.feed)
	defer g.inside.enter()()
	if err := s.handler.ConsumeClaim(s, c); err != nil {
		g.errors.reportFor(c.tp, err)
	}
}

// begin moves the partition to the mark, so that whatever an earlier session
// received and did not commit comes again.
func (c *claim) begin() error {
	s, g := c.session, c.session.group
	if !c.mark.state().open {
		committed, err := s.consumer.Committed(c.ctx, c.tp)
		if err != nil {
			return err
		}
		c.mark.load(c.tp, committed)
	}
	state := c.mark.state()
	end, err := c.lookUp(c.ctx, kloop.AtEnd())
	if err != nil {
		return err
	}
	c.end.Store(end)
	start := state.Offset
	if c.initial = start; start < 0 {
		c.initial = s.cfg.Consumer.Offsets.Initial
		if start, err = c.initialStart(end, state.dirty); err != nil {
			return err
		}
		c.mark.resolve(start)
	}

	g.mu.Lock()
	defer g.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := s.consumer.Seek(c.ctx, c.tp, kloop.AtOffset(start)); err != nil {
		return err
	}
	c.start, c.reading, c.paused = start, true, g.paused[c.tp]
	c.setFlowing(!c.paused)
	return nil
}

// initialStart returns the offset that Consumer.Offsets.Initial stands for. Only
// a reset looks for the newest again.
func (c *claim) initialStart(end int64, reset bool) (int64, error) {
	if c.initial == sarama.OffsetOldest {
		return c.lookUp(c.ctx, kloop.AtStart())
	}
	g := c.session.group
	g.mu.Lock()
	defer g.mu.Unlock()
	if _, known := g.starts[c.tp]; reset || !known {
		g.starts[c.tp] = end
	}
	return g.starts[c.tp], nil
}

func (c *claim) lookUp(ctx context.Context, at kloop.Position) (int64, error) {
	offsets, err := c.session.consumer.Offsets(ctx, at, c.tp)
	return offsets[c.tp], err
}

// push adds records of the claim's partition. Those from before its Seek are dropped.
func (c *claim) push(recs []kloop.Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.reading {
		return
	}
	msgs := make([]sarama.ConsumerMessage, 0, len(recs))
	for i := range recs {
		if rec := &recs[i]; c.session.consumer.Owns(*rec) {
			msgs = append(msgs, toMessage(rec))
			c.bytes += len(rec.Key) + len(rec.Value)
		}
	}
	c.backlog, c.count, c.fed = append(c.backlog, msgs), c.count+len(msgs), c.fed || len(msgs) > 0
	c.endStale.Store(true)
	c.regulate()
	select {
	case c.arrived <- struct{}{}:
	default:
	}
}

func toMessage(rec *kloop.Record) sarama.ConsumerMessage {
	headers := make([]*sarama.RecordHeader, len(rec.Headers))
	for i, h := range rec.Headers {
		headers[i] = &sarama.RecordHeader{Key: []byte(h.Key), Value: h.Value}
	}
	return sarama.ConsumerMessage{
		Topic: rec.Topic, Partition: rec.Partition, Offset: rec.Offset,
		Key: rec.Key, Value: rec.Value, Headers: headers, Timestamp: rec.Timestamp,
	}
}

// feed fills the channel until the claim ends. What is in the channel then stays
// there: taking some back under a handler that still reads would leave a hole.
func (c *claim) feed() {
	defer c.session.group.inside.enter()()
	defer close(c.messages)
	defer c.stopReading()
	for {
		select {
		case <-c.arrived:
		case <-c.ctx.Done():
			return
		}
		for _, msgs := range c.takeBacklog() {
			for i := range msgs {
				if !c.send(&msgs[i]) {
					return
				}
			}
		}
	}
}

func (c *claim) send(msg *sarama.ConsumerMessage) bool {
	if c.ctx.Err() != nil {
		return false
	}
	for _, interceptor := range c.session.cfg.Consumer.Interceptors {
		intercept(interceptor, msg)
	}
	select {
	case c.messages <- msg: // far cheaper than a select with two cases
		return true
	default:
	}
	select {
	case c.messages <- msg:
		return true
	case <-c.ctx.Done():
		return false
	}
}

func intercept(interceptor sarama.ConsumerInterceptor, msg *sarama.ConsumerMessage) {
	defer func() {
		if p := recover(); p != nil {
			sarama.Logger.Printf("saramacompat: the consumer interceptor %T panicked: %v\n", interceptor, p)
		}
	}()
	interceptor.OnConsume(msg)
}

func (c *claim) takeBacklog() [][]sarama.ConsumerMessage {
	c.mu.Lock()
	defer c.mu.Unlock()
	backlog := c.backlog
	c.backlog, c.count, c.bytes = nil, 0, 0
	c.regulate()
	return backlog
}

func (c *claim) stopReading() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reading, c.backlog = false, nil
	c.regulate()
}

// setPaused reports whether the claim is running, and so took the change.
func (c *claim) setPaused(paused bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.paused = paused
	c.regulate()
	return c.reading
}

func (c *claim) progress() (start int64, reading, fed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.start, c.reading, c.fed
}

// regulate pauses or resumes the partition as needed. The caller holds c.mu.
func (c *claim) regulate() {
	room := c.count < maxBacklog && c.bytes < int(c.session.cfg.Consumer.Fetch.Default)
	if want := c.reading && !c.paused && room; want != c.flowing {
		c.setFlowing(want)
	}
}

// setFlowing can fail only once the partition is gone, which ends the claim.
func (c *claim) setFlowing(on bool) {
	if c.flowing = on; on {
		_ = c.session.consumer.Resume(context.Background(), c.tp)
	} else {
		_ = c.session.consumer.Pause(context.Background(), c.tp)
	}
}

// Topic implements sarama.ConsumerGroupClaim.
func (c *claim) Topic() string { return c.tp.Topic }

// Partition implements sarama.ConsumerGroupClaim.
func (c *claim) Partition() int32 { return c.tp.Partition }

// InitialOffset implements sarama.ConsumerGroupClaim.
func (c *claim) InitialOffset() int64 { return c.initial }

// Messages implements sarama.ConsumerGroupClaim.
func (c *claim) Messages() <-chan *sarama.ConsumerMessage { return c.messages }

// HighWaterMarkOffset implements sarama.ConsumerGroupClaim. Handlers call it for
// each message, so the consumer is asked only when new records have come.
func (c *claim) HighWaterMarkOffset() int64 {
	if c.endStale.Swap(false) {
		c.session.refresh()
	}
	return c.end.Load()
}
