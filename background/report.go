package background

import (
	"time"

	"github.com/IBM/sarama"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/wire"
)

// repeatAfter is how often a failure that lasts is logged, and given to a reader.
const repeatAfter = 5 * time.Second

// reporter keeps failures from being either silent or a flood.
type reporter struct {
	*state
	log *notify.Notifier
	// reportedAt is when each failure was last logged or given to a reader.
	reportedAt map[string]time.Time
	last       error
	// blocker is the latest failure that needs a decision and concerns all readers.
	blocker   error
	blockedAt time.Time
}

func newReporter(s *state, log *notify.Notifier) *reporter {
	return &reporter{state: s, log: log, reportedAt: map[string]time.Time{}}
}

// take reports whether a failure may be reported now, and notes that it is.
func (r *reporter) take(key string) bool {
	if at, ok := r.reportedAt[key]; ok && r.now.Sub(at) < repeatAfter {
		return false
	}
	if len(r.reportedAt) > 2*r.parts.count()+1024 {
		clear(r.reportedAt)
	}
	r.reportedAt[key] = r.now
	return true
}

// forget lets the next failure under a key reach its reader at once.
func (r *reporter) forget(key string) { delete(r.reportedAt, "reader "+key) }

// warn logs a failure that is being retried.
func (r *reporter) warn(key, msg string, err error) {
	r.last = err
	if r.take("log " + key) {
		r.log.Warn(msg, notify.Err(err))
	}
}

// toReader gives one reader a failure that needs a decision. If a lease is given,
// the failure lapses with it.
func (r *reporter) toReader(sub *subscription, l *lease.Lease, key string, err error) {
	r.warn(key, "a failure needs a decision", err)
	if sub.phase == feed.PhaseRunning && r.take("reader "+key) {
		sub.Feed.PostFailure(feed.Failure{Key: key, Lease: l, Err: err})
	}
}

// toAllReaders is toReader for every subscription.
func (r *reporter) toAllReaders(key string, err error) {
	r.warn(key, "a failure needs a decision", err)
	r.blocker, r.blockedAt = err, r.now
	if len(r.subs.list) > 0 && r.take("reader "+key) {
		for _, sub := range r.subs.list {
			sub.Feed.PostFailure(feed.Failure{Key: key, Err: err})
		}
	}
}

// connection reports a connection's failure once, for all that it has failed.
// A missing version is left to the request's owner, which may do without.
func (r *reporter) connection(addr string, err error) {
	switch {
	case err == nil || fault.Is(err, wire.ErrDropped, sarama.ErrUnsupportedVersion):
	case wire.Permanent(err):
		r.toAllReaders("broker "+addr, err)
	default:
		r.warn("broker "+addr, "a request failed; retrying", err)
	}
}
