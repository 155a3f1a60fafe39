package fetcher

import "github.com/kloop/kloop/internal/kafka"

// FindFirstEnd looks up the end of a partition that has not started. One that has
// started learns it from its first fetch.
func (f *Fetcher) FindFirstEnd(p *Partition) {
	if p.firstEnd < 0 && p.stage == stageIdle && !p.halted {
		f.list(p, forFirstEnd, kafka.Latest)
	}
}

func (p *Partition) setFirstEnd(offset int64) {
	p.firstEnd = offset
	if p.ToEnd {
		p.limit = offset
	}
}

// FirstEnd returns the end that the partition had when it was first seen, and whether
// all before it has been fetched. A position that may yet lead to a gap does not count.
func (p *Partition) FirstEnd() (offset int64, fetched bool) {
	inLog := p.position <= p.End || p.ToEnd
	return p.firstEnd, p.firstEnd >= 0 && p.position >= p.firstEnd && inLog && !p.waiting()
}
