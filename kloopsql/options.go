package kloopsql

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/kloop/kloop"
)

// maxIdleTimeout is within what both servers accept.
const maxIdleTimeout = 24 * time.Hour

// Option configures a Sink.
type Option struct{ apply func(*config) error }

type config struct {
	table       string
	size        int
	linger      time.Duration
	workers     int
	attempts    int
	backoff     time.Duration
	maxBackoff  time.Duration
	onFailure   func(context.Context, *sql.Tx, kloop.Record, error) error
	listener    kloop.Listener
	isolation   sql.IsolationLevel
	idleTimeout time.Duration
	outageLimit time.Duration // 0 for none
}

// WithTable names the offsets table, as "name" or "schema.name". Each part is
// quoted, so its case counts. The default is [DefaultTable].
func WithTable(name string) Option {
	return Option{func(c *config) error {
		c.table = name
		return nil
	}}
}

// WithBatch puts up to size records in a transaction, and waits up to linger for a
// batch to fill. The defaults are 500 and 10 ms.
func WithBatch(size int, linger time.Duration) Option {
	return Option{func(c *config) error {
		c.size, c.linger = size, linger
		return errors.Join(atLeast("WithBatch: size", size, 1), atLeast("WithBatch: linger", linger, 0))
	}}
}

// WithWorkers writes up to n partitions at once, each on a connection of its own.
// The default is 1.
func WithWorkers(n int) Option {
	return Option{func(c *config) error {
		c.workers = n
		return atLeast("WithWorkers", n, 1)
	}}
}

// WithRetry calls the handler up to attempts times in all for a batch, each time in
// a new transaction. The wait starts at backoff and doubles up to maxBackoff. The
// default is one attempt. Outages, deadlocks and serialization failures use up none.
// The handler may return [kloop.Permanent] to give up at once.
func WithRetry(attempts int, backoff, maxBackoff time.Duration) Option {
	return Option{func(c *config) error {
		c.attempts, c.backoff, c.maxBackoff = attempts, backoff, maxBackoff
		return errors.Join(
			atLeast("WithRetry: attempts", attempts, 1),
			atLeast("WithRetry: backoff", backoff, 0),
			atLeast("WithRetry: maxBackoff", maxBackoff, backoff))
	}}
}

// WithOnFailure decides about a record that keeps failing. A batch whose last attempt
// has failed is split until its good records are written. Each bad one goes to decide,
// in a fresh transaction that also moves the row past it. If decide returns nil that
// transaction is committed; if it returns an error, Sink ends with it.
func WithOnFailure(decide func(ctx context.Context, tx *sql.Tx, rec kloop.Record, err error) error) Option {
	return Option{func(c *config) error {
		if decide == nil {
			return errors.New("WithOnFailure: the function is nil")
		}
		c.onFailure = decide
		return nil
	}}
}

// WithListener sets the subscription's callbacks. OnAssigned runs once the rows are
// claimed. OnGap runs before a row follows a gap back, and its error ends Sink with
// the row as it was. It must not Seek, since the row would follow the gap all the same.
func WithListener(l kloop.Listener) Option {
	return Option{func(c *config) error {
		c.listener = l
		return nil
	}}
}

// WithIsolation sets the transactions' isolation level. The default is the database's.
func WithIsolation(level sql.IsolationLevel) Option {
	return Option{func(c *config) error {
		switch level {
		case sql.LevelDefault, sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable:
			c.isolation = level
			return nil
		default:
			return fmt.Errorf("WithIsolation: %v is not LevelReadCommitted, LevelRepeatableRead or LevelSerializable", level)
		}
	}}
}

// WithIdleTimeout has the server end a transaction that sends no statement for so long,
// so that a stopped process cannot keep the next owner from its row. The default is
// 30 s. A handler that pauses for longer never commits. SQLite has no such limit.
func WithIdleTimeout(d time.Duration) Option {
	return Option{func(c *config) error {
		c.idleTimeout = min(d, maxIdleTimeout)
		return atLeast("WithIdleTimeout", d, time.Millisecond)
	}}
}

// WithOutageLimit ends Sink with [ErrUnavailable] at the first failure after the
// database has been away for d. By default Sink waits for ever.
func WithOutageLimit(d time.Duration) Option {
	return Option{func(c *config) error {
		c.outageLimit = d
		return atLeast("WithOutageLimit", d, time.Millisecond)
	}}
}

func configure(opts []Option) (config, error) {
	cfg := config{table: DefaultTable, size: 500, linger: 10 * time.Millisecond, workers: 1, attempts: 1, idleTimeout: 30 * time.Second}
	for _, opt := range opts {
		if opt.apply == nil {
			continue
		}
		if err := opt.apply(&cfg); err != nil {
			return config{}, err
		}
	}
	return cfg, nil
}

func atLeast[T int | time.Duration](name string, got, least T) error {
	if got < least {
		return fmt.Errorf("%s is %v; pass at least %v", name, got, least)
	}
	return nil
}
