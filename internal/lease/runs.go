package lease

import (
	"slices"
	"sort"
)

// span is the offsets from from up to, but not including, end.
type span struct{ from, end int64 }

// runs is a set of offsets, as sorted spans that neither touch nor overlap.
type runs []span

func (r *runs) add(s span) {
	all := *r
	first := sort.Search(len(all), func(i int) bool { return all[i].end >= s.from })
	last := first
	for ; last < len(all) && all[last].from <= s.end; last++ {
		s = span{min(s.from, all[last].from), max(s.end, all[last].end)}
	}
	*r = slices.Replace(all, first, last, s)
}

// dropBelow removes every offset below end.
func (r *runs) dropBelow(end int64) {
	all := *r
	for len(all) > 0 && all[0].end <= end {
		all = all[1:]
	}
	if len(all) == 0 {
		*r = nil
		return
	}
	all[0].from = max(all[0].from, end)
	*r = all
}

func (r runs) has(offset int64) bool {
	i := sort.Search(len(r), func(i int) bool { return r[i].end > offset })
	return i < len(r) && r[i].from <= offset
}
