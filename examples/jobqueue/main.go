// Jobqueue works through a topic as a queue, in a share group (Kafka 4.2). Start as
// many copies as you like, whatever the number of partitions: each takes only the
// jobs that its workers can start. On SIGTERM it finishes those and leaves.
//
// A job is JSON such as {"name": "resize", "seconds": 2}. A new group starts at the
// end of the topic, so start the program first and produce jobs afterwards.
//
//	KAFKA_BROKERS=localhost:9092 go run ./examples/jobqueue -topic jobs
package main

import (
	"context"
	"encoding/json"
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
	group = flag.String("group", "jobqueue", "the share group")
	topic = flag.String("topic", "jobs", "the topic to read")
)

func main() {
	flag.Parse()
	c, err := kloop.NewShareConsumer([]string{os.Getenv("KAFKA_BROKERS")}, kloop.WithGroup(*group))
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

	err = c.Subscribe(ctx, []string{*topic})
	if err == nil {
		err = c.Run(ctx, work, kloop.WithWorkers(4), kloop.WithRetry(3, time.Second, 10*time.Second))
	}
	// Every Close gives the same result, which names any job that was not acknowledged.
	if err := errors.Join(err, c.Close()); err != nil {
		log.Fatal(err)
	}
}

func work(ctx context.Context, rec kloop.Record) error {
	var job struct {
		Name    string
		Seconds float64
	}
	if err := json.Unmarshal(rec.Value, &job); err != nil {
		return kloop.Permanent(err) // rejected: no member will see it again
	}
	select {
	case <-time.After(time.Duration(job.Seconds * float64(time.Second))): // stands for the work
		_, err := fmt.Printf("%q done on delivery %d\n", job.Name, rec.Deliveries())
		return err
	case <-ctx.Done(): // the lock is lost, and the job goes to another member
		return ctx.Err()
	}
}
