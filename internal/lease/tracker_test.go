package lease

import (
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
		if offset != 3 && offset != 1000 {
			tracker.Ack(from, offset+1)
		}
		from = offset + 1
	}
	require.EqualValues(t, 2, tracker.Done())
	require.Len(t, tracker.acked, 2)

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
