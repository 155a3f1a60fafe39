package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"

	"github.com/kloop/kloop/bench/internal/job"
)

// scenario is a measurement other than a workload's rounds.
type scenario struct {
	name string
	run  func(*bench, context.Context, broker, *figures) error
	// fakeOnly marks those that measure the client alone, on 10,000 partitions.
	fakeOnly bool
}

var scenarios = []scenario{
	{"handover", (*bench).handover, false},
	{"close", (*bench).closing, false},
	{"idle", (*bench).idle, false},
	{"links", (*bench).links, false},
	{"stall", (*bench).stall, true},
	{"growth", (*bench).growth, true},
}

const (
	// handoverTick is how often each partition gets a record in a handover.
	handoverTick = 20 * time.Millisecond
	// budget is kloop's default for WithBufferBytes.
	budget = 64 * mib
	// bombBytes is the decompressed size of a batch that compresses 1,000 to 1.
	bombBytes = 8 * mib
)

var (
	stalls = []workload{
		{name: "stall, 1,000 partitions", value: 1000, partitions: 1000},
		{name: "stall, 10,000 partitions", value: 1000, partitions: 10_000},
		{name: "stall, 1,000 partitions, 1,000 to 1", value: bombBytes, partitions: 1000, codec: zstdCodec},
		{name: "stall, 10,000 partitions, 1,000 to 1", value: bombBytes, partitions: 10_000, codec: zstdCodec},
	}
	growthBase       = workload{name: "growth", records: 100_000, value: 100, partitions: 1000}
	growthPartitions = workload{name: "growth in partitions", records: 100_000, value: 100, partitions: 10_000}
	growthRecords    = workload{name: "growth in records", records: 1_000_000, value: 100, partitions: 1000}
)

// settle is long enough for a new member's extra heartbeats to have ended.
func (p plan) settle() time.Duration { return p.heartbeat * 3 / 2 }

func (b *bench) handover(ctx context.Context, on broker, out *figures) error {
	t, err := newTopic(ctx, on, workload{value: 100, partitions: 4})
	if err != nil {
		return err
	}
	defer t.close()
	t.stamp = true
	if err := t.fill(ctx, 1); err != nil {
		return err
	}
	members, ctx := errgroup.WithContext(ctx)
	launch := func(c client, protocol job.Protocol, trials int) {
		spec := t.job(job.Handover)
		spec.Protocol, spec.Trials, spec.Heartbeat, spec.Settle = protocol, trials, b.plan.heartbeat, b.plan.settle()
		members.Go(func() error {
			if _, real := on.(kafka); real {
				for i := range trials {
					if err := t.setHeartbeat(ctx, spec.Nth(i).Group, spec.Heartbeat); err != nil {
						return fmt.Errorf("set the heartbeat interval: %w", err)
					}
				}
			}
			res, err := b.run(ctx, c, spec, nil)
			if err != nil {
				return fmt.Errorf("%s: %w", protocol, err)
			}
			for _, mv := range res.Moves {
				out.add(string(protocol), c.name, gapMillis, millis(mv.Gap))
				out.add(string(protocol), c.name, joinMillis, millis(mv.Joining))
				out.add(string(protocol), c.name, quietMillis, millis(mv.Quiet))
				out.add(string(protocol), c.name, stayMillis, millis(mv.Staying))
				out.add(string(protocol), c.name, repeated, float64(mv.Repeated))
			}
			return nil
		})
	}
	for _, c := range b.among(kloop, franz) {
		launch(c, job.KIP848, b.plan.trials)
	}
	for _, c := range b.among(kloop) {
		launch(c, job.Cooperative, (b.plan.trials+2)/3)
	}
	ended := make(chan error, 1)
	go func() { ended <- members.Wait() }()
	tick := time.NewTicker(handoverTick)
	defer tick.Stop()
	for {
		select {
		case err := <-ended:
			return err
		case <-tick.C:
			if err := t.fill(ctx, 1); err != nil && ctx.Err() == nil {
				return err
			}
		}
	}
}

