package history

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSpansAgreeWithAPlainSet(t *testing.T) {
	const size = 40
	rnd := rand.New(rand.NewPCG(1, 1))
	random := func() span {
		from := rnd.Int64N(size - 8)
		return span{from, from + rnd.Int64N(9)}
	}
	var sets [2]spans
	var plain [2][size]bool
	for range 5000 {
		i, r, adding := rnd.IntN(2), random(), rnd.IntN(2) == 0
		if adding {
			sets[i].add(r)
		} else {
			sets[i].remove(r)
		}
		for offset := r.from; offset < r.to; offset++ {
			plain[i][offset] = adding
		}

		r = random()
		var inside, outside, got []int64
		for offset := r.from; offset < r.to; offset++ {
			if plain[0][offset] {
				inside = append(inside, offset)
			}
		}
		outside = slices.DeleteFunc(slices.Clone(inside), func(offset int64) bool { return plain[1][offset] })
		for _, part := range sets[0].within(r) {
			for offset := part.from; offset < part.to; offset++ {
				got = append(got, offset)
			}
		}
		require.Equal(t, inside, got)
		first, found := sets[0].firstOutside(r, sets[1])
		if require.Equal(t, len(outside) > 0, found); found {
			require.Equal(t, outside[0], first)
		}
	}
}
