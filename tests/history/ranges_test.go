package history_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	h "github.com/kloop/kloop/tests/history"
)

// lists1And3 is the metadata of a commit of offset 0.
const lists1And3 = "kloop-ranges:1:AQIDBAUGBwgJCgsMDQ4PEAAAAAAAAAAAAAAAAAAAAAABAQEBcPA5Zg"

func assignedWithRanges(member string) steps {
	return with(func(e *h.Event) { e.Ranges = true }, assigned(member))
}

func commitRanges(member string) steps {
	return with(func(e *h.Event) { e.Metadata = lists1And3 }, commit(member, 0))
}

func TestTheRulesOnFinishedRanges(t *testing.T) {
	holed := slices.Concat(assignedWithRanges("a"), unordered(read("a", 1, 3)))
	handedOver := slices.Concat(holed, revoked("a"), assignedWithRanges("b"))
	killed := event(h.Killed, "a", 0)
	for name, tc := range map[string]struct {
		script []steps
		broken h.Rule
	}{
		"finished records are skipped":   {[]steps{handedOver, read("b", 0, 2, 4)}, ""},
		"a finished record is redone":    {[]steps{handedOver, read("b", 0, 1)}, h.DoneOnce},
		"an unfinished one is skipped":   {[]steps{handedOver, read("b", 0, 4)}, h.NothingLost},
		"the owner after next redoes it": {[]steps{handedOver, revoked("b"), assignedWithRanges("a"), read("a", 0, 1)}, h.DoneOnce},

		"a commit lists what is done":  {[]steps{holed, commitRanges("a")}, ""},
		"a commit lists a held record": {[]steps{assignedWithRanges("a"), unordered(read("a", 1), event(h.Deliver, "a", 3)), commitRanges("a")}, h.NothingLost},

		"a crash before the commit": {[]steps{holed, killed, assignedWithRanges("b"), read("b", 0, 1)}, ""},
		"a crash after the commit":  {[]steps{holed, commitRanges("a"), hurt, lost("a"), assignedWithRanges("b"), read("b", 0, 1)}, h.DoneOnce},

		"an owner without ranges repeats": {[]steps{holed, revoked("a"), assigned("b"), read("b", 0, 1)}, ""},
		"an owner without ranges skips":   {[]steps{holed, revoked("a"), assigned("b"), read("b", 0, 2)}, h.InOrder},
		"a Seek repeats":                  {[]steps{handedOver, read("b", 0), move("b", h.Seek, 0, 0), inLease(1, read("b", 0, 1))}, ""},
		"a Seek skips":                    {[]steps{handedOver, read("b", 0), move("b", h.Seek, 0, 0), inLease(1, read("b", 0, 2))}, h.InOrder},
		"the epoch ends too soon":         {[]steps{handedOver, event(h.EpochEnd, "b", 3), read("b", 0, 1)}, ""},
		"the epoch reaches far enough":    {[]steps{handedOver, event(h.EpochEnd, "b", 4), read("b", 0, 1)}, h.DoneOnce},
	} {
		t.Run(name, func(t *testing.T) {
			violations := play(config, tc.script...)
			if tc.broken == "" {
				require.Empty(t, violations)
			} else {
				require.True(t, slices.ContainsFunc(violations, func(v h.Violation) bool { return v.Rule == tc.broken }), "%v", violations)
			}
		})
	}
}
