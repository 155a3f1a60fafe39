// Exactlyonce copies one topic to another in upper case. Each batch and its
// offsets are committed in one transaction, so a read-committed reader of the
// output sees each input once, however instances crash or stall.
//
//	KAFKA_BROKERS=localhost:9092 go run ./examples/exactlyonce -in words -out shouts -id shouter-1
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

var (
	group   = flag.String("group", "exactlyonce", "the consumer group")
	in      = flag.String("in", "words", "the topic to read")
	out     = flag.String("out", "shouts", "the topic to write")
	id      = flag.String("id", "exactlyonce-1", "the transactional id: one for each instance, kept across restarts")
	session = flag.Duration("session", 45*time.Second, "how long a silent instance keeps its partitions and its transaction")
)

// maxFailures is how many transactions may fail in a row. A rebalance can fail
// one, but a cause that lasts needs an operator.
const maxFailures = 10

func main() {
	flag.Parse()
	if err := run(context.Background(), strings.Split(os.Getenv("KAFKA_BROKERS"), ",")); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, brokers []string) (err error) {
	c, err := kloop.NewConsumer(brokers, kloop.WithGroup(*group), kloop.WithSessionTimeout(*session),
		kloop.WithAutoCommit(0), kloop.WithReadCommitted())
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()

	signalled, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(signalled, func() { _ = c.Close() })

	// This also aborts whatever the last process with this id left open.
	producer, err := newProducer(brokers)
	if err != nil {
		return err
	}
	defer func() { _ = producer.Close() }()

	sub, err := c.Subscribe(ctx, []string{*in})
	if err != nil {
		return err
	}
	failures := 0
	for recs, err := range sub.Batches(ctx, 500, 20*time.Millisecond) {
		if err != nil {
			return err
		}
		err = c.Transact(ctx, producer, recs, func(context.Context) error {
			return producer.SendMessages(shout(recs))
		})
		if err == nil {
			failures = 0
			fmt.Println("committed", len(recs))
			continue
		}
		if failures++; failures == maxFailures {
			return err
		}
		log.Printf("the batch will be read again: %v", err)
		if producer.TxnStatus() != sarama.ProducerTxnFlagReady {
			fresh, err := newProducer(brokers)
			if err != nil {
				return err
			}
			_ = producer.Close()
			producer = fresh
		}
	}
	return nil
}

func newProducer(brokers []string) (sarama.SyncProducer, error) {
	cfg := sarama.NewConfig()
	cfg.Version = sarama.V2_8_0_0 // before 2.5, the broker is not told which member commits
	cfg.Net.MaxOpenRequests = 1
	cfg.Producer.Idempotent, cfg.Producer.RequiredAcks = true, sarama.WaitForAll
	cfg.Producer.Return.Successes = true
	cfg.Producer.Transaction.ID, cfg.Producer.Transaction.Timeout = *id, *session
	return sarama.NewSyncProducer(brokers, cfg)
}

func shout(recs []kloop.Record) []*sarama.ProducerMessage {
	msgs := make([]*sarama.ProducerMessage, len(recs))
	for i, rec := range recs {
		msgs[i] = &sarama.ProducerMessage{Topic: *out, Value: sarama.ByteEncoder(bytes.ToUpper(rec.Value))}
		if rec.Key != nil {
			msgs[i].Key = sarama.ByteEncoder(rec.Key)
		}
	}
	return msgs
}
