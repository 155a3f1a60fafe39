package shareloop

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/notify"
	"github.com/kloop/kloop/internal/share"
)

var errNotHeld = fmt.Errorf("%w, or the record has been acknowledged already", fault.ErrLockLost)

var outcomes = map[share.AckType]notify.Outcome{
	share.Accept: notify.Accepted, share.Release: notify.Released, share.Reject: notify.Rejected,
}

// acknowledge queues the application's own acknowledgements. Records that are
// not locked give an error, and the others are acknowledged all the same.
func (l *loop) acknowledge(now time.Time, e Acknowledge) error {
	var refused failures
	for _, span := range e.Spans {
		if missing := l.sessions.Acknowledge(now, span, e.Ack); missing.Records > 0 {
			missing.Err = errNotHeld
			refused.add(missing)
		}
	}
	l.reader.Settle(e.Spans)
	return refused.err()
}

// onResult tells the hooks, the log, Flush and Close what became of some records.
func (l *loop) onResult(r share.Result) {
	if r.Err == nil {
		l.port.Notifier.ShareOutcome(r.TopicPartition, outcomes[r.Ack], r.Records)
		return
	}
	l.port.Notifier.ShareOutcome(r.TopicPartition, notify.Lost, r.Records)
	if r.Ack != share.Release {
		l.log.warn("records will be delivered again", describe(r))
	}
	l.noteFailure(r)
}

// noteFailure keeps a failed accept or reject for Flush and Close to report.
func (l *loop) noteFailure(r share.Result) {
	if !r.Ack.Final() {
		return
	}
	l.flushes.failed.add(r)
	if l.closing != nil {
		l.closing.failed.add(r)
	}
}

func describe(r share.Result) error {
	verb := "finished"
	if r.Ack != share.Unfinished {
		verb = outcomes[r.Ack].String()
	}
	if r.Records == 1 {
		return r.Fault(r.First, fmt.Errorf("the record was not %s: %w", verb, r.Err))
	}
	return r.Fault(r.First, fmt.Errorf("%d records were not %s: %w", r.Records, verb, r.Err))
}

// failures counts failed acknowledgements, with one entry for each partition and type.
type failures []share.Result

func (fs *failures) add(r share.Result) {
	i := slices.IndexFunc(*fs, func(f share.Result) bool { return f.TopicPartition == r.TopicPartition && f.Ack == r.Ack })
	if i < 0 {
		*fs = append(*fs, r)
		return
	}
	(*fs)[i].Records += r.Records
}

func (fs failures) err() error {
	errs := make([]error, len(fs))
	for i, f := range fs {
		errs[i] = describe(f)
	}
	return errors.Join(errs...)
}

// flushes holds the callers of Flush, and the failures that none has been told.
type flushes struct {
	waiting []flush
	failed  failures
}

type flush struct {
	Flush
	mark uint64
	// earlier are failures from before the call returns that another caller has taken.
	earlier error
}

func (fs *flushes) add(e Flush, mark uint64) {
	fs.waiting = append(fs.waiting, flush{Flush: e, mark: mark})
}

// answer ends the calls whose acknowledgements all have a result. A failure goes
// to every call that is waiting, since any of them may be the one that cares.
func (fs *flushes) answer(sessions *share.Sessions) {
	fs.waiting = slices.DeleteFunc(fs.waiting, flush.Abandoned)
	answered := func(f flush) bool { return sessions.Answered(f.mark) }
	if !slices.ContainsFunc(fs.waiting, answered) {
		return
	}
	err := fs.failed.err()
	fs.failed = nil
	for i := range fs.waiting {
		f := &fs.waiting[i]
		f.earlier = errors.Join(f.earlier, err)
		if answered(*f) {
			f.Done(f.earlier)
		}
	}
	fs.waiting = slices.DeleteFunc(fs.waiting, answered)
}
