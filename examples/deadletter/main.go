// Deadletter tries each record up to three times, and writes one that still
// fails to a dead-letter topic with sarama's producer. While a record waits for
// its next try, the later records of its key wait too, and all other keys flow.
//
//	KAFKA_BROKERS=localhost:9092 go run ./examples/deadletter -topic payments -dead payments-dead
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

var (
	group = flag.String("group", "deadletter", "the consumer group")
	topic = flag.String("topic", "payments", "the topic to read")
	dead  = flag.String("dead", "payments-dead", "the topic for records that fail")
)

func main() {
	flag.Parse()
	if err := run(context.Background(), strings.Split(os.Getenv("KAFKA_BROKERS"), ",")); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, brokers []string) (err error) {
	c, err := kloop.NewConsumer(brokers, kloop.WithGroup(*group))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()

	cfg := sarama.NewConfig()
	cfg.Producer.RequiredAcks, cfg.Producer.Return.Successes = sarama.WaitForAll, true
	producer, err := sarama.NewSyncProducer(brokers, cfg)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, producer.Close()) }()

	signalled, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(signalled, func() { _ = c.Close() })

	sub, err := c.Subscribe(ctx, []string{*topic})
	if err != nil {
		return err
	}
	return sub.Run(ctx, charge,
		kloop.WithWorkers(16), kloop.WithOrder(kloop.OrderByKey),
		kloop.WithRetry(3, 100*time.Millisecond, 5*time.Second),
		// Nil makes the record done. If the write fails, Run ends and the record is kept.
		kloop.WithOnFailure(func(_ context.Context, rec kloop.Record, cause error) error {
			_, _, err := producer.SendMessage(deadLetter(rec, cause))
			return err
		}))
}

// charge stands for work that can fail. It wants a value that is a number.
func charge(_ context.Context, rec kloop.Record) error {
	cents, err := strconv.Atoi(string(rec.Value))
	if err != nil {
		fmt.Printf("failed %s\n", rec.Key)
		return err
	}
	fmt.Printf("charged %s %d\n", rec.Key, cents)
	return nil
}

// deadLetter copies a record, and adds where it came from and why it failed.
func deadLetter(rec kloop.Record, cause error) *sarama.ProducerMessage {
	msg := &sarama.ProducerMessage{Topic: *dead, Key: sarama.ByteEncoder(rec.Key), Value: sarama.ByteEncoder(rec.Value)}
	for _, h := range rec.Headers {
		msg.Headers = append(msg.Headers, sarama.RecordHeader{Key: []byte(h.Key), Value: h.Value})
	}
	msg.Headers = append(msg.Headers,
		sarama.RecordHeader{Key: []byte("origin"), Value: fmt.Appendf(nil, "%s/%d@%d", rec.Topic, rec.Partition, rec.Offset)},
		sarama.RecordHeader{Key: []byte("error"), Value: []byte(cause.Error())})
	return msg
}
