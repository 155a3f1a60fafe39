package history

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
	"sync"
	"time"
)

// clock gives times that only rise, also while virtual time stands still.
type clock struct{ last int64 }

func (c *clock) stamp(e *Event) {
	if e.At == 0 {
		e.At = time.Now().UnixNano()
	}
	e.At = max(e.At, c.last+1)
	c.last = e.At
}

// Log keeps a history in memory. The zero value is ready, for any goroutine.
type Log struct {
	mu     sync.Mutex
	clock  clock
	events []Event
}

// Record appends an event and returns its time, which is later than the last.
func (l *Log) Record(e Event) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.clock.stamp(&e)
	l.events = append(l.events, e)
	return e.At
}

// Events returns the history so far. The caller must not change it.
func (l *Log) Events() []Event {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clip(l.events)
}

// Writer writes a history as JSON Lines, from any goroutine. Each event is one
// Write, so with a plain file a killed process loses nothing that it recorded.
type Writer struct {
	mu    sync.Mutex
	clock clock
	out   *json.Encoder
	err   error
}

// NewWriter returns a Writer on w.
func NewWriter(w io.Writer) *Writer { return &Writer{out: json.NewEncoder(w)} }

// Record writes an event and returns its time, which is later than the last.
func (w *Writer) Record(e Event) int64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.clock.stamp(&e)
	if w.err == nil {
		w.err = w.out.Encode(&e)
	}
	return e.At
}

// Err returns the first failure to write.
func (w *Writer) Err() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.err
}

// source is one file of a merge, and its next event.
type source struct {
	in         *bufio.Reader
	file, line int
	next       Event
}

// advance reports false at the end. A last line that was cut short is dropped.
func (s *source) advance() (bool, error) {
	text, err := s.in.ReadBytes('\n')
	if errors.Is(err, io.EOF) {
		return false, nil
	}
	before := s.next.At
	s.line, s.next = s.line+1, Event{}
	if err == nil {
		err = json.Unmarshal(text, &s.next)
	}
	if err == nil && s.next.At < before {
		err = errors.New("time goes back")
	}
	if err != nil {
		return false, fmt.Errorf("history %d, line %d: %w", s.file, s.line, err)
	}
	return true, nil
}

// Merge yields the events of files that Writers made, in order of time. The
// writers must have shared a clock. An error ends the sequence.
func Merge(files ...io.Reader) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		var queue []*source // by the time of the next event
		enqueue := func(s *source) bool {
			more, err := s.advance()
			if err != nil {
				yield(Event{}, err)
			} else if more {
				i := 0
				for i < len(queue) && queue[i].next.At <= s.next.At {
					i++
				}
				queue = slices.Insert(queue, i, s)
			}
			return err == nil
		}
		for i, f := range files {
			if !enqueue(&source{in: bufio.NewReader(f), file: i}) {
				return
			}
		}
		for len(queue) > 0 {
			s := queue[0]
			queue = slices.Delete(queue, 0, 1)
			if !yield(s.next, nil) || !enqueue(s) {
				return
			}
		}
	}
}
