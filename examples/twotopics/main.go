// Twotopics reads two topics as one member of a group, and stops one first. It
// runs the jobs of one topic, and cancels a running job when its key appears in
// the other. On SIGTERM it takes no more jobs, but goes on reading cancellations
// until the running jobs have ended.
//
// A job's key is its name, and its value is how long it takes, such as 90s. The
// topics have the same number of partitions.
//
//	KAFKA_BROKERS=localhost:9092 go run ./examples/twotopics -jobs jobs -cancels cancels
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop"
)

var (
	group        = flag.String("group", "twotopics", "the consumer group")
	jobsTopic    = flag.String("jobs", "jobs", "the topic of jobs")
	cancelsTopic = flag.String("cancels", "cancels", "the topic of cancellations")
)

func main() {
	flag.Parse()
	// Range gives a member the same partition numbers in both topics.
	c, err := kloop.NewConsumer([]string{os.Getenv("KAFKA_BROKERS")},
		kloop.WithGroup(*group), kloop.WithStrategies(sarama.NewBalanceStrategyRange()))
	if err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(run(context.Background(), c), c.Close()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, c *kloop.Consumer) error {
	cancels, err := c.Subscribe(ctx, []string{*cancelsTopic})
	if err != nil {
		return err
	}
	jobs, err := c.Subscribe(ctx, []string{*jobsTopic})
	if err != nil {
		return err
	}

	ending, end := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	defer end()
	context.AfterFunc(ending, func() {
		if jobs.Stop(ctx) == nil {
			log.Print("taking no more jobs")
		}
	})

	b := &board{running: map[string]context.CancelFunc{}}
	cancelsErr := make(chan error)
	go func() {
		err := cancels.Run(ctx, b.cancel)
		end()
		cancelsErr <- err
	}()
	err = jobs.Run(ctx, b.work, kloop.WithWorkers(8), kloop.WithOrder(kloop.OrderByKey))
	return errors.Join(err, cancels.Stop(ctx), <-cancelsErr)
}

// board knows the running jobs by name.
type board struct {
	mu      sync.Mutex
	running map[string]context.CancelFunc
}

func (b *board) work(ctx context.Context, rec kloop.Record) error {
	name := string(rec.Key)
	takes, err := time.ParseDuration(string(rec.Value))
	if err != nil {
		return err
	}
	job, cancel := context.WithCancel(ctx)
	defer cancel()
	defer b.add(name, cancel)()

	fmt.Println("started", name)
	select {
	case <-time.After(takes):
		fmt.Println("finished", name)
	case <-job.Done():
		fmt.Println("cancelled", name)
	}
	return ctx.Err() // not nil if the partition was taken away: its next owner runs the job
}

func (b *board) add(name string, cancel context.CancelFunc) (remove func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.running[name] = cancel
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.running, name)
	}
}

func (b *board) cancel(_ context.Context, rec kloop.Record) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if cancel, ok := b.running[string(rec.Key)]; ok {
		cancel()
	}
	return nil
}
