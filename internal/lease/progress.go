package lease

import "sync/atomic"

// Progress is the reader's handle on a lease. Every record carries it, so Mark
// and Ack may be called on any goroutine.
type Progress struct {
	Lease
	// Cursor belongs to the goroutine that reads the subscription.
	Cursor Cursor
	// Shuffled is set if the last Run on the lease handles records out of order.
	Shuffled atomic.Bool
}

// Cursor is how far a reader has come.
type Cursor struct {
	Started bool
	Next    int64 // everything before it has been taken or passed
	LastEnd int64 // the end of the last record taken; 0 before the first
	Served  int64 // the records counted against its share of the reader
	InLine  bool  // it waits for a turn
	// A record whose timestamp lies in these seconds needs no sample of its own.
	SampledFrom, SampledTo int64
}

// Take says that the reader has taken the record that ends at end.
func (p *Progress) Take(end int64) { p.taken.Store(end) }

// Mark finishes everything before end. It reports whether the lease was live.
func (p *Progress) Mark(end int64) bool { return p.mark(end) }

// Ack finishes one record's span. It reports whether the lease was live.
func (p *Progress) Ack(from, end int64) (live bool) {
	if from <= p.marks.Load() {
		return p.mark(end)
	}
	p.update(func(t *tracker) {
		live = p.marks.Load() >= 0
		if live {
			t.Ack(from, end)
		}
	})
	return live
}

// Pass says that the reader found no record between from and end.
func (p *Progress) Pass(from, end int64) {
	p.with(func(t *tracker) {
		if p.marks.Load() >= 0 {
			p.passed = end
			t.Pass(from, end)
		}
	})
}

// Skip says that the record at offset, which is about to be taken, is the first
// at or after from.
func (p *Progress) Skip(from, offset int64) {
	// This may run for each record of a compacted log, so it does less than with.
	p.mu.Lock()
	p.tracker.Mark(p.marks.Load() &^ endedBit)
	p.tracker.Skip(from, offset)
	p.mu.Unlock()
}

// Unread says that a record was put back undelivered or unfinished.
func (p *Progress) Unread(from, end int64) { p.update(func(t *tracker) { t.Unread(from, end) }) }

// Retake undoes the oldest Unread, and reports whether the record is still due.
func (p *Progress) Retake(end int64) (due bool) {
	p.with(func(t *tracker) { due = t.Retake(end) })
	return due
}

// SetBackPressured says whether Run has too many of the lease's records in
// flight. It reports whether that is a change.
func (p *Progress) SetBackPressured(on bool) (changed bool) {
	changed = p.backPressured.Swap(on) != on
	if changed && !on {
		p.gateChanged(&p.Lease)
	}
	return changed
}
