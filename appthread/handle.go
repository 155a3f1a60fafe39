package appthread

import (
	"context"
	"errors"

	"github.com/kloop/kloop/internal/await"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/lease"
)

var errGoexit = errors.New("kloop: a handler ended its goroutine")

// perform handles a claimed run of records, on a worker or inline.
func (d *dispatcher) perform(t *turn) {
	t.outcome = outcomeFailed // if the handler unwinds
	t.err = errGoexit
	defer d.sched.finish(t)
	for i := range t.tasks {
		task := &t.tasks[i]
		gate := task.lease.Gate()
		if gate&lease.Ended == 0 {
			// The scheduler has cleared the first record.
			if i > 0 && (gate != 0 || d.sched.halted.Load() || d.inline != nil && d.feed.HasControlEvent()) || await.IsClosed(d.done) {
				break
			}
			if outcome, err := d.handle(t, &task.Record); outcome != outcomeDone {
				t.outcome, t.err = outcome, err
				return
			}
		}
		task.buf.Release()
		t.finished, t.tries = i+1, 0
	}
	t.outcome = outcomeDone
}

func (d *dispatcher) handle(t *turn, r *Record) (outcome, error) {
	var err error
	if p := t.flow.resume(r); p != nil {
		t.tries, err = p.tries, p.err
	} else {
		err = d.run.Handle(t.ctx, r)
	}
	retries := t.tries+1 < d.run.Attempts
	switch {
	case err == nil && d.cfg.ManualMarks:
		return outcomeDone, nil
	case err == nil:
	case moot(r.lease, err):
		return outcomeDone, nil
	case await.IsClosed(d.done): // neither retried nor dead-lettered: the record is not at fault
		return outcomeFailed, err
	case !retries && d.run.OnFailure == nil:
		return outcomeFailed, err
	case r.lease.Err() != nil: // whoever reads it next decides
		t.flow.postponed.Store(&postponed{r.lease, r.Offset, t.tries, err})
		return outcomeDone, nil
	case retries:
		return outcomeRetry, err
	default:
		if err := d.run.OnFailure(t.ctx, r, err); err != nil {
			if moot(r.lease, err) {
				return outcomeDone, nil
			}
			return outcomeFailed, err
		}
	}
	r.lease.Ack(r.from, r.end()) // refused if the lease has ended; the next owner repeats it
	return outcomeDone, nil
}

// moot reports whether a handler failed only because its lease has ended.
func moot(ls *lease.Progress, err error) bool {
	if ls.AssignmentCtx.Err() != nil && errors.Is(err, context.Canceled) {
		return true
	}
	return ls.Err() != nil && fault.Is(err, fault.ErrNotAssigned, fault.ErrSeeked)
}

// postponed is a failed attempt during which the partition was rewound, as by an
// aborted transaction. It counts when the record comes again on the next lease;
// otherwise its tries would start over for ever.
type postponed struct {
	lease  *lease.Progress
	offset int64
	tries  int // before it
	err    error
}

// resume takes the postponed attempt at a record, or returns nil.
func (f *flow) resume(r *Record) *postponed {
	p := f.postponed.Load()
	if p == nil || p.offset != r.Offset || p.lease == r.lease || p.lease.AssignmentCtx != r.lease.AssignmentCtx || !f.postponed.CompareAndSwap(p, nil) {
		return nil
	}
	return p
}
