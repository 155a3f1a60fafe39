package background

import (
	"errors"

	"github.com/kloop/kloop/events"
	"github.com/kloop/kloop/fetcher"
	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/feed"
	"github.com/kloop/kloop/internal/kafka"
	"github.com/kloop/kloop/internal/lease"
)

// positions moves partitions and holds them back: Seek, Pause, gaps, and the
// rewinds that follow a failed transaction.
type positions struct {
	*state
	report  *reporter
	commits *committer
}

func (ps *positions) onSeek(e events.Seek) error {
	parts, err := ps.parts.owned(e.Partition)
	if err != nil {
		return err
	}
	if e.To.Kind == kafka.AtCommitted && ps.cfg.Member.Group == "" {
		return fault.ErrNoGroup
	}
	ps.seek(parts[0], e.To, startByApplication)
	return nil
}

// seek starts a new lease at a position.
func (ps *positions) seek(p *partition, to kafka.Position, start startKind) {
	gate := p.lease.Gate() &^ lease.Ended
	p.endLease()
	p.dropRanges()
	p.withdrawGapCall()
	p.startLease(p.lease.AssignmentCtx, start)
	p.lease.SetGate(gate, true)
	delete(ps.parts.released, p.TopicPartition)
	ps.report.forget(p.String())
	p.fetch.Seek(to)
	ps.again = true
}

// onPause shuts two gates: the lease's stops delivery, and the fetcher's stops fetching.
func (ps *positions) onPause(e events.Pause) error {
	parts, err := ps.parts.owned(e.Partitions...)
	for _, p := range parts {
		p.lease.SetGate(lease.Paused, e.Paused)
		p.fetch.SetPaused(e.Paused)
	}
	return err
}

// onPlaced takes the offset at which the fetcher starts a partition.
func (ps *positions) onPlaced(p *partition, placed fetcher.Placed) {
	p.lease.Begin(placed.Offset)
	p.ranges.placedAt = placed.Offset
	if placed.ByPolicy && p.start == startByGroup && p.commit.Done.Offset < 0 {
		p.commit.Done = kafka.Checkpoint{Offset: placed.Offset, Epoch: -1}
		// "Latest" or an age would lead somewhere else the next time.
		if ps.cfg.Fetch.Reset != fetcher.ResetEarliest {
			ps.commits.commitStartOffset(p)
		}
	}
}

// onGap asks the reader about a jump. The partition waits for the answer.
func (ps *positions) onGap(p *partition) {
	p.gapCall = newCalls(feed.OnGap, p)[0]
	p.gapCall.Gap, p.gapCall.asked = p.fetch.Gap()
	p.gapCall.post()
}

func (ps *positions) onGapAnswered(c *call, err error) {
	p := c.parts[0]
	if p.gapCall != c {
		return
	}
	p.gapCall = nil
	switch {
	case !c.asked.Stands(): // it has been moved or halted meanwhile
	case err != nil:
		p.fetch.Delay(ps.now, err, true)
	case errors.Is(c.Gap.Cause, fault.ErrRetention):
		ps.report.log.Gap(c.Gap)
		p.dropRanges()
		p.fetch.AcceptGap(ps.now)
	default:
		ps.report.log.Gap(c.Gap)
		p.outsideTxn(func() {
			if c.asked.Stands() {
				ps.jumpBack(p, c.Gap.To)
			}
		})
	}
}

// jumpBack follows a gap that leads back, on a new lease.
func (ps *positions) jumpBack(p *partition, offset int64) {
	to := p.endLeaseAt(offset)
	ps.seek(p, kafka.Position{Kind: kafka.AtOffset, Offset: to, Epoch: -1}, p.start)
	if done := p.commit.Done.Offset; p.start == startByGroup && (done < 0 || done > to) {
		p.commit.Done = kafka.Checkpoint{Offset: to, Epoch: -1}
		ps.commits.commitStartOffset(p)
	}
}
