package appthread

import (
	"github.com/kloop/kloop/internal/buffer"
	"github.com/kloop/kloop/internal/sched"
)

const (
	// taskBytes and queueBytes are about what the scheduler needs for each record,
	// besides the record, and for each key.
	taskBytes, queueBytes = 128, 192
	// rotateEvery is the least number of records between two rotations of header memory.
	rotateEvery = 1024
)

type entry = sched.Entry[task]

// task is a record that waits for a handler.
type task struct {
	Record
	partition *partition
	// Under buffer reuse, buf holds the record's bytes and slab counts the tasks
	// whose headers share memory with its own.
	buf  *buffer.Buf
	slab *int
}

// release gives up the reused memory that the task points into.
func (t *task) release() {
	t.buf.Release()
	if t.slab != nil {
		*t.slab--
	}
	t.buf, t.slab = nil, nil
}

// detach gives the task memory of its own.
func (t *task) detach() {
	t.Record = t.Clone()
	t.release()
}

// headerSlabs follows the two slabs from which records get their headers in turn,
// under buffer reuse. While a slow record holds the older, the newer grows.
type headerSlabs struct {
	tasks   [2]int
	current int
	added   int // since the last rotation
}

func (h *headerSlabs) add(entries []entry) {
	for i := range entries {
		entries[i].Task.slab = &h.tasks[h.current]
	}
	h.tasks[h.current] += len(entries)
	h.added += len(entries)
}

// rotate changes to the other slab if that is due and no task uses it. It reports whether it did.
func (h *headerSlabs) rotate() bool {
	if h.added < rotateEvery || h.tasks[1-h.current] > 0 {
		return false
	}
	h.current, h.added = 1-h.current, 0
	return true
}
