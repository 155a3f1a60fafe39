// Dispatcher delivers webhooks: 200 at a time, each customer's in order, at most 500
// a second. An endpoint that is down holds up no other, and a webhook that cannot be
// delivered goes to a dead-letter topic.
//
// It needs nothing installed, since it runs on an embedded cluster with endpoints of
// its own:
//
//	go run ./examples/dispatcher
package main

import (
	"bytes"
	"context"
	"errors"
	"log"
	"net/http"
	"strconv"
	"time"

	"golang.org/x/time/rate"

	"github.com/kloop/kloop"
)

func main() {
	if err := demo(context.Background()); err != nil {
		log.Fatal(err)
	}
}

// dispatch posts each record's value to the endpoint of the customer that its key names.
func dispatch(ctx context.Context, sub *kloop.Subscription, endpoints map[string]string, dead kloop.Sender) error {
	limiter := rate.NewLimiter(500, 50)
	send := func(ctx context.Context, rec kloop.Record) error {
		return post(ctx, endpoints[string(rec.Key)], rec.Value)
	}
	return sub.Run(ctx, send,
		kloop.WithWorkers(200), kloop.WithOrder(kloop.OrderByKey),
		kloop.WithLimiter(func(kloop.Record) *rate.Limiter { return limiter }),
		kloop.WithHandlerTimeout(10*time.Second),
		kloop.WithRetry(5, 100*time.Millisecond, time.Minute),
		kloop.WithOnFailure(kloop.DeadLetter(dead, "webhooks-dead")))
}

func post(ctx context.Context, url string, body []byte) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return kloop.Permanent(err)
	}
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	err = errors.New(resp.Status)
	switch {
	case resp.StatusCode < 300:
		return nil
	case resp.StatusCode == http.StatusTooManyRequests:
		seconds, _ := strconv.Atoi(resp.Header.Get("Retry-After"))
		return kloop.RetryAfter(err, time.Duration(max(seconds, 1))*time.Second)
	case resp.StatusCode < 500:
		return kloop.Permanent(err)
	}
	return err
}
