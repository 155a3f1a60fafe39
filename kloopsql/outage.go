package kloopsql

import (
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"
)

const (
	firstBackoff = 50 * time.Millisecond
	maxBackoff   = 5 * time.Second
	// warnEvery is how often an outage is logged.
	warnEvery = 30 * time.Second
)

// backoff is the wait after so many transient failures in a row.
func backoff(failures int) time.Duration { return min(firstBackoff<<min(failures-1, 10), maxBackoff) }

// outage follows whether the database is away.
type outage struct {
	log   *slog.Logger
	limit time.Duration // 0 for none

	mu       sync.Mutex
	since    time.Time // zero while the database answers
	warnedAt time.Time
}

// observe takes the result of a use of the database. It returns it, or an error
// that is no longer transient once the outage has reached its limit.
func (o *outage) observe(err error) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !errors.Is(err, ErrUnavailable) {
		o.since = time.Time{}
		return err
	}
	now := time.Now()
	if o.since.IsZero() {
		o.since = now
	}
	if away := now.Sub(o.since); o.limit > 0 && away >= o.limit {
		return fmt.Errorf("giving up after %v: %w", away.Round(time.Millisecond), errors.Unwrap(err))
	}
	if now.Sub(o.warnedAt) >= warnEvery {
		o.warnedAt = now
		o.log.Warn("kloopsql: waiting for the database", slog.Any("error", err))
	}
	return err
}
