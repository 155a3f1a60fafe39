// Package attempt holds the rules for calling a handler more than once: how long
// an attempt may take, whether another follows, and after what wait.
package attempt

import (
	"context"
	"errors"
	"time"
)

// Policy is what WithRetry and WithHandlerTimeout set.
type Policy struct {
	Attempts            int
	Backoff, MaxBackoff time.Duration
	Timeout             time.Duration // 0 for none
}

// Wait returns how long to wait after attempt n has failed with err. It reports
// false if no attempt follows.
func (p Policy) Wait(n int, err error) (wait time.Duration, again bool) {
	if n >= p.Attempts || IsPermanent(err) {
		return 0, false
	}
	if after, ok := errors.AsType[*retryAfterError](err); ok {
		return max(after.wait, 0), true
	}
	wait = p.Backoff
	for i := 1; i < n && wait > 0 && wait < p.MaxBackoff; i++ {
		wait += min(wait, p.MaxBackoff-wait)
	}
	return wait, true
}

// Call makes attempt n. Its context must come from NewContext.
func (p Policy) Call(ctx context.Context, n int, handle func(context.Context) error) error {
	ctx = WithNumber(ctx, n)
	if p.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, p.Timeout)
		defer cancel()
	}
	return handle(ctx)
}

type permanentError struct{ error }

func (e *permanentError) Unwrap() error { return e.error }

// Permanent marks err as one that no further attempt can cure. Nil stays nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return &permanentError{err}
}

// IsPermanent reports whether Permanent has marked any error in err's tree.
func IsPermanent(err error) bool {
	_, ok := errors.AsType[*permanentError](err)
	return ok
}

type retryAfterError struct {
	error
	wait time.Duration
}

func (e *retryAfterError) Unwrap() error { return e.error }

// RetryAfter gives err a wait that replaces the backoff. Nil stays nil.
func RetryAfter(err error, wait time.Duration) error {
	if err == nil {
		return nil
	}
	return &retryAfterError{err, wait}
}

type (
	numberKey struct{}
	groupKey  struct{}
)

// NewContext returns the context from which the handlers' contexts derive. It
// stands for a first attempt, so first attempts allocate nothing.
func NewContext(ctx context.Context, group string) context.Context {
	return context.WithValue(context.WithValue(ctx, groupKey{}, group), numberKey{}, 1)
}

// WithNumber returns the context of attempt n, given one from NewContext.
func WithNumber(ctx context.Context, n int) context.Context {
	if n == 1 {
		return ctx
	}
	return context.WithValue(ctx, numberKey{}, n)
}

// Number returns the number of the attempt that ctx belongs to, or 0.
func Number(ctx context.Context) int {
	n, _ := ctx.Value(numberKey{}).(int)
	return n
}

// Group returns the group of the consumer whose handler ctx belongs to, or "".
func Group(ctx context.Context) string {
	group, _ := ctx.Value(groupKey{}).(string)
	return group
}
