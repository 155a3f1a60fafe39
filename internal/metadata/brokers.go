package metadata

import (
	"maps"
	"slices"
	"time"
)

// brokers is the part of a Cluster that chooses whom to ask.
type brokers struct {
	seeds []string
	nodes map[int32]string // addresses from metadata
	// next gets the next Metadata request.
	next string
	// working gave the latest metadata. It is "" once that broker has failed.
	working          string
	rebootstrapSince time.Time
}

// Via is the broker to ask for anything that any broker knows.
func (b *brokers) Via() string {
	if b.working != "" {
		return b.working
	}
	return b.next
}

// Brokers counts the addresses that a round of failures goes through.
func (b *brokers) Brokers() int { return len(b.candidates()) }

// RebootstrapSince is when a broker said to start again from the seeds, which
// voids every other address. It is zero once a seed has answered.
func (b *brokers) RebootstrapSince() time.Time { return b.rebootstrapSince }

// AskAnother says that a broker's answers do not help. If it is Via, the next
// known broker takes its place.
func (b *brokers) AskAnother(addr string) {
	if b.Via() == addr && len(b.nodes) > 1 {
		b.working, b.next = "", after(b.addresses(), addr)
	}
}

// Suspect says that a broker has failed. If it was the one to ask, the next is.
func (b *brokers) Suspect(addr string) {
	if b.working == addr {
		b.working = ""
	}
	if b.next == addr {
		b.next = after(b.candidates(), addr)
	}
}

// candidates lists the known brokers and then the seeds, so that a cluster whose
// every address has changed is found again.
func (b *brokers) candidates() []string { return b.addresses(b.seeds...) }

// addresses lists the nodes in order of id and then more, without repeats.
func (b *brokers) addresses(more ...string) []string {
	var addrs []string
	for _, node := range slices.Sorted(maps.Keys(b.nodes)) {
		addrs = append(addrs, b.nodes[node])
	}
	seen := map[string]bool{}
	return slices.DeleteFunc(append(addrs, more...), func(addr string) bool {
		repeated := seen[addr]
		seen[addr] = true
		return repeated
	})
}

// after returns the address that follows addr in a circle, or the first one if
// addr is not among them.
func after(addrs []string, addr string) string {
	return addrs[(slices.Index(addrs, addr)+1)%len(addrs)]
}
