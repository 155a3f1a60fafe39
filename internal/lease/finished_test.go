package lease

import (
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/kloop/kloop/internal/ranges"
)

// listOf returns the ranges of the offsets from from on that are set.
func listOf(set []bool, from int64) (list []ranges.Range) {
	for offset := from; offset < int64(len(set)); offset++ {
		switch last := len(list) - 1; {
		case !set[offset]:
		case last >= 0 && list[last].End == offset:
			list[last].End++
		default:
			list = append(list, ranges.Range{From: offset, End: offset + 1})
		}
	}
	return list
}

func TestFinishedListsExactlyWhatWasInheritedOrAcked(t *testing.T) {
	ctx := t.Context()
	rapid.Check(t, func(t *rapid.T) {
		finished := rapid.SliceOfN(rapid.Bool(), 1, 40).Draw(t, "inherited")
		control, progress := New(ctx, Config{}, func(*Lease) {})
		control.Begin(0)
		control.Inherit(listOf(finished, 0))

		fetched := rapid.Int64Range(0, int64(len(finished))).Draw(t, "fetched")
		for cursor := &progress.Cursor; cursor.Next < fetched; {
			offset := cursor.Next
			skipped, _ := progress.SkipInherited(offset, fetched)
			require.Equal(t, finished[offset], skipped)
			if skipped {
				require.NotContains(t, finished[offset:cursor.Next], false)
				continue
			}
			cursor.Next, cursor.LastEnd = offset+1, offset+1
			progress.Take(offset + 1)
			finished[offset] = rapid.Bool().Draw(t, "acked")
			if finished[offset] {
				progress.Ack(offset, offset+1)
			}
		}

		done, list := control.Finished()
		require.LessOrEqual(t, done, fetched, "a truncation may yet replace what has not been fetched")
		require.NotContains(t, finished[:done], false)
		require.True(t, done == fetched || !finished[done])
		require.Equal(t, listOf(finished, done), list)
	})
}
