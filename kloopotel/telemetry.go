// Package kloopotel reports a kloop consumer to OpenTelemetry: metrics from its
// hooks and its status, and process spans that link to the producers' spans. Names
// follow version 1.45.0 of the semantic conventions for messaging where those have
// one. docs/operations.md lists them.
package kloopotel

import (
	"fmt"
	"slices"
	"strconv"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/kloop/kloop"
)

const scope = "github.com/kloop/kloop/kloopotel"

// Config says where telemetry goes. A nil field means OpenTelemetry's global one.
type Config struct {
	// Group is the consumer's group, for messaging.consumer.group.name.
	Group string
	// Attributes go on every metric and span. If a process has several consumers of
	// one group, give each an attribute that differs, such as messaging.client.id.
	Attributes []attribute.KeyValue

	MeterProvider  metric.MeterProvider
	TracerProvider trace.TracerProvider
	// Propagator reads the producer's context from a record's headers. The global
	// one reads nothing until the program has set it.
	Propagator propagation.TextMapPropagator
}

// Telemetry holds the instruments for one consumer. Make it with [New]. It is safe
// from any goroutine.
type Telemetry struct {
	common     []attribute.KeyValue
	meter      metric.Meter
	tracer     trace.Tracer
	propagator propagation.TextMapPropagator
	instruments
}

// New makes the instruments. Pass [Telemetry.Hooks] to [kloop.WithHooks] for the
// counters, and the consumer to [Telemetry.Observe] for the gauges.
func New(cfg Config) (*Telemetry, error) {
	if cfg.MeterProvider == nil {
		cfg.MeterProvider = otel.GetMeterProvider()
	}
	if cfg.TracerProvider == nil {
		cfg.TracerProvider = otel.GetTracerProvider()
	}
	if cfg.Propagator == nil {
		cfg.Propagator = otel.GetTextMapPropagator()
	}
	t := &Telemetry{
		common:     append(slices.Clone(cfg.Attributes), semconv.MessagingSystemNameKafka),
		meter:      cfg.MeterProvider.Meter(scope, metric.WithSchemaURL(semconv.SchemaURL)),
		tracer:     cfg.TracerProvider.Tracer(scope, trace.WithSchemaURL(semconv.SchemaURL)),
		propagator: cfg.Propagator,
	}
	if cfg.Group != "" {
		t.common = append(t.common, semconv.MessagingConsumerGroupName(cfg.Group))
	}
	if err := t.create(t.meter); err != nil {
		return nil, fmt.Errorf("kloopotel: %w", err)
	}
	return t, nil
}

// attributes returns the given attributes together with those that every metric has.
func (t *Telemetry) attributes(more ...attribute.KeyValue) metric.MeasurementOption {
	return metric.WithAttributeSet(attribute.NewSet(slices.Concat(t.common, more)...))
}

// partitionAttributes is attributes with a topic and partition added.
func (t *Telemetry) partitionAttributes(tp kloop.TopicPartition, more ...attribute.KeyValue) metric.MeasurementOption {
	return t.attributes(append(more, semconv.MessagingDestinationName(tp.Topic), partitionID(tp.Partition))...)
}

func partitionID(partition int32) attribute.KeyValue {
	return semconv.MessagingDestinationPartitionID(strconv.Itoa(int(partition)))
}
