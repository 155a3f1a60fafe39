// Package saramacompat runs code that was written for sarama's consumers on kloop.
// Replace sarama.NewConsumerGroup with [NewConsumerGroup] and change nothing else.
// The group then uses KIP-848 where the broker has it, and Close may be called from
// anywhere, the handler included. [NewConsumerGroupFromClient], [NewConsumer] and
// [NewConsumerFromClient] replace sarama's functions of the same names.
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

// brokerWait bounds the last commit of a session, and the request to leave the group.
const brokerWait = 10 * time.Second

// NewConsumerGroup replaces [sarama.NewConsumerGroup]. config is copied, and nil
// means sarama's defaults. As with sarama, it fails if no broker answers, unless
// Metadata.Full is off.
//
// The group's Close waits for Cleanup, commits, and leaves the group. Every call
// gives the same result. Inside a handler method or an interceptor, Close returns
// nil at once, and Consume returns when that work is done.
func NewConsumerGroup(addrs []string, groupID string, config *sarama.Config) (sarama.ConsumerGroup, error) {
	return NewConsumerGroupWith(addrs, groupID, config)
}

// NewConsumerGroupWith is NewConsumerGroup with options for what a sarama config
// cannot say, such as [kloop.WithProtocol], [kloop.WithHooks] or [kloop.WithLogger].
// The group, the strategies, the initial offset and auto-commit always come from
// groupID and config.
func NewConsumerGroupWith(addrs []string, groupID string, config *sarama.Config, opts ...kloop.Option) (sarama.ConsumerGroup, error) {
	cfg, err := newGroupSettings(groupID, config, opts)
	if err != nil {
		return nil, err
	}
	g := newGroup(cfg, fixedBrokers(addrs))
	m, err := g.currentMember()
	if err == nil && cfg.Metadata.Full {
		err = m.checkBrokers()
	}
	if err != nil {
		_ = g.Close() // it has nothing to commit and no group to leave
		return nil, err
	}
	return g, nil
}

// NewConsumerGroupFromClient replaces [sarama.NewConsumerGroupFromClient]. The group
// takes the client's config and broker addresses, and makes its own connections.
// Closing the group leaves the client open. Closing the client closes the group.
func NewConsumerGroupFromClient(groupID string, client sarama.Client) (sarama.ConsumerGroup, error) {
	return NewConsumerGroupFromClientWith(groupID, client)
}

// NewConsumerGroupFromClientWith is NewConsumerGroupFromClient with options, as for
// [NewConsumerGroupWith].
func NewConsumerGroupFromClientWith(groupID string, client sarama.Client, opts ...kloop.Option) (sarama.ConsumerGroup, error) {
	if err := checkClient(client); err != nil {
		return nil, err
	}
	cfg, err := newGroupSettings(groupID, client.Config(), opts)
	if err == nil {
		err = cfg.checkOptions()
	}
	if err != nil {
		return nil, err
	}
	g := newGroup(cfg, brokersOf(client))
	go func() {
		if awaitClosed(g.open, client) {
			_ = g.Close() // the application's own Close gets the same result
		}
	}()
	return g, nil
}

// group is a sarama.ConsumerGroup. It keeps its member from one session to the next,
// so that ending a session causes no rebalance.
type group struct {
	cfg     *settings
	brokers brokerList
	errors  *reporter
	starts  startOffsets
	// inHandler holds the goroutines that run the handler, which Close must not block.
	inHandler goroutines

	open       context.Context // ends when Close begins
	beginClose context.CancelFunc
	closeOnce  sync.Once
	closed     chan struct{}
	closeErr   error // set before closed is closed

	// busy is a lock that Consume holds, and Close takes for good. It guards the next
	// three fields.
	busy      chan struct{}
	idleTimer *time.Timer
	idleUntil time.Time
	retryAt   time.Time

	mu      sync.Mutex
	member  *member
	session *session
	paused  map[kloop.TopicPartition]bool
	// lastCommitErr is why the commit failed in a session that Close ended.
	lastCommitErr error
}

func newGroup(cfg *settings, brokers brokerList) *group {
	g := &group{
		cfg: cfg, brokers: brokers, errors: newReporter(cfg), starts: newStartOffsets(),
		busy: make(chan struct{}, 1), closed: make(chan struct{}), paused: map[kloop.TopicPartition]bool{},
	}
	g.open, g.beginClose = context.WithCancel(context.Background())
	return g
}

func (g *group) closing() bool { return g.open.Err() != nil }

