// Quickstart is the program in the README. It prints the topic "orders" until Ctrl-C.
//
//	KAFKA_BROKERS=localhost:9092 go run ./examples/quickstart
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"

	"github.com/kloop/kloop"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	c, err := kloop.NewConsumer([]string{os.Getenv("KAFKA_BROKERS")}, kloop.WithGroup("billing"))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }() // commits what is done, and leaves

	sub, err := c.Subscribe(ctx, []string{"orders"})
	if err != nil {
		return err
	}
	for rec, err := range sub.Records(ctx) {
		if errors.Is(err, context.Canceled) {
			break
		} else if err != nil {
			return err
		}
		fmt.Printf("%d@%d %s\n", rec.Partition, rec.Offset, rec.Value)
	}
	return nil
}
