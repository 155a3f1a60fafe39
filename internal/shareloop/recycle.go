package shareloop

import (
	"sync"

	"github.com/kloop/kloop/appthread"
)

// minRecycled is the shortest slice of records that is worth using again. With
// small records such slices are half of all that a share consumer allocates.
const minRecycled = 256

var recycled sync.Pool // of *[]appthread.Record

// newRecords returns an empty slice with room for n records.
func newRecords(n int) []appthread.Record {
	if n >= minRecycled {
		if recs, _ := recycled.Get().(*[]appthread.Record); recs != nil && cap(*recs) >= n {
			return (*recs)[:0]
		}
	}
	return make([]appthread.Record, 0, n)
}

// Recycle takes back the slice of a delivery, which nothing may refer to any more.
// The records' keys, values and headers stay valid.
func Recycle(recs []appthread.Record) {
	if cap(recs) >= minRecycled {
		clear(recs)
		recycled.Put(&recs)
	}
}
