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

// unwoundError is the outcome of a handler that did not return.
type unwoundError struct{}

func (unwoundError) Error() string     { return "the handler panicked or ended its goroutine" }
func (unwoundError) ErrorType() string { return "panic" }

// Handler wraps a handler for [kloop.Subscription.Run], or for a loop body to
// call, so that each call is a process span as [Telemetry.Start] makes it. A panic
// ends the span as failed and goes on. Nil gives nil, which Run refuses.
func (t *Telemetry) Handler(handle func(context.Context, kloop.Record) error) func(context.Context, kloop.Record) error {
	if handle == nil {
		return nil
	}
	return func(ctx context.Context, rec kloop.Record) (err error) {
		ctx, end := t.Start(ctx, rec)
		err = unwoundError{}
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
	name, shared := "process", make([]attribute.KeyValue, 0, len(t.common)+5)
	shared = append(append(shared, t.common...), semconv.MessagingOperationName("process"))
	if len(recs) > 0 && !slices.ContainsFunc(recs, func(r kloop.Record) bool { return r.Topic != recs[0].Topic }) {
		name += " " + recs[0].Topic
		shared = append(shared, semconv.MessagingDestinationName(recs[0].Topic))
		if !slices.ContainsFunc(recs, func(r kloop.Record) bool { return r.Partition != recs[0].Partition }) {
			shared = append(shared, partitionID(recs[0].Partition))
		}
	}

	own := append(make([]attribute.KeyValue, 0, 3), semconv.MessagingOperationTypeProcess)
	var links []trace.Link
	if len(recs) == 1 {
		own = append(own, semconv.KafkaOffsetKey.Int64(recs[0].Offset))
		if recs[0].Value == nil {
			own = append(own, semconv.KafkaMessageTombstone(true))
		}
		origin := t.origin(&recs[0])
		ctx, links = withBaggage(ctx, baggage.FromContext(origin)), appendLink(origin, links)
	} else {
		own = append(own, semconv.MessagingBatchMessageCount(len(recs)))
		for i := range recs {
			rec := &recs[i]
			links = appendLink(t.origin(rec), links,
				semconv.MessagingDestinationName(rec.Topic), partitionID(rec.Partition), semconv.KafkaOffsetKey.Int64(rec.Offset))
		}
	}

	began := time.Now()
	ctx, span := t.tracer.Start(ctx, name, trace.WithSpanKind(trace.SpanKindConsumer),
		trace.WithAttributes(shared...), trace.WithAttributes(own...), trace.WithLinks(links...))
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

// origin is the producer's context. It starts empty, or a record without headers
// would link to the caller's own span.
func (t *Telemetry) origin(rec *kloop.Record) context.Context {
	if len(rec.Headers) == 0 {
		return context.Background()
	}
	return t.propagator.Extract(context.Background(), headers(rec.Headers))
}

func appendLink(origin context.Context, links []trace.Link, attrs ...attribute.KeyValue) []trace.Link {
	if link := trace.LinkFromContext(origin, attrs...); link.SpanContext.IsValid() {
		return append(links, link)
	}
	return links
}

// withBaggage lays a record's baggage over that of ctx.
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

// Get returns the key's last value, since a forwarder appends its own.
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
