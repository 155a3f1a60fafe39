package lease

import (
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestMemoryGrowsWithHolesNotWithAcks(t *testing.T) {
	var tracker tracker
	// Every third offset is compacted away. Two records stay unfinished.
	const last = 300_000
	from := int64(0)
	for offset := int64(0); offset < last; offset++ {
		if offset%3 == 2 {
			continue
		}
		if offset != from {
			tracker.Skip(from, offset)
		}
		if offset != 3 && offset != 1000 {
			tracker.Ack(from, offset+1)
		}
		from = offset + 1
	}
	require.EqualValues(t, 2, tracker.Done())
	require.Len(t, slices.Concat(tracker.acked...), 2)
	require.Less(t, cap(tracker.skipped), 10)

	tracker.Ack(1000, 1001)
	require.EqualValues(t, 2, tracker.Done())
	tracker.Ack(2, 4)
	require.Equal(t, from, tracker.Done())
	require.Empty(t, tracker.acked)
}

func TestAcksJoinUpAfterDoneWasMovedBack(t *testing.T) {
	var tracker tracker
	tracker.Mark(10)
	tracker.Replace(3, 12)
	tracker.Ack(11, 12)
	require.EqualValues(t, 3, tracker.Done())
	tracker.Ack(10, 11)
	require.EqualValues(t, 12, tracker.Done())
}

func TestDoneThatWentForwardAndBackCoversNoLaterRecord(t *testing.T) {
	var tracker tracker
	tracker.Mark(50)
	tracker.Replace(1000, 50)
	tracker.Replace(50, 50)
	tracker.Ack(60, 61)
	require.EqualValues(t, 50, tracker.Done())
}

func TestRunsAgreeWithASetOfOffsets(t *testing.T) {
	const size = 20 * maxBlock
	random := rand.New(rand.NewPCG(1, 1))
	var got runs
	want := make([]bool, size)
	floor := 0
	for step := range 2 * size {
		from := floor + random.IntN(size-floor)
		end := min(from+1+random.IntN(step/size*8+1), size)
		got.add(span{int64(from), int64(end)})
		for offset := from; offset < end; offset++ {
			want[offset] = true
		}
		if step%100 != 0 {
			continue
		}
		floor += random.IntN(40)
		got.dropBelow(int64(floor))
		clear(want[:floor])
		var spans []span
		for offset, in := range want {
			if got.has(int64(offset)) != in {
				t.Fatalf("step %d: offset %d should be in the set: %v", step, offset, in)
			}
			if in && (offset == 0 || !want[offset-1]) {
				spans = append(spans, span{from: int64(offset)})
			}
			if in {
				spans[len(spans)-1].end = int64(offset) + 1
			}
		}
		require.Equal(t, spans, slices.Concat(got...))
	}
}

// The time for each Ack must not grow with the number of holes, whether or not a
// Drain looks at the lease after each.
func BenchmarkAckInRandomOrder(b *testing.B) {
	for _, n := range []int{50_000, 500_000} {
		b.Run(strconv.Itoa(n), func(b *testing.B) {
			order := rand.New(rand.NewPCG(1, 1)).Perm(n)
			for b.Loop() {
				l := newLease(b.Context(), false)
				l.loop.Begin(0)
				l.Take(int64(n))
				for _, offset := range order {
					l.Ack(int64(offset), int64(offset)+1)
					l.Oldest(int64(n))
				}
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N*n), "ns/ack")
		})
	}
}
