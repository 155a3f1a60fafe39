package history_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	h "github.com/kloop/kloop/tests/history"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	start    = slices.Concat(assigned("a"), read("a", 0, 1, 2))
	all      = slices.Concat(start, read("a", 3, 4, 5, 6, 7, 8, 9))
	handover = slices.Concat(start, revoked("a"), commit("a", 3), assigned("b"))
	hurt     = event(h.Impaired, "a", 0)
	calm     = event(h.Calm, "", 0)
	settled  = event(h.Settled, "", 0)
	late     = pause(2 * time.Second)
)

func TestEachBrokenRuleIsReportedAlone(t *testing.T) {
	for rule, cases := range map[h.Rule]map[string][]steps{
		h.NothingLost: {
			"a commit passes a held record":      {start, event(h.Deliver, "a", 3), event(h.Commit, "a", 4)},
			"a commit passes a hole":             {assigned("a"), unordered(read("a", 0, 2)), event(h.Stored, "", 3)},
			"a commit passes an unmarked record": {assigned("a"), event(h.Deliver, "a", 0), event(h.Kept, "a", 0), commit("a", 1)},
			"a commit passes a late report":      {all, commit("a", 12), event(h.Produced, "", 10)},
			"a transaction passes a record":      {start, event(h.Transacted, "a", 0), event(h.Transacted, "a", 2)},
			"a Seek is committed":                {start, move("a", h.Seek, 8, 0), commit("a", 8)},
			"an owner starts too far on":         {handover, read("b", 5)},
			"retention is not reported":          {start, commit("a", 3), event(h.Trimmed, "", 6), commit("a", 6)},
			"a record is never delivered":        {assigned("a"), unordered(read("a", 0, 9)), calm, settled},
			"an old offset lands on a new topic": {all, steps{
				{Kind: h.Deleted, Partition: p0, Era: 1}, {Kind: h.Produced, Partition: p0, End: 20, Era: 1},
				{Kind: h.Commit, Member: "a", Partition: p0, Offset: 10, Era: 1},
			}},
		},
		h.InOrder: {
			"a record is skipped":          {start, read("a", 4)},
			"a record is repeated":         {start, unordered(read("a", 1))},
			"an undone record is skipped":  {start, event(h.Deliver, "a", 3), event(h.Undone, "a", 3), read("a", 4)},
			"a key goes back":              {assigned("a"), keyed("k", read("a", 1, 0))},
			"a key is handled twice":       {assigned("a"), keyed("k", event(h.Deliver, "a", 0), read("a", 1))},
			"a lease begins for no reason": {start, inLease(1, read("a", 0))},
		},
		h.DoneOnce: {
			"the next owner repeats":     {handover, read("b", 2)},
			"the last commit is skipped": {start, revoked("a"), assigned("b"), read("b", 0)},
			"a hole outlives its pause": {
				assigned("a"), unordered(read("a", 1)), call("a", other, h.Pause), call("a", other, h.Resume), late,
				revoked("a"), assigned("b"), read("b", 0, 1),
			},
			"two transactions have it": {start, event(h.Transacted, "a", 0), event(h.Transacted, "b", 0)},
			"a commit is ignored":      {start, commit("a", 2), event(h.Killed, "a", 0), assigned("b"), read("b", 1)},
		},
		h.OneOwner: {
			"both hold it":                  {start, assigned("b")},
			"it is revoked only afterwards": {start, assigned("b"), revoked("a")},
			"the fault was over":            {start, hurt, event(h.Recovered, "a", 0), assigned("b"), revoked("a")},
		},
		h.LiveMarks: {
			"after a loss":      {hurt, start, lost("a"), markFirst("a")},
			"after it was back": {start, revoked("a"), assigned("a"), markFirst("a")},
			"after a Seek":      {start, move("a", h.Seek, 0, 0), markFirst("a")},
			"after Close":       {start, revoked("a"), event(h.Closed, "a", 0), markFirst("a")},
		},
		h.OwnedCommits: {
			"after the release":      {event(h.Granted, "a", 0), start, revoked("a"), event(h.Released, "a", 0), commit("a", 3)},
			"while another holds it": {handover, commit("a", 3)},
		},
		h.ForwardCommits: {
			"behind its own":        {start, commit("a", 3), commit("a", 2)},
			"behind the last owner": {handover, commit("b", 1)},
			"twice for one Seek":    {start, commit("a", 3), move("a", h.Seek, 0, 0), commit("a", 2), commit("a", 1)},
		},
		h.FetchGate: {
			"before it is assigned": {event(h.Fetch, "a", 0)},
			"during OnAssigned":     {begin("a", reader, h.OnAssigned), event(h.Fetch, "a", 0), end("a", reader)},
			"after a failed one":    {failing(assigned("a")), event(h.Fetch, "a", 0)},
			"with no position":      {assigned("a"), event(h.Fetch, "a", -1)},
			"from a guess":          {handover, event(h.Fetch, "b", 0)},
			"when paused":           {start, call("a", other, h.Pause), late, event(h.Fetch, "a", 3)},
			"when stopped":          {start, call("a", other, h.Stop), late, event(h.Fetch, "a", 3)},
			"during OnRevoked":      {start, begin("a", reader, h.OnRevoked), late, event(h.Fetch, "a", 3), end("a", reader)},
			"after it":              {start, revoked("a"), late, event(h.Fetch, "a", 3)},
		},
		h.Alternation: {
			"assigned twice":       {start, assigned("a")},
			"revoked and lost":     {hurt, start, revoked("a"), lost("a")},
			"revoked unannounced":  {failing(assigned("a")), revoked("a")},
			"delivered afterwards": {start, revoked("a"), read("a", 3)},
			"never given up":       {start, event(h.Closed, "a", 0)},
		},
		h.CallbackPlace: {
			"on a stray goroutine":   {call("a", other, h.OnAssigned)},
			"inside another call":    {start, begin("a", other, h.Pause), call("a", other, h.OnRevoked), end("a", other)},
			"on another reader":      {inSub("z", assigned("a"))},
			"while a record is held": {start, event(h.Deliver, "a", 3), revoked("a")},
			"two at once": {
				start, begin("a", other, h.Close), steps{{Kind: h.Call, Member: "a", Sub: "s", G: other, Op: h.OnRevoked}},
				revoked("a"), end("a", other), end("a", other),
			},
		},
		h.LossHasCause: {"nothing was wrong": {start, event(h.Impaired, "b", 0), lost("a")}},
		h.CleanEnd: {
			"a call hangs":          {begin("a", other, h.Close)},
			"no leave":              {event(h.Joined, "a", 0), event(h.Closed, "a", 0)},
			"two leaves":            {event(h.Joined, "a", 0), event(h.Left, "a", 0), event(h.Left, "a", 0)},
			"a request after Close": {start, revoked("a"), event(h.Closed, "a", 0), commit("a", 3)},
			"a goroutine is left":   {event(h.Leaked, "", 0)},
		},
		h.Progress: {
			"it never settles":   {all, calm},
			"it settles late":    {all, calm, pause(2 * time.Minute), settled},
			"records are unread": {start, calm, settled},
			"the commit lags":    {all, commit("a", 5), calm, settled},
			"nobody owns it":     {all, revoked("a"), calm, settled},
		},
		h.WellFormed: {
			"an unknown kind":      {event("guess", "a", 0)},
			"a return of nothing":  {end("a", other)},
			"a finish of nothing":  {event(h.Done, "a", 0)},
			"a recovery from none": {event(h.Recovered, "a", 0)},
		},
	} {
		for name, script := range cases {
			t.Run(string(rule)+"/"+name, func(t *testing.T) {
				violations := play(config, script...)
				require.NotEmpty(t, violations)
				for _, v := range violations {
					require.Equal(t, rule, v.Rule, "%v", v)
				}
			})
		}
	}
}

