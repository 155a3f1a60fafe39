package batch

import (
	"cmp"
	"slices"
)

// transactions follows which producers are inside an aborted transaction as
// the batches of one fetch go by.
type transactions struct {
	ahead []Aborted // not reached yet, in order of offset
	open  map[int64]struct{}
}

func newTransactions(aborted []Aborted) *transactions {
	// Brokers list transactions in the order they ended, not as they began.
	ahead := slices.Clone(aborted)
	slices.SortFunc(ahead, func(a, b Aborted) int { return cmp.Compare(a.FirstOffset, b.FirstOffset) })
	return &transactions{ahead: ahead, open: make(map[int64]struct{})}
}

// aborting reports whether the producer's batch that ends before end lies in
// an aborted transaction. Asking twice gives the same answer.
func (t *transactions) aborting(producer, end int64) bool {
	for len(t.ahead) > 0 && t.ahead[0].FirstOffset < end {
		t.open[t.ahead[0].ProducerID] = struct{}{}
		t.ahead = t.ahead[1:]
	}
	_, ok := t.open[producer]
	return ok
}

// close notes the producer's abort marker.
func (t *transactions) close(producer int64) { delete(t.open, producer) }
