// Package shareapp is the side of a share consumer that runs on the application's
// goroutines. It posts events to package shareloop, keeps the records that have
// been delivered and not started, and runs the handlers. The locks are the loop's.
package shareapp

import (
	"context"
	"errors"
	"time"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/shareloop"
)

var errForeignRecord = errors.New("kloop: the record was not read from a share group")

// Config is the settings of the application's side.
type Config struct {
	Group       string
	PollRecords int
	PollGrace   time.Duration
}

// Client is the application's handle on one loop.
type Client struct {
	cfg   Config
	port  *events.Port
	inbox *inbox
}

// Start starts a loop and returns its client.
func Start(cfg Config, loop shareloop.Config) *Client {
	port := events.NewPort(notify.New(loop.Logger, loop.Hooks))
	c := &Client{cfg: cfg, port: port, inbox: &inbox{port: port, pollRecords: cfg.PollRecords}}
	shareloop.Start(loop, port, c.inbox)
	return c
}

// admit fails a call that should not start.
func (c *Client) admit(ctx context.Context) error {
	if c.port.Result.IsSet() {
		return fault.ErrClosed
	}
	return ctx.Err()
}

// ask posts an event and waits for its answer, for ctx or for the loop's end.
func ask[T any](ctx context.Context, c *Client, event func(events.Reply[T]) events.Event) (value T, err error) {
	if err := c.admit(ctx); err != nil {
		return value, err
	}
	reply := events.NewReply[T](ctx.Done())
	c.port.Post(event(reply))
	select {
	case r := <-reply.C:
		return r.Value, r.Err
	case <-ctx.Done():
		err = ctx.Err()
		c.port.Post(shareloop.Wake{})
	case <-c.port.Result.Done():
		err = fault.ErrClosed
	}
	select {
	case r := <-reply.C:
		return r.Value, r.Err
	default:
		return value, err
	}
}

type none = events.Reply[events.None]

// Subscribe replaces the topics, which are sorted.
func (c *Client) Subscribe(ctx context.Context, topics []string) error {
	c.inbox.subscribing(+1)
	defer c.inbox.subscribing(-1)
	_, err := ask(ctx, c, func(r none) events.Event { return shareloop.Subscribe{Reply: r, Topics: topics} })
	return err
}

// Acknowledge queues an acknowledgement for each record that is still locked.
func (c *Client) Acknowledge(recs []appthread.Record, ack share.AckType) error {
	var spans []share.Span
	for i := range recs {
		if recs[i].Deliveries() == 0 {
			return errForeignRecord
		}
		spans = appendSpan(spans, shareloop.SpanOf(&recs[i]))
	}
	_, err := ask(context.Background(), c, func(r none) events.Event {
		return shareloop.Acknowledge{Reply: r, Spans: spans, Ack: ack}
	})
	return err
}

func appendSpan(spans []share.Span, next share.Span) []share.Span {
	if n := len(spans); n > 0 && spans[n-1].Extend(next) {
		return spans
	}
	return append(spans, next)
}

// Flush waits for the answer to every acknowledgement so far.
func (c *Client) Flush(ctx context.Context) error {
	_, err := ask(ctx, c, func(r none) events.Event { return shareloop.Flush{Reply: r} })
	return err
}

// Status returns the loop's snapshot.
func (c *Client) Status(ctx context.Context) (shareloop.Status, error) {
	return ask(ctx, c, func(r events.Reply[shareloop.Status]) events.Event { return shareloop.GetStatus{Reply: r} })
}

// Close starts the close and waits for its result. Inside a handler it cannot
// wait, because the close waits for that handler.
func (c *Client) Close(ctx context.Context) error {
	inHandler, lastPolled := c.inbox.close(goroutine.Current())
	event := shareloop.Close{Grace: c.cfg.PollGrace}
	event.Deadline, _ = ctx.Deadline()
	if lastPolled {
		event.Grace = 0
	}
	c.port.Post(event)
	if inHandler {
		return nil
	}
	select {
	case <-c.port.Result.Done():
	case <-ctx.Done():
		c.port.Post(shareloop.Close{Deadline: time.Now()})
		<-c.port.Result.Done()
	}
	return c.port.Result.Err()
}
