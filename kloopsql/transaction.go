package kloopsql

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"math"
	"time"
)

// ownTimeout bounds work in which no handler takes part, such as a claim.
const ownTimeout = 10 * time.Second

// database runs transactions.
type database struct {
	*sql.DB
	dialect     Dialect
	isolation   sql.IsolationLevel
	idleTimeout time.Duration
}

// transact runs body in a transaction and commits it.
func (d database) transact(ctx context.Context, body func(*sql.Tx) error) error {
	conn, err := d.Conn(ctx)
	if err != nil {
		return databaseError(err)
	}
	defer conn.Close()
	if d.dialect == MySQL {
		if err := shortenWaitTimeout(ctx, conn, d.idleTimeout); err != nil {
			return databaseError(err)
		}
		defer restoreWaitTimeout(ctx, conn)
	}
	tx, err := conn.BeginTx(ctx, &sql.TxOptions{Isolation: d.isolation})
	if err != nil {
		return databaseError(err)
	}
	defer func() { _ = tx.Rollback() }() // for a panic

	if err := body(tx); err != nil {
		return rollBack(ctx, tx, err)
	}
	return commit(ctx, conn, tx)
}

// rollBack ends a transaction that has failed with cause, and returns the error to report.
func rollBack(ctx context.Context, tx *sql.Tx, cause error) error {
	err := tx.Rollback()
	switch {
	case ctx.Err() != nil:
		return unavailable(ctx.Err())
	case errors.Is(err, sql.ErrTxDone):
		return errTxEnded
	case err == nil || isRefusal(err): // SQLite refuses if it has rolled back already
		return cause
	case errors.Is(cause, ErrUnavailable):
		return cause
	}
	return unavailable(cause)
}

func commit(ctx context.Context, conn *sql.Conn, tx *sql.Tx) error {
	err := tx.Commit()
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return unavailable(ctx.Err())
	case errors.Is(err, sql.ErrTxDone):
		return errTxEnded
	}
	ctx, cancel := context.WithTimeout(ctx, ownTimeout)
	defer cancel()
	return commitError{fmt.Errorf("commit: %w", err), conn.PingContext(ctx) != nil}
}

// shortenWaitTimeout has MySQL end the session once it stands idle. MySQL has no
// such limit for a transaction alone.
func shortenWaitTimeout(ctx context.Context, conn *sql.Conn, limit time.Duration) error {
	seconds := int(math.Ceil(limit.Seconds()))
	_, err := conn.ExecContext(ctx, fmt.Sprintf("SET @kloop_wait_timeout = @@SESSION.wait_timeout, SESSION wait_timeout = %d", seconds))
	return err
}

// restoreWaitTimeout makes the connection fit for the pool again, or else discards it.
func restoreWaitTimeout(ctx context.Context, conn *sql.Conn) {
	ctx, cancel := context.WithTimeout(ctx, ownTimeout)
	defer cancel()
	if _, err := conn.ExecContext(ctx, "SET SESSION wait_timeout = @kloop_wait_timeout"); err != nil {
		_ = conn.Raw(func(any) error { return driver.ErrBadConn })
	}
}
