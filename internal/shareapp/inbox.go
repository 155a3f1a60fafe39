package shareapp

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/kloop/kloop/appthread"
	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/internal/await"
	"github.com/kloop/kloop/internal/backoff"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/goroutine"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/shareloop"
)

const (
	// maxQueued is how long a record that was acquired ahead waits for a reader that
	// has slowed down, before it is released for another member.
	maxQueued = 2 * time.Second
	// lateStart is how long after its arrival a record must start for the loop to
	// be told, so that the max poll interval counts from then.
	lateStart = 50 * time.Millisecond
)

var errNoTopics = errors.New("kloop: the consumer has no topics; call Subscribe first")

// inbox is what the loop and the application's goroutines share: the records on
// their way to a reader, and the news on its way back. It implements
// shareloop.Reader.
type inbox struct {
	port        *events.Port
	pollRecords int

	// mu guards the fields below, and those of run and its workers. Nothing
	// blocks, and none of the application's code runs, while it is held.
	mu    sync.Mutex
	queue queue
	news  news
	// wakeAt is the length of the queue at which the loop wants to fetch again.
	wakeAt int

	topics     []string
	subscribes int // calls in progress
	err, fatal error
	closed     bool

	// There is one reader at a time: a run, or a Poll call.
	run  *run
	ran  bool // the latest reader was a run
	poll poll
}

// poll is the state of the calls of Poll.
type poll struct {
	waiting bool
	changed await.Signal
	// holder has the records of the last call, until the next one. It is 0 for nobody.
	holder goroutine.ID
	// settled counts the records that have been acknowledged since that call returned.
	returned time.Time
	settled  int
}

func (b *inbox) wakeLoop() { b.port.Post(shareloop.Wake{}) }

// wakeReader makes the reader look at the state again.
func (b *inbox) wakeReader() {
	b.poll.changed.Fire()
	if b.run != nil {
		b.run.stateChanged()
	}
}

// readErr returns why nothing can be read now, or nil.
func (b *inbox) readErr() error {
	err := b.err
	b.err = nil
	switch {
	case b.fatal != nil:
		return b.fatal
	case err == nil && len(b.topics) == 0 && b.subscribes == 0:
		return errNoTopics
	}
	return err
}

func (b *inbox) subscribing(change int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.subscribes += change
	b.wakeReader()
}

// close lets no more records start. It tells what the calling goroutine is doing.
func (b *inbox) close(caller goroutine.ID) (inHandler, lastPolled bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	b.releaseQueued(time.Time{}, everyRecord)
	b.wakeReader()
	return b.run != nil && b.run.isWorker(caller), b.poll.holder == caller
}

func everyRecord(*appthread.Record) bool { return true }

// releaseQueued releases the queued records that match, among those that had
// arrived by a time. The zero time stands for all.
func (b *inbox) releaseQueued(by time.Time, match func(*appthread.Record) bool) {
	b.queue.remove(by, func(rec *appthread.Record) bool {
		if !match(rec) {
			return false
		}
		b.news.acknowledge(shareloop.SpanOf(rec), share.Release)
		return true
	})
}

func (b *inbox) unwanted(rec *appthread.Record) bool {
	_, subscribed := slices.BinarySearch(b.topics, rec.Topic)
	return b.closed || !subscribed
}

// Deliver implements shareloop.Reader.
func (b *inbox) Deliver(now time.Time, recs []appthread.Record) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queue.push(now, recs)
	if b.unwanted(&recs[0]) {
		b.releaseQueued(time.Time{}, b.unwanted)
	}
	b.wakeReader()
}

// Lose implements shareloop.Reader.
func (b *inbox) Lose(spans []share.Span) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queue.remove(time.Time{}, within(spans))
	if b.run != nil {
		b.run.withdraw(within(spans), fault.ErrLockLost)
	}
}

// Settle implements shareloop.Reader.
func (b *inbox) Settle(spans []share.Span) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, span := range spans {
		b.poll.settled += span.Len()
	}
	if b.run != nil {
		b.run.withdraw(within(spans), nil)
	}
}

func within(spans []share.Span) func(*appthread.Record) bool {
	return func(rec *appthread.Record) bool { return slices.ContainsFunc(spans, shareloop.SpanOf(rec).Overlaps) }
}

// SetTopics implements shareloop.Reader.
func (b *inbox) SetTopics(topics []string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.topics, b.err = topics, nil
	b.releaseQueued(time.Time{}, b.unwanted)
	b.wakeReader()
}

// Report implements shareloop.Reader.
func (b *inbox) Report(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.err = err
	b.wakeReader()
}

// SetFatal implements shareloop.Reader.
func (b *inbox) SetFatal(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.fatal = err
	b.wakeReader()
}

// Abandon implements shareloop.Reader.
func (b *inbox) Abandon() (running []share.Span) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.run == nil {
		return nil
	}
	for _, w := range b.run.workers {
		if w.task.rec == nil {
			continue
		}
		if !w.withdrawn.Swap(true) {
			running = append(running, shareloop.SpanOf(w.task.rec))
		}
		w.cancel(fault.ErrClosed)
	}
	return running
}

// WakeAt implements shareloop.Reader.
func (b *inbox) WakeAt(ready int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.wakeAt = ready
}

// Collect implements shareloop.Reader.
func (b *inbox) Collect(now time.Time) shareloop.Report {
	b.mu.Lock()
	defer b.mu.Unlock()
	surplusAt := b.releaseSurplus(now)
	report := b.news.take(now)
	report.Due = backoff.Earlier(report.Due, surplusAt)
	report.Polled, report.Ran = b.poll.holder != 0, b.ran
	report.Load.Ready = b.queue.len
	if b.poll.waiting && b.queue.len == 0 { // with any record the call is about to return
		report.Load.Idle = b.pollRecords
	}
	if b.run != nil {
		b.run.describe(now, &report)
	}
	return report
}

// releaseSurplus gives up the records that were acquired ahead and have waited for
// too long, and returns when the next one will have. Unless a run has ended, it keeps
// those that were delivered before, so that waiting costs a record one delivery at most.
func (b *inbox) releaseSurplus(now time.Time) time.Time {
	if !b.ran && b.queue.len <= b.pollRecords {
		return time.Time{}
	}
	runEnded := b.ran && (b.run == nil || b.run.stopped)
	b.releaseQueued(now.Add(-maxQueued), func(rec *appthread.Record) bool { return runEnded || rec.Deliveries() == 1 })
	for _, c := range b.queue.chunks {
		if at := c.arrived.Add(maxQueued); at.After(now) {
			return at
		}
	}
	return time.Time{}
}