// Consume implements sarama.ConsumerGroup.
func (g *group) Consume(ctx context.Context, topics []string, handler sarama.ConsumerGroupHandler) error {
	switch {
	case g.closing():
		return sarama.ErrClosedConsumerGroup
	case len(topics) == 0:
		return errors.New("no topics provided")
	case ctx == nil:
		return errors.New("saramacompat: ctx is nil")
	case handler == nil:
		return errors.New("saramacompat: handler is nil")
	case g.inHandler.hasCurrent():
		return errors.New("saramacompat: Consume was called from its own handler")
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stop := context.AfterFunc(g.open, cancel)
	defer stop()

	select {
	case g.busy <- struct{}{}:
	case <-ctx.Done():
		return g.closedOr(ctx.Err())
	}
	defer g.finishConsume()
	remove := g.inHandler.addCurrent()
	defer remove()

	s, err := g.join(ctx, slices.Compact(slices.Sorted(slices.Values(topics))), handler)
	if err != nil {
		return g.closedOr(err)
	}
	return s.run()
}

// closedOr returns ErrClosedConsumerGroup once Close has begun, and err until then.
func (g *group) closedOr(err error) error {
	if g.closing() {
		return sarama.ErrClosedConsumerGroup
	}
	return err
}

// join waits until the member's partitions have stopped moving, and returns a session
// for them.
func (g *group) join(ctx context.Context, topics []string, handler sarama.ConsumerGroupHandler) (*session, error) {
	if err := sleep(ctx, time.Until(g.retryAt)); err != nil {
		return nil, err
	}
	m, err := g.currentMember()
	if err == nil && m.sub != nil && !slices.Equal(m.topics, topics) {
		// A static member leaves too, or a classic group would not see the change.
		g.errors.report(g.closeMember(kloop.LeaveGroup()))
		m, err = g.currentMember()
	}
	if err != nil {
		return nil, err
	}
	status, err := m.awaitAssignment(ctx, topics)
	if err != nil {
		if ctx.Err() == nil {
			g.joinFailed(err)
		}
		return nil, err
	}
	return newSession(ctx, m, status, handler)
}

// joinFailed makes the next Consume wait and then try with a new member, since the
// cause may be gone by then. A fenced member is kept, because a new one would evict
// the other process that has its instance id.
func (g *group) joinFailed(err error) {
	g.retryAt = time.Now().Add(g.cfg.Consumer.Group.Rebalance.Retry.Backoff)
	if !errors.Is(err, sarama.ErrFencedInstancedId) {
		_ = g.closeMember() // err says more
	}
}

// finishConsume unlocks g.busy. If Close has begun it waits for the end of that, so
// that a program which exits when Consume returns has left its group.
func (g *group) finishConsume() {
	if g.closing() {
		<-g.busy
		<-g.closed
		return
	}
	// sarama sends no heartbeats between sessions, so it would time out after this long.
	timeout := g.cfg.Consumer.Group.Session.Timeout
	g.idleUntil = time.Now().Add(timeout)
	if g.idleTimer == nil {
		g.idleTimer = time.AfterFunc(timeout, g.leaveIfIdle)
	}
	g.idleTimer.Reset(timeout)
	<-g.busy
}

// leaveIfIdle gives the partitions up when the application has stopped calling Consume.
func (g *group) leaveIfIdle() {
	select {
	case g.busy <- struct{}{}:
		defer func() { <-g.busy }()
		if !time.Now().Before(g.idleUntil) {
			g.errors.report(g.closeMember())
		}
	case <-g.open.Done():
	}
}

// currentMember returns the member, and makes one if there is none.
func (g *group) currentMember() (*member, error) {
	addrs, err := g.brokers()
	if err != nil {
		return nil, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closing() {
		return nil, sarama.ErrClosedConsumerGroup
	}
	if g.member == nil {
		g.member, err = newMember(g, addrs)
	}
	return g.member, err
}

// closeMember closes the member, if there is one.
func (g *group) closeMember(opts ...kloop.CloseOption) error {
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
		g.beginClose()
		go g.shutDown()
	})
	if g.inHandler.hasCurrent() {
		return nil
	}
	<-g.closed
	return g.closeErr
}

// shutDown waits for Consume to end, for the rebalance timeout at most, and leaves the group.
func (g *group) shutDown() {
	defer close(g.closed)
	g.errors.mute()
	var timeoutErr error
	select {
	case g.busy <- struct{}{}:
		if g.idleTimer != nil {
			g.idleTimer.Stop()
		}
	case <-time.After(g.cfg.Consumer.Group.Rebalance.Timeout):
		if s := g.currentSession(); s != nil {
			timeoutErr = sarama.ErrRebalanceTimedOut
			s.commitBeforeRelease()
		}
	}
	leaveErr := g.closeMember()
	g.cfg.metrics.unregister()
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.lastCommitErr != nil {
		leaveErr = nil // it repeats that failure
	}
	g.closeErr = joinErrors(timeoutErr, g.lastCommitErr, leaveErr, g.errors.close())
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
