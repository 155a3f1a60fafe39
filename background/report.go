package background

import (
	"time"

	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/lease"
	"github.com/kloop/kloop/internal/notify"
)

// repeatAfter is how often a failure that lasts is logged, and given to a reader.
const repeatAfter = 5 * time.Second

// reports keeps failures from being either silent or a flood.
type reports struct {
	told map[string]time.Time
	last error
	// blocker is the latest failure that needs a decision and concerns all readers.
	blocker   error
	blockedAt time.Time
}

func (l *Loop) isNews(key string) bool {
	told := l.reports.told
	if at, ok := told[key]; ok && l.now.Sub(at) < repeatAfter {
		return false
	}
	if len(told) > 2*len(l.parts)+1024 {
		clear(told)
	}
	told[key] = l.now
	return true
}

// warn logs a failure that is being retried.
func (l *Loop) warn(key, msg string, err error) {
	l.reports.last = err
	if l.isNews("log " + key) {
		l.log.Warn(msg, notify.Err(err))
	}
}

// report gives one reader a failure that needs a decision. It lapses with lease.
func (l *Loop) report(sub *subscription, held *lease.Lease, key string, err error) {
	l.warn(key, "a failure needs a decision", err)
	if sub.phase == feed.PhaseRunning && l.isNews("reader "+key) {
		sub.Feed.PostFailure(feed.Failure{Key: key, Lease: held, Err: err})
	}
}

// reportAll is report for every reader.
func (l *Loop) reportAll(key string, err error) {
	l.warn(key, "a failure needs a decision", err)
	l.reports.blocker, l.reports.blockedAt = err, l.now
	if len(l.subs) > 0 && l.isNews("reader "+key) {
		for _, sub := range l.subs {
			sub.Feed.PostFailure(feed.Failure{Key: key, Err: err})
		}
	}
}
