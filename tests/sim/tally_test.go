package sim

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
)

const (
	seedsRun       = "seeds"
	eventsRecorded = "events"
)

// goals are what a run of quickSeeds or more must reach.
var goals = slices.Concat(
	cross("protocol ", "consumer", "classic cooperative", "classic eager"),
	cross("reader ", "Records", "Batches", "Poll", "Run by partition", "Run by key", "Run unordered", "RunBatches", "saramacompat"),
	cross("option ", "WithNotBefore", "WithLimiter", "WithHandlerTimeout", "Permanent", "RetryAfter", "DeadLetter"),
	cross("saramacompat closed from ", string(outside), string(inHandler)),
	cross("call ", "Assign", "AssignTopic", "DelayRelease", "Skip"),
	cross("state ", "nil callbacks", "several fetches in flight to a broker", "stalled beside a pattern", "handler hung",
		"handler failed after a loss", "offset refreshed beside transactions", "told to bootstrap again"),
	cross("fault ", "stale broker", "partition left out of OffsetFetch", "half-open connection"),
	cross("reader left by ", "break", "error", "panic", "cancellation"),
	cross("transaction ", string(committed), string(aborted), string(commitFailed), string(commitNotHeard)),
	[]string{"reader left at the end"},
	cross("callback ", "OnAssigned", "OnRevoked", "OnLost", "OnGap", "failed", "panicked", "on a closer"),
	cross("Close from ", sites...), cross("Unsubscribe from ", sites...), cross("Stop from ", sites...),
	cross("Seek from ", sites...), cross("Pause from ", sites...), cross("Commit from ", sites...),
	cross("cancel from ", sites...),
	cross("call ", "Resume", "CommitOffsets", "Drain", "Mark", "Ack", "Status", "Committed", "Close in a hurry", "second reader"),
	cross("mark ", "refused after revocation", "refused after Seek"),
	cross("state ", "joining", "reconciling", "stable", "reader stalled", "static member", "inherited plan", "pattern", "ranges stored"),
	cross("gap ", "forward", "back"),
	cross("fault ", "cut connection", "dropped reply", "lost reply", "late reply", "late request", "silence",
		"error code", "fencing code", "moved leader", "moved coordinator", "retention", "deleted topic",
		"added partition", "truncation", "killed member"),
)

var sites = []string{string(outside), string(between), string(inBody), string(inHandler), string(inCallback)}

func cross(prefix string, names ...string) (all []string) {
	for _, name := range names {
		all = append(all, prefix+name)
	}
	return all
}

// tally counts the states and faults that seeds have reached.
type tally struct {
	mu     sync.Mutex
	counts map[string]int
}

func (t *tally) add(what string, n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil {
		t.counts = map[string]int{}
	}
	t.counts[what] += n
}

func (t *tally) count(what string) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.counts[what]
}

func (t *tally) missed() []string {
	return slices.DeleteFunc(slices.Clone(goals), func(goal string) bool { return t.count(goal) > 0 })
}

func (t *tally) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	var b strings.Builder
	for _, what := range slices.Sorted(maps.Keys(t.counts)) {
		fmt.Fprintf(&b, "%9d %s\n", t.counts[what], what)
	}
	return b.String()
}
