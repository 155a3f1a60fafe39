package share

import (
	"time"

	"github.com/kloop/kloop/internal/backoff"
)

// Failure is an error that is being retried. The zero value is none.
type Failure struct {
	Err error
	// Since and Latest are when the first and the last of an unbroken series of errors came.
	Since, Latest time.Time
}

func (f *Failure) set(now time.Time, err error) {
	*f = Failure{err, backoff.Earlier(f.Since, now), now}
}
