package kloopotel_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/kloopotel"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// backend is a Telemetry with the OpenTelemetry SDK behind it.
type backend struct {
	*kloopotel.Telemetry
	t      *testing.T
	reader *sdkmetric.ManualReader
	spans  *tracetest.SpanRecorder
	traces *sdktrace.TracerProvider
}

func newBackend(t *testing.T, group string, attrs ...attribute.KeyValue) *backend {
	b := &backend{t: t, reader: sdkmetric.NewManualReader(), spans: tracetest.NewSpanRecorder()}
	b.traces = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(b.spans))
	var err error
	b.Telemetry, err = kloopotel.New(kloopotel.Config{
		Group: group, Attributes: attrs,
		MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(b.reader)), TracerProvider: b.traces,
		Propagator: propagation.NewCompositeTextMapPropagator(propagation.TraceContext{}, propagation.Baggage{}),
	})
	require.NoError(t, err)
	return b
}

// point is a counter's or gauge's value, or a histogram's count and sum.
type point struct {
	attrs map[string]string
	value int64
	sum   float64
}

// points collects a metric's points that have the given keys and values.
func (b *backend) points(name string, pairs ...string) (points []point) {
	var collected metricdata.ResourceMetrics
	require.NoError(b.t, b.reader.Collect(context.Background(), &collected))
	add := func(set attribute.Set, value int64, sum float64) {
		attrs := asMap(set.ToSlice())
		for i := 0; i < len(pairs); i += 2 {
			if attrs[pairs[i]] != pairs[i+1] {
				return
			}
		}
		points = append(points, point{attrs, value, sum})
	}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			if m.Name != name {
				continue
			}
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				for _, p := range data.DataPoints {
					add(p.Attributes, p.Value, 0)
				}
			case metricdata.Gauge[float64]:
				for _, p := range data.DataPoints {
					add(p.Attributes, int64(p.Value), 0)
				}
			case metricdata.Gauge[int64]:
				for _, p := range data.DataPoints {
					add(p.Attributes, p.Value, 0)
				}
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					add(p.Attributes, int64(p.Count), p.Sum)
				}
			}
		}
	}
	return points
}

// total adds up points' values. It is -1 if there are none.
func (b *backend) total(name string, pairs ...string) (total int64) {
	points := b.points(name, pairs...)
	if len(points) == 0 {
		return -1
	}
	for _, p := range points {
		total += p.value
	}
	return total
}

func asMap(attrs []attribute.KeyValue) map[string]string {
	out := map[string]string{}
	for _, kv := range attrs {
		out[string(kv.Key)] = kv.Value.String()
	}
	return out
}
