package background

import (
	"errors"
	"log/slog"
	"maps"
	"slices"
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

var internalTopics = []string{"__consumer_offsets", "__transaction_state", "__share_group_state"}

// reporter keeps failures from being either silent or a flood.
type reporter struct {
	*state
	log *notify.Notifier
	// reportedAt is when each failure was last logged or given to a reader.
	reportedAt map[string]time.Time
	// warnings are those of this turn.
	warnings     map[string]*warning
	internalSeen []string
	last         error
	// blocker is the latest failure that needs a decision and concerns all readers.
	blocker   error
	blockedAt time.Time
}

func newReporter(s *state, log *notify.Notifier) *reporter {
	return &reporter{state: s, log: log, reportedAt: map[string]time.Time{}, warnings: map[string]*warning{}}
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

// warning is a log line, and the number of failures that it stands for.
type warning struct {
	msg   string
	err   error
	count int
}

// warn logs a failure that is being retried. Failures with one message and one
// cause share a line, however many topics and partitions they concern.
func (r *reporter) warn(msg string, err error) { r.warnAbout(partitionCause(err), msg, err) }

// warnAbout is warn for failures that share a line if they share a subject.
func (r *reporter) warnAbout(subject, msg string, err error) {
	r.last = err
	key := "log " + msg + ": " + subject
	if w := r.warnings[key]; w != nil {
		w.count++
	} else if r.take(key) {
		r.warnings[key] = &warning{msg, err, 1}
	}
}

// partitionCause is the innermost cause of a topic's or partition's error, or else "".
func partitionCause(err error) string {
	_, ofPartition := errors.AsType[*fault.Partition](err)
	_, ofTopic := errors.AsType[*fault.Topic](err)
	if !ofPartition && !ofTopic {
		return ""
	}
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err.Error()
}

// flush logs the warnings of a turn.
func (r *reporter) flush() {
	if len(r.warnings) == 0 {
		return
	}
	for _, key := range slices.Sorted(maps.Keys(r.warnings)) {
		w := r.warnings[key]
		attrs := []slog.Attr{notify.Err(w.err)}
		if w.count > 1 {
			attrs = append(attrs, slog.Int("count", w.count))
		}
		r.log.Warn(w.msg, attrs...)
	}
	clear(r.warnings)
}

// patternTopic warns once if a pattern has taken in one of Kafka's own topics.
func (r *reporter) patternTopic(pattern, topic string) {
	if slices.Contains(internalTopics, topic) && !slices.Contains(r.internalSeen, topic) {
		r.internalSeen = append(r.internalSeen, topic)
		r.log.Warn("a pattern matches one of Kafka's internal topics, which is being read; narrow the pattern if that is not meant",
			slog.String("pattern", pattern), slog.String("topic", topic))
	}
}

// toReader gives one reader a failure that needs a decision. If a lease is given,
// the failure lapses with it.
func (r *reporter) toReader(sub *subscription, l *lease.Lease, key string, err error) {
	r.warn("a failure needs a decision", err)
	if sub.phase == feed.PhaseRunning && r.take("reader "+key) {
		sub.Feed.PostFailure(feed.Failure{Key: key, Lease: l, Err: err})
	}
}

// toAllReaders is toReader for every subscription.
func (r *reporter) toAllReaders(key string, err error) {
	r.warnAbout(key, "a failure needs a decision", err)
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
		r.warnAbout(addr, "a request failed; retrying", err)
	}
}
