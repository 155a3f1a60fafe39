package batch

import (
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/internal/fault"
)

// readAhead is decode for a reader that decompresses ahead within room, and that
// releases its batches at every record in releaseAt. It also returns the most
// jobs that it had.
func readAhead(t *testing.T, s *Scratch, data []byte, room int, releaseAt ...int64) (recs []Record, jobs int, err error) {
	t.Helper()
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	defer s.Empty()
	buf := pooled(data)
	defer buf.Release()
	var d Decoder
	d.Init(buf.B, buf, nil)
	defer d.ReleaseBatch()
	for next := int64(0); ; {
		if ok, err := d.NextBatch(s, next); !ok {
			return recs, jobs, err
		}
		d.InflateAhead(s, math.MaxInt64, room)
		jobs = max(jobs, len(d.ahead))
		require.LessOrEqual(t, d.Inflated()-len(d.records), room)
		for r := (Record{}); d.Next(s, &r); {
			recs, next = append(recs, clone(r)), r.Offset+1
			if slices.Contains(releaseAt, r.Offset) {
				d.ReleaseBatch()
			}
		}
	}
}

// batchesOf returns n batches that are large enough to be decompressed ahead. Batch i
// has two records, from offset 2i, and second gives the value of the later one.
func batchesOf(p packer, n int, second func(i int) []byte) (batches [][]byte) {
	for i := range n {
		recs := sample(int64(2*i), int64(2*i+1))
		recs[0].Value, recs[1].Value = prose(uint64(i), 10<<10), second(i)
		batches = append(batches, v2(p, recs))
	}
	return batches
}

func TestDecompressingAheadChangesNoRecord(t *testing.T) {
	eachMode(t, packers, func(t *testing.T, p packer, s *Scratch) {
		// One batch expands far more than the one before it.
		data := slices.Concat(batchesOf(p, 24, func(i int) []byte { return make([]byte, 1+100_000*(i%20/19)) })...)
		want, _, err := decode(s, data, 0)
		require.NoError(t, err)
		for _, room := range []int{100 << 10, 8 << 20} {
			got, jobs, err := readAhead(t, s, data, room, 4, 11)
			require.NoError(t, err)
			require.Equal(t, want, got)
			require.Equal(t, p.codec == codecGzip || p.codec == codecZstd, jobs > 0)
		}
	})
}

func TestABadBatchAheadFailsOnlyWhenItIsReached(t *testing.T) {
	eachMode(t, packers[1:], func(t *testing.T, p packer, s *Scratch) {
		s.MaxBatch = 100 << 10
		tooLarge := batchesOf(p, 6, func(i int) []byte { return make([]byte, 200_000*(i%5/4)) })
		recs, _, err := readAhead(t, s, slices.Concat(tooLarge...), 8<<20)
		require.ErrorIs(t, err, fault.ErrBatchTooLarge)
		require.Len(t, recs, 8)

		damaged := batchesOf(p, 6, func(int) []byte { return nil })
		damaged[4][len(damaged[4])/2]++
		recs, _, err = readAhead(t, s, slices.Concat(damaged...), 8<<20)
		require.ErrorIs(t, err, fault.ErrCorrupt)
		require.Len(t, recs, 8)
	})
}
