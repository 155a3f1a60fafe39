package kloopotel

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/semconv/v1.45.0/messagingconv"

	"github.com/kloop/kloop"
)

const (
	changeKey = attribute.Key("kloop.rebalance.change")
	causeKey  = attribute.Key("kloop.gap.cause")
)

var (
	// operationBuckets are those that the conventions advise.
	operationBuckets = metric.WithExplicitBucketBoundaries(.005, .01, .025, .05, .075, .1, .25, .5, .75, 1, 2.5, 5, 7.5, 10)
	// rebalanceBuckets reach the default max poll interval, which bounds a revocation.
	rebalanceBuckets = metric.WithExplicitBucketBoundaries(.01, .05, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 120, 300)
)

type instruments struct {
	records, bytes, moved, refused, gaps, skipped metric.Int64Counter
	commits, processing, rebalances               metric.Float64Histogram
	lag, buffered, partitions, ready              metric.Int64ObservableGauge
	blockerOffset, blockerAttempts                metric.Int64ObservableGauge
	outcomes                                      metric.Int64Counter
	held                                          metric.Int64ObservableGauge
	behind, blockerDuration                       metric.Float64ObservableGauge
}

func (in *instruments) create(meter metric.Meter) error {
	var errs []error
	counter := func(name, unit, description string) metric.Int64Counter {
		instrument, err := meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return instrument
	}
	seconds := func(name, description string, buckets metric.HistogramOption) metric.Float64Histogram {
		instrument, err := meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description), buckets)
		errs = append(errs, err)
		return instrument
	}
	gauge := func(name, unit, description string) metric.Int64ObservableGauge {
		instrument, err := meter.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description))
		errs = append(errs, err)
		return instrument
	}
	secondsGauge := func(name, description string) metric.Float64ObservableGauge {
		instrument, err := meter.Float64ObservableGauge(name, metric.WithUnit("s"), metric.WithDescription(description))
		errs = append(errs, err)
		return instrument
	}
	var (
		consumed  messagingconv.ClientConsumedMessages
		operation messagingconv.ClientOperationDuration
		process   messagingconv.ProcessDuration
	)
	*in = instruments{
		records:    counter(consumed.Name(), consumed.Unit(), consumed.Description()),
		commits:    seconds(operation.Name(), operation.Description(), operationBuckets),
		processing: seconds(process.Name(), process.Description(), operationBuckets),

		bytes:      counter("kloop.consumed.size", "By", "Size of the keys and values that were delivered to the application."),
		rebalances: seconds("kloop.rebalance.duration", "Duration of a change of the assignment.", rebalanceBuckets),
		moved:      counter("kloop.rebalance.partitions", "{partition}", "Partitions that were assigned, revoked or lost."),
		refused:    counter("kloop.marks.refused", "{message}", "Records that were marked after their lease had ended."),
		gaps:       counter("kloop.gaps", "{gap}", "Jumps of a partition's position."),
		skipped:    counter("kloop.gap.skipped", "{offset}", "Offsets that forward jumps passed over."),

		outcomes: counter("kloop.share.outcomes", "{message}", "Deliveries in a share group that have ended, by outcome."),
		held:     gauge("kloop.share.held", "{message}", "Records that are locked to the share consumer and not finished."),

		lag:        gauge("kloop.lag", "{offset}", "Distance from the oldest record that is not done to the end of the partition."),
		buffered:   gauge("kloop.buffer.usage", "By", "Fetched data that counts against the buffer budget."),
		partitions: gauge("kloop.partitions", "{partition}", "Partitions that the consumer owns."),
		ready:      gauge("kloop.ready", "{consumer}", "1 if the consumer's status is ready, else 0."),

		behind:          secondsGauge("kloop.behind", "Age of the partition's oldest record that is not done."),
		blockerDuration: secondsGauge("kloop.blocker.duration", "Time for which Run has been trying or holding that record."),
		blockerAttempts: gauge("kloop.blocker.attempts", "{attempt}", "Calls of the handler for that record."),
		blockerOffset:   gauge("kloop.blocker.offset", "{offset}", "Offset of that record."),
	}
	return errors.Join(errs...)
}

