package saramacompat

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

const (
	// statusInterval is how often a joining member's status is checked. No callback
	// reports an empty assignment, for which sarama still calls Setup.
	statusInterval = 50 * time.Millisecond
	// assignmentWait is how long a new KIP-848 member without partitions waits for some
	// before it calls Setup. Their owner learns of the move at its next heartbeat,
	// which by default is at most 5 s away.
	assignmentWait = 6 * time.Second
)

// member is one kloop consumer with one subscription. Consume's goroutine reads the
// subscription, so the callbacks run there too.
type member struct {
	group    *group
	consumer *kloop.Consumer
	// closing turns the callbacks off, since Close may run them on another goroutine.
	closing atomic.Bool

	sub      *kloop.Subscription
	topics   []string
	joinedAt time.Time
	owned    map[kloop.TopicPartition]bool
	session  *session // nil between sessions
	wake     func()   // makes awaitAssignment check the status again
}

func newMember(g *group, addrs []string) (*member, error) {
	consumer, err := g.cfg.newConsumer(addrs)
	if err != nil {
		return nil, err
	}
	return &member{group: g, consumer: consumer, owned: map[kloop.TopicPartition]bool{}, wake: func() {}}, nil
}

// checkBrokers checks that a broker answers. What it says about the topic does not matter.
func (m *member) checkBrokers() error {
	cfg := m.group.cfg
	timeout := cfg.Net.DialTimeout + cfg.Net.ReadTimeout
	if cfg.Metadata.Timeout > 0 {
		timeout = cfg.Metadata.Timeout
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	_, err := m.consumer.Partitions(ctx, "__consumer_offsets")
	_, aboutTopic := errors.AsType[*kloop.TopicError](err)
	if err == nil || aboutTopic {
		return nil
	}
	return fmt.Errorf("%w: %w", sarama.ErrOutOfBrokers, err)
}

func (m *member) close(opts ...kloop.CloseOption) error {
	m.closing.Store(true)
	ctx, cancel := context.WithTimeout(context.Background(), brokerWait)
	defer cancel()
	return m.consumer.CloseContext(ctx, opts...)
}

// awaitAssignment subscribes if need be, and runs callbacks until no partition is moving.
func (m *member) awaitAssignment(ctx context.Context, topics []string) (kloop.Status, error) {
	if m.sub == nil {
		listener := kloop.Listener{OnAssigned: m.onAssigned, OnRevoked: m.onRevoked, OnLost: m.onLost, OnGap: m.onGap}
		sub, err := m.consumer.Subscribe(ctx, topics, kloop.WithManualMarks(), kloop.WithListener(listener))
		if err != nil {
			return kloop.Status{}, err
		}
		m.sub, m.topics = sub, topics
	}
	for {
		status, err := m.consumer.Status(ctx)
		if err != nil {
			return kloop.Status{}, err
		}
		m.group.addNewTopics(status.MissingTopics...)
		if m.isStable(status) {
			if m.joinedAt.IsZero() {
				m.joinedAt = time.Now()
			}
			if len(m.owned) > 0 || status.Protocol == kloop.ProtocolClassic || time.Since(m.joinedAt) >= assignmentWait {
				return status, nil
			}
		}
		if err := m.runCallbacks(ctx); err != nil {
			return kloop.Status{}, err
		}
	}
}

// isStable reports whether the member is in its group and its callbacks have caught up.
func (m *member) isStable(status kloop.Status) bool {
	moving := func(p kloop.PartitionStatus) bool {
		return !m.owned[p.TopicPartition] || p.Gate == kloop.GateAnnouncing || p.Gate == kloop.GateRevoking
	}
	return status.State == kloop.StateStable && len(status.Partitions) == len(m.owned) && !slices.ContainsFunc(status.Partitions, moving)
}

// runCallbacks polls until a callback has run, or for statusInterval. It drops any
// records, since each claim will seek to its own start.
func (m *member) runCallbacks(ctx context.Context) error {
	pollCtx, cancel := context.WithTimeout(ctx, statusInterval)
	defer cancel()
	m.wake = cancel
	_, err := m.sub.Poll(pollCtx)
	if _, onePartition := errors.AsType[*kloop.PartitionError](err); onePartition {
		m.group.errors.report(err)
		return nil
	}
	if errors.Is(err, pollCtx.Err()) {
		return nil
	}
	return err
}

// setOwned records a change of ownership. It returns the session to tell, or nil.
func (m *member) setOwned(tps []kloop.TopicPartition, owned bool) *session {
	if m.closing.Load() {
		return nil
	}
	for _, tp := range tps {
		if owned {
			m.owned[tp] = true
		} else {
			delete(m.owned, tp)
		}
	}
	m.wake()
	return m.session
}

func (m *member) onAssigned(ctx context.Context, tps []kloop.TopicPartition) error {
	// This only saves fetches that no claim wants yet, so a failure does no harm.
	_ = m.consumer.Pause(ctx, tps...)
	// Status fails only once the partitions are gone again.
	if status, err := m.consumer.Status(ctx); err == nil {
		m.group.findRecreatedTopics(status.TopicIDs)
	}
	s := m.setOwned(tps, true)
	switch {
	case s == nil:
	case s.cfg.cooperative:
		s.addClaims(tps)
	default:
		s.cancel(sarama.ErrRebalanceInProgress)
	}
	return nil
}

func (m *member) onRevoked(ctx context.Context, tps []kloop.TopicPartition) error {
	s := m.setOwned(tps, false)
	switch {
	case s == nil:
	case s.cfg.cooperative:
		s.revokeClaims(ctx, tps, kloop.DelayRelease(ctx))
	default:
		s.cancel(sarama.ErrRebalanceInProgress)
		s.finish()
	}
	return nil
}

func (m *member) onLost(_ context.Context, tps []kloop.TopicPartition) error {
	s := m.setOwned(tps, false)
	if s != nil {
		s.endAsLost()
	}
	return nil
}

func (m *member) onGap(_ context.Context, gap kloop.Gap) error {
	if m.closing.Load() {
		return nil
	}
	if errors.Is(gap.Cause, kloop.ErrTopicRecreated) {
		m.group.addNewTopics(gap.Topic)
	}
	m.wake()
	if m.session == nil {
		return nil
	}
	return m.session.handleGap(gap)
}
