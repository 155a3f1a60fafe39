package appthread

import (
	"context"
	"errors"
	"slices"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/kafka"
)

var errUnwound = errors.New("the callback panicked or ended its goroutine")

// PartitionsFunc is a callback about partitions.
type PartitionsFunc func(context.Context, []kafka.TopicPartition) error

// Listener mirrors the root package's type of that name.
type Listener struct {
	OnAssigned, OnRevoked, OnLost PartitionsFunc
	OnGap                         func(context.Context, kafka.Gap) error
}

// nextCallback returns the oldest queued callback that may run, or nil. One may
// pass another only if they share no partition. A nil free allows all.
func (s *Subscription) nextCallback(free func([]kafka.TopicPartition) bool) *feed.Callback {
	var waiting map[kafka.TopicPartition]bool
	for _, cb := range s.feed.Callbacks() {
		behind := slices.ContainsFunc(cb.Partitions, func(tp kafka.TopicPartition) bool { return waiting[tp] })
		if !behind && (free == nil || free(cb.Partitions)) {
			return cb
		}
		if waiting == nil {
			waiting = map[kafka.TopicPartition]bool{}
		}
		for _, tp := range cb.Partitions {
			waiting[tp] = true
		}
	}
	return nil
}

// claim makes id the caller of cb, unless the loop has withdrawn it. The caller
// holds client.mu, and has seen that no callback is running.
func (s *Subscription) claim(id goroutine.ID, cb *feed.Callback) bool {
	if !s.feed.Claim(cb) {
		return false
	}
	s.caller = id
	return true
}

// call runs a claimed callback. However it ends, the loop hears of it. An
// orphan's error is kept for Close or Unsubscribe.
func (s *Subscription) call(ctx context.Context, cb *feed.Callback, orphan bool) (err error) {
	c := s.client
	err = errUnwound
	end := &ending{port: c.port, done: events.CallbackDone{Callback: cb}, open: 1}
	defer func() {
		c.mu.Lock()
		if s.caller = 0; orphan && err != nil {
			s.orphans = append(s.orphans, err)
		}
		c.mu.Unlock()
		end.leave(err)
		c.port.Changed.Fire()
		s.feed.WakeReader()
	}()
	ctx = callbackContext{cb.Ctx, context.WithoutCancel(ctx)}
	if !cb.Deadline.IsZero() {
		ctx, end.cancel = context.WithDeadline(ctx, cb.Deadline)
	}
	end.ctx = ctx
	return s.invoke(context.WithValue(ctx, endingKey{}, end), cb)
}

// invoke keeps each partition's callbacks alternating.
func (s *Subscription) invoke(ctx context.Context, cb *feed.Callback) error {
	listener := s.cfg.Listener
	switch cb.Kind {
	case feed.OnAssigned:
		s.retract(cb.Partitions)
		if err := listener.OnAssigned.call(ctx, cb.Partitions); err != nil {
			return err
		}
		for _, tp := range cb.Partitions {
			s.announced[tp] = true
		}
	case feed.OnRevoked:
		return listener.OnRevoked.call(ctx, s.retract(cb.Partitions))
	case feed.OnLost:
		return listener.OnLost.call(ctx, s.retract(cb.Partitions))
	case feed.OnGap:
		if listener.OnGap != nil {
			return listener.OnGap(ctx, cb.Gap)
		}
	}
	return nil
}

// retract forgets partitions, and returns those that had been announced.
func (s *Subscription) retract(tps []kafka.TopicPartition) (announced []kafka.TopicPartition) {
	for _, tp := range tps {
		if s.announced[tp] {
			announced = append(announced, tp)
			delete(s.announced, tp)
		}
	}
	return announced
}

func (f PartitionsFunc) call(ctx context.Context, tps []kafka.TopicPartition) error {
	if f == nil || len(tps) == 0 {
		return nil
	}
	return f(ctx, tps)
}

// callbackContext ends when the loop says so, and has the caller's values.
type callbackContext struct {
	context.Context
	values context.Context
}

func (c callbackContext) Value(key any) any {
	if v := c.Context.Value(key); v != nil {
		return v
	}
	return c.values.Value(key)
}
