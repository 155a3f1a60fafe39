package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/kloop/kloop/bench/internal/job"
	"github.com/kloop/kloop/bench/internal/link"
)

// links measures the cases of package link.
func (b *bench) links(ctx context.Context, on broker, out *figures) error {
	if _, real := on.(kafka); real {
		return b.realLinks(ctx, out)
	}
	return b.virtualLinks(ctx, out)
}

func (f *figures) addOutcome(o link.Outcome) {
	if o.QuietDelay > 0 {
		f.add(o.Case, o.Client, probeMillis, millis(o.QuietDelay))
		f.add(o.Case, o.Client, missing, float64(o.Missing))
		return
	}
	bytes := float64(o.Records * link.RecordBytes)
	f.add(o.Case, o.Client, fromFetch, bytes/1e6/o.LastRecord.Sub(o.FirstFetch).Seconds())
	if o.Whole {
		f.add(o.Case, o.Client, fetchedPart, float64(o.Received)/bytes)
	}
	if took := o.LastRecord.Sub(o.FirstRecord); took > 0 {
		f.add(o.Case, o.Client, fromRecord, bytes/1e6/took.Seconds())
	}
}

func (b *bench) virtualLinks(ctx context.Context, out *figures) error {
	file := filepath.Join(b.out, "links.json")
	args := []string{"-out", file, "-cases", b.cases.String(), "-shrink", strconv.Itoa(b.plan.shrink)}
	for _, c := range b.clients {
		args = append(args, c.name)
	}
	if said, err := exec.CommandContext(ctx, filepath.Join(b.bin, "links"), args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%w\n%s", err, said)
	}
	data, err := os.ReadFile(file)
	if err != nil {
		return err
	}
	var outcomes []link.Outcome
	err = json.Unmarshal(data, &outcomes)
	for _, o := range outcomes {
		out.addOutcome(o)
	}
	return err
}

// proxied is a cluster with a second listener, which advertises a proxy's addresses.
type proxied struct {
	kafka
	advertised, listening []string
}

// realLinks starts a cluster of its own, with three nodes.
func (b *bench) realLinks(ctx context.Context, out *figures) (failures error) {
	p, err := withKafka(ctx, "$KAFKA_BROKERS $KAFKA_BROKERS_FAR $KAFKA_LISTEN_FAR $KAFKA_CLASSPATH", "--nodes", "3", "--proxied", "FAR:PLAINTEXT")
	if err != nil {
		return err
	}
	defer p.stop()
	var on proxied
	var plain, advertised, listening string
	if _, err := fmt.Fscanln(p.stdout, &plain, &advertised, &listening, &b.classpath); err != nil {
		return p.failure(fmt.Errorf("start Kafka: %w", err))
	}
	on.plain, _, _ = strings.Cut(plain, ",")
	on.advertised, on.listening = strings.Split(advertised, ","), strings.Split(listening, ",")
	for _, c := range link.Cases {
		if !c.VirtualOnly && b.cases.MatchString(c.String()) && ctx.Err() == nil {
			failures = errors.Join(failures, b.realCase(ctx, on, c, out))
		}
	}
	return failures
}

func (b *bench) realCase(ctx context.Context, on proxied, c link.Case, out *figures) error {
	t, err := newTopic(ctx, on, workload{value: link.RecordBytes, partitions: c.Partitions, brokers: c.Brokers})
	if err != nil {
		return err
	}
	defer t.close()
	if err := t.fillFirst(ctx, c.Behind, max(c.Megabytes*1e6/b.plan.shrink/link.RecordBytes/c.Behind, 1)); err != nil {
		return err
	}
	t.stamp = true
	// A first read, with no link in the way, warms the brokers.
	for _, warmer := range b.among(kloop) {
		if _, err := b.overLinks(ctx, on, link.Case{}, t, warmer); err != nil {
			return fmt.Errorf("%v: %w", c, err)
		}
	}
	for _, reader := range shuffled(b.among(linkClients...)) {
		o, err := b.overLinks(ctx, on, c, t, reader)
		if err != nil {
			return fmt.Errorf("%v: %w", c, err)
		}
		out.addOutcome(o)
		if c.Quiet {
			if err := t.empty(ctx, c.Partitions-1); err != nil {
				return err
			}
		}
	}
	return nil
}

// overLinks has one client read the topic through a proxy.
func (b *bench) overLinks(ctx context.Context, on proxied, c link.Case, t *topic, reader client) (link.Outcome, error) {
	p, err := newProxy(ctx, c.Link, on.advertised, on.listening)
	if err != nil {
		return link.Outcome{}, err
	}
	spec := t.job(job.Link)
	spec.Broker, spec.Handler, spec.Duration, spec.PartitionBytes = on.advertised[0], c.Handler, b.plan.linkFor, job.FarPartitionBytes
	if c.Quiet {
		spec.Trials = link.Probes
	}
	var written []time.Time
	res, err := b.run(ctx, reader, spec, func() error {
		for range spec.Trials {
			time.Sleep(link.ProbeInterval)
			written = append(written, time.Now())
			if err := t.writeOne(ctx, c.Partitions-1); err != nil {
				return err
			}
		}
		return nil
	})
	p.close()
	if err != nil {
		return link.Outcome{}, err
	}
	o := link.Outcome{
		Case: c.String(), Client: reader.name, Records: res.Passes[0].Records, Received: p.network.Received(),
		Whole: res.Passes[0].Records == t.tally(false).Records, FirstFetch: p.firstFetch, FirstRecord: res.First, LastRecord: res.Last,
	}
	for i, at := range written {
		waited := res.Last.Sub(at)
		if i < len(res.Times) {
			waited = res.Times[i]
		}
		o.QuietDelay = max(o.QuietDelay, waited)
	}
	o.Missing = len(written) - len(res.Times)
	return o, nil
}
