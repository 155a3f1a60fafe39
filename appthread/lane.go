package appthread

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/lease"
)

// task is a record that waits for a handler.
type task struct {
	Record
	buf *buffer.Buf
	seq uint64 // the order of admission
	// bytes is the size at admission; a handler may change the headers.
	bytes int
}

// lane is a queue of records that must be handled one at a time: those of a
// partition, those of a key, or a single one.
type lane struct {
	flow  *flow
	key   uint64
	tasks []task // from head on
	head  int
	// tries counts the failed attempts at the first task, which waits until retryAt.
	tries   int
	retryAt time.Time
}

func (l *lane) waiting() []task { return l.tasks[l.head:] }

// advance drops the first n tasks.
func (l *lane) advance(n int) {
	if l.head += n; l.head*2 >= len(l.tasks) {
		kept := copy(l.tasks, l.waiting())
		clear(l.tasks[kept:])
		l.tasks, l.head = l.tasks[:kept], 0
	}
}

// flow is one partition's work in flight. It spans leases, so that the handlers
// from before and after a Seek keep their order.
type flow struct {
	lease  *lease.Progress // the latest
	ctx    context.Context
	cancel func()

	lanes        map[uint64]*lane
	parked       []*lane // wait for the gate to open
	count, bytes int
	running      int
	retrying     int
	// begun is the end of the furthest record of lease that has been started.
	begun int64

	postponed atomic.Pointer[postponed]
}

// mayStart reports whether a lane's first record may be taken now.
//
// A halted lease starts nothing new, but fills the holes behind records that
// have begun: commits stop at a hole, so the next owner would repeat all that
// follows it. With a record in backoff there will be a hole anyway.
func (f *flow) mayStart(l *lane) bool {
	first := &l.tasks[l.head]
	switch gate := first.lease.Gate(); {
	case gate == 0 || gate&lease.Ended != 0: // the latter is only dropped
		return true
	case gate == lease.Halted:
		return f.retrying == 0 && first.Offset < f.begun
	}
	return false
}

// quiet reports whether the flow has no handler running or due.
func (f *flow) quiet() bool {
	if f.running > 0 {
		return false
	}
	for _, l := range f.lanes {
		if l.tasks[l.head].lease.Gate()&lease.Ended == 0 && f.mayStart(l) {
			return false
		}
	}
	return true
}

// laneHeap yields the lane whose first record is oldest, which keeps holes few.
type laneHeap []heapEntry

type heapEntry struct {
	seq  uint64
	lane *lane
}

func (h *laneHeap) push(l *lane) {
	s := append(*h, heapEntry{l.tasks[l.head].seq, l})
	for i := len(s) - 1; i > 0 && s[i].seq < s[(i-1)/2].seq; i = (i - 1) / 2 {
		s[i], s[(i-1)/2] = s[(i-1)/2], s[i]
	}
	*h = s
}

func (h *laneHeap) pop() *lane {
	s := *h
	top, last := s[0].lane, len(s)-1
	s[0], s[last] = s[last], heapEntry{}
	s = s[:last]
	for i := 0; ; {
		least := i
		for child := 2*i + 1; child <= 2*i+2 && child < len(s); child++ {
			if s[child].seq < s[least].seq {
				least = child
			}
		}
		if least == i {
			break
		}
		s[i], s[least], i = s[least], s[i], least
	}
	*h = s
	return top
}
