package lease

import "slices"

// tracker follows what is done on one lease.
//
// A record stands for the span from the end of the record that was delivered
// before it (0 for the first) to its own end. Spans therefore touch even across
// compacted offsets and transaction markers, and nothing has to be stored for a
// record until it is finished out of turn.
type tracker struct {
	// NoCommitUntilMarked keeps done at 0 until a record is finished, as after a Seek.
	NoCommitUntilMarked bool

	done   int64
	floor  int64 // where done stood before Replace moved it back
	acked  runs  // finished, but behind a record that is not
	unread runs  // taken by a reader and put back
	tail   span  // passed without a record, after the last one delivered
}

// Done is the offset before which all is done, or 0 if nothing is.
func (t *tracker) Done() int64 { return t.done }

func (t *tracker) reach() int64 { return max(t.done, t.floor) }

// Mark finishes everything before end.
func (t *tracker) Mark(end int64) {
	t.done = max(t.done, end)
	for len(t.acked) > 0 && t.acked[0].from <= t.reach() {
		t.done = max(t.done, t.acked[0].end)
		t.acked.dropBelow(t.done)
	}
	if t.done >= t.tail.from && (t.done > 0 || !t.NoCommitUntilMarked) {
		t.done, t.tail = max(t.done, t.tail.end), span{}
	}
}

// Ack finishes one record's span.
func (t *tracker) Ack(from, end int64) {
	if from <= t.reach() {
		t.Mark(end)
	} else if from < end {
		t.acked.add(span{from, end})
	}
}

// Pass says that there is no record between from, the end of the last one
// delivered, and end. Done moves on to end as soon as it reaches from.
func (t *tracker) Pass(from, end int64) {
	t.tail = span{from, end}
	t.Mark(0)
}

// Replace sets done, backwards too. Records that were delivered, up to taken,
// and finished stay finished, so a later Ack still joins up with them.
func (t *tracker) Replace(done, taken int64) {
	t.floor, t.done = min(t.reach(), taken), done
}

// Unread says that a record's span went back to the queue undelivered.
func (t *tracker) Unread(from, end int64) { t.unread.add(span{from, end}) }

// Retake takes the oldest unread record, which ends at end, from the queue. It
// reports whether the record still has to be delivered.
func (t *tracker) Retake(end int64) bool {
	t.unread.dropBelow(end)
	return end > t.reach() && !t.acked.has(end-1)
}

// Next is where delivery goes on: at the oldest unread span, or else at taken.
func (t *tracker) Next(taken int64) int64 {
	if len(t.unread) > 0 {
		return max(t.unread[0].from, min(t.reach(), taken))
	}
	return taken
}

// Unfinished counts the offsets from start to end that are delivered but not
// done, and gives the first of them, or -1.
func (t *tracker) Unfinished(start, end int64) (count, oldest int64) {
	covered := t.acked
	if len(t.unread) > 0 {
		covered = slices.Clone(covered)
		for _, s := range t.unread {
			covered.add(s)
		}
	}
	at, oldest := max(start, t.reach()), int64(-1)
	open := func(until int64) {
		if until = min(until, end); until > at {
			if count == 0 {
				oldest = at
			}
			count += until - at
		}
	}
	for _, s := range covered {
		open(s.from)
		at = max(at, s.end)
	}
	open(end)
	return count, oldest
}
