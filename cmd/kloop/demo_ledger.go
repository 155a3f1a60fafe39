package main

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
)

type place struct {
	partition int32
	offset    int64
}

type entry struct {
	place
	value string
}

// ledger keeps two separate lists: what the broker acknowledged, and what the
// consumers read.
type ledger struct {
	changed chan struct{} // signalled after each read

	mu       sync.Mutex
	produced map[place]string
	reads    []entry
	ends     map[int32]int64 // the offset after the last one produced
	nexts    map[int32]int64 // the offset after the last one read
	readers  map[int32]string
	tally    map[string]int
}

func newLedger() *ledger {
	return &ledger{
		changed: make(chan struct{}, 1), produced: map[place]string{},
		ends: map[int32]int64{}, nexts: map[int32]int64{}, readers: map[int32]string{}, tally: map[string]int{},
	}
}

func (l *ledger) addProduced(partition int32, offset int64, value []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.produced[place{partition, offset}] = string(value)
	l.ends[partition] = max(l.ends[partition], offset+1)
}

func (l *ledger) addRead(reader string, partition int32, offset int64, value []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.reads = append(l.reads, entry{place{partition, offset}, string(value)})
	l.nexts[partition], l.readers[partition] = offset+1, reader
	l.tally[reader]++
	select {
	case l.changed <- struct{}{}:
	default:
	}
}

func (l *ledger) readBy(reader string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tally[reader]
}

// lastReadBy counts the partitions whose latest record went to reader.
func (l *ledger) lastReadBy(reader string) (n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, name := range l.readers {
		if name == reader {
			n++
		}
	}
	return n
}

func (l *ledger) next(partition int32) int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.nexts[partition]
}

func (l *ledger) atEnd() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Equal(l.nexts, l.ends)
}

// counts compares the two sides of a ledger.
type counts struct {
	produced, read, missed, repeated int
	disordered                       int // first read after a later record of its partition
	altered                          int // not what was produced at its offset
	tally                            map[string]int
}

func (l *ledger) count() counts {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := counts{produced: len(l.produced), read: len(l.reads), missed: len(l.produced), tally: maps.Clone(l.tally)}
	seen, highest := map[place]bool{}, map[int32]int64{}
	for _, r := range l.reads {
		switch value, ok := l.produced[r.place]; {
		case !ok || value != r.value:
			c.altered++
		case seen[r.place]:
			c.repeated++
		default:
			seen[r.place] = true
			c.missed--
			if r.offset < highest[r.partition] {
				c.disordered++
			}
			highest[r.partition] = max(highest[r.partition], r.offset)
		}
	}
	return c
}

func (c counts) String() string {
	var shares []string
	for _, name := range slices.Sorted(maps.Keys(c.tally)) {
		shares = append(shares, fmt.Sprintf("%s %d", name, c.tally[name]))
	}
	return fmt.Sprintf("produced %d, read %d (%s), missed %d, repeated %d",
		c.produced, c.read, strings.Join(shares, ", "), c.missed, c.repeated)
}

func (c counts) check() error {
	switch {
	case c.produced == 0:
		return errors.New("the check failed: nothing was produced")
	case c.missed+c.repeated+c.disordered+c.altered > 0:
		return fmt.Errorf("the check failed: %d missed, %d repeated, %d out of order, %d altered",
			c.missed, c.repeated, c.disordered, c.altered)
	}
	return nil
}
