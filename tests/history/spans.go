package history

import (
	"math"
	"slices"
	"sort"
)

const endless = math.MaxInt64

// span is the offsets from from up to, but without, to.
type span struct{ from, to int64 }

// spans is a set of offsets: sorted spans that do not touch.
type spans []span

// after returns the index of the first span that ends after offset.
func (s spans) after(offset int64) int {
	return sort.Search(len(s), func(i int) bool { return s[i].to > offset })
}

func (s *spans) add(r span) {
	if r.from >= r.to {
		return
	}
	i := s.after(r.from - 1)
	j := i
	for ; j < len(*s) && (*s)[j].from <= r.to; j++ {
		r = span{min(r.from, (*s)[j].from), max(r.to, (*s)[j].to)}
	}
	*s = slices.Replace(*s, i, j, r)
}

func (s *spans) remove(r span) {
	if r.from >= r.to {
		return
	}
	i := s.after(r.from)
	j := i
	rest := make([]span, 0, 2)
	for ; j < len(*s) && (*s)[j].from < r.to; j++ {
		old := (*s)[j]
		if old.from < r.from {
			rest = append(rest, span{old.from, r.from})
		}
		if old.to > r.to {
			rest = append(rest, span{r.to, old.to})
		}
	}
	*s = slices.Replace(*s, i, j, rest...)
}

// within returns the part of the set that lies in r.
func (s spans) within(r span) (part spans) {
	for i := s.after(r.from); r.from < r.to && i < len(s) && s[i].from < r.to; i++ {
		part = append(part, span{max(s[i].from, r.from), min(s[i].to, r.to)})
	}
	return part
}

// first returns the lowest offset of the set that lies in r.
func (s spans) first(r span) (int64, bool) {
	if i := s.after(r.from); r.from < r.to && i < len(s) && s[i].from < r.to {
		return max(s[i].from, r.from), true
	}
	return 0, false
}

// firstOutside returns the lowest offset of the set that lies in r and not in other.
func (s spans) firstOutside(r span, other spans) (int64, bool) {
	for {
		offset, ok := s.first(r)
		i := other.after(offset)
		if !ok || i == len(other) || other[i].from > offset {
			return offset, ok
		}
		r.from = other[i].to
	}
}

// end returns the offset after the highest, or 0.
func (s spans) end() int64 {
	if len(s) == 0 {
		return 0
	}
	return s[len(s)-1].to
}
