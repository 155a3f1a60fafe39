package kloopotel

import (
	"context"
	"errors"
	"strconv"

	"github.com/IBM/sarama"
	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/kloop/kloop"
)

// sentinels names the errors that all have the same Go type. Dashboards depend on
// these names, so none may change.
var sentinels = []struct {
	err  error
	name string
}{
	{kloop.ErrRetention, "retention"},
	{kloop.ErrTruncated, "truncated"},
	{kloop.ErrPastEnd, "past_end"},
	{kloop.ErrTopicRecreated, "topic_recreated"},
	{kloop.ErrNoOffset, "no_offset"},
	{kloop.ErrBatchTooLarge, "batch_too_large"},
	{kloop.ErrCorrupt, "corrupt"},
	{kloop.ErrAuthentication, "authentication"},
	{kloop.ErrTLS, "tls"},
	{kloop.ErrNotKafka, "not_kafka"},
	{kloop.ErrWrongCluster, "wrong_cluster"},
	{kloop.ErrClosed, "closed"},
	{kloop.ErrStopped, "stopped"},
	{kloop.ErrBusy, "busy"},
	{kloop.ErrNotAssigned, "not_assigned"},
	{kloop.ErrSeeked, "seeked"},
	{kloop.ErrLockLost, "lock_lost"},
	{kloop.ErrAutoMarks, "auto_marks"},
	{kloop.ErrNoGroup, "no_group"},
	{context.Canceled, "canceled"},
}

// sentinelName returns the name of the first sentinel that err wraps, or "".
func sentinelName(err error) string {
	for _, sentinel := range sentinels {
		if errors.Is(err, sentinel.err) {
			return sentinel.name
		}
	}
	return ""
}

// namedError is OpenTelemetry's way for an error to choose its error.type.
type namedError interface {
	error
	ErrorType() string
}

// errorType returns the first of these that err has: a broker's error code, a name of
// its own choosing, a sentinel's name, or its Go type.
func errorType(err error) attribute.KeyValue {
	if code, ok := errors.AsType[sarama.KError](err); ok {
		return semconv.ErrorTypeKey.String(strconv.Itoa(int(code)))
	}
	_, namesItself := errors.AsType[namedError](err)
	name := sentinelName(err)
	if name != "" && !namesItself {
		return semconv.ErrorTypeKey.String(name)
	}
	return semconv.ErrorType(err)
}
