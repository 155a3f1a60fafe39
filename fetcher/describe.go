package fetcher

import (
	"maps"
	"slices"
)

// Node returns the id of the broker that the fetch is for.
func (f *Fetch) Node() int32 { return f.broker.node }

// Topics lists the topics that the fetch covers, including those that only its session
// names. It must be called before the reply is handled.
func (f *Fetch) Topics() []string {
	topics := map[string]bool{}
	for _, s := range f.broker.slots {
		if s.gen != 0 {
			topics[s.Topic] = true
		}
	}
	return slices.Sorted(maps.Keys(topics))
}
