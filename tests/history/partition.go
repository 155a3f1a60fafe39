package history

import "time"

// partition is what is known of one partition, across members.
type partition struct {
	era int
	// produced holds records. finished were done by someone or excused, and seen
	// were delivered to someone or excused.
	produced, finished, seen spans
	// passedOver may be left out of any lease: they were skipped, or silently deleted.
	passedOver spans
	// output is in committed transactions, and accounted is that or excused.
	output, accounted spans
	// verified is the offset below which all that is produced is finished.
	verified int64
	// passed is the highest commit so far, against which late news is checked.
	passed int64
	// stored is the broker's commit, or -1. trusted says that a healthy member made
	// it, so that the next owner must find it.
	stored  int64
	trusted bool
	// listed is the finished ranges of that commit.
	listed spans
	// floor is the offset below which a new owner must not read.
	floor int64
	// holders are the open tenures, and last is the latest to have begun.
	holders []*tenure
	last    *tenure
}

func (c *Checker) partition(name Partition) *partition {
	p := c.partitions[name]
	if p == nil {
		p = &partition{stored: -1}
		c.partitions[name] = p
	}
	return p
}

// excuse lets a range go unread.
func (p *partition) excuse(r span) {
	p.finished.add(r)
	p.seen.add(r)
	p.accounted.add(r)
}

// passOver excuses a range for which no gap is reported.
func (p *partition) passOver(r span) {
	p.excuse(r)
	p.passedOver.add(r)
}

// unfinished returns the first record below offset that is neither done nor excused.
func (p *partition) unfinished(offset int64) (int64, bool) {
	first, found := p.produced.firstOutside(span{p.verified, offset}, p.finished)
	if !found {
		p.verified = max(p.verified, offset)
	}
	return first, found
}

func (c *Checker) changeLog(e *Event) {
	p := c.partition(e.Partition)
	switch e.Kind {
	case Produced:
		if e.Era < p.era {
			return
		}
		p.produced.add(e.span())
		p.verified = min(p.verified, e.Offset)
		if first, found := p.unfinished(p.passed); found && first >= e.Offset {
			c.fail(NothingLost, e, "offset %d was committed, but record %d is not done", p.passed, first)
		}
	case Trimmed:
		// With nothing committed, the reset policy starts at the new beginning, and
		// there is no position to report a gap from.
		if c.cfg.SilentRetention {
			p.passOver(span{0, e.Offset})
		} else if p.stored < 0 {
			p.excuse(span{0, e.Offset})
		}
	case Truncated:
		p.produced.remove(span{e.Offset, endless})
		p.seen.remove(span{e.Offset, endless})
		p.passed = min(p.passed, e.Offset)
		p.floor, p.trusted = 0, false
		if p.last != nil {
			p.last.rewound = true
		}
	default:
		*p = partition{era: e.Era, stored: -1, holders: p.holders}
		for _, t := range p.holders {
			t.rewound, t.deleted = true, true
		}
		for _, m := range c.members {
			if s := m.seats[e.Partition]; s != nil {
				s.sent = -1
			}
		}
	}
}

// pass checks a commit against what is done.
func (c *Checker) pass(p *partition, e *Event) {
	c.checkListed(p, e)
	if first, found := p.unfinished(e.Offset); found {
		c.fail(NothingLost, e, "the commit passes record %d, which is not done", first)
		return
	}
	p.passed = max(p.passed, e.Offset)
}

func (c *Checker) stored(e *Event) {
	p := c.partition(e.Partition)
	if e.Era < p.era {
		return
	}
	c.pass(p, e)
	p.trusted = e.Member != "" && !c.member(e.Member).impairedSince(e.At)
	if e.Refresh && p.trusted && e.Offset != p.stored {
		c.fail(ForwardCommits, e, "a refresh has moved the offset from %d", p.stored)
	}
	if e.Offset < p.stored {
		// A commit that was allowed to go back takes the next owner with it.
		p.floor = min(p.floor, e.Offset)
		for _, t := range p.holders {
			t.floor = min(t.floor, e.Offset)
		}
	}
	if e.Member != "" && !p.trusted && p.last != nil {
		p.last.voided = true // it may have been under way for long, and replace newer ranges
	}
	p.stored, p.listed = e.Offset, listedIn(e)
}

func (c *Checker) transacted(e *Event) {
	p, r := c.partition(e.Partition), e.span()
	if again, found := p.output.first(r); found {
		c.fail(DoneOnce, e, "record %d is in an earlier transaction", again)
	}
	if first, found := p.produced.firstOutside(span{0, r.from}, p.accounted); found {
		c.fail(NothingLost, e, "record %d is in no transaction", first)
	}
	p.output.add(r)
	p.accounted.add(r)
}

func (c *Checker) settled(e *Event) {
	if c.calm == nil {
		c.fail(WellFormed, e, "no Calm came before")
		return
	}
	if took := time.Duration(e.At - c.calm.At); c.cfg.SettleWithin > 0 && took > c.cfg.SettleWithin {
		c.fail(Progress, e, "settling took %v, more than %v", took, c.cfg.SettleWithin)
	}
	c.calm = nil
	for _, name := range sortedPartitions(c.partitions) {
		p := c.partitions[name]
		if len(p.produced) == 0 {
			continue
		}
		if owners := len(p.holders) + c.idleOwners(name); owners != 1 {
			c.fail(Progress, e, "%v has %d owners", name, owners)
		}
		end := p.produced.end()
		first, missing := p.produced.firstOutside(span{0, end}, p.seen)
		switch {
		case missing && first < max(p.stored, p.seen.end()):
			c.fail(NothingLost, e, "%v@%d was never delivered, and lies in no gap", name, first)
		case missing:
			c.fail(Progress, e, "%v was read only up to %d of %d", name, first, end)
		case p.stored >= 0 && p.stored < end:
			c.fail(Progress, e, "%v is committed only up to %d of %d", name, p.stored, end)
		default:
			if first, found := p.unfinished(end); found {
				c.fail(Progress, e, "%v@%d is still not done", name, first)
			}
		}
	}
}