// Hooks returns the hooks that count records, bytes, commits, rebalances, refused
// marks, gaps and the outcomes in a share group.
func (t *Telemetry) Hooks() kloop.Hooks {
	ctx := context.Background()
	return kloop.Hooks{
		OnRecords: func(tp kloop.TopicPartition, records, bytes int) {
			attrs := t.partitionAttributes(tp, semconv.MessagingOperationName("poll"))
			t.records.Add(ctx, int64(records), attrs)
			t.bytes.Add(ctx, int64(bytes), attrs)
		},
		OnCommit: func(took time.Duration, err error) {
			attrs := []attribute.KeyValue{semconv.MessagingOperationName("commit"), semconv.MessagingOperationTypeSettle}
			if err != nil {
				attrs = append(attrs, errorType(err))
			}
			t.commits.Record(ctx, took.Seconds(), t.attributes(attrs...))
		},
		OnRebalance: func(r kloop.Rebalance) {
			t.rebalances.Record(ctx, r.Took.Seconds(), t.attributes())
			t.moved.Add(ctx, int64(r.Assigned), t.attributes(changeKey.String("assigned")))
			t.moved.Add(ctx, int64(r.Revoked), t.attributes(changeKey.String("revoked")))
			t.moved.Add(ctx, int64(r.Lost), t.attributes(changeKey.String("lost")))
		},
		OnRefusedMark: func(tp kloop.TopicPartition, records int) {
			t.refused.Add(ctx, int64(records), t.partitionAttributes(tp))
		},
		OnShareOutcome: func(tp kloop.TopicPartition, outcome kloop.ShareOutcome, records int) {
			t.outcomes.Add(ctx, int64(records), t.partitionAttributes(tp, outcomeKey.String(string(outcome))))
		},
		OnGap: func(gap kloop.Gap) {
			attrs := t.partitionAttributes(gap.TopicPartition, causeKey.String(cmp.Or(sentinelName(gap.Cause), "_OTHER")))
			t.gaps.Add(ctx, 1, attrs)
			t.skipped.Add(ctx, max(gap.To-gap.From, 0), attrs)
		},
	}
}

// Observe reports lag, blockers, buffer use, the number of partitions and readiness from
// [kloop.Consumer.Status] at each collection, which costs no request. A closed
// consumer is reported as not ready until the registration is unregistered.
func (t *Telemetry) Observe(c *kloop.Consumer) (metric.Registration, error) {
	if c == nil {
		return nil, errors.New("kloopotel: the consumer is nil")
	}
	registration, err := t.meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		status, err := c.Status(ctx)
		if err != nil && !errors.Is(err, kloop.ErrClosed) {
			return err
		}
		common, ready := t.attributes(), int64(0)
		if status.Ready {
			ready = 1
		}
		o.ObserveInt64(t.ready, ready, common)
		o.ObserveInt64(t.buffered, int64(status.BufferedBytes), common)
		o.ObserveInt64(t.partitions, int64(len(status.Partitions)), common)
		for _, p := range status.Partitions {
			t.observePartition(o, p)
		}
		return nil
	}, t.ready, t.buffered, t.partitions, t.lag, t.behind, t.blockerDuration, t.blockerAttempts, t.blockerOffset)
	if err != nil {
		return nil, fmt.Errorf("kloopotel: %w", err)
	}
	return registration, nil
}

// observePartition leaves out a blocker's key and error, which are the application's
// data and have no bound on their number.
func (t *Telemetry) observePartition(o metric.Observer, p kloop.PartitionStatus) {
	attrs := t.partitionAttributes(p.TopicPartition)
	if p.Lag >= 0 {
		o.ObserveInt64(t.lag, p.Lag, attrs)
		o.ObserveFloat64(t.behind, p.Behind.Seconds(), attrs)
	}
	if b := p.Blocker; b != nil {
		o.ObserveFloat64(t.blockerDuration, time.Since(b.Since).Seconds(), attrs)
		o.ObserveInt64(t.blockerAttempts, int64(b.Attempts), attrs)
		o.ObserveInt64(t.blockerOffset, b.Offset, attrs)
	}
}
