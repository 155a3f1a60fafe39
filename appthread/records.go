package appthread

import "context"

// Records is the loop behind the root package's Records. yield gets each record
// and fail each error; either ends the loop by returning false.
func (s *Subscription) Records(ctx context.Context, yield func(*Record) bool, fail func(error) bool) {
	r, err := s.enter(ctx)
	if err != nil {
		fail(err)
		return
	}
	defer r.exit()
	src := &s.source
	src.abandonPoll(s.cfg.ManualMarks)

	var rec Record
	inBody := false
	defer func() {
		if inBody {
			src.unread(rec)
		}
	}()
	for {
		if r.interrupted() && !r.keepLooping(fail) {
			return
		}
		// next would try the open chunk too, but this saves a call for each record.
		if (src.chunk == nil || !src.take(src.turn.lease, &rec)) && !src.next(&rec) {
			r.idle()
			continue
		}
		inBody = true
		if !yield(&rec) {
			return
		}
		inBody = false
		if !s.cfg.ManualMarks {
			rec.lease.Mark(rec.end()) // refused if the lease has ended; the next owner repeats it
		}
		if s.cfg.Reuse {
			src.scratch.Recycle()
		}
	}
}
