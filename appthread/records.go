package appthread

import "context"

// RecordLoop is the loop behind the root package's Records. That package runs it
// and calls the body, so that a record is copied only once on its way there.
type RecordLoop struct {
	reader *reader
	rec    *Record
	fail   func(error) bool
	inBody bool // rec has been delivered, and is not done
}

// Records starts a loop that delivers into rec. It passes errors to fail, which
// ends the loop by returning false. The caller must defer Exit.
func (s *Subscription) Records(ctx context.Context, rec *Record, fail func(error) bool) (*RecordLoop, error) {
	r, err := s.enter(ctx)
	if err != nil {
		return nil, err
	}
	s.source.abandonPoll(s.cfg.ManualMarks)
	return &RecordLoop{reader: r, rec: rec, fail: fail}, nil
}

// Next makes the last record done and waits for the next. It reports false at
// the end of the loop.
func (l *RecordLoop) Next() bool {
	r, rec := l.reader, l.rec
	src := &r.source
	if l.inBody {
		l.inBody = false
		if !r.cfg.ManualMarks {
			rec.lease.Mark(rec.end()) // refused if the lease has ended; the next owner repeats it
		}
		src.scratch.Recycle()
	}
	for {
		if r.interrupted() && !r.keepLooping(l.fail) {
			return false
		}
		// next would try the open chunk too, but this saves a call for each record.
		if src.chunk != nil && src.take(src.turn.lease, rec) || src.next(rec) {
			l.inBody = true
			return true
		}
		r.idle()
	}
}

// Exit ends the loop. A record that the body did not finish goes to the next reader.
func (l *RecordLoop) Exit() {
	defer l.reader.exit()
	if l.inBody {
		l.reader.source.unread(*l.rec)
	}
}
