package membership

import (
	"fmt"
	"time"

	"github.com/kloop/kloop/internal/assign"
)

// strategyRunner tracks the strategy code that runs off the loop. One piece runs at
// a time, so a strategy needs no lock, and hears of an assignment before it is
// asked about the next join.
type strategyRunner struct {
	// round rises whenever a result that is on its way ceases to matter.
	round    int
	running  bool
	deadline time.Time
	// onAssignment tells the strategy of the last assignment. It is nil once started.
	onAssignment func() PlanResult
}

// anyRound marks work whose failure matters in any round.
const anyRound = -1

func (r *strategyRunner) queueOnAssignment(strategy assign.Strategy, assignment assign.Assignment, generation int32) {
	if strategy.Listens() {
		r.onAssignment = func() PlanResult {
			return PlanResult{round: anyRound, err: strategy.Notify(assignment, generation)}
		}
	}
}

// runStrategy hands the driver the next piece of strategy code to run.
func (c *Classic) runStrategy(now time.Time) {
	start := func(work func() PlanResult) {
		c.strategy.running, c.strategy.deadline = true, now.Add(c.cfg.roundTimeout())
		c.out.Plan = work
	}
	r := &c.strategy
	round := r.round
	switch {
	case c.health.failed || c.health.closed:
	case r.running:
		if !now.Before(r.deadline) {
			c.fail(fmt.Errorf("group %s: a balance strategy has not returned in %v", c.cfg.Group, c.cfg.roundTimeout()))
		}
	case r.onAssignment != nil:
		start(r.onAssignment)
		r.onAssignment = nil
	case c.mayJoin(now) && !c.round.offerIsCurrent:
		strategies, topics := c.cfg.Strategies, c.topics
		prepare := func() PlanResult {
			offer, err := assign.Prepare(strategies, topics)
			return PlanResult{round: round, offer: offer, err: err}
		}
		if assign.Custom(strategies) {
			start(prepare)
		} else {
			c.applyResult(prepare())
		}
	case c.phase == phasePlanning && c.watch.hasCounts():
		strategy := c.round.strategy
		group := assign.Group{Generation: c.entry.generation, Members: c.watch.members, Counts: c.watch.counts, Last: c.watch.lastPlan}
		start(func() PlanResult {
			plan, err := strategy.Plan(group)
			return PlanResult{round: round, plan: plan, err: err}
		})
	}
}

// Planned implements Leader.
func (c *Classic) Planned(now time.Time, result PlanResult) {
	c.strategy.running = false
	c.applyResult(result)
	c.Tick(now)
}

func (c *Classic) applyResult(result PlanResult) {
	switch {
	case c.health.failed || c.health.closed || result.round != c.strategy.round && result.round != anyRound:
	case result.err != nil:
		c.fail(fmt.Errorf("group %s: %w", c.cfg.Group, result.err))
	case result.offer != nil:
		c.round.offer, c.round.offerIsCurrent = result.offer, true
		if !c.round.cooperative() {
			c.setTarget(nil)
		}
	case result.plan != nil && c.phase == phasePlanning:
		c.watch.plan, c.phase = result.plan, phaseSyncing
	}
}
