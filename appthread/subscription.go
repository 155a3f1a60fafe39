package appthread

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

// SubscriptionConfig is what the subscription options set.
type SubscriptionConfig struct {
	Listener                  Listener
	ManualMarks, Reuse, ToEnd bool
	FinishedRanges            *bool // nil for the default
}

// Subscription is the application's end of a feed.
type Subscription struct {
	client *Client
	feed   *feed.Reader
	cfg    SubscriptionConfig
	// caughtUp is closed by the loop.
	caughtUp chan struct{}

	// pool is set while Run is the reader.
	pool atomic.Pointer[pool]
	// source belongs to whoever is reading.
	source source
	// announced belongs to whoever is calling back. It outlives the loop, which
	// cannot know how an OnAssigned ends that is still running at Close.
	announced map[kafka.TopicPartition]bool

	// Guarded by client.mu.
	reading        bool
	pollHolder     goroutine.ID // the goroutine that holds a polled batch
	inCallback     goroutine.ID // the goroutine that is running a callback
	callbackErrs   []error      // kept for Close or Unsubscribe to return
	result         closeResult
	resultReported bool // Unsubscribe has returned the result, so Close leaves it out
}

// Subscribe starts a subscription, and waits for a broker to answer.
func (c *Client) Subscribe(ctx context.Context, sel events.Selection, cfg SubscriptionConfig) (*Subscription, error) {
	writer, reader := feed.New(lease.Owner{Consumer: c.id, Subscription: lastID.Add(1)}, &c.port.Changed)
	s := &Subscription{client: c, feed: reader, cfg: cfg, caughtUp: make(chan struct{}), announced: map[kafka.TopicPartition]bool{}}
	s.source = newSource(s.feed, c.port, c.cfg, cfg.Reuse)
	c.mu.Lock()
	c.releaseEnded() // an Unsubscribe may have stopped waiting before the end
	c.subs = append(c.subs, s)
	c.mu.Unlock()

	_, err := ask(ctx, c, func(r none) events.Event {
		return events.Subscribe{
			Reply: r, Selection: sel, Feed: writer, CaughtUp: s.caughtUp, ManualMarks: cfg.ManualMarks, ToEnd: cfg.ToEnd,
			HasRevoked: cfg.Listener.OnRevoked != nil, HasOnLost: cfg.Listener.OnLost != nil, FinishedRanges: cfg.FinishedRanges,
		}
	})
	if err != nil {
		// The loop may have started it just as ctx ended.
		_, _ = s.startUnsubscribe()
		c.mu.Lock()
		c.forget(s)
		c.mu.Unlock()
		return nil, err
	}
	return s, nil
}

// forget copies the list, because a caller of Close may be using the old one.
func (c *Client) forget(s *Subscription) {
	c.subs = slices.DeleteFunc(slices.Clone(c.subs), func(other *Subscription) bool { return other == s })
}

// releaseEnded frees the records of subscriptions that have ended, and forgets
// those that leave Close no callback to run and no error to return. The caller
// holds c.mu.
func (c *Client) releaseEnded() {
	for _, s := range c.subs {
		if !s.feed.Result.IsSet() || s.reading {
			continue
		}
		s.source.clear()
		errorDue := !s.resultReported && (s.feed.Result.Err() != nil || len(s.callbackErrs) > 0)
		if !errorDue && s.inCallback == 0 && len(s.feed.Callbacks()) == 0 {
			c.forget(s)
		}
	}
}

// Stop ends the stream.
func (s *Subscription) Stop() error {
	_, err := tell(s.client, func(r none) events.Event { return events.Stop{Reply: r, Feed: &s.feed.Feed} })
	return err
}
