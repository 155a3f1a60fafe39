// Package kloopsql writes Kafka records to a SQL database exactly once.
//
// [Sink] keeps each partition's offset in a table, and moves it in the transaction
// that writes the records. It uses database/sql, so the application chooses the driver.
package kloopsql

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/kloop/kloop"
)

// Sink subscribes c to topics, and calls handle with batches of one partition, in
// order. Each call runs in a transaction that also moves the partition's row in the
// offsets table. What handle writes through tx is therefore in the database exactly
// once, whatever crashes. handle may be called again for the same records, so it must
// have no other effects. It must return every error of tx, and not end tx itself.
//
// c needs a group. A partition resumes from its row or, with none, from the group's
// committed offset or the reset policy. The table is created if it is missing. Offsets
// are also committed to Kafka, for lag tools, even under WithAutoCommit(0).
//
// Sink waits for a database that is away, and retries a deadlock or a serialization
// failure. Any other error ends it with nothing lost, unless [WithRetry] or
// [WithOnFailure] says otherwise; so does the end of ctx. It then gives its
// partitions up. After Close it finishes its transactions and returns nil.
func Sink(ctx context.Context, c *kloop.Consumer, db *sql.DB, dialect Dialect, topics []string,
	handle func(ctx context.Context, tx *sql.Tx, recs []kloop.Record) error, opts ...Option,
) error {
	s, err := newSink(ctx, c, db, dialect, handle, opts)
	if err != nil {
		return fmt.Errorf("kloopsql: %w", err)
	}
	// A refused login or table should fail before the group is disturbed.
	if err := s.createTable(ctx); err != nil && !is[transientError](err) {
		return err
	}
	sub, err := c.Subscribe(ctx, topics, kloop.WithManualMarks(), kloop.WithFinishedRanges(false), kloop.WithListener(s.listener(ctx)))
	if errors.Is(err, kloop.ErrClosed) {
		return nil
	}
	if err != nil {
		return err
	}
	// The subscription has no reader after this call, and would only hold its partitions.
	defer func() { _ = sub.Unsubscribe(context.WithoutCancel(ctx)) }()
	defer s.mirrorPeriodically(ctx)()
	return s.run(ctx, sub)
}

type sink struct {
	config
	consumer *kloop.Consumer
	handle   func(context.Context, *sql.Tx, []kloop.Record) error
	table    *table
	hasTable bool
	outage   outage

	mu         sync.Mutex
	partitions map[kloop.TopicPartition]*partition
}

// partition is the state of a claimed partition. One handler or callback uses it at a time.
type partition struct {
	kloop.TopicPartition
	row row // as this sink last read or wrote it
	// failures counts the attempts that the current batch has used up.
	failures int
	// fatal ends Sink. It is kept because RunBatches first splits a batch that has failed.
	fatal error
}

func newSink(ctx context.Context, c *kloop.Consumer, db *sql.DB, dialect Dialect,
	handle func(context.Context, *sql.Tx, []kloop.Record) error, opts []Option,
) (*sink, error) {
	switch {
	case ctx == nil:
		return nil, errors.New("ctx is nil; pass context.Background() if there is none")
	case c == nil:
		return nil, errors.New("the consumer is nil")
	case c.Group() == "":
		return nil, kloop.ErrNoGroup
	case db == nil:
		return nil, errors.New("db is nil")
	case handle == nil:
		return nil, errors.New("handle is nil")
	}
	cfg, err := configure(opts)
	if err != nil {
		return nil, err
	}
	table, err := newTable(database{db, dialect, cfg.isolation, cfg.idleTimeout}, cfg.table, c.Group())
	if err != nil {
		return nil, err
	}
	return &sink{
		config: cfg, consumer: c, handle: handle, table: table,
		outage:     outage{log: c.Logger(), limit: cfg.outageLimit},
		partitions: map[kloop.TopicPartition]*partition{},
	}, nil
}

func (s *sink) createTable(ctx context.Context) error {
	if s.hasTable {
		return nil
	}
	err := s.observe(ctx, s.table.create(ctx))
	s.hasTable = err == nil
	return err
}

