package shareapp

import (
	"time"

	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/shareloop"
)

// collectEvery is how soon the loop comes back after it has found
// acknowledgements, so that busy workers need not wake it for each one.
const collectEvery = 5 * time.Millisecond

// news is what the reader has done since the loop last collected it.
type news struct {
	progress      share.Progress
	started       []share.Span
	acks, tooLate []shareloop.Ack
	// collectAt is when the loop comes back by itself; zero if it has to be woken.
	collectAt time.Time
}

func (n *news) acknowledge(span share.Span, ack share.AckType) {
	if last := len(n.acks) - 1; last >= 0 && n.acks[last].Type == ack && n.acks[last].Extend(span) {
		return
	}
	n.acks = append(n.acks, shareloop.Ack{Span: span, Type: ack})
}

func (n *news) take(now time.Time) shareloop.Report {
	collectAt := n.collectAt
	switch {
	case now.Before(collectAt):
	case len(n.acks) > 0:
		collectAt = now.Add(collectEvery)
	default:
		collectAt = time.Time{}
	}
	report := shareloop.Report{Progress: n.progress, Started: n.started, Acks: n.acks, TooLate: n.tooLate, Due: collectAt}
	*n = news{collectAt: collectAt}
	return report
}
