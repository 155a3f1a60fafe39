package kloopsql

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
)

// ErrUnavailable marks a failure to reach the database. While Sink waits, the
// consumer's Status has it in a partition's Blocker, or in LastError.
var ErrUnavailable = errors.New("kloopsql: the database is unavailable")

var (
	errRowChanged = errors.New("kloopsql: another consumer, or an operator, has changed the partition's row")
	errTxEnded    = errors.New("kloopsql: the handler ended the transaction itself; leave Commit and Rollback to Sink")
)

// transientError is a failure that is retried for as long as it takes.
type transientError struct{ error }

func (e transientError) Unwrap() error { return e.error }

// recordError is a failure that the records may have caused. It uses up an attempt.
type recordError struct{ error }

func (e recordError) Unwrap() error { return e.error }

// commitError is a failed COMMIT, which may have taken effect all the same.
type commitError struct {
	error
	disconnected bool
}

func (e commitError) Unwrap() error { return e.error }

func is[E error](err error) bool {
	_, found := errors.AsType[E](err)
	return found
}

func unavailable(err error) error {
	return transientError{fmt.Errorf("%w: %w", ErrUnavailable, err)}
}

// databaseError classifies the failure of a connection or statement of Sink's own.
func databaseError(err error) error {
	switch {
	case err == nil:
		return nil
	case isConflict(err):
		return transientError{err}
	case isRefusal(err):
		return fmt.Errorf("kloopsql: %w", err)
	}
	return unavailable(err)
}

// handlerError classifies what a handler has returned.
func handlerError(err error) error {
	switch {
	case err == nil:
		return nil
	case isConflict(err):
		return transientError{err}
	}
	return recordError{err}
}

// PostgreSQL's drivers have a method for an error's SQLSTATE. Those of MySQL and
// SQLite put the code, or the fixed words for it, at the start of the text.
var (
	conflictState = regexp.MustCompile(`^(40001|40P01|55P03)$`)
	conflictText  = regexp.MustCompile(`^(Error (1020|1205|1213)\b|database (table )?is locked)`)

	// The classes of bad data, a broken constraint, a bad login, an unknown
	// database or schema, and bad syntax or a missing table or permission.
	refusalState = regexp.MustCompile(`^(22|23|28|3D|3F|42)`)
	refusalText  = regexp.MustCompile(`^(Error \d+ \((22|23|28|3D|42)|sql: (database is closed|Scan error)|SQL logic error|no such (table|column)|` +
		`unable to open database|file is not a database|attempt to write a readonly database)`)
	// MySQL files a user's limit on connections under class 42.
	limitText = regexp.MustCompile(`^Error (1203|1226)\b`)
)

// isConflict reports a deadlock, a serialization failure or a wait for a lock
// that timed out.
func isConflict(err error) bool { return hasState(err, conflictState) || hasText(err, conflictText) }

// isRefusal reports an answer that waiting will not change.
func isRefusal(err error) bool {
	return hasState(err, refusalState) || hasText(err, refusalText) && !hasText(err, limitText)
}

type stateError interface {
	error
	SQLState() string
}

func hasState(err error, pattern *regexp.Regexp) bool {
	found, ok := errors.AsType[stateError](err)
	return ok && pattern.MatchString(found.SQLState())
}

// hasText reports whether the text of err, or of an error that it wraps, matches.
func hasText(err error, pattern *regexp.Regexp) bool {
	if err == nil {
		return false
	}
	causes := []error{errors.Unwrap(err)}
	if joined, ok := err.(interface{ Unwrap() []error }); ok {
		causes = joined.Unwrap()
	}
	return pattern.MatchString(err.Error()) || slices.ContainsFunc(causes, func(cause error) bool { return hasText(cause, pattern) })
}
