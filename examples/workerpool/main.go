// Workerpool handles records on 64 workers, each key in order, and commits only
// what is finished. On SIGTERM it lets the running handlers finish, commits and
// leaves the group.
//
//	KAFKA_BROKERS=localhost:9092 go run ./examples/workerpool -topic orders
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/kloop/kloop"
)

var (
	group = flag.String("group", "workerpool", "the consumer group")
	topic = flag.String("topic", "orders", "the topic to read")
)

func main() {
	flag.Parse()
	c, err := kloop.NewConsumer([]string{os.Getenv("KAFKA_BROKERS")}, kloop.WithGroup(*group))
	if err != nil {
		log.Fatal(err)
	}

	// The signal calls Close. Passing it to Run would cancel the handlers.
	ctx := context.Background()
	signalled, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(signalled, func() {
		stop() // a second signal kills the process
		_ = c.Close()
	})

	sub, err := c.Subscribe(ctx, []string{*topic})
	if err == nil {
		err = sub.Run(ctx, handle, kloop.WithWorkers(64), kloop.WithOrder(kloop.OrderByKey))
	}
	// Every Close gives the same result, which says whether the last commit worked.
	if err := errors.Join(err, c.Close()); err != nil {
		log.Fatal(err)
	}
}

// handle stands for slow work, such as a call to another service.
func handle(ctx context.Context, rec kloop.Record) error {
	select {
	case <-time.After(50 * time.Millisecond):
		_, err := fmt.Printf("%d@%d %s\n", rec.Partition, rec.Offset, rec.Key)
		return err
	case <-ctx.Done(): // the partition was taken away
		return ctx.Err()
	}
}
