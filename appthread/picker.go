package appthread

import (
	"cmp"
	"container/heap"
	"time"

	"github.com/kloop/kloop/internal/lease"
)

// A turn is as many records as the reader takes in turnTime, within these bounds.
// Longer turns for a fast reader keep nobody waiting, and save it cache misses.
const (
	turnTime         = 4 * time.Millisecond
	minTurn, maxTurn = 64, 8192
	// timedRecords is how many records the reader's speed is measured over. It
	// is more than a Poll returns, so the time includes the application's work.
	timedRecords = 1024
)

// priority is a partition's claim on the reader. Lower goes first.
type priority uint8

const (
	priorityPutBack     priority = iota // it has records that were put back
	priorityQuiet                       // what it has fits in the shortest turn
	priorityInterrupted                 // it must finish a batch that a quiet one broke into
	priorityWoken                       // it was idle, and has more than one turn
	priorityBusy
)

// place is a partition's place in the line.
type place struct {
	lease    *lease.Progress
	priority priority
	rank     int64  // orders the places of one priority
	arrival  uint64 // breaks ties
}

// picker decides which partition is read next, for every kind of reader.
//
// Among busy partitions, the one that has delivered the fewest records goes
// next. One that was idle or has little waiting goes ahead of them, as in
// fq_codel, but only while it has had no more than an even share. So a quiet
// partition waits for no backlog, and cannot starve one either.
type picker struct {
	line     line
	arrivals uint64
	// share is how many records a partition has had if it has always been busy.
	share float64

	// The reader has taken timed records since timedFrom.
	timed      int
	timedFrom  time.Time
	inTurnTime int // how many it last took in turnTime
}

// add puts a partition in line, with the number of offsets that it has waiting.
// One that was idle gets no credit for that time.
func (p *picker) add(ls *lease.Progress, waiting int64, wasIdle bool) {
	cursor, share := &ls.Cursor, int64(p.share)
	if wasIdle {
		cursor.Served = max(cursor.Served, share)
	}
	withinShare := cursor.Served < share+minTurn
	switch {
	case withinShare && waiting <= minTurn:
		p.addAs(ls, priorityQuiet, waiting)
	case withinShare && wasIdle:
		p.addAs(ls, priorityWoken, 0)
	default:
		p.addAs(ls, priorityBusy, cursor.Served)
	}
}

func (p *picker) addAs(ls *lease.Progress, priority priority, rank int64) {
	ls.Cursor.InLine = true
	p.arrivals++
	p.line = append(p.line, place{ls, priority, rank, p.arrivals})
	heap.Fix(&p.line, len(p.line)-1)
}

// next takes the first partition out of the line. Its lease is nil if there is none.
func (p *picker) next() place {
	if len(p.line) == 0 {
		return place{}
	}
	first := p.line[0]
	heap.Pop(&p.line)
	first.lease.Cursor.InLine = false
	return first
}

// has reports whether a partition of this priority or a better one is in line.
func (p *picker) has(priority priority) bool {
	return len(p.line) > 0 && p.line[0].priority <= priority
}

// hasQuietWithin reports whether a quiet partition with at most so many offsets is first in line.
func (p *picker) hasQuietWithin(offsets int64) bool {
	return p.has(priorityQuiet) && p.line[0].rank <= offsets
}

// charge counts records that a partition has delivered in its turn.
func (p *picker) charge(turn place, records int) {
	p.timed += records
	turn.lease.Cursor.Served += int64(records)
	if turn.priority > priorityQuiet {
		p.share += float64(records) / float64(len(p.line)+1)
	}
}

// turnLength returns how many records the next turn may deliver.
func (p *picker) turnLength() int {
	if p.timed >= timedRecords {
		now := time.Now()
		perRecord := max(now.Sub(p.timedFrom)/time.Duration(p.timed), 1)
		p.inTurnTime = int(turnTime / perRecord)
		p.timed, p.timedFrom = 0, now
	}
	return min(max(p.inTurnTime, minTurn), maxTurn)
}

// line is a heap. Places go in and out through the slice, not through Push and
// Pop, where each would be allocated.
type line []place

func (l line) Len() int      { return len(l) }
func (l line) Swap(i, j int) { l[i], l[j] = l[j], l[i] }
func (l line) Less(i, j int) bool {
	a, b := &l[i], &l[j]
	return cmp.Or(cmp.Compare(a.priority, b.priority), cmp.Compare(a.rank, b.rank), cmp.Compare(a.arrival, b.arrival)) < 0
}

func (l *line) Push(x any) { *l = append(*l, x.(place)) }

func (l *line) Pop() any {
	last := len(*l) - 1
	(*l)[last] = place{}
	*l = (*l)[:last]
	return nil
}
