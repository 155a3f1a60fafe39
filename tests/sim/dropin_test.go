package sim

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/saramacompat"
	"github.com/kloop/kloop/tests/history"
)

// dropIn is an application that was written for sarama. To the checker each of its
// claims is a lease, which starts at the committed offset.
type dropIn struct {
	m      *member
	group  sarama.ConsumerGroup
	cancel atomic.Pointer[context.CancelFunc] // of the latest Consume
	claims atomic.Int64
	// hadSession is set by the first Setup.
	hadSession atomic.Bool
}

const dropInSub = "sarama"

func (m *member) startDropIn(opts []kloop.Option) {
	w := m.w
	cfg := sarama.NewConfig()
	cfg.Version, cfg.Metadata.Full = sarama.V2_8_0_0, false
	cfg.ChannelBufferSize = m.dice.n(4)
	cfg.Consumer.Offsets.Initial = sarama.OffsetOldest
	cfg.Consumer.Offsets.AutoCommit.Interval = pick(m.dice, 300*time.Millisecond, 2*time.Second)
	cfg.Consumer.Group.Session.Timeout, cfg.Consumer.Group.Heartbeat.Interval = session, heartbeat
	cfg.Consumer.Group.Rebalance.Timeout = maxPoll
	if w.plan.Protocol == "classic cooperative" || w.plan.Protocol == "consumer" && m.dice.chance(0.5) {
		cfg.Consumer.Group.Rebalance.GroupStrategies = []sarama.BalanceStrategy{sarama.NewBalanceStrategyCooperativeSticky()}
	}
	g, err := saramacompat.NewConsumerGroupWith(w.brokers, group, cfg, opts...)
	must(err)
	m.dropIn = &dropIn{m: m, group: g}
	w.spawn(m.dropIn.consume)
}

func (a *dropIn) consume() {
	m := a.m
	for !m.closing.Load() {
		ctx, cancel := context.WithCancel(context.Background())
		a.cancel.Store(&cancel)
		err := m.call(history.Event{Op: "Consume"}, func() error { return a.group.Consume(ctx, topicNames, a) })
		cancel()
		// The first Subscribe fails if a fault has met it at every broker.
		_, unreachable := errors.AsType[*kloop.BrokerError](err)
		expected := errors.Is(err, context.Canceled) || errors.Is(err, sarama.ErrClosedConsumerGroup) || unreachable && !a.hadSession.Load()
		if err != nil && !expected && m.w.plan.Weather != harsh {
			m.surprise("Consume returned %v", err)
		}
		time.Sleep(time.Millisecond + m.dice.upTo(300*time.Millisecond))
	}
	a.close(outside)
}

func (a *dropIn) Setup(sarama.ConsumerGroupSession) error {
	a.hadSession.Store(true)
	return nil
}

func (*dropIn) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (a *dropIn) ConsumeClaim(sess sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	m := a.m
	m.w.reach("reader saramacompat")
	e := history.Event{Sub: dropInSub, Partition: history.Partition{Topic: claim.Topic(), Index: claim.Partition()}, Lease: a.claims.Add(1)}
	for msg := range claim.Messages() {
		e.Kind, e.Offset = history.Deliver, msg.Offset
		m.record(e)
		m.checkValue(msg.Offset, msg.Value)
		if err := a.work(); err != nil {
			e.Kind = history.Undone
			m.record(e)
			return err
		}
		e.Kind = history.Done
		m.record(e)
		sess.MarkMessage(msg, "")
		if m.dice.chance(0.05) {
			sess.Commit()
		}
	}
	return nil
}

// work takes time, and may make a call or fail.
func (a *dropIn) work() error {
	m, w := a.m, a.m.w
	if w.calm.Load() {
		return nil
	}
	defer m.away()()
	if m.dice.chance(w.plan.Whim) {
		a.act(inHandler)
	}
	w.takeTime(m.dice)
	if w.plan.Failures && m.dice.chance(0.05) {
		return errPlanned
	}
	return nil
}

func (a *dropIn) act(at site) {
	m := a.m
	m.dice.choose(
		option{2, func() { a.close(at) }},
		option{3, func() {
			if cancel := a.cancel.Load(); cancel != nil {
				m.note("cancels Consume")
				(*cancel)()
			}
		}},
		option{2, func() {
			m.note("PauseAll")
			a.group.PauseAll()
			m.w.later(m.dice.upTo(2*time.Second), a.group.ResumeAll)
		}},
	)
}

func (a *dropIn) close(at site) {
	m := a.m
	m.closing.Store(true)
	m.w.reach("saramacompat closed from " + string(at))
	began := time.Now()
	err := m.call(history.Event{Op: history.Close}, a.group.Close)
	if at != inHandler {
		m.closed()
		m.checkVerdict(fmt.Sprint(err))
	} else if err != nil || time.Since(began) > 0 {
		m.surprise("Close in a handler returned %v after %v, not nil at once", err, time.Since(began))
	}
}
