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

// nextCallback returns the oldest queued callback that may run, or nil. free, if
// not nil, says whether no handler holds a record of the partitions. A callback
// may overtake a waiting one only if they share no partition.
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

// claim reserves cb for a goroutine, unless the loop has withdrawn it. The caller
// holds client.mu, and has seen that no callback is running.
func (s *Subscription) claim(id goroutine.ID, cb *feed.Callback) bool {
	if !s.feed.Claim(cb) {
		return false
	}
	s.inCallback = id
	return true
}

// call runs a claimed callback. The loop is told of its end, also after a panic.
// With keepErr, its error is saved for Close or Unsubscribe to return.
func (s *Subscription) call(ctx context.Context, cb *feed.Callback, keepErr bool) (err error) {
	c := s.client
	err = errUnwound
	end := &callbackEnd{port: c.port, done: events.CallbackDone{Callback: cb}, open: 1}
	defer func() {
		c.mu.Lock()
		s.inCallback = 0
		if keepErr && err != nil {
			s.callbackErrs = append(s.callbackErrs, err)
		}
		c.mu.Unlock()
		end.release(err)
		c.port.Changed.Fire()
		s.feed.WakeReader()
	}()
	ctx = callbackContext{cb.Ctx, context.WithoutCancel(ctx)}
	if !cb.Deadline.IsZero() {
		ctx, end.cancel = context.WithDeadline(ctx, cb.Deadline)
	}
	end.ctx = ctx
	return s.invoke(context.WithValue(ctx, callbackEndKey{}, end), cb)
}

// invoke calls the listener. OnRevoked and OnLost get only the partitions whose
// OnAssigned has returned nil, so each partition's callbacks alternate.
func (s *Subscription) invoke(ctx context.Context, cb *feed.Callback) error {
	listener := s.cfg.Listener
	switch cb.Kind {
	case feed.OnAssigned:
		s.takeAnnounced(cb.Partitions)
		if err := listener.OnAssigned.call(ctx, cb.Partitions); err != nil {
			return err
		}
		for _, tp := range cb.Partitions {
			s.announced[tp] = true
		}
	case feed.OnRevoked:
		return listener.OnRevoked.call(ctx, s.takeAnnounced(cb.Partitions))
	case feed.OnLost:
		return listener.OnLost.call(ctx, s.takeAnnounced(cb.Partitions))
	case feed.OnGap:
		if listener.OnGap != nil {
			return listener.OnGap(ctx, cb.Gap)
		}
	}
	return nil
}

// takeAnnounced returns those of tps whose OnAssigned has returned nil, and forgets them.
func (s *Subscription) takeAnnounced(tps []kafka.TopicPartition) (announced []kafka.TopicPartition) {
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
