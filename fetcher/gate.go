package fetcher

import (
	"errors"
	"time"

	"github.com/kloop/kloop/internal/flow"
	"github.com/kloop/kloop/internal/kafka"
)

// need is what a partition needs next. Only the last two lead to a fetch.
type need uint8

const (
	needNothing  need = iota // it has not started, has ended, or waits at a gap
	needPosition             // a lookup, which should be quick
	needRetry                // the end of a backoff
	needResume
	needReader // the reader must take more
	needPoll
	needCatchUp
	needs
)

// passGate is the fetch gate. A new reason to hold a partition back gets a case
// here, and one in Gate to name it; whatever changes that reason calls touch.
func (p *Partition) passGate(now time.Time, link *flow.Link) need {
	need := needReader
	switch {
	case !p.Failing.retry.Due(now):
		need = needRetry
	case p.stage.searches() && p.stage != stageGap && p.Failing.Err == nil:
		need = needPosition
	case p.stage != stageReady || p.cursor.atLimit():
		need = needNothing
	case p.state.has(paused):
		need = needResume
	case p.state.has(backPressured):
	default:
		return needsByMode[p.window.Open(link, p.cursor.lag(p.End))]
	}
	p.window.Close()
	if need == needPosition {
		p.window.Expect()
	}
	return need
}

var needsByMode = [...]need{flow.Wait: needReader, flow.Poll: needPoll, flow.CatchUp: needCatchUp}

// forgetPassingFailure is for a partition that wants no records for now, so that
// no retry would show that its failure has passed.
func (p *Partition) forgetPassingFailure() {
	if p.stage == stageReady && !p.Failing.Decision {
		p.clearFailure()
	}
}

// Gate names the reason why a started partition is not being fetched.
func (p *Partition) Gate(now time.Time) kafka.Gate {
	switch {
	case p.state.has(paused):
		return kafka.GatePaused
	case p.stage == stageGap:
		return kafka.GateGap
	case p.Failing.Err != nil && !errors.Is(p.Failing.Err, errNoLeader):
		return kafka.GateError
	case p.route.broker == nil:
		return kafka.GateNoLeader
	case p.stage != stageReady:
		return kafka.GatePositioning
	case p.state.has(backPressured):
		return kafka.GateBackPressure
	case p.cursor.atLimit():
		return kafka.GateAtEnd
	case p.need == needReader || p.waitsForRoom():
		return kafka.GateBufferFull
	case p.route.broker.throttled(now):
		return kafka.GateThrottled
	}
	return kafka.GateOpen
}

// waitsForRoom reports whether the partition is behind, and the budget has no room for it.
func (p *Partition) waitsForRoom() bool {
	return p.need == needCatchUp && p.fetch == nil && p.Quota.OutOfRoom()
}
