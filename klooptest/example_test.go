package klooptest_test

import (
	"context"
	"fmt"
	"slices"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/klooptest"
)

// exampleT stands in for a test's *testing.T.
type exampleT struct{ cleanups []func() }

func (*exampleT) Helper()                           {}
func (*exampleT) Fatalf(format string, args ...any) { panic(fmt.Sprintf(format, args...)) }
func (t *exampleT) Cleanup(f func())                { t.cleanups = append(t.cleanups, f) }

func (t *exampleT) end() {
	for _, f := range slices.Backward(t.cleanups) {
		f()
	}
}

// service stands in for the code under test.
func service(consumer *kloop.Consumer, listener kloop.Listener, seen chan<- string) {
	ctx := context.Background()
	sub, err := consumer.Subscribe(ctx, []string{"orders"}, kloop.WithListener(listener))
	if err == nil {
		err = sub.Run(ctx, func(_ context.Context, rec kloop.Record) error {
			seen <- string(rec.Value)
			return nil
		})
	}
	if err != nil {
		seen <- err.Error()
	}
}

func Example() {
	t := new(exampleT)
	defer t.end()

	cluster := klooptest.NewCluster(t)
	cluster.CreateTopic("orders", 1)
	cluster.Produce("orders", 0, "tea", "milk")

	seen := make(chan string, 10)
	go service(cluster.Consumer(kloop.WithGroup("billing")), kloop.Listener{}, seen)
	cluster.AwaitCommitted("billing", "orders", 0, 2)
	fmt.Println(<-seen, <-seen)
	// Output: tea milk
}

func ExampleCluster_Rebalance() {
	t := new(exampleT)
	defer t.end()
	cluster := klooptest.NewCluster(t)
	cluster.CreateTopic("orders", 4)
	cluster.Produce("orders", 0, "tea")
	seen := make(chan string, 10)
	go service(cluster.Consumer(kloop.WithGroup("billing")), kloop.Listener{}, seen)
	<-seen

	taken, giveBack := cluster.Rebalance("billing")
	cluster.Produce("orders", taken[0].Partition, "written while the partition was away")
	giveBack()
	fmt.Println(len(taken), <-seen)
	// Output: 2 written while the partition was away
}

func ExampleCluster_Evict() {
	t := new(exampleT)
	defer t.end()
	cluster := klooptest.NewCluster(t)
	cluster.CreateTopic("orders", 1)
	cluster.Produce("orders", 0, "tea")
	seen := make(chan string, 10)
	listener := kloop.Listener{OnLost: func(_ context.Context, tps []kloop.TopicPartition) error {
		seen <- fmt.Sprint("lost ", tps)
		return nil
	}}
	go service(cluster.Consumer(kloop.WithGroup("billing"), kloop.WithAutoCommit(0)), listener, seen)
	fmt.Println(<-seen)

	cluster.Evict("billing")
	fmt.Println(<-seen)
	fmt.Println(<-seen) // it was never committed
	// Output:
	// tea
	// lost [orders/0]
	// tea
}
