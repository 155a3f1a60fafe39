package saramacompat

import (
	"runtime"
	"strings"
	"sync"
)

// goroutines is a set of goroutines. sarama's Close takes no context, so only the
// caller's identity can tell whether waiting for the handler would deadlock.
type goroutines struct{ ids sync.Map }

// enter adds the calling goroutine, until leave.
func (g *goroutines) enter() (leave func()) {
	id := goroutineID()
	g.ids.Store(id, true)
	return func() { g.ids.Delete(id) }
}

func (g *goroutines) hasCurrent() bool {
	_, ok := g.ids.Load(goroutineID())
	return ok
}

// goroutineID is the start of a stack trace's first line, "goroutine 18 [running]:".
func goroutineID() string {
	var buf [40]byte
	id, _, _ := strings.Cut(strings.TrimPrefix(string(buf[:runtime.Stack(buf[:], false)]), "goroutine "), " ")
	return id
}
