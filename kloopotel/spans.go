package kloopotel

import (
	"context"
	"slices"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/kloop/kloop"
)

// panicError is recorded for a handler that did not return.
type panicError struct{}

func (panicError) Error() string     { return "the handler panicked or ended its goroutine" }
func (panicError) ErrorType() string { return "panic" }

// Handler wraps a handler so that each call gets a process span from [Telemetry.Start].
// Pass the result to [kloop.Subscription.Run], or call it in a loop. A panic marks the
// span as failed and is not recovered. If handle is nil, so is the result.
func (t *Telemetry) Handler(handle func(context.Context, kloop.Record) error) func(context.Context, kloop.Record) error {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, rec kloop.Record) (err error) {
		ctx, end := t.Start(ctx, rec)
		err = panicError{}
		defer func() { end(err) }()
		return handle(ctx, rec)
	}
}

// Start begins a process span for a record or a batch. The span is a child of the
// one in ctx, if any, and links to the producer's span of each record whose
// headers name one. A single record's baggage is added to the returned context.
//
// Call end once, with the outcome. It also records messaging.process.duration.
func (t *Telemetry) Start(ctx context.Context, recs ...kloop.Record) (_ context.Context, end func(error)) {
	name := "process"
	shared := make([]attribute.KeyValue, 0, len(t.common)+5) // for both the span and the metric
	shared = append(shared, t.common...)
	shared = append(shared, semconv.MessagingOperationName("process"))
	if len(recs) > 0 && !slices.ContainsFunc(recs, func(r kloop.Record) bool { return r.Topic != recs[0].Topic }) {
		name += " " + recs[0].Topic
		shared = append(shared, semconv.MessagingDestinationName(recs[0].Topic))
		if !slices.ContainsFunc(recs, func(r kloop.Record) bool { return r.Partition != recs[0].Partition }) {
			shared = append(shared, partitionID(recs[0].Partition))
		}
	}

	spanOnly := append(make([]attribute.KeyValue, 0, 3), semconv.MessagingOperationTypeProcess)
	var links []trace.Link
	if len(recs) == 1 {
		spanOnly = append(spanOnly, semconv.KafkaOffsetKey.Int64(recs[0].Offset))
		if recs[0].Value == nil {
			spanOnly = append(spanOnly, semconv.KafkaMessageTombstone(true))
		}
		if deliveries := recs[0].Deliveries(); deliveries > 0 {
			spanOnly = append(spanOnly, deliveriesKey.Int(deliveries))
		}
		producer := t.producerContext(&recs[0])
		ctx = withBaggage(ctx, baggage.FromContext(producer))
		links = appendLink(producer, links)
	} else {
		spanOnly = append(spanOnly, semconv.MessagingBatchMessageCount(len(recs)))
		for i := range recs {
			rec := &recs[i]
			links = appendLink(t.producerContext(rec), links,
				semconv.MessagingDestinationName(rec.Topic), partitionID(rec.Partition), semconv.KafkaOffsetKey.Int64(rec.Offset))
		}
	}

	began := time.Now()
	ctx, span := t.tracer.Start(ctx, name, trace.WithSpanKind(trace.SpanKindConsumer),
		trace.WithAttributes(shared...), trace.WithAttributes(spanOnly...), trace.WithLinks(links...))
	return ctx, func(err error) {
		if err != nil {
			failure := errorType(err)
			shared = append(shared, failure)
			span.SetAttributes(failure)
			span.SetStatus(codes.Error, err.Error())
		}
		if t.processing.Enabled(ctx) {
			t.processing.Record(ctx, time.Since(began).Seconds(), metric.WithAttributes(shared...))
		}
		span.End()
	}
}

// producerContext reads the producer's trace context from a record's headers. It starts
// from an empty context, since a record without one must not link to the caller's span.
func (t *Telemetry) producerContext(rec *kloop.Record) context.Context {
	if len(rec.Headers) == 0 {
		return context.Background()
	}
	return t.propagator.Extract(context.Background(), headers(rec.Headers))
}

func appendLink(producer context.Context, links []trace.Link, attrs ...attribute.KeyValue) []trace.Link {
	if link := trace.LinkFromContext(producer, attrs...); link.SpanContext.IsValid() {
		return append(links, link)
	}
	return links
}

// withBaggage adds a record's baggage to ctx. Where both have a key, the record's value wins.
func withBaggage(ctx context.Context, carried baggage.Baggage) context.Context {
	if carried.Len() == 0 {
		return ctx
	}
	merged := baggage.FromContext(ctx)
	for _, member := range carried.Members() {
		merged, _ = merged.SetMember(member) // a member of valid baggage is valid
	}
	return baggage.ContextWithBaggage(ctx, merged)
}

// headers is a read-only propagation.TextMapCarrier.
type headers []kloop.Header

// Get returns the key's last value, since a service that forwards a record appends its own.
func (h headers) Get(key string) string {
	for _, header := range slices.Backward(h) {
		if header.Key == key {
			return string(header.Value)
		}
	}
	return ""
}

func (h headers) Keys() []string {
	keys := make([]string, len(h))
	for i, header := range h {
		keys[i] = header.Key
	}
	return keys
}

func (headers) Set(string, string) {}