func TestWhatTheRulesAllowPasses(t *testing.T) {
	overdue := with(func(e *h.Event) { e.Overdue = true }, end("a", reader))
	for name, script := range map[string][]steps{
		"a graceful change":        {handover, event(h.Fetch, "b", 3), read("b", 3, 4, 5, 6, 7, 8, 9), commit("b", 10), calm, settled},
		"redelivery after a break": {start, event(h.Deliver, "a", 3), event(h.Undone, "a", 3), read("a", 3, 4)},
		"keys overtake each other": {assigned("a"), keyed("x", read("a", 1)), keyed("y", read("a", 0)), commit("a", 2)},
		"a repeat past a hole": {
			assigned("a"), unordered(event(h.Deliver, "a", 0), read("a", 1), event(h.Undone, "a", 0)),
			revoked("a"), assigned("b"), read("b", 0, 1),
		},
		"a repeat past a hole in a paused partition": {
			assigned("a"), unordered(read("a", 1)), call("a", other, h.Pause), late, revoked("a"), assigned("b"), read("b", 0, 1),
		},
		"transactions around a gap": {start, event(h.Transacted, "a", 0), move("a", h.OnGap, 1, 9), event(h.Transacted, "a", 9)},
		"a repeat past a hole after a cancellation": {
			assigned("a"), unordered(read("a", 1)), event(h.Cancelled, "a", 0), revoked("a"), assigned("b"), read("b", 0, 1),
		},
		"a Seek back":           {start, commit("a", 3), move("a", h.Seek, 0, 0), inLease(1, read("a", 0)), commit("a", 1)},
		"a Seek forward":        {start, move("a", h.Seek, 8, 0), inLease(1, read("a", 8, 9)), commit("a", 10), calm, settled},
		"CommitOffsets":         {start, move("a", h.CommitOffsets, 7, 0), commit("a", 7), move("a", h.CommitOffsets, 1, 0), commit("a", 1)},
		"a reported gap":        {start, commit("a", 3), move("a", h.OnGap, 3, 9), read("a", 9), commit("a", 10), calm, settled},
		"a gap back":            {start, commit("a", 3), move("a", h.OnGap, 3, 1), commit("a", 1), read("a", 1)},
		"a reset after a trim":  {event(h.Trimmed, "", 4), assigned("a"), read("a", 4), commit("a", 5)},
		"a repeat after a kill": {start, commit("a", 1), begin("a", other, h.Close), event(h.Killed, "a", 0), assigned("b"), read("b", 1)},
		"a suspended member":    {start, hurt, assigned("b"), read("b", 0), read("a", 3), lost("a")},
		"a late OnLost":         {start, hurt, event(h.Recovered, "a", 0), assigned("b"), lost("a")},
		"an overdue OnRevoked":  {start, begin("a", reader, h.OnRevoked), assigned("b"), overdue},
		"a late OnLost after another subscription has begun": {
			start, hurt, inSub("z", begin("a", other, h.Read), call("a", other, h.OnAssigned)), lost("a"),
			inSub("z", read("a", 0)), end("a", other),
		},
		"a mark in OnRevoked":   {start, begin("a", reader, h.OnRevoked), markFirst("a"), end("a", reader)},
		"a fetch on its way":    {start, call("a", other, h.Pause), event(h.Fetch, "a", 3)},
		"a fetch after Resume":  {start, call("a", other, h.Pause), call("a", other, h.Resume), late, event(h.Fetch, "a", 3)},
		"a pause that lapsed":   {start, call("a", other, h.Pause), revoked("a"), assigned("a"), late, event(h.Fetch, "a", 3)},
		"a callback on Close":   {start, begin("a", other, h.Close), call("a", other, h.OnRevoked), end("a", other)},
		"no leave when cut off": {event(h.Joined, "a", 0), hurt, event(h.Closed, "a", 0)},
	} {
		t.Run(name, func(t *testing.T) { require.Empty(t, play(config, script...)) })
	}
}

func TestWithoutAutoCommitOnlyCommitsBindTheNextOwner(t *testing.T) {
	cfg := h.Config{ManualCommits: true}
	change := slices.Concat(start, commit("a", 1), revoked("a"), assigned("b"))
	require.Empty(t, play(cfg, change, read("b", 1)))
	require.NotEmpty(t, play(cfg, change, read("b", 0)))
}

func BenchmarkDelivery(b *testing.B) {
	c := h.NewChecker(config)
	for _, e := range slices.Concat(begin("a", reader, h.Read), assigned("a")) {
		c.Add(e)
	}
	var offset int64
	for ; b.Loop(); offset++ {
		for _, kind := range []h.Kind{h.Produced, h.Deliver, h.Done, h.Commit} {
			c.Add(h.Event{Kind: kind, Member: "a", Sub: "s", Partition: p0, Offset: offset})
		}
	}
	c.Add(end("a", reader)[0])
	require.Empty(b, c.Finish())
}
