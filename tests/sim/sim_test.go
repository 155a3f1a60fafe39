package sim

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/tests/history"
)

const (
	// quickSeeds is the range of a plain run.
	quickSeeds = 100
	// maxFailures ends a long run early.
	maxFailures = 10
	// spinLimit is the real time after which a seed must be in a busy loop.
	spinLimit = 2 * time.Minute
)

// regressions are the seeds that have ever failed.
var regressions = append([]uint64{1004, 1077, 1141, 2093, 2162, 2221, 3260, 4422, 4645, 9599, 10565, 15867, 308227, 340055, 345671}, basicRegressions...)

// basicRegressions are those that failed with no extras, and so get none.
var basicRegressions = append([]uint64{18575, 80747}, plainRegressions...)

// plainRegressions are those that failed with no theme, and so get none.
var plainRegressions = []uint64{
	20, 24, 27, 81, 98, 109, 112, 117, 142, 143, 149, 167, 197, 214, 224, 227, 310, 326, 417,
	482, 569, 590, 609, 625, 954, 960, 1308, 1371, 1443, 1830, 2224, 2388, 2428, 2996, 3227, 3311, 3591, 3941, 4266, 4544, 5393, 7505, 7542, 7754, 8001,
	8011, 8777, 8938, 9618, 12058, 12363, 15545, 22441, 25011, 38263, 98172,
}

func TestMain(m *testing.M) {
	// A seed makes much garbage and keeps little. But a sync.Pool keeps its owner for
	// two collections, so without a limit each would come later than the last.
	debug.SetGCPercent(800)
	debug.SetMemoryLimit(400 << 20)
	// A crash on any goroutine then names its seed.
	_ = os.Setenv("GODEBUG", "tracebacklabels=1,"+os.Getenv("GODEBUG"))
	goleak.VerifyTestMain(m)
}

func TestRulesHoldInSeededHistories(t *testing.T) {
	if os.Getenv("KAFKA_BROKERS") != "" {
		t.Skip("the simulation runs on kfake only")
	}
	seeds, err := parseSeeds(os.Getenv("KLOOP_SEEDS"))
	require.NoError(t, err)

	var (
		reached        tally
		next, failures atomic.Int64
		workers        sync.WaitGroup
	)
	for range runtime.GOMAXPROCS(0) {
		workers.Go(func() {
			for i := next.Add(1); i <= int64(len(seeds)) && failures.Load() < maxFailures; i = next.Add(1) {
				seed := seeds[i-1]
				if !t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { runSeed(t, seed, &reached) }) {
					failures.Add(1)
				}
			}
		})
	}
	workers.Wait()

	t.Logf("reached:\n%v", &reached)
	if reached.count(seedsRun) >= quickSeeds && !t.Failed() {
		require.Empty(t, reached.missed(), "states and faults that no seed reached")
	}
}

// parseSeeds reads seeds and ranges, separated by commas.
func parseSeeds(list string) (seeds []uint64, err error) {
	if list == "" {
		seeds, err = parseSeeds(fmt.Sprint("1-", quickSeeds))
		return slices.Compact(slices.Sorted(slices.Values(append(seeds, regressions...)))), err
	}
	for part := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(part, "-")
		if !isRange {
			to = from
		}
		first, errFirst := strconv.ParseUint(from, 10, 63)
		last, errLast := strconv.ParseUint(to, 10, 63)
		if errFirst != nil || errLast != nil || last < first || last-first >= 1e7 {
			return nil, fmt.Errorf("KLOOP_SEEDS: %q is not a seed, or a range such as 1-500 of up to ten million", part)
		}
		for seed := first; seed <= last; seed++ {
			seeds = append(seeds, seed)
		}
	}
	return seeds, nil
}

func runSeed(t *testing.T, seed uint64, reached *tally) {
	w := newWorld(seed, reached)
	// Virtual time stands still while a goroutine spins, so this timer is real.
	spinning := time.AfterFunc(spinLimit, func() {
		debug.SetTraceback("all")
		panic(fmt.Sprintf("seed %d is in a busy loop; its history:\n%s", seed, render(w.log.Events(), nil)))
	})
	defer spinning.Stop()
	pprof.Do(t.Context(), pprof.Labels("seed", fmt.Sprint(seed)), func(context.Context) { w.inBubble(t) })

	events := w.log.Events()
	reached.add(seedsRun, 1)
	reached.add(eventsRecorded, len(events))
	violations := append(history.Check(w.plan.checks(), events), w.surprises...)
	if len(violations) > 0 {
		t.Errorf("seed %d: %v\nagain: KLOOP_SEEDS=%d go test -count 20 ./tests/sim\nplan: %+v\n%s",
			seed, violations[0], seed, w.plan, render(events, violations))
	}
}

// inBubble runs the world. A bubble panics if a goroutine outlives it.
func (w *world) inBubble(t *testing.T) {
	defer func() {
		if p := recover(); p != nil {
			stacks := make([]byte, 1<<20)
			stacks = stacks[:runtime.Stack(stacks, true)]
			var left []string
			for stack := range strings.SplitSeq(string(stacks), "\n\n") {
				if strings.Contains(stack, "synctest bubble") && strings.Contains(stack, fmt.Sprintf(`"%d"`, w.seed)) {
					left = append(left, stack)
				}
			}
			w.log.Record(history.Event{Kind: history.Leaked, Text: fmt.Sprint(p, "\n", strings.Join(left, "\n\n"))})
		}
	}()
	synctest.Test(t, w.run)
}

// render prints a history, with each violation under its event.
func render(events []history.Event, violations []history.Violation) string {
	var b strings.Builder
	for _, e := range events {
		fmt.Fprintln(&b, e)
		for _, v := range violations {
			if v.Event.At == e.At {
				fmt.Fprintf(&b, "^^^ %s: %s\n", v.Rule, v.Detail)
			}
		}
	}
	return b.String()
}
