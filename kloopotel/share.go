package kloopotel

import (
	"context"
	"errors"
	"fmt"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/kloop/kloop"
)

const (
	outcomeKey    = attribute.Key("kloop.share.outcome")
	deliveriesKey = attribute.Key("kloop.share.deliveries")
)

// ObserveShare is [Telemetry.Observe] for a share consumer. It reports the records
// that are held, the number of partitions and readiness. Only the brokers know a
// share group's lag.
func (t *Telemetry) ObserveShare(c *kloop.ShareConsumer) (metric.Registration, error) {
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
		o.ObserveInt64(t.partitions, int64(len(status.Partitions)), common)
		o.ObserveInt64(t.held, int64(status.Held), common)
		return nil
	}, t.ready, t.partitions, t.held)
	if err != nil {
		return nil, fmt.Errorf("kloopotel: %w", err)
	}
	return registration, nil
}
