package saramacompat

import (
	"sync"

	"github.com/kloop/kloop/internal/goroutine"
)

// goroutines is a set of goroutines. sarama's Close takes no context, so only the
// caller's identity can tell whether waiting for the handler would deadlock.
type goroutines struct{ ids sync.Map }

// addCurrent adds the calling goroutine to the set, until remove is called.
func (g *goroutines) addCurrent() (remove func()) {
	id := goroutine.Current()
	g.ids.Store(id, true)
	return func() { g.ids.Delete(id) }
}

func (g *goroutines) hasCurrent() bool {
	_, ok := g.ids.Load(goroutine.Current())
	return ok
}
