package lease

import (
	"iter"
	"slices"
)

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
	// skipped has the offsets without a record that lie before a delivered one, in
	// order. It only serves to name that record.
	skipped []span
}

// Done is the offset before which all is done, or 0 if nothing is.
func (t *tracker) Done() int64 { return t.done }

// finished is the offset before which every record has been finished. It is past
// done after Replace has moved that back.
func (t *tracker) finished() int64 { return max(t.done, t.floor) }

func (t *tracker) isFinished(offset int64) bool { return offset < t.finished() || t.acked.has(offset) }

// Mark finishes everything before end.
func (t *tracker) Mark(end int64) {
	t.done = max(t.done, end)
	for len(t.acked) > 0 && t.acked.first().from <= t.finished() {
		t.done = max(t.done, t.acked.first().end)
		t.acked.dropBelow(t.done)
	}
	if t.done >= t.tail.from && (t.done > 0 || !t.NoCommitUntilMarked) {
		t.done, t.tail = max(t.done, t.tail.end), span{}
	}
}

// Ack finishes one record's span.
func (t *tracker) Ack(from, end int64) {
	if from <= t.finished() {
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

// Skip says that the first record at or after from is at offset, and is being delivered.
func (t *tracker) Skip(from, offset int64) {
	if len(t.skipped) == cap(t.skipped) {
		// Leaving as much room as is in use makes the cost of this pass constant for each call.
		t.skipped = slices.DeleteFunc(t.skipped, func(s span) bool { return t.isFinished(s.end) })
		t.skipped = slices.Grow(t.skipped, len(t.skipped))
	}
	t.skipped = append(t.skipped, span{from, offset})
}

// recordAt returns the offset of the first unfinished record at or after offset,
// which must lie in that record's span.
func (t *tracker) recordAt(offset int64) int64 {
	if i := spanAfter(t.skipped, offset); i < len(t.skipped) && t.skipped[i].from <= offset {
		return t.skipped[i].end
	}
	return offset
}

// Replace sets done, backwards too. Records that were delivered, up to taken,
// and finished stay finished, so a later Ack still joins up with them.
func (t *tracker) Replace(done, taken int64) {
	t.floor, t.done = min(t.finished(), taken), done
}

// Unread says that a record's span went back to the queue undelivered.
func (t *tracker) Unread(from, end int64) { t.unread.add(span{from, end}) }

// Retake takes the oldest unread record, which ends at end, from the queue. It
// reports whether the record still has to be delivered.
func (t *tracker) Retake(end int64) bool {
	t.unread.dropBelow(end)
	return !t.isFinished(end - 1)
}

// Next is where delivery goes on: at the oldest record that was put back, or else at taken.
func (t *tracker) Next(taken int64) int64 {
	if len(t.unread) > 0 {
		return t.recordAt(max(t.unread.first().from, min(t.finished(), taken)))
	}
	return taken
}

// Unfinished yields the spans from start to end that are delivered but not done.
func (t *tracker) Unfinished(start, end int64) iter.Seq[span] {
	return func(yield func(span) bool) {
		for at := max(start, t.finished()); at < end; {
			covered := t.acked.next(at)
			if unread := t.unread.next(at); unread.from < covered.from {
				covered = unread
			}
			if covered.from > at && !yield(span{at, min(covered.from, end)}) {
				return
			}
			at = covered.end
		}
	}
}
