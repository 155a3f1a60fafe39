package job

import (
	"fmt"
	"sync"
	"time"
)

// linkRead takes the records of the Link mode, one at a time whatever goroutines the client has.
type linkRead struct {
	spec           Spec
	started, ended chan struct{}

	mu     sync.Mutex
	res    Result
	next   []int64 // offsets, by partition
	left   int64
	freeAt time.Time // when the handler will have finished the last record
	err    error
}

// overLinks reads until it has the whole topic, or Trials records that were written
// meanwhile, or until Duration has passed since the first record.
func overLinks(read Reader, spec Spec) (Result, error) {
	l := &linkRead{spec: spec, started: make(chan struct{}), ended: make(chan struct{}), next: make([]int64, len(spec.Counts))}
	l.res.Passes = make([]Tally, 1)
	for _, n := range spec.Counts {
		l.left += n
	}
	if spec.Trials > 0 {
		quiet := len(spec.Counts) - 1
		l.next[quiet] = spec.Counts[quiet] // its earlier records have been deleted
	}
	m := newMeter(spec)
	m.each = l.take
	r := start(read, spec, m)
	if err := r.await(l.started); err != nil {
		return Result{}, err
	}
	if err := send(Result{Ready: true}); err != nil {
		return Result{}, err
	}
	select {
	case <-l.ended:
	case <-time.After(spec.Duration):
	}
	l.mu.Lock() // for good: the process has no other use
	return l.res, l.err
}

func (l *linkRead) take(partition int32, offset int64, value []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := time.Now()
	if l.res.First.IsZero() {
		l.res.First = now
		close(l.started)
	}
	if offset != l.next[partition] {
		l.err = fmt.Errorf("partition %d gave offset %d instead of %d", partition, offset, l.next[partition])
	}
	l.next[partition]++
	if offset >= l.spec.Counts[partition] {
		l.res.Times = append(l.res.Times, now.Sub(stampOf(value)))
		if len(l.res.Times) == l.spec.Trials {
			close(l.ended)
		}
		return
	}
	l.handle(now)
	l.res.Passes[0].Records++
	l.res.Last = time.Now()
	l.left--
	if l.left == 0 && l.spec.Trials == 0 {
		close(l.ended)
	}
}

// handle takes the handler's time on average. A sleep can last a millisecond too
// long, so the next records make up for it.
func (l *linkRead) handle(now time.Time) {
	if earliest := now.Add(-2 * time.Millisecond); l.freeAt.Before(earliest) {
		l.freeAt = earliest
	}
	l.freeAt = l.freeAt.Add(l.spec.Handler)
	time.Sleep(l.freeAt.Sub(now))
}
