package sim

import "slices"

// extras are the features that a seed adds to its plan. They have dice of their own,
// so that the seeds which failed before there were any keep their plans.
type extras struct {
	// Assign has members assign topics to themselves, and join no group.
	Assign bool
	// DropIn and NoListeners let some members use saramacompat, or leave callbacks nil.
	DropIn, NoListeners bool
	DelayRelease        bool
	// RunOptions brings in RunBatches, Skip, and Run's waits, timeouts and dead letters.
	RunOptions bool
	// SlowLinks gives each link a shape, and Backlog more data than the buffers hold.
	SlowLinks, Backlog bool
	// OddBrokers adds stale and partial answers, and half-open connections.
	OddBrokers bool
	// Refresh turns the offset refresh on where auto-commit is off.
	Refresh bool
	// LongStalls has named subscriptions stall beside a pattern, and handlers hang.
	LongStalls bool
}

func newExtras(seed uint64, p plan) extras {
	if slices.Contains(basicRegressions, seed) {
		return extras{}
	}
	d := newDice(seed, 2)
	x := extras{
		DelayRelease: d.chance(0.4), RunOptions: d.chance(0.5), Backlog: d.chance(0.15),
		OddBrokers: d.chance(0.5), Refresh: d.chance(0.7), LongStalls: p.Stalls && d.chance(0.7),
	}
	x.SlowLinks = x.Backlog || d.chance(0.2)
	// The drop-in tells of no gap, so only retention may move its positions.
	steady := p.Theme == plain && !p.Deletes && !p.Seeks && !p.NoAutoCommit
	x.Assign = p.Theme != transactions && !p.Static && (p.Theme != readsToEnd || !p.Deletes) && d.chance(0.15)
	x.DropIn = !x.Assign && steady && d.chance(0.5)
	x.NoListeners = !x.Assign && d.chance(0.25)
	return x
}

// silentRetention reports whether some members may not tell of a gap.
func (p plan) silentRetention() bool {
	return p.DropIn || p.NoListeners && !p.Seeks && !p.Deletes && p.Theme != truncations
}
