package replay

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/tests/history"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// onceFailed are the seeds that have ever failed. They are always run.
var onceFailed = []uint64{678, 1443}

func play(t *testing.T, seed uint64, reached map[string]int) []history.Event {
	r := newRun(t, seed, reached)
	r.play()
	return r.log.Events()
}

func TestEveryOrderKeepsTheRules(t *testing.T) {
	seeds := cmp.Or(os.Getenv("KLOOP_SEEDS"), "1-200")
	if !strings.Contains(seeds, "-") {
		seeds += "-" + seeds
	}
	var first, last uint64
	_, err := fmt.Sscanf(seeds, "%d-%d", &first, &last)
	require.NoError(t, err, "KLOOP_SEEDS is a seed or a range, such as 1-1000")

	chosen := slices.Clone(onceFailed)
	for seed := first; seed <= last; seed++ {
		chosen = append(chosen, seed)
	}

	reached := map[string]int{}
	for _, seed := range chosen {
		events := play(t, seed, reached)
		if violations := history.Check(history.Config{SettleWithin: settleWithin}, events); len(violations) > 0 {
			for _, e := range events {
				t.Log(e)
			}
			t.Fatalf("KLOOP_SEEDS=%d: %v", seed, violations[0])
		}
	}
	t.Logf("reached: %v", reached)
	if len(chosen) < 200 {
		return
	}
	for _, what := range []string{
		"OnAssigned", "OnRevoked", "OnLost", "OnGap", "failed callback", "overdue callback", "refused mark",
		"Pause", "Resume", "Seek", "Stop", "Unsubscribe", "settled",
		"error code", "lost reply", "eviction", "stale commit", "validation", "connection replaced",
	} {
		assert.Positive(t, reached[what], "no seed reached: %s", what)
	}
}

func TestASeedReplaysExactly(t *testing.T) {
	for seed := range uint64(20) {
		require.Equal(t, play(t, seed, map[string]int{}), play(t, seed, map[string]int{}), "seed %d", seed)
	}
}
