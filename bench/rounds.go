package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"time"

	"github.com/kloop/kloop/bench/internal/job"
)

// probeInterval is the time between the records whose delay is measured.
const probeInterval = time.Millisecond

// measure runs every client on one workload.
func (b *bench) measure(ctx context.Context, on broker, w workload, out *figures) error {
	t, err := newTopic(ctx, on, b.plan.size(w))
	if err != nil {
		return err
	}
	defer t.close()
	if err := t.fill(ctx, t.records/t.partitions); err != nil {
		return err
	}
	readers := b.among(mainClients...)
	if _, real := on.(kafka); real && w.everyClient {
		readers = b.among(clients...)
	}
	if err := b.rounds(ctx, readers, []*topic{t}, out); err != nil || !w.delay {
		return err
	}
	t.stamp = true
	for range b.plan.delayRounds {
		for _, c := range shuffled(readers) {
			// Each round is a new process, in which Java would not be warm.
			if c == floor || c.program == java.program {
				continue
			}
			if err := b.delay(ctx, c, t, out); err != nil {
				return err
			}
		}
	}
	return nil
}

func shuffled[T any](all []T) []T {
	all = slices.Clone(all)
	rand.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	return all
}

// rounds has the clients take turns at reading. Each keeps its process, so that
// its heap is that of a running service. A first round, which is not timed,
// warms clients and broker and checks every byte.
func (b *bench) rounds(ctx context.Context, readers []client, topics []*topic, out *figures) error {
	type turn struct {
		*worker
		*topic
	}
	var turns []turn
	for _, t := range topics {
		for _, c := range readers {
			w, err := b.hire(ctx, c)
			if err != nil {
				return err
			}
			defer w.stop()
			spec := t.job(job.Backlog)
			spec.Deep = true
			if _, err := w.read(t, spec, nil); err != nil {
				return err
			}
			if c.program == java.program {
				spec = t.job(job.Backlog)
				spec.Duration = b.plan.javaWarmUp
				if _, err := w.read(t, spec, nil); err != nil {
					return err
				}
			}
			turns = append(turns, turn{w, t})
		}
	}
	for range b.plan.rounds {
		for _, next := range shuffled(turns) {
			if err := b.backlog(next.worker, next.topic, out); err != nil {
				return err
			}
		}
	}
	return nil
}

func (b *bench) backlog(c *worker, t *topic, out *figures) error {
	spec := t.job(job.Backlog)
	spec.Duration = b.plan.readFor
	if b.profile {
		spec.Profile = filepath.Join(b.out, fmt.Sprintf("%s-%s.prof", t.name, c.name))
	}
	res, err := c.read(t, spec, nil)
	if err != nil {
		return err
	}
	records := float64(res.Passes[0].Records) * float64(len(res.Passes))
	out.add(t.name, c.name, cpuNanos, float64(res.CPU)/records)
	out.add(t.name, c.name, perSecond, records/res.Wall.Seconds())
	if c.program != java.program {
		out.add(t.name, c.name, allocs, float64(res.Allocs)/records)
	}
	out.add(t.name, c.name, peakMiB, float64(res.PeakRSS)/mib)
	out.add(t.name, c.name, goroutines, float64(res.Goroutines))
	return nil
}

// delay writes single records, to one partition after another, while a client
// that has caught up waits for them.
func (b *bench) delay(ctx context.Context, c client, t *topic, out *figures) error {
	if err := t.empty(ctx, 0); err != nil {
		return err
	}
	t.forget()
	if err := t.writeFirst(ctx, t.partitions, func(p int) ([]byte, error) { return t.batch(p, 1) }); err != nil {
		return err
	}
	spec := t.job(job.Delay)
	spec.Deep = true
	for i := range b.plan.probes {
		spec.Counts[i%t.partitions]++
	}
	res, err := b.read(ctx, c, t, spec, func() error {
		tick := time.NewTicker(probeInterval)
		defer tick.Stop()
		for i := range b.plan.probes {
			<-tick.C
			if err := t.writeOne(ctx, i%t.partitions); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	if len(res.Times) != b.plan.probes {
		return fmt.Errorf("%s timed %d records of %d", c.name, len(res.Times), b.plan.probes)
	}
	var delays series
	for _, d := range res.Times[len(res.Times)/10:] { // the first ones warm the process
		delays = append(delays, millis(d))
	}
	out.add(t.name, c.name, delayP50, delays.median())
	out.add(t.name, c.name, delayP99, delays.quantile(0.99))
	return nil
}
