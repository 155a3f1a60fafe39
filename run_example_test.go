package kloop_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kloop/kloop"
)

// A delay topic: each record is handled a fixed time after it was written.
func ExampleWithNotBefore() {
	ctx, c, stop := billing()
	defer stop()
	sub, err := c.Subscribe(ctx, []string{"orders"}, kloop.WithReadToEnd())
	check(err)
	const delay = 200 * time.Millisecond
	remind := func(_ context.Context, rec kloop.Record) error {
		fmt.Printf("%s, due: %t\n", rec.Value, time.Since(rec.Timestamp) >= delay)
		return nil
	}

	err = sub.Run(ctx, remind,
		kloop.WithNotBefore(func(rec kloop.Record) time.Time { return rec.Timestamp.Add(delay) }))
	check(err)
	// Output:
	// tea, due: true
	// milk, due: true
	// bread, due: true
}

// A batch that fails is split until the bad record stands alone.
func ExampleSubscription_RunBatches() {
	ctx, c, stop := billing()
	defer stop()
	sub, err := c.Subscribe(ctx, []string{"orders"}, kloop.WithReadToEnd())
	check(err)
	insert := func(_ context.Context, recs []kloop.Record) error {
		for _, rec := range recs {
			if string(rec.Value) == "bread" {
				return kloop.Permanent(errors.New("no such item"))
			}
		}
		fmt.Println("inserted", len(recs), "rows")
		return nil
	}
	reject := func(_ context.Context, rec kloop.Record, err error) error {
		fmt.Printf("rejected %s: %v\n", rec.Value, err)
		return nil
	}

	err = sub.RunBatches(ctx, 1000, time.Second, insert,
		kloop.WithWorkers(8), kloop.WithRetry(5, time.Second, time.Minute), kloop.WithOnFailure(reject))
	check(err)
	// Output:
	// inserted 2 rows
	// rejected bread: no such item
}

// A record that will never succeed is found in Status, and skipped.
func ExampleConsumer_Skip() {
	ctx, c, stop := billing()
	defer stop()
	sub, err := c.Subscribe(ctx, []string{"orders"}, kloop.WithReadToEnd())
	check(err)
	ended := make(chan error)
	go func() {
		ended <- sub.Run(ctx, func(_ context.Context, rec kloop.Record) error {
			if string(rec.Value) == "milk" {
				return errors.New("out of stock")
			}
			return nil
		}, kloop.WithRetry(100, time.Hour, time.Hour))
	}()

	for probe := time.Tick(10 * time.Millisecond); ; {
		select {
		case err := <-ended:
			check(err)
			return
		case <-probe:
		}
		status, err := c.Status(ctx)
		check(err)
		for _, p := range status.Partitions {
			if b := p.Blocker; b != nil && b.Err != nil {
				fmt.Printf("%v waits for offset %d: %v\n", p.TopicPartition, b.Offset, b.Err)
				check(c.Skip(ctx, p.TopicPartition, b.Offset))
			}
		}
	}
	// Output: orders/0 waits for offset 1: out of stock
}
