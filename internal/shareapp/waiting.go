package shareapp

import (
	"maps"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/internal/sched"
)

// task is a record on its way through Run.
type task struct {
	rec      *appthread.Record
	failures int
	// limited is set once the application has been asked for the limiter, which may be nil.
	limited bool
	limiter *rate.Limiter
}

// waitingRoom holds the tasks that wait for a retry or a limiter's token. The
// scheduler decides when they go on. Other records never pass through it.
type waitingRoom struct {
	start     time.Time
	scheduler *sched.Scheduler[task]
	// all stands for every partition, since no order is kept. Its offsets are
	// numbers in order of arrival, by which records finds a task.
	all     *sched.Partition[task]
	records map[int64]*appthread.Record
	last    int64
	// told is the deadline that the loop last heard of.
	told time.Duration
}

func newWaitingRoom(start time.Time) *waitingRoom {
	return &waitingRoom{
		start:     start,
		scheduler: sched.New(sched.Config[task]{Start: start, Order: sched.Unordered, Copy: func(*task) {}}),
		all:       sched.NewPartition[task](nil),
		records:   map[int64]*appthread.Record{},
	}
}

func (w *waitingRoom) len() int { return len(w.records) }

func (w *waitingRoom) add(now time.Duration, t task, wait time.Duration) {
	w.last++
	w.records[w.last] = t.rec
	w.scheduler.Add(w.all, []sched.Entry[task]{{Task: t, Offset: w.last, Due: sched.After(now, wait), Limiter: t.limiter}}, now)
}

// next takes out a task that may start, if there is one.
func (w *waitingRoom) next(now time.Duration) (task, bool) {
	var claim sched.Claim[task]
	if !w.scheduler.Next(&claim, now) {
		return task{}, false
	}
	entry := claim.Entries[0]
	w.scheduler.Done(&claim, sched.Result{Finished: 1}, now)
	delete(w.records, entry.Offset)
	return entry.Task, true
}

func (w *waitingRoom) remove(now time.Duration, match func(*appthread.Record) bool) {
	for _, number := range slices.Sorted(maps.Keys(w.records)) {
		if match(w.records[number]) {
			w.scheduler.Skip(w.all, number, now)
			delete(w.records, number)
		}
	}
}

func (w *waitingRoom) ready(now time.Duration) int { return min(w.scheduler.Ready(now), w.len()) }

// tick returns how many tasks may start, and when the next wait ends, or zero.
func (w *waitingRoom) tick(now time.Duration) (ready int, due time.Time) {
	w.scheduler.Tick(now)
	at, waits := w.scheduler.Deadline(now)
	w.told = at
	if waits {
		due = w.start.Add(at)
	}
	return w.ready(now), due
}

// hasNewDeadline reports whether the loop has to be told when the next wait ends.
func (w *waitingRoom) hasNewDeadline(now time.Duration) bool {
	at, waits := w.scheduler.Deadline(now)
	return waits && at != w.told
}