// smallTopic returns a topic with a few records in each of 12 partitions.
func smallTopic(ctx context.Context, on broker) (*topic, error) {
	t, err := newTopic(ctx, on, workload{value: 100, partitions: 12})
	if err != nil {
		return nil, err
	}
	if err := t.fill(ctx, 10); err != nil {
		t.close()
		return nil, err
	}
	return t, nil
}

func (b *bench) closing(ctx context.Context, on broker, out *figures) error {
	t, err := smallTopic(ctx, on)
	if err != nil {
		return err
	}
	defer t.close()
	for _, c := range b.among(kloop, franz) {
		spec := t.job(job.Close)
		spec.Trials = b.plan.trials
		res, err := b.read(ctx, c, t, spec, nil)
		if err != nil {
			return err
		}
		for _, d := range res.Times {
			out.add("close", c.name, closeMillis, millis(d))
		}
	}
	return nil
}

// idle runs its processes side by side, since they mostly wait.
func (b *bench) idle(ctx context.Context, on broker, out *figures) error {
	t, err := smallTopic(ctx, on)
	if err != nil {
		return err
	}
	defer t.close()
	idlers := b.among(kloop, franz, franzTuned)
	all, ctx := errgroup.WithContext(ctx)
	for range b.plan.rounds {
		for _, c := range shuffled(idlers) {
			spec := t.job(job.Idle)
			spec.Settle, spec.Duration = b.plan.settle(), 2*b.plan.heartbeat
			all.Go(func() error {
				res, err := b.read(ctx, c, t, spec, nil)
				if err == nil {
					out.add("idle", c.name, idleMicros, float64(res.CPU.Microseconds())/res.Wall.Seconds())
				}
				return err
			})
			// Apart, so that one's wake-up does not warm the machine for the next.
			time.Sleep(job.FetchWait / time.Duration(b.plan.rounds*len(idlers)))
		}
	}
	return all.Wait()
}

func (b *bench) stall(ctx context.Context, on broker, out *figures) error {
	for _, w := range stalls {
		if err := b.stallOn(ctx, on, b.plan.size(w), out); err != nil {
			return err
		}
	}
	return nil
}

// stallOn offers twice the budget, as copies of one batch.
func (b *bench) stallOn(ctx context.Context, on broker, w workload, out *figures) error {
	t, err := newTopic(ctx, on, w)
	if err != nil {
		return err
	}
	defer t.close()
	batch, inflated, err := t.stallBatch()
	if err != nil {
		return err
	}
	for size := 0; size < 2*budget/b.plan.shrink; size += len(batch) * w.partitions {
		if err := t.writeFirst(ctx, t.partitions, func(int) ([]byte, error) { return batch, nil }); err != nil {
			return err
		}
	}
	for _, c := range b.among(kloop, kloopReuse) {
		spec := t.job(job.Stall)
		spec.Duration = b.plan.level
		res, err := b.run(ctx, c, spec, nil)
		if err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
		out.add(w.name, c.name, heapMiB, float64(res.LiveHeap)/mib)
		out.add(w.name, c.name, batchMiB, float64(inflated)/mib)
	}
	return nil
}

// stallBatch returns a batch of about 8 KB, and its size when decompressed.
func (t *topic) stallBatch() (batch []byte, inflated int, err error) {
	if t.codec == plain {
		batch, err = t.batch(0, 8)
		return batch, 0, err
	}
	value := make([]byte, t.value)
	_, _ = rand.Read(value[:len(value)/1400]) // never fails
	records := appendRecord(nil, &kmsg.Record{Value: value})
	if batch, err = t.seal(records, 1); err == nil && len(records) < 1000*len(batch) {
		err = errors.New("the batch compresses less than 1,000 to 1")
	}
	return batch, len(records), err
}

func (b *bench) growth(ctx context.Context, on broker, out *figures) error {
	var topics []*topic
	for _, w := range []workload{growthBase, growthPartitions, growthRecords} {
		t, err := newTopic(ctx, on, b.plan.size(w))
		if err != nil {
			return err
		}
		defer t.close()
		if err := t.fill(ctx, t.records/t.partitions); err != nil {
			return err
		}
		topics = append(topics, t)
	}
	return b.rounds(ctx, b.among(kloop), topics, out)
}
