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

// claim is a sarama.ConsumerGroupClaim. The session adds records to its backlog, and
// a goroutine of its own moves them from there to the handler's channel.
type claim struct {
	session *session
	tp      kloop.TopicPartition
	ctx     context.Context
	cancel  context.CancelCauseFunc
	done    chan struct{} // closed when the handler and sendBacklog have returned

	mark     mark
	initial  int64
	messages chan *sarama.ConsumerMessage
	arrived  chan struct{} // signals that the backlog has grown
	end      atomic.Int64
	// endStale is set when records have arrived since end was last updated.
	endStale atomic.Bool

	mu      sync.Mutex
	backlog backlog
	state   claimState
}

// backlog holds the messages that wait for room in a claim's channel.
type backlog struct {
	batches      [][]sarama.ConsumerMessage
	count, bytes int
}

type claimState struct {
	start      int64 // the offset of the claim's Seek
	reading    bool  // from that Seek until the channel is closed
	hasRecords bool  // the claim has been given at least one record
	paused     bool  // by the application
	fetching   bool  // the kloop consumer was last told to resume the partition
}

func newClaim(s *session, tp kloop.TopicPartition) *claim {
	c := &claim{
		session: s, tp: tp, done: make(chan struct{}), arrived: make(chan struct{}, 1),
		messages: make(chan *sarama.ConsumerMessage, s.cfg.ChannelBufferSize),
	}
	c.ctx, c.cancel = context.WithCancelCause(s.ctx)
	return c
}

// run calls ConsumeClaim. As in sarama, its return ends the session, unless the
// partition was revoked.
func (c *claim) run() {
	s, g := c.session, c.session.group
	var sender sync.WaitGroup
	defer close(c.done)
	defer sender.Wait()
	defer func() {
		if !errors.Is(context.Cause(c.ctx), errRevoked) && !g.closing() {
			s.cancel(sarama.ErrSessionConsumeClaimExited)
		}
		c.cancel(nil)
	}()
	if c.ctx.Err() != nil || g.closing() || !c.startWithRetries() {
		return
	}
	sender.Go(c.sendBacklog)
	remove := g.inHandler.addCurrent()
	defer remove()
	if err := s.handler.ConsumeClaim(s, c); err != nil {
		g.errors.reportFor(c.tp, err)
	}
}

// startWithRetries returns false if the claim ends before it could start. A partition
// that cannot start, for example because it has no leader, disturbs no other.
func (c *claim) startWithRetries() bool {
	s := c.session
	for {
		err := c.start()
		if err == nil {
			return true
		}
		if c.ctx.Err() == nil && !errors.Is(err, kloop.ErrNotAssigned) {
			s.group.errors.reportFor(c.tp, err)
		}
		if sleep(c.ctx, max(s.cfg.Consumer.Retry.Backoff, statusInterval)) != nil {
			return false
		}
	}
}

// start seeks to the mark, so that whatever an earlier session received and did not
// commit is delivered again.
func (c *claim) start() error {
	s, g := c.session, c.session.group
	if !c.mark.snapshot().writable {
		committed, err := s.consumer.Committed(c.ctx, c.tp)
		if err != nil {
			return err
		}
		c.mark.load(c.tp, committed)
	}
	mark := c.mark.snapshot()
	newest, err := c.lookUp(c.ctx, kloop.AtEnd())
	if err != nil {
		return err
	}
	c.end.Store(newest)
	var oldest int64
	if mark.Offset < 0 {
		oldest, err = c.lookUp(c.ctx, kloop.AtStart())
		if err != nil {
			return err
		}
	}

	// One lock covers the choice and the Seek, so that a topic cannot be found to be
	// new between the two.
	g.mu.Lock()
	defer g.mu.Unlock()
	start := mark.Offset
	c.initial = mark.Offset
	if mark.Offset < 0 {
		c.initial = s.cfg.Consumer.Offsets.Initial
		start = c.initialOffset(oldest, newest, mark.dirty)
		c.mark.resolve(start)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := s.consumer.Seek(c.ctx, c.tp, kloop.AtOffset(start)); err != nil {
		return err
	}
	c.state.start, c.state.reading, c.state.paused = start, true, g.paused[c.tp]
	c.setFetching(!c.state.paused)
	return nil
}

// initialOffset returns the offset that Consumer.Offsets.Initial stands for. reset says
// that the handler asked for it with ResetOffset. The caller holds the group's mutex.
func (c *claim) initialOffset(oldest, newest int64, reset bool) int64 {
	starts := c.session.group.starts
	if c.initial == sarama.OffsetOldest {
		return oldest
	}
	if reset {
		starts.chosen[c.tp] = newest
	}
	return starts.choose(c.tp, oldest, newest)
}

func (c *claim) lookUp(ctx context.Context, at kloop.Position) (int64, error) {
	offsets, err := c.session.consumer.Offsets(ctx, at, c.tp)
	return offsets[c.tp], err
}

// add appends records of the claim's partition to the backlog.
func (c *claim) add(recs []kloop.Record) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Records that were read before the claim's Seek come first, and are dropped.
	for len(recs) > 0 && !c.session.consumer.Owns(recs[0]) {
		recs = recs[1:]
	}
	if !c.state.reading || len(recs) == 0 {
		return
	}
	msgs := make([]sarama.ConsumerMessage, len(recs))
	for i := range recs {
		setMessage(&msgs[i], &recs[i])
		c.backlog.bytes += len(recs[i].Key) + len(recs[i].Value)
	}
	c.backlog.batches = append(c.backlog.batches, msgs)
	c.backlog.count += len(msgs)
	c.state.hasRecords = true
	c.endStale.Store(true)
	c.updateFetching()
	select {
	case c.arrived <- struct{}{}:
	default:
	}
}

// sendBacklog fills the channel until the claim ends. Messages that are in the channel
// then stay there: a handler that is still reading would otherwise skip some.
func (c *claim) sendBacklog() {
	remove := c.session.group.inHandler.addCurrent() // interceptors run here
	defer remove()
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
				if !sendMessage(c.ctx, c.messages, &msgs[i], c.session.cfg.Consumer.Interceptors) {
					return
				}
			}
		}
	}
}

func (c *claim) takeBacklog() [][]sarama.ConsumerMessage {
	c.mu.Lock()
	defer c.mu.Unlock()
	batches := c.backlog.batches
	c.backlog = backlog{}
	c.updateFetching()
	return batches
}

func (c *claim) stopReading() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.state.reading, c.backlog = false, backlog{}
	c.updateFetching()
}

// setPaused reports whether the claim is running. Only then does a pause count.
func (c *claim) setPaused(paused bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.state.paused = paused
	c.updateFetching()
	return c.state.reading
}

func (c *claim) currentState() claimState {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.state
}

// updateFetching pauses or resumes the partition as needed. The caller holds c.mu.
func (c *claim) updateFetching() {
	hasRoom := c.backlog.count < maxBacklog && c.backlog.bytes < int(c.session.cfg.Consumer.Fetch.Default)
	wanted := c.state.reading && !c.state.paused && hasRoom
	if wanted != c.state.fetching {
		c.setFetching(wanted)
	}
}

// setFetching ignores errors. They mean that the partition is gone, which ends the claim.
func (c *claim) setFetching(on bool) {
	c.state.fetching = on
	if on {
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

// HighWaterMarkOffset implements sarama.ConsumerGroupClaim. Handlers call it for each
// message, so the kloop consumer is asked only when new records have arrived.
func (c *claim) HighWaterMarkOffset() int64 {
	if c.endStale.Swap(false) {
		c.session.updateFromStatus()
	}
	return c.end.Load()
}