// observe notes the result of a use of the database. A call that was cut short says
// nothing about the database, or about its records.
func (s *sink) observe(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return transientError{ctx.Err()}
	}
	return s.outage.observe(err)
}

func (s *sink) run(ctx context.Context, sub *kloop.Subscription) error {
	// The sink counts attempts itself, since an outage must use up none.
	opts := []kloop.RunOption{kloop.WithWorkers(s.workers), kloop.WithRetry(math.MaxInt, s.backoff, s.maxBackoff), kloop.WithoutSkip()}
	if s.onFailure != nil {
		opts = append(opts, kloop.WithOnFailure(s.onBadRecord))
	}
	for {
		// A callback's error ends RunBatches. The consumer then calls it again, with backoff.
		err := sub.RunBatches(ctx, s.size, s.linger, s.onBatch, opts...)
		switch {
		case errors.Is(err, kloop.ErrClosed) && !is[recordError](err):
			return nil
		case !is[transientError](err) || ctx.Err() != nil:
			return err
		}
		// A record whose OnFailure has failed would come again at once. The pause stays
		// short, because it holds up every partition.
		select {
		case <-time.After(firstBackoff):
		case <-ctx.Done():
		}
	}
}

// onBatch writes a batch, and tells RunBatches whether and when to try again.
func (s *sink) onBatch(ctx context.Context, recs []kloop.Record) error {
	p := s.partition(recs[0].TopicPartition())
	if p.fatal != nil {
		return kloop.Permanent(p.fatal)
	}
	err := s.write(ctx, p, recs, s.handle)
	switch {
	case err == nil:
		p.failures = 0
		return nil
	case is[transientError](err):
		return kloop.RetryAfter(err, backoff(kloop.Attempt(ctx)))
	case !is[recordError](err) || errors.Is(err, ErrUnavailable):
		p.fatal = err
		return kloop.Permanent(err)
	}
	p.failures++
	if p.failures < s.attempts {
		return err
	}
	p.failures = 0
	return kloop.Permanent(err)
}

// onBadRecord lets the application decide about a record that has failed alone.
func (s *sink) onBadRecord(ctx context.Context, rec kloop.Record, cause error) error {
	p := s.partition(rec.TopicPartition())
	p.failures = 0
	failure, ok := errors.AsType[recordError](cause)
	if !ok || p.fatal != nil || is[transientError](cause) {
		return cause
	}
	return s.write(ctx, p, []kloop.Record{rec}, func(ctx context.Context, tx *sql.Tx, _ []kloop.Record) error {
		return s.onFailure(ctx, tx, rec, failure.error)
	})
}

// write runs handle on the records that the row has yet to pass, and marks them all.
func (s *sink) write(ctx context.Context, p *partition, recs []kloop.Record, handle func(context.Context, *sql.Tx, []kloop.Record) error) error {
	if !s.consumer.Owns(recs[0]) {
		return nil // read before a claim or a Seek, so the row may stand elsewhere
	}
	// Records that are written already come again only if the application seeks back.
	due := recs
	for len(due) > 0 && due[0].Offset < p.row.Offset {
		due = due[1:]
	}
	if len(due) > 0 {
		// Each call gets a slice of its own, since a handler may sort or filter it in place.
		effects := func(tx *sql.Tx) error { return handle(ctx, tx, slices.Clone(due)) }
		err := s.move(ctx, p, due[len(due)-1].Bookmark(), effects)
		if errors.Is(err, errRowChanged) {
			return s.claimAgain(ctx, p, due[0].Offset)
		}
		if err != nil {
			return err
		}
	}
	_ = s.consumer.Mark(recs[len(recs)-1]) // if the partition has gone, its next owner mirrors the row
	return nil
}

func (s *sink) move(ctx context.Context, p *partition, to kloop.Bookmark, effects func(*sql.Tx) error) error {
	err := s.table.move(ctx, p.TopicPartition, p.row, to, effects)
	if err == nil {
		p.row.Bookmark = to
	}
	return s.observe(ctx, err)
}

func (s *sink) partition(tp kloop.TopicPartition) *partition {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.partitions[tp] == nil {
		s.partitions[tp] = &partition{TopicPartition: tp}
	}
	return s.partitions[tp]
}
