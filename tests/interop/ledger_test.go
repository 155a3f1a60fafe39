package interop_test

import (
	"fmt"
	"maps"
	"strings"
	"sync"
)

// ledger notes which member read which record of a topic whose offsets have no
// holes. Members are known by their client ids; kloop's begin with "kloop".
type ledger struct {
	mu      sync.Mutex
	first   map[int32][]string // by offset, the member that read a record first
	latest  map[int32]string   // the member that read a partition last
	moves   int                // changes of a partition's reader
	repeats int
	faults  []string
}

func newLedger() *ledger {
	return &ledger{first: map[int32][]string{}, latest: map[int32]string{}}
}

// note finds fault with a skipped record, and with the repeat of one that kloop
// has read. Other clients may give a partition up without committing all they read.
func (l *ledger) note(member string, partition int32, offset int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if last := l.latest[partition]; last != "" && last != member {
		l.moves++
	}
	l.latest[partition] = member
	first := l.first[partition]
	if next := int64(len(first)); offset > next {
		l.fault("%s read %d@%d, and nobody has read %d", member, partition, offset, next)
	} else if offset < next {
		l.repeats++
		if strings.HasPrefix(first[offset], "kloop") {
			l.fault("%s read %d@%d, which %s had read", member, partition, offset, first[offset])
		}
	}
	for int64(len(first)) <= offset {
		first = append(first, member)
	}
	l.first[partition] = first
}

// fault needs l.mu. It keeps the first few.
func (l *ledger) fault(format string, args ...any) {
	if len(l.faults) < 10 {
		l.faults = append(l.faults, fmt.Sprintf(format, args...))
	}
}

// ends returns the offset after the last record read in each partition.
func (l *ledger) ends() map[int32]int64 {
	l.mu.Lock()
	defer l.mu.Unlock()
	ends := map[int32]int64{}
	for partition, first := range l.first {
		ends[partition] = int64(len(first))
	}
	return ends
}

func (l *ledger) readers() map[int32]string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.latest)
}
