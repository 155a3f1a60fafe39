package kloop

import (
	"context"
	"time"

	"github.com/kloop/kloop/internal/attempt"
)

// Permanent marks a handler's error as one that no further attempt can cure. The
// record goes straight to the function of [WithOnFailure], or else ends Run. The
// result wraps err, and may be wrapped itself. Permanent(nil) is nil.
func Permanent(err error) error { return attempt.Permanent(err) }

// RetryAfter makes the next attempt wait for d instead of the backoff, as an HTTP
// Retry-After header asks. The attempt still counts against [WithRetry], and
// [Permanent] wins over it. The result wraps err. With a nil err it is nil.
func RetryAfter(err error, d time.Duration) error { return attempt.RetryAfter(err, d) }

// Attempt returns the number of the attempt that a handler's context belongs to,
// from 1. In the function of [WithOnFailure] it is that of the last attempt. For
// any other context it is 0. The count starts again when a partition moves.
func Attempt(ctx context.Context) int {
	if ctx == nil {
		return 0
	}
	return attempt.Number(ctx)
}
