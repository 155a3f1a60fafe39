// Package saramacompat runs a [sarama.ConsumerGroupHandler] on kloop. Replace
// sarama.NewConsumerGroup with [NewConsumerGroup] and change nothing else: the
// group then uses KIP-848 where the broker has it, and Close may be called from
// anywhere, the handler included.
//
// docs/migration.md lists the differences from sarama.
package saramacompat

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

// brokerWait bounds the last commit of a session, and the leave.
const brokerWait = 10 * time.Second

// NewConsumerGroup stands in for [sarama.NewConsumerGroup]. config is copied,
// and nil means sarama's defaults. As with sarama, it fails if no broker
// answers, unless Metadata.Full is off.
//
// The group's Close waits for Cleanup, the last commit and the leave, and every
// call gives the same result. Inside a handler method or an interceptor it
// returns nil at once, and Consume returns when that work is done.
func NewConsumerGroup(addrs []string, groupID string, config *sarama.Config) (sarama.ConsumerGroup, error) {
	return NewConsumerGroupWith(addrs, groupID, config)
}

// NewConsumerGroupWith is NewConsumerGroup with options for what a sarama config
// cannot say, such as [kloop.WithProtocol], [kloop.WithHooks] or [kloop.WithLogger].
// The group, the strategies, the initial offset and auto-commit always come from
// groupID and config.
func NewConsumerGroupWith(addrs []string, groupID string, config *sarama.Config, opts ...kloop.Option) (sarama.ConsumerGroup, error) {
	cfg, err := newSettings(groupID, config, opts)
	if err != nil {
		return nil, err
	}
	g := &group{
		cfg: cfg, addrs: slices.Clone(addrs), errors: newReporter(cfg),
		turn: make(chan struct{}, 1), closed: make(chan struct{}),
		paused: map[kloop.TopicPartition]bool{}, starts: map[kloop.TopicPartition]int64{},
	}
	g.life, g.endLife = context.WithCancel(context.Background())
	m, err := g.currentMember()
	if err == nil && cfg.Metadata.Full {
		err = m.probe()
	}
	if err != nil {
		_ = g.Close() // it has nothing to commit and no group to leave
		return nil, err
	}
	return g, nil
}

// group is a sarama.ConsumerGroup. Its member outlives sessions, so that the end
// of one costs no rebalance.
type group struct {
	cfg    *settings
	addrs  []string
	errors *reporter
	// inside holds the goroutines that run the handler, which Close must not block.
	inside goroutines

	life      context.Context // ends when Close begins
	endLife   context.CancelFunc
	closeOnce sync.Once
	closed    chan struct{}
	closeErr  error // set before closed is closed

	// turn is held by whoever drives the member, and guards the next three fields.
	turn      chan struct{}
	idle      *time.Timer
	idleUntil time.Time
	retryAt   time.Time

	mu      sync.Mutex
	member  *member
	session *session
	// lastCommit is the failure of the commit of a session that Close ended.
	lastCommit error
	paused     map[kloop.TopicPartition]bool
	// starts holds what OffsetNewest came to in partitions with nothing committed.
	// Looking it up again in the next session would skip records.
	starts map[kloop.TopicPartition]int64
}

