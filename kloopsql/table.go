package kloopsql

import (
	"context"
	"database/sql"
	"encoding/base64"
	"errors"
	"fmt"

	"github.com/kloop/kloop"
)

// commitTries is how often a COMMIT must fail on a live connection before the
// records get the blame. A proxy can lose the server and keep the connection.
const commitTries = 3

// row is a partition's row in the offsets table.
type row struct {
	kloop.Bookmark // Offset is -1 until the first batch is written
	fence          int64
}

func (r row) started() bool { return r.Offset >= 0 }

// table is one group's part of the offsets table.
type table struct {
	db    database
	sql   statements
	group string
}

func newTable(db database, name, group string) (*table, error) {
	q, err := db.dialect.statements(name, db.idleTimeout)
	if err != nil {
		return nil, err
	}
	if db.dialect == MySQL && len(group) > maxMySQLGroupBytes {
		return nil, fmt.Errorf("the group's name is longer than the %d bytes that the table holds on MySQL", maxMySQLGroupBytes)
	}
	return &table{db: db, sql: q, group: group}, nil
}

// create makes the table if it is missing. It looks first, because a user who may
// not create tables is refused even IF NOT EXISTS.
func (t *table) create(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, ownTimeout)
	defer cancel()
	err := t.probe(ctx)
	if !isRefusal(err) {
		return databaseError(err)
	}
	// Of several instances that create it at once, PostgreSQL may fail all but one.
	_, createErr := t.db.ExecContext(ctx, t.sql.create)
	err = t.probe(ctx)
	if err != nil && createErr != nil {
		err = createErr
	}
	if err != nil {
		return databaseError(fmt.Errorf("the offsets table: %w", err))
	}
	return nil
}

func (t *table) probe(ctx context.Context) error {
	rows, err := t.db.QueryContext(ctx, t.sql.probe)
	if err != nil {
		return err
	}
	return rows.Close()
}

// claim raises the partition's fence, which stops every earlier owner, and
// returns its row.
func (t *table) claim(ctx context.Context, tp kloop.TopicPartition) (row, error) {
	ctx, cancel := context.WithTimeout(ctx, ownTimeout)
	defer cancel()
	var claimed row
	err := t.db.transact(ctx, func(tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, t.sql.claim, t.key(tp)...)
		if err != nil {
			return databaseError(err)
		}
		claimed, err = scanRow(tp, tx.QueryRowContext(ctx, t.sql.read, t.key(tp)...))
		return err
	})
	if is[commitError](err) {
		err = databaseError(err)
	}
	return claimed, err
}

// current returns the partition's row, once no transaction is changing it.
func (t *table) current(ctx context.Context, tp kloop.TopicPartition) (row, error) {
	ctx, cancel := context.WithTimeout(ctx, ownTimeout)
	defer cancel()
	return scanRow(tp, t.db.QueryRowContext(ctx, t.sql.read, t.key(tp)...))
}

// move runs effects in a transaction that moves the partition's row to a bookmark.
// If the row is no longer from, it does neither and returns errRowChanged.
func (t *table) move(ctx context.Context, tp kloop.TopicPartition, from row, to kloop.Bookmark, effects func(*sql.Tx) error) error {
	for try := 1; ; try++ {
		// The row goes first, so that its lock keeps two owners' effects apart.
		err := t.db.transact(ctx, func(tx *sql.Tx) error {
			if err := t.compareAndSet(ctx, tx, tp, from, to); err != nil {
				return err
			}
			return handlerError(effects(tx))
		})
		failed, ok := errors.AsType[commitError](err)
		if !ok {
			return err
		}
		now, readErr := t.current(ctx, tp)
		switch {
		case readErr != nil: // the next attempt's comparison settles it
			return readErr
		case now == row{to, from.fence}:
			return nil
		case failed.disconnected:
			return unavailable(err)
		case isConflict(err) || try == commitTries:
			return handlerError(err)
		}
	}
}

func (t *table) compareAndSet(ctx context.Context, tx *sql.Tx, tp kloop.TopicPartition, from row, to kloop.Bookmark) error {
	topicID := ""
	if to.TopicID != [16]byte{} {
		topicID = base64.RawURLEncoding.EncodeToString(to.TopicID[:])
	}
	result, err := tx.ExecContext(ctx, t.sql.move,
		to.Offset, to.LeaderEpoch, topicID, t.group, tp.Topic, tp.Partition, from.fence, from.Offset)
	if err != nil {
		return databaseError(err)
	}
	changed, err := result.RowsAffected()
	if err == nil && changed == 0 {
		return errRowChanged
	}
	return databaseError(err)
}

func (t *table) key(tp kloop.TopicPartition) []any { return []any{t.group, tp.Topic, tp.Partition} }

func scanRow(tp kloop.TopicPartition, result *sql.Row) (row, error) {
	var r row
	var topicID string
	var version int
	err := result.Scan(&r.Offset, &r.LeaderEpoch, &topicID, &r.fence, &version)
	switch {
	case errors.Is(err, sql.ErrNoRows):
		return row{}, errRowChanged
	case err != nil:
		return row{}, databaseError(err)
	case version != formatVersion:
		return row{}, fmt.Errorf("kloopsql: the row of %v has format_version %d, and this release knows only %d", tp, version, formatVersion)
	}
	id, err := base64.RawURLEncoding.DecodeString(topicID)
	if err != nil || len(id) != 0 && len(id) != len(r.TopicID) {
		return row{}, fmt.Errorf("kloopsql: the row of %v has topic_id %q; set it to the id that kafka-topics shows, or to ''", tp, topicID)
	}
	copy(r.TopicID[:], id)
	return r, nil
}
