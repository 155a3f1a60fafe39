// Schemas reads orders that were written as Avro or Protobuf with a Schema Registry,
// and decodes them into one struct. While the registry is down it waits. A record that
// cannot be decoded goes to a dead-letter topic.
//
//	KAFKA_BROKERS=localhost:9092 go run -C examples/schemas . -registry http://localhost:8081
//
// Set SCHEMA_REGISTRY_USER and SCHEMA_REGISTRY_PASSWORD if the registry needs them.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"math"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/IBM/sarama"
	"github.com/twmb/franz-go/pkg/sr"

	"github.com/kloop/kloop"
)

type config struct {
	brokers                      []string
	registry, group, topic, dead string
}

func main() {
	cfg := config{brokers: strings.Split(os.Getenv("KAFKA_BROKERS"), ",")}
	flag.StringVar(&cfg.registry, "registry", "http://localhost:8081", "the Schema Registry's URL")
	flag.StringVar(&cfg.group, "group", "schemas", "the consumer group")
	flag.StringVar(&cfg.topic, "topic", "orders", "the topic to read")
	flag.StringVar(&cfg.dead, "dead", "orders-dead", "the topic for records that cannot be decoded")
	flag.Parse()

	signalled, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	out := log.New(os.Stdout, "", 0)
	err := run(signalled, cfg, func(_ context.Context, order Order) error {
		out.Printf("order %q: %d cents of %q", order.ID, order.Cents, order.Currency)
		return nil
	})
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// run calls process for each order. When shutdown ends, it finishes the orders that it has begun.
func run(shutdown context.Context, cfg config, process func(context.Context, Order) error) (err error) {
	opts := []sr.ClientOpt{sr.URLs(cfg.registry)}
	if user := os.Getenv("SCHEMA_REGISTRY_USER"); user != "" {
		opts = append(opts, sr.BasicAuth(user, os.Getenv("SCHEMA_REGISTRY_PASSWORD")))
	}
	registry, err := sr.NewClient(opts...)
	if err != nil {
		return err
	}
	c, err := kloop.NewConsumer(cfg.brokers, kloop.WithGroup(cfg.group))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	context.AfterFunc(shutdown, func() { _ = c.Close() })

	producerConfig := sarama.NewConfig()
	producerConfig.Producer.RequiredAcks, producerConfig.Producer.Return.Successes = sarama.WaitForAll, true
	producer, err := sarama.NewSyncProducer(cfg.brokers, producerConfig)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, producer.Close()) }()

	ctx := context.WithoutCancel(shutdown)
	sub, err := c.Subscribe(ctx, []string{cfg.topic})
	if err != nil {
		return err
	}
	orders := newDecoder(registry)
	handle := func(ctx context.Context, rec kloop.Record) error {
		if rec.Value == nil {
			return nil // a tombstone has no schema and no order
		}
		order, err := orders.decode(ctx, rec)
		if err != nil {
			return err
		}
		return process(ctx, order)
	}
	return sub.Run(ctx, handle,
		kloop.WithWorkers(8), kloop.WithOrder(kloop.OrderByKey),
		// With no limit on attempts, only a Permanent error makes a dead letter.
		kloop.WithRetry(math.MaxInt, 100*time.Millisecond, 10*time.Second),
		kloop.WithOnFailure(kloop.DeadLetter(producer, cfg.dead)))
}
