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
	// statusEvery is how often a joining member is looked at. No callback tells
	// of an empty assignment, for which sarama still calls Setup.
	statusEvery = 50 * time.Millisecond
	// grantWait is how long a new KIP-848 member without partitions waits for
	// some before it calls Setup. Their owner hears of the move at its next
	// heartbeat, which by default is at most 5 s away.
	grantWait = 6 * time.Second
)

// member is one kloop consumer with one subscription. Consume's goroutine is its
// reader, and so runs its callbacks.
type member struct {
	group    *group
	consumer *kloop.Consumer
	// dismissed silences the callbacks, which from then on may run elsewhere.
	dismissed atomic.Bool

	sub      *kloop.Subscription
	topics   []string
	joinedAt time.Time
	owned    map[kloop.TopicPartition]bool
	session  *session // nil between sessions
	wake     func()   // ends the wait of settle
}

func newMember(g *group) (*member, error) {
	consumer, err := kloop.NewConsumer(g.addrs, g.cfg.options...)
	if err != nil {
		return nil, sarama.ConfigurationError(err.Error())
	}
	return &member{group: g, consumer: consumer, owned: map[kloop.TopicPartition]bool{}, wake: func() {}}, nil
}

// probe checks that a broker answers. What it says of the topic does not matter.
func (m *member) probe() error {
	cfg := m.group.cfg
	ctx, cancel := context.WithTimeout(context.Background(), cfg.Net.DialTimeout+cfg.Net.ReadTimeout)
	defer cancel()
	_, err := m.consumer.Partitions(ctx, "__consumer_offsets")
	if _, answered := errors.AsType[*kloop.TopicError](err); answered || err == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", sarama.ErrOutOfBrokers, err)
}

func (m *member) close(opts ...kloop.CloseOption) error {
	m.dismissed.Store(true)
	ctx, cancel := context.WithTimeout(context.Background(), brokerWait)
	defer cancel()
	return m.consumer.CloseContext(ctx, opts...)
}

// settle subscribes if need be, and runs callbacks until no partition is moving.
func (m *member) settle(ctx context.Context, topics []string) (status kloop.Status, err error) {
	if m.sub == nil {
		listener := kloop.Listener{OnAssigned: m.onAssigned, OnRevoked: m.onRevoked, OnLost: m.onLost, OnGap: m.onGap}
		if m.sub, err = m.consumer.Subscribe(ctx, topics, kloop.WithManualMarks(), kloop.WithListener(listener)); err != nil {
			return status, err
		}
		m.topics = topics
	}
	for {
		if status, err = m.consumer.Status(ctx); err != nil || m.settled(status) {
			return status, err
		}
		var tick context.Context
		tick, m.wake = context.WithTimeout(ctx, statusEvery)
		_, err = m.sub.Poll(tick) // each claim seeks to its start, so records do not matter yet
		woken := errors.Is(err, tick.Err())
		m.wake()
		if _, onePartition := errors.AsType[*kloop.PartitionError](err); onePartition {
			m.group.errors.report(err)
		} else if err != nil && !woken {
			return status, err
		}
	}
}

func (m *member) settled(status kloop.Status) bool {
	moving := func(p kloop.PartitionStatus) bool {
		return !m.owned[p.TopicPartition] || p.Gate == kloop.GateAnnouncing || p.Gate == kloop.GateRevoking
	}
	if status.State != kloop.StateStable || len(status.Partitions) != len(m.owned) || slices.ContainsFunc(status.Partitions, moving) {
		return false
	}
	if m.joinedAt.IsZero() {
		m.joinedAt = time.Now()
	}
	return len(m.owned) > 0 || status.Protocol == kloop.ProtocolClassic || time.Since(m.joinedAt) >= grantWait
}

// note records a change of ownership, and returns the session that must hear of it.
func (m *member) note(tps []kloop.TopicPartition, owned bool) *session {
	if m.dismissed.Load() {
		return nil
	}
	for _, tp := range tps {
		if m.owned[tp] = true; !owned {
			delete(m.owned, tp)
		}
	}
	m.wake()
	return m.session
}

func (m *member) onAssigned(ctx context.Context, tps []kloop.TopicPartition) error {
	// This only saves fetches that no claim wants yet, so a refusal does no harm.
	_ = m.consumer.Pause(ctx, tps...)
	switch s := m.note(tps, true); {
	case s == nil:
	case s.cfg.cooperative:
		s.extend(tps)
	default:
		s.cancel(sarama.ErrRebalanceInProgress)
	}
	return nil
}

func (m *member) onRevoked(ctx context.Context, tps []kloop.TopicPartition) error {
	switch s := m.note(tps, false); {
	case s == nil:
	case s.cfg.cooperative:
		s.shrink(ctx, tps, kloop.DelayRelease(ctx))
	default:
		s.cancel(sarama.ErrRebalanceInProgress)
		s.release()
	}
	return nil
}

func (m *member) onLost(_ context.Context, tps []kloop.TopicPartition) error {
	if s := m.note(tps, false); s != nil {
		s.lose()
	}
	return nil
}

func (m *member) onGap(_ context.Context, gap kloop.Gap) error {
	if s := m.note(nil, true); s != nil {
		return s.jump(gap)
	}
	return nil
}
