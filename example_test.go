package kloop_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"slices"
	"time"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/klooptest"
)

// embedded stands in for a test's *testing.T, so that examples have a cluster.
type embedded struct{ cleanups []func() }

func (*embedded) Helper()                           {}
func (*embedded) Fatalf(format string, args ...any) { log.Panicf(format, args...) }
func (e *embedded) Cleanup(f func())                { e.cleanups = append(e.cleanups, f) }

// orders starts a cluster whose topic "orders" has three records in one partition.
func orders() (brokers []string, stop func()) {
	e := &embedded{}
	cluster := klooptest.NewCluster(e, klooptest.WithLoopback())
	cluster.CreateTopic("orders", 1)
	cluster.Produce("orders", 0, "tea", "milk", "bread")
	return cluster.Brokers(), func() {
		for _, f := range slices.Backward(e.cleanups) {
			f()
		}
	}
}

// billing returns a consumer of such a cluster.
func billing() (ctx context.Context, c *kloop.Consumer, stop func()) {
	brokers, stopCluster := orders()
	c, err := kloop.NewConsumer(brokers, kloop.WithGroup("billing"))
	check(err)
	return context.Background(), c, func() {
		check(c.Close())
		stopCluster()
	}
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func Example() {
	brokers, stop := orders()
	defer stop()
	ctx := context.Background()

	c, err := kloop.NewConsumer(brokers, kloop.WithGroup("billing"))
	check(err)
	defer func() { check(c.Close()) }()

	// Without WithReadToEnd, the loop waits for more until Close.
	sub, err := c.Subscribe(ctx, []string{"orders"}, kloop.WithReadToEnd())
	check(err)
	for rec, err := range sub.Records(ctx) {
		check(err)
		fmt.Printf("%d %s\n", rec.Offset, rec.Value)
	}
	// Output:
	// 0 tea
	// 1 milk
	// 2 bread
}

func ExampleSubscription_Batches() {
	ctx, c, stop := billing()
	defer stop()
	sub, err := c.Subscribe(ctx, []string{"orders"}, kloop.WithReadToEnd())
	check(err)

	for recs, err := range sub.Batches(ctx, 1000, 2*time.Second) {
		check(err)
		fmt.Println("insert", len(recs), "rows")
	}
	// Output: insert 3 rows
}

func ExampleSubscription_Poll() {
	ctx, c, stop := billing()
	defer stop()
	sub, err := c.Subscribe(ctx, []string{"orders"}, kloop.WithReadToEnd())
	check(err)

	for {
		recs, err := sub.Poll(ctx) // makes the last batch done
		if errors.Is(err, kloop.ErrStopped) || errors.Is(err, kloop.ErrClosed) {
			break
		}
		check(err)
		fmt.Println(len(recs), "records")
	}
	// Output: 3 records
}

func ExampleSubscription_Run() {
	ctx, c, stop := billing()
	defer stop()
	sub, err := c.Subscribe(ctx, []string{"orders"}, kloop.WithReadToEnd())
	check(err)
	handle := func(_ context.Context, rec kloop.Record) error {
		if string(rec.Value) == "milk" {
			return errors.New("out of stock")
		}
		fmt.Printf("shipped %s\n", rec.Value)
		return nil
	}

	err = sub.Run(ctx, handle,
		kloop.WithWorkers(64), kloop.WithOrder(kloop.OrderByKey),
		kloop.WithRetry(3, 10*time.Millisecond, time.Second),
		kloop.WithOnFailure(func(_ context.Context, rec kloop.Record, err error) error {
			fmt.Printf("skipping %s: %v\n", rec.Value, err)
			return nil // done; an error would end Run instead
		}))
	check(err)
	// Output:
	// shipped tea
	// skipping milk: out of stock
	// shipped bread
}

// Records go to another goroutine, and a revocation waits until it has caught up.
func ExampleConsumer_Drain() {
	ctx, c, stop := billing()
	defer stop()
	work := make(chan kloop.Record, 100)
	defer close(work)

	go func() {
		for rec := range work {
			fmt.Printf("%s\n", rec.Value)
			if err := c.Ack(rec); !errors.Is(err, kloop.ErrNotAssigned) {
				check(err)
			}
		}
	}()
	sub, err := c.Subscribe(ctx, []string{"orders"}, kloop.WithManualMarks(), kloop.WithListener(kloop.Listener{
		OnRevoked: func(ctx context.Context, tps []kloop.TopicPartition) error { return c.Drain(ctx, tps...) },
	}))
	check(err)

	for rec, err := range sub.Records(ctx) {
		check(err)
		if work <- rec; rec.Offset == 2 {
			check(sub.Unsubscribe(ctx)) // the loop ends once that is through
		}
	}
	orders0 := kloop.TopicPartition{Topic: "orders", Partition: 0}
	committed, err := c.Committed(ctx, orders0)
	check(err)
	fmt.Println("committed", committed[orders0].Offset)
	// Output:
	// tea
	// milk
	// bread
	// committed 3
}

// OnAssigned runs before anything is fetched, so it can choose where reading starts.
func ExampleConsumer_Seek() {
	ctx, c, stop := billing()
	defer stop()
	start := map[kloop.TopicPartition]int64{{Topic: "orders", Partition: 0}: 2}

	sub, err := c.Subscribe(ctx, []string{"orders"}, kloop.WithListener(kloop.Listener{
		OnAssigned: func(ctx context.Context, tps []kloop.TopicPartition) (err error) {
			for _, tp := range tps {
				err = errors.Join(err, c.Seek(ctx, tp, kloop.AtOffset(start[tp])))
			}
			return err
		},
	}))
	check(err)

	recs, err := sub.Poll(ctx)
	check(err)
	fmt.Printf("%s\n", recs[0].Value)
	// Output: bread
}

func ExampleConsumer_Assign() {
	ctx, c, stop := billing()
	defer stop()

	tps, err := c.Partitions(ctx, "orders")
	check(err)
	from := map[kloop.TopicPartition]kloop.Position{}
	for _, tp := range tps {
		from[tp] = kloop.AtTime(time.Now().Add(-time.Hour))
	}
	sub, err := c.Assign(ctx, from, kloop.WithReadToEnd())
	check(err)
	for rec, err := range sub.Records(ctx) {
		check(err)
		fmt.Printf("%s\n", rec.Value)
	}
	// Output:
	// tea
	// milk
	// bread
}
