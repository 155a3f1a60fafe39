package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/kloop/kloop"
)

const (
	demoPartitions = 6
	// recordsPerStep is how many records are read between two steps of the demo.
	recordsPerStep = 1500
	// stepTimeout covers a few heartbeats at a broker's default of 5 s.
	stepTimeout = time.Minute
)

func demoCommand(std streams) *cobra.Command {
	var brokers []string
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Hand partitions between two consumers, and check every record",
		Long: `Produce records while consumer A reads them and consumer B joins and closes.
Show each assignment and handover, then check what was read against what was
produced. The exit status is 1 if a record was missed, repeated or altered.

With --brokers, the demo makes a topic and a group of its own on that cluster
and deletes both afterwards. It connects without TLS or SASL.`,
		Example: `  kloop demo
  kloop demo --brokers localhost:9092`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("brokers") && len(brokers) == 0 {
				return usagef("--brokers is empty; leave it out to use the embedded cluster")
			}
			return runDemo(cmd.Context(), brokers, std)
		},
	}
	cmd.Flags().StringSliceVarP(&brokers, "brokers", "b", nil, "use the cluster at these `addresses`, not the embedded one")
	return cmd
}

type demo struct {
	std     streams
	cluster *demoCluster
	ledger  *ledger
	started time.Time

	mu     sync.Mutex
	owners map[int32]string // who had each partition last
}

func runDemo(ctx context.Context, brokers []string, std streams) error {
	d := &demo{std: std, ledger: newLedger(), started: time.Now(), owners: map[int32]string{}}
	var err error
	if d.cluster, err = openDemoCluster(ctx, brokers); err != nil {
		return err
	}
	defer func() {
		if err := d.cluster.close(); err != nil {
			std.note("%v", err)
		}
	}()
	d.say("created topic %s with %d partitions on %s", d.cluster.name, demoPartitions, d.cluster.place)

	tasks, tasksCtx := errgroup.WithContext(ctx)
	tasks.Go(func() error { return d.play(tasksCtx, tasks) })
	err = tasks.Wait()
	if ctx.Err() != nil {
		return errors.New("interrupted before the check")
	}
	counts := d.ledger.count()
	fmt.Fprintf(std.out, "\n%v\n", counts)
	if err = errors.Join(err, counts.check()); err == nil {
		fmt.Fprintln(std.out, "ok: every record was read exactly once, in order")
	}
	return err
}

// play is the demo's script. The producer and the readers run as tasks.
func (d *demo) play(ctx context.Context, tasks *errgroup.Group) error {
	if err := d.cluster.produce(ctx, d.ledger); err != nil {
		return err
	}
	flowing, stopFlow := context.WithCancel(ctx)
	defer stopFlow()
	flowEnded := make(chan struct{})
	tasks.Go(func() error {
		defer close(flowEnded)
		for tick := time.Tick(10 * time.Millisecond); flowing.Err() == nil; <-tick {
			if err := d.cluster.produce(ctx, d.ledger); err != nil {
				return err
			}
		}
		return nil
	})

	a, err := d.join(ctx, tasks, "A")
	if err != nil {
		return err
	}
	defer a.Close()
	if err := d.awaitRecords(ctx, "A"); err != nil {
		return err
	}
	if status, err := a.Status(ctx); err == nil {
		d.say("the group uses the %v protocol", status.Protocol)
	}

	b, err := d.join(ctx, tasks, "B")
	if err != nil {
		return err
	}
	defer b.Close()
	if err := d.awaitRecords(ctx, "B"); err != nil {
		return err
	}
	d.say("B closes while it is reading")
	if err := b.Close(); err != nil {
		return err
	}
	if err := d.await(ctx, "A to read every partition again", func() bool { return d.ledger.lastReadBy("A") == demoPartitions }); err != nil {
		return err
	}
	if err := d.awaitRecords(ctx, "A"); err != nil {
		return err
	}

	stopFlow()
	<-flowEnded
	if err := d.await(ctx, "A to reach the end", d.ledger.atEnd); err != nil {
		return err
	}
	d.say("the producer has stopped, and A closes")
	return a.Close()
}

// join starts a consumer that reads until it is closed.
func (d *demo) join(ctx context.Context, tasks *errgroup.Group, name string) (*kloop.Consumer, error) {
	d.say("%s joins", name)
	consumer, err := kloop.NewConsumer(d.cluster.brokers, kloop.WithGroup(d.cluster.name),
		kloop.WithHeartbeatInterval(demoHeartbeat), d.std.logger(slog.LevelWarn))
	if err != nil {
		return nil, err
	}
	sub, err := consumer.Subscribe(ctx, []string{d.cluster.name}, kloop.WithListener(d.listener(name)))
	if err != nil {
		return nil, errors.Join(err, consumer.Close())
	}
	tasks.Go(func() error {
		for rec, err := range sub.Records(ctx) {
			if err != nil {
				return fmt.Errorf("consumer %s: %w", name, err)
			}
			d.ledger.addRead(name, rec.Partition, rec.Offset, rec.Value)
		}
		return nil
	})
	return consumer, nil
}

func (d *demo) listener(name string) kloop.Listener {
	gone := func(verb string) func(context.Context, []kloop.TopicPartition) error {
		return func(_ context.Context, tps []kloop.TopicPartition) error {
			d.say("  %s %s partitions %v", name, verb, numbers(tps))
			return nil
		}
	}
	return kloop.Listener{
		OnAssigned: func(_ context.Context, tps []kloop.TopicPartition) error {
			d.say("  %s is assigned partitions %v", name, numbers(tps))
			for _, tp := range tps {
				if from := d.swapOwner(tp.Partition, name); cmp.Or(from, name) != name {
					d.say("    partition %d passes from %s to %s at offset %d", tp.Partition, from, name, d.ledger.next(tp.Partition))
				}
			}
			return nil
		},
		OnRevoked: gone("gives up"),
		OnLost:    gone("has lost"),
	}
}

func (d *demo) swapOwner(partition int32, name string) (old string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	old, d.owners[partition] = d.owners[partition], name
	return old
}

func numbers(tps []kloop.TopicPartition) []int32 {
	out := make([]int32, len(tps))
	for i, tp := range tps {
		out[i] = tp.Partition
	}
	return out
}

func (d *demo) awaitRecords(ctx context.Context, name string) error {
	target := d.ledger.readBy(name) + recordsPerStep
	return d.await(ctx, name+" to read", func() bool { return d.ledger.readBy(name) >= target })
}

// await checks done each time that the ledger changes, until it returns true.
func (d *demo) await(ctx context.Context, what string, done func() bool) error {
	timeout := time.After(stepTimeout)
	for !done() {
		select {
		case <-d.ledger.changed:
		case <-timeout:
			return fmt.Errorf("waited %v for %s", stepTimeout, what)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (d *demo) say(format string, args ...any) {
	fmt.Fprintf(d.std.out, "%5.2fs  %s\n", time.Since(d.started).Seconds(), fmt.Sprintf(format, args...))
}
