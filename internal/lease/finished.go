package lease

import (
	"iter"
	"math"

	"github.com/kloop/kloop/internal/ranges"
)

// finishedRanges is a lease's part in the ranges that are stored with a commit.
// Lease.mu guards it.
type finishedRanges struct {
	// inherited is what an earlier owner has finished. It counts towards Done only once
	// the reader has passed it, since until then a truncation may put new records there.
	inherited runs
	// listFrom is the offset below which no range is stored.
	listFrom int64
	// limit is how many characters a commit has for ranges.
	limit int
}

// Inherit sets the ranges that the reader skips, in place of any earlier ones.
func (c *Control) Inherit(list []ranges.Range) {
	var inherited runs
	for _, r := range list {
		inherited.add(span{r.From, r.End})
	}
	c.with(func(*tracker) { c.ranges.inherited = inherited })
}

// DropRanges ends the skipping, and leaves what has finished so far out of Finished.
func (c *Control) DropRanges() {
	c.with(func(t *tracker) {
		c.ranges.inherited = nil
		c.ranges.listFrom = max(c.ranges.listFrom, t.acked.end())
	})
}

// SetRangesLimit says how many characters the next commit has for ranges.
func (c *Control) SetRangesLimit(limit int) { c.with(func(*tracker) { c.ranges.limit = limit }) }

// Finished returns Done, and the first ranges.MaxCount finished ranges from there on.
func (c *Control) Finished() (done int64, list []ranges.Range) {
	c.with(func(t *tracker) { done, list = t.Done(), c.listRanges(t.Done()) })
	return done, list
}

// CountFinished returns how many offsets are finished though Done has not passed them.
func (c *Control) CountFinished() (count int64) {
	c.with(func(t *tracker) {
		for s := range union(t.acked, c.ranges.inherited, t.Done()) {
			count += s.end - s.from
		}
	})
	return count
}

// RangesFit reports whether a commit can record all that has finished out of turn.
func (p *Progress) RangesFit() (fit bool) {
	p.with(func(t *tracker) {
		r := &p.ranges
		if r.limit > 0 && t.acked.first().from >= r.listFrom {
			base := max(t.Done(), p.start)
			list := p.listRanges(base)
			fit = ranges.Fit(base, list, r.limit) == len(list)
		}
	})
	return fit
}

// SkipInherited is called for a record that is about to be taken, in fetched data
// that ends at end. If an earlier owner has finished the record, it moves the cursor
// past that range and reports true. nextFrom is where the next such range starts.
func (p *Progress) SkipInherited(offset, end int64) (skipped bool, nextFrom int64) {
	p.with(func(t *tracker) {
		s := p.ranges.inherited.next(offset)
		skipped, nextFrom = s.from <= offset, s.from
		if !skipped {
			return
		}
		end = min(end, s.end)
		if p.marks.Load() >= 0 {
			t.Ack(p.Cursor.LastEnd, end)
		}
		p.Cursor.Next, p.Cursor.LastEnd = end, end
		p.Take(end)
		nextFrom = p.ranges.inherited.next(end).from
	})
	if skipped {
		p.notify()
	}
	return skipped, nextFrom
}

func (l *Lease) listRanges(from int64) (list []ranges.Range) {
	for s := range union(l.tracker.acked, l.ranges.inherited, max(from, l.ranges.listFrom)) {
		list = append(list, ranges.Range{From: s.from, End: s.end})
		if len(list) == ranges.MaxCount {
			break
		}
	}
	return list
}

// union yields the offsets from from on that are in a or b, as spans that do not touch.
func union(a, b runs, from int64) iter.Seq[span] {
	next := func(offset int64) span {
		inA, inB := a.next(offset), b.next(offset)
		if inA.from < inB.from {
			return inA
		}
		return inB
	}
	return func(yield func(span) bool) {
		for s := next(from); s != noSpan; {
			joined := span{max(s.from, from), s.end}
			for s = next(joined.end); s.from <= joined.end && joined.end < math.MaxInt64; s = next(joined.end) {
				joined.end = s.end
			}
			if !yield(joined) {
				return
			}
		}
	}
}
