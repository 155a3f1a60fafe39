package kloopotel_test

import (
	"context"
	"fmt"
	"io/fs"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// traceparent is the W3C header of a producer's span in trace n.
func traceparent(n int) []byte { return fmt.Appendf(nil, "00-%032x-%016x-01", n, n) }

func traceID(n int) string { return fmt.Sprintf("%032x", n) }

func traced(topic string, partition int32, n int) kloop.Record {
	return kloop.Record{
		Topic: topic, Partition: partition, Offset: int64(n), Value: []byte{},
		Headers: []kloop.Header{{Key: "traceparent", Value: traceparent(n)}},
	}
}

func TestAHandlersSpanLinksToTheProducer(t *testing.T) {
	kit.Run(t, func(t *testing.T, e *kit.Env) {
		topic, b := e.Topic(1), newBackend(t, e.GroupID)
		e.Produce(topic, cluster.Record{Value: []byte("v"), Headers: []cluster.Header{
			{Key: "traceparent", Value: traceparent(7)}, {Key: "baggage", Value: []byte("tenant=blue")},
		}})
		var seen trace.SpanContext
		sub := e.Subscribe(e.Consumer(), topic, kloop.WithReadToEnd())
		require.NoError(t, sub.Run(e.Context(), b.Handler(func(ctx context.Context, _ kloop.Record) error {
			seen = trace.SpanContextFromContext(ctx)
			assert.Equal(t, "blue", baggage.FromContext(ctx).Member("tenant").Value())
			return nil
		}), kloop.WithWorkers(2)))

		require.Len(t, b.spans.Ended(), 1)
		span := b.spans.Ended()[0]
		require.Equal(t, seen, span.SpanContext())
		require.Equal(t, "process "+topic, span.Name())
		require.Equal(t, trace.SpanKindConsumer, span.SpanKind())
		require.Equal(t, codes.Unset, span.Status().Code)
		require.False(t, span.Parent().IsValid(), "the producer is a link, not the parent")
		require.Len(t, span.Links(), 1)
		require.Equal(t, traceID(7), span.Links()[0].SpanContext.TraceID().String())
		require.Equal(t, map[string]string{
			"messaging.system.name": "kafka", "messaging.operation.name": "process", "messaging.operation.type": "process",
			"messaging.consumer.group.name": e.GroupID, "messaging.destination.name": topic, partitionKey: "0",
			"kafka.offset": "0",
		}, asMap(span.Attributes()))
	})
}

func TestABatchSpanLinksToEachProducerAndNamesOnlyWhatAllShare(t *testing.T) {
	for _, tc := range []struct {
		second                 kloop.Record
		name, topic, partition string
	}{
		{traced("orders", 0, 2), "process orders", "orders", "0"},
		{traced("orders", 1, 2), "process orders", "orders", ""},
		{traced("refunds", 0, 2), "process", "", ""},
	} {
		b := newBackend(t, "")
		_, end := b.Start(t.Context(), traced("orders", 0, 1), tc.second, kloop.Record{Topic: "orders"})
		end(nil)
		span := b.spans.Ended()[0]
		attrs := asMap(span.Attributes())
		require.Equal(t, tc.name, span.Name())
		require.Equal(t, tc.topic, attrs["messaging.destination.name"])
		require.Equal(t, tc.partition, attrs[partitionKey])
		require.Equal(t, "3", attrs["messaging.batch.message_count"])
		require.NotContains(t, attrs, "kafka.offset")
		require.Len(t, span.Links(), 2)
		require.Equal(t, traceID(2), span.Links()[1].SpanContext.TraceID().String())
		require.Equal(t, map[string]string{
			"messaging.destination.name": tc.second.Topic, partitionKey: fmt.Sprint(tc.second.Partition), "kafka.offset": "2",
		}, asMap(span.Links()[1].Attributes))
	}
}

func TestOnlyAValidLastHeaderMakesALink(t *testing.T) {
	for want, values := range map[string][][]byte{
		"none":      nil,
		"null":      {nil},
		"malformed": {[]byte("00-\xff")},
		traceID(2):  {traceparent(1), traceparent(2)},
	} {
		b, rec := newBackend(t, ""), kloop.Record{Topic: "orders"}
		for _, value := range values {
			rec.Headers = append(rec.Headers, kloop.Header{Key: "traceparent", Value: value})
		}
		ctx, ambient := b.traces.Tracer("test").Start(t.Context(), "ambient")
		_, end := b.Start(ctx, rec)
		end(nil)
		span := b.spans.Ended()[0]
		require.Equal(t, ambient.SpanContext(), span.Parent())
		require.Equal(t, "true", asMap(span.Attributes())["kafka.message.tombstone"])
		if len(values) < 2 {
			require.Empty(t, span.Links(), want)
		} else {
			require.Equal(t, want, span.Links()[0].SpanContext.TraceID().String())
		}
	}
}

func TestAFailureMarksTheSpanAndTheDuration(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, failure := newBackend(t, ""), fmt.Errorf("saving: %w", &fs.PathError{Op: "open", Path: "x", Err: fs.ErrNotExist})
		err := b.Handler(func(context.Context, kloop.Record) error {
			time.Sleep(2 * time.Second)
			return failure
		})(t.Context(), traced("orders", 0, 1))
		require.Same(t, failure, err)
		span := b.spans.Ended()[0]
		require.Equal(t, codes.Error, span.Status().Code)
		require.Equal(t, failure.Error(), span.Status().Description)
		require.Equal(t, "*fs.PathError", asMap(span.Attributes())["error.type"])
		require.Equal(t, []point{{value: 1, sum: 2, attrs: map[string]string{
			"messaging.system.name": "kafka", "messaging.operation.name": "process", "error.type": "*fs.PathError",
			"messaging.destination.name": "orders", partitionKey: "0",
		}}}, b.points("messaging.process.duration"))
	})
}

func TestAPanicEndsTheSpanAndGoesOn(t *testing.T) {
	b := newBackend(t, "")
	handle := b.Handler(func(context.Context, kloop.Record) error { panic("boom") })
	require.PanicsWithValue(t, "boom", func() { _ = handle(t.Context(), kloop.Record{}) })
	require.Equal(t, codes.Error, b.spans.Ended()[0].Status().Code)
	require.EqualValues(t, 1, b.total("messaging.process.duration", "error.type", "panic"))
}
