package kloopotel_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"go.opentelemetry.io/otel/propagation"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/kloopotel"
)

func Example() {
	if err := consume(context.Background(), []string{"localhost:9092"}); err != nil {
		log.Fatal(err)
	}
}

func consume(ctx context.Context, brokers []string) error {
	tel, err := kloopotel.New(kloopotel.Config{Group: "billing", Propagator: propagation.TraceContext{}})
	if err != nil {
		return err
	}
	c, err := kloop.NewConsumer(brokers, kloop.WithGroup("billing"), kloop.WithHooks(tel.Hooks()))
	if err != nil {
		return err
	}
	defer c.Close()
	gauges, err := tel.Observe(c)
	if err != nil {
		return err
	}
	sub, err := c.Subscribe(ctx, []string{"orders"})
	if err == nil {
		err = sub.Run(ctx, tel.Handler(handle), kloop.WithWorkers(8))
	}
	return errors.Join(err, gauges.Unregister())
}

func ExampleTelemetry_Start() {
	// These come from the setup in the package's example.
	var (
		ctx = context.Background()
		tel *kloopotel.Telemetry
		sub *kloop.Subscription
	)
	for recs, err := range sub.Batches(ctx, 100, time.Second) {
		if err != nil {
			log.Print(err)
			continue
		}
		ctx, end := tel.Start(ctx, recs...)
		err = store(ctx, recs)
		end(err)
		if err != nil {
			break
		}
	}
}

func handle(ctx context.Context, rec kloop.Record) error { return store(ctx, []kloop.Record{rec}) }

func store(_ context.Context, recs []kloop.Record) error {
	_, err := fmt.Println(len(recs), "records")
	return err
}