// Consume implements sarama.ConsumerGroup.
func (g *group) Consume(ctx context.Context, topics []string, handler sarama.ConsumerGroupHandler) error {
	switch {
	case g.life.Err() != nil:
		return sarama.ErrClosedConsumerGroup
	case len(topics) == 0:
		return errors.New("no topics provided")
	case ctx == nil:
		return errors.New("saramacompat: ctx is nil")
	case handler == nil:
		return errors.New("saramacompat: handler is nil")
	case g.inside.hasCurrent():
		return errors.New("saramacompat: Consume was called from its own handler")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(g.life, cancel)()

	select {
	case g.turn <- struct{}{}:
	case <-ctx.Done():
		return g.unlessClosed(ctx.Err())
	}
	defer g.endTurn()
	defer g.inside.enter()()

	s, err := g.join(ctx, slices.Compact(slices.Sorted(slices.Values(topics))), handler)
	if err != nil {
		return g.unlessClosed(err)
	}
	return s.run()
}

func (g *group) unlessClosed(err error) error {
	if g.life.Err() != nil {
		return sarama.ErrClosedConsumerGroup
	}
	return err
}

// join returns a session with the member's partitions, once they are settled.
func (g *group) join(ctx context.Context, topics []string, handler sarama.ConsumerGroupHandler) (*session, error) {
	if err := sleep(ctx, time.Until(g.retryAt)); err != nil {
		return nil, err
	}
	m, err := g.currentMember()
	if err == nil && m.sub != nil && !slices.Equal(m.topics, topics) {
		// A static member leaves too, or a classic group would not see the change.
		g.errors.report(g.dismiss(kloop.LeaveGroup()))
		m, err = g.currentMember()
	}
	if err != nil {
		return nil, err
	}
	status, err := m.settle(ctx, topics)
	if err != nil {
		if ctx.Err() == nil {
			g.fail(err)
		}
		return nil, err
	}
	return newSession(ctx, m, status, handler)
}

// fail lets the next Consume start afresh, after a backoff, since the cause may
// have been cured by then. A fenced member stays so, or it would evict its twin.
func (g *group) fail(err error) {
	g.retryAt = time.Now().Add(g.cfg.Consumer.Group.Rebalance.Retry.Backoff)
	if !errors.Is(err, sarama.ErrFencedInstancedId) {
		_ = g.dismiss() // err says more
	}
}

// endTurn ends a Consume. It sees through a Close that could not wait, so that a
// program which exits when Consume returns has left its group.
func (g *group) endTurn() {
	// sarama sends no heartbeats between sessions, so its partitions move on.
	timeout := g.cfg.Consumer.Group.Session.Timeout
	g.idleUntil = time.Now().Add(timeout)
	if g.idle == nil {
		g.idle = time.AfterFunc(timeout, g.expire)
	}
	g.idle.Reset(timeout)
	closing := g.life.Err() != nil
	if closing {
		g.idle.Stop()
	}
	<-g.turn
	if closing {
		<-g.closed
	}
}

func (g *group) expire() {
	select {
	case g.turn <- struct{}{}:
		defer func() { <-g.turn }()
		if !time.Now().Before(g.idleUntil) {
			g.errors.report(g.dismiss())
		}
	case <-g.life.Done():
	}
}

// currentMember returns the member, and makes one if there is none.
func (g *group) currentMember() (_ *member, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.life.Err() != nil {
		return nil, sarama.ErrClosedConsumerGroup
	}
	if g.member == nil {
		g.member, err = newMember(g)
	}
	return g.member, err
}

// dismiss closes the member, if there is one.
func (g *group) dismiss(opts ...kloop.CloseOption) error {
	g.mu.Lock()
	m := g.member
	g.member = nil
	g.mu.Unlock()
	if m == nil {
		return nil
	}
	return m.close(opts...)
}

// Errors implements sarama.ConsumerGroup.
func (g *group) Errors() <-chan error { return g.errors.out }

// Close implements sarama.ConsumerGroup.
func (g *group) Close() error {
	g.closeOnce.Do(func() {
		g.endLife()
		go g.shutDown()
	})
	if g.inside.hasCurrent() {
		return nil
	}
	<-g.closed
	return g.closeErr
}

func (g *group) shutDown() {
	defer close(g.closed)
	g.errors.mute()
	var stuck error
	select {
	case g.turn <- struct{}{}: // kept for good
		if g.idle != nil {
			g.idle.Stop()
		}
	case <-time.After(g.cfg.Consumer.Group.Rebalance.Timeout):
		if s := g.currentSession(); s != nil {
			stuck = sarama.ErrRebalanceTimedOut
			s.commitLast()
		}
	}
	left := g.dismiss()
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.lastCommit != nil {
		left = nil // it repeats that failure
	}
	g.closeErr = join(stuck, g.lastCommit, left, g.errors.close())
}

func (g *group) currentSession() *session {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.session
}

func sleep(ctx context.Context, d time.Duration) error {
	if d > 0 {
		select {
		case <-time.After(d):
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}
