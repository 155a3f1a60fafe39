package membership

import (
	"fmt"
	"time"

	"github.com/kloop/kloop/internal/assign"
)

// classicWork tracks the strategy code that runs off the loop. One piece runs at
// a time, so a strategy needs no lock, and hears of an assignment before it is
// asked about the next join.
type classicWork struct {
	// round rises whenever a result that is on its way ceases to matter.
	round    int
	running  bool
	deadline time.Time
	// notice tells the strategy of the last assignment; nil once handed out.
	notice func() PlanResult
}

// classicAnyRound marks work whose failure matters in any round.
const classicAnyRound = -1

func classicNotice(strategy assign.Strategy, assignment assign.Assignment, generation int32) func() PlanResult {
	return func() PlanResult {
		return PlanResult{round: classicAnyRound, err: strategy.Notify(assignment, generation)}
	}
}

// dispatch hands out the next piece of work.
func (c *Classic) dispatch(now time.Time) {
	w := &c.work
	round := w.round
	switch {
	case c.failed || c.closed:
	case w.running:
		if !now.Before(w.deadline) {
			c.fail(fmt.Errorf("group %s: a balance strategy has not returned in %v", c.cfg.Group, c.roundTime()))
		}
	case w.notice != nil:
		c.run(now, w.notice)
		w.notice = nil
	case c.mayJoin(now) && !c.join.offered:
		strategies, topics := c.cfg.Strategies, c.topics
		prepare := func() PlanResult {
			offer, err := assign.Prepare(strategies, topics)
			return PlanResult{round: round, offer: offer, err: err}
		}
		if assign.Custom(strategies) {
			c.run(now, prepare)
		} else {
			c.finish(prepare())
		}
	case c.phase == classicPlanning && c.lead.counts != nil:
		strategy := c.join.strategy
		group := assign.Group{Generation: c.generation, Members: c.lead.members, Counts: c.lead.counts, Last: c.lead.last}
		c.run(now, func() PlanResult {
			plan, err := strategy.Plan(group)
			return PlanResult{round: round, plan: plan, err: err}
		})
	}
}

func (c *Classic) run(now time.Time, work func() PlanResult) {
	c.work.running, c.work.deadline = true, now.Add(c.roundTime())
	c.news.Plan = work
}

// Planned implements Leader.
func (c *Classic) Planned(now time.Time, result PlanResult) {
	c.work.running = false
	c.finish(result)
	c.Tick(now)
}

func (c *Classic) finish(result PlanResult) {
	switch {
	case c.failed || c.closed || result.round != c.work.round && result.round != classicAnyRound:
	case result.err != nil:
		c.fail(fmt.Errorf("group %s: %w", c.cfg.Group, result.err))
	case result.offer != nil:
		c.join.offer, c.join.offered = result.offer, true
		if !c.cooperative() {
			c.setTarget(nil)
		}
	case result.plan != nil && c.phase == classicPlanning:
		c.lead.plan, c.phase = result.plan, classicSyncing
	}
}
