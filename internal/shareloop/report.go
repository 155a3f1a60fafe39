package shareloop

import (
	"time"

	"github.com/kloop/kloop/internal/notify"
)

// repeatAfter is how often a failure that lasts is logged, and given to the reader.
const repeatAfter = 5 * time.Second

// reporter keeps failures from being either silent or a flood.
type reporter struct {
	log    *notify.Notifier
	reader Reader
	now    time.Time

	loggedAt   map[string]time.Time // by message
	reportedAt time.Time
	last       error
}

// warn logs a failure that is being retried.
func (r *reporter) warn(msg string, err error) {
	r.last = err
	if at, logged := r.loggedAt[msg]; !logged || r.now.Sub(at) >= repeatAfter {
		r.loggedAt[msg] = r.now
		r.log.Warn(msg, notify.Err(err))
	}
}

// report gives the reader a failure that needs a decision.
func (r *reporter) report(err error) {
	r.warn("a failure needs a decision", err)
	if r.now.Sub(r.reportedAt) >= repeatAfter {
		r.reportedAt = r.now
		r.reader.Report(err)
	}
}
