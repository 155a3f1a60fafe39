package lease

import (
	"math"
	"slices"
	"sort"
)

// maxBlock bounds the spans that one insertion moves.
const maxBlock = 256

// span is the offsets from from up to, but not including, end.
type span struct{ from, end int64 }

// noSpan lies after every offset.
var noSpan = span{math.MaxInt64, math.MaxInt64}

// runs is a set of offsets, as sorted spans that neither touch nor overlap. The
// spans are kept in blocks, none empty, so that adding one in the middle is cheap.
type runs [][]span

func (r *runs) add(s span) {
	if len(*r) == 0 {
		*r = append(*r, []span{s})
		return
	}
	at := min(r.blockAfter(s.from-1), len(*r)-1)
	block := (*r)[at]
	for at+1 < len(*r) && (*r)[at+1][0].from <= s.end {
		block = append(block, (*r)[at+1]...)
		*r = slices.Delete(*r, at+1, at+2)
	}
	first := spanAfter(block, s.from-1)
	last := first
	for ; last < len(block) && block[last].from <= s.end; last++ {
		s = span{min(s.from, block[last].from), max(s.end, block[last].end)}
	}
	block = slices.Replace(block, first, last, s)
	if len(block) > maxBlock {
		half := len(block) / 2
		*r = slices.Insert(*r, at+1, slices.Clone(block[half:]))
		block = block[:half]
	}
	(*r)[at] = block
}

// dropBelow removes every offset below end.
func (r *runs) dropBelow(end int64) {
	*r = slices.Delete(*r, 0, r.blockAfter(end))
	if len(*r) > 0 {
		block := (*r)[0]
		block = block[spanAfter(block, end):]
		block[0].from = max(block[0].from, end)
		(*r)[0] = block
	}
}

// first returns the lowest span, or noSpan.
func (r runs) first() span {
	if len(r) == 0 {
		return noSpan
	}
	return r[0][0]
}

// end returns the offset after the highest, or 0.
func (r runs) end() int64 {
	if len(r) == 0 {
		return 0
	}
	block := r[len(r)-1]
	return block[len(block)-1].end
}

// next returns the span that has offset, or else the first after it, or noSpan.
func (r runs) next(offset int64) span {
	at := r.blockAfter(offset)
	if at == len(r) {
		return noSpan
	}
	return r[at][spanAfter(r[at], offset)]
}

func (r runs) has(offset int64) bool { return r.next(offset).from <= offset }

// blockAfter returns the index of the first block that ends after offset.
func (r runs) blockAfter(offset int64) int {
	return sort.Search(len(r), func(i int) bool { return r[i][len(r[i])-1].end > offset })
}

// spanAfter returns the index of the first span that ends after offset.
func spanAfter(spans []span, offset int64) int {
	return sort.Search(len(spans), func(i int) bool { return spans[i].end > offset })
}
