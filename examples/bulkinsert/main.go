// Bulkinsert collects records in a buffer of its own and writes them many at a
// time. It flushes in OnRevoked, so that neither a rebalance nor a shutdown makes
// another member insert the same rows. Where a slice of records is all the buffer
// that you need, Subscription.Batches does this with no listener.
//
//	KAFKA_BROKERS=localhost:9092 go run ./examples/bulkinsert -topic clicks
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/kloop/kloop"
)

var (
	group = flag.String("group", "bulkinsert", "the consumer group")
	topic = flag.String("topic", "clicks", "the topic to read")
	rows  = flag.Int("rows", 1000, "flush once this many rows are waiting")
	every = flag.Duration("every", 5*time.Second, "flush at least this often")
)

func main() {
	flag.Parse()
	c, err := kloop.NewConsumer([]string{os.Getenv("KAFKA_BROKERS")}, kloop.WithGroup(*group))
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err = (&loader{consumer: c}).run(ctx)
	stop()
	// Close runs OnRevoked here, with a context that the signal has not ended.
	if err := errors.Join(err, c.Close()); err != nil {
		log.Fatal(err)
	}
}

// loader needs no lock: callbacks run on the goroutine that polls or closes.
type loader struct {
	consumer *kloop.Consumer
	waiting  []kloop.Record
}

func (l *loader) run(ctx context.Context) error {
	sub, err := l.consumer.Subscribe(ctx, []string{*topic}, kloop.WithManualMarks(), kloop.WithListener(kloop.Listener{
		OnRevoked: func(ctx context.Context, _ []kloop.TopicPartition) error { return l.flush(ctx) },
	}))
	for err == nil {
		if err = l.fill(ctx, sub); ctx.Err() != nil {
			return nil
		}
		if err == nil {
			err = l.flush(context.WithoutCancel(ctx))
		}
	}
	return err
}

// fill polls until enough rows are waiting, or the time is up.
func (l *loader) fill(ctx context.Context, sub *kloop.Subscription) error {
	ctx, cancel := context.WithTimeout(ctx, *every)
	defer cancel()
	for len(l.waiting) < *rows {
		recs, err := sub.Poll(ctx)
		if err != nil {
			if errors.Is(err, ctx.Err()) {
				return nil
			}
			return err
		}
		l.waiting = append(l.waiting, recs...)
		log.Printf("%d rows are waiting", len(l.waiting))
	}
	return nil
}

func (l *loader) flush(ctx context.Context) error {
	// A partition that was lost has a new owner, which reads these records again.
	recs := slices.DeleteFunc(l.waiting, func(rec kloop.Record) bool { return !l.consumer.Owns(rec) })
	l.waiting = nil
	if len(recs) == 0 {
		return nil
	}
	if err := insert(recs); err != nil {
		return err
	}
	if err := l.consumer.Commit(ctx, recs...); !errors.Is(err, kloop.ErrNotAssigned) {
		return err
	}
	return nil
}

// insert stands for one statement that writes many rows.
func insert(recs []kloop.Record) error {
	var statement []byte
	for _, rec := range recs {
		statement = fmt.Appendf(statement, "%d@%d %s\n", rec.Partition, rec.Offset, rec.Value)
	}
	_, err := os.Stdout.Write(statement)
	return err
}
