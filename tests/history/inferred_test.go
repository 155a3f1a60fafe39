package history_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	h "github.com/kloop/kloop/tests/history"
)

func TestRulesHoldWithNoListenerAndThroughDelaysAndSkips(t *testing.T) {
	silent := slices.Concat(event(h.NoListener, "a", 0), event(h.Granted, "a", 0), inLease(1, read("a", 0, 1, 2)))
	released := event(h.Released, "a", 0)
	delayed := slices.Concat(start, with(func(e *h.Event) { e.Delayed = true }, revoked("a")))
	delayOver := steps{{Kind: h.DelayOver, Member: "a", Partitions: only}}
	refresh := func(offset int64) steps {
		return with(func(e *h.Event) { e.Refresh = true }, event(h.Stored, "a", offset))
	}
	const none h.Rule = ""

	for name, tc := range map[string]struct {
		broken h.Rule
		script []steps
	}{
		"no listener, and a clean handover": {none, []steps{silent, commit("a", 3), released, assigned("b"), read("b", 3)}},
		"no listener, and no last commit":   {h.DoneOnce, []steps{silent, released, assigned("b"), read("b", 0)}},
		"no listener, and a late record":    {h.Alternation, []steps{silent, released, inLease(1, read("a", 3))}},
		"no listener, and a late fetch":     {h.FetchGate, []steps{silent, released, late, event(h.Fetch, "a", 3)}},
		"no listener, and a second owner":   {h.OneOwner, []steps{silent, assigned("b")}},
		"no listener, and a record missed":  {h.InOrder, []steps{silent, inLease(1, read("a", 4))}},
		"a new owner after a delay":         {none, []steps{delayed, commit("a", 3), delayOver, assigned("b"), read("b", 3)}},
		"a new owner during a delay":        {h.OneOwner, []steps{delayed, assigned("b"), delayOver}},
		"a commit passes a skipped record":  {none, []steps{start, move("a", h.Skip, 3, 0), read("a", 4), commit("a", 5)}},
		"a commit passes the one after it":  {h.NothingLost, []steps{start, move("a", h.Skip, 3, 0), event(h.Commit, "a", 5)}},
		"a skipped record comes again":      {h.DoneOnce, []steps{start, move("a", h.Skip, 3, 0), revoked("a"), assigned("b"), read("b", 3)}},
		"a refresh keeps the offset":        {none, []steps{start, commit("a", 2), refresh(2)}},
		"a refresh moves the offset":        {h.ForwardCommits, []steps{start, commit("a", 2), refresh(1)}},
	} {
		t.Run(name, func(t *testing.T) {
			violations := play(config, tc.script...)
			if tc.broken == none {
				require.Empty(t, violations)
				return
			}
			require.Len(t, violations, 1)
			require.Equal(t, tc.broken, violations[0].Rule)
		})
	}
}
