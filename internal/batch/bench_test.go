package batch

import (
	"fmt"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/internal/buffer"
)

// load is one partition's data.
type load struct {
	batches, perBatch, valueSize int
	headers                      bool
}

func (l load) encode(p packer) []byte {
	var data []byte
	for i := range l.batches {
		var recs []Record
		for j := range l.perBatch {
			r := sample(int64(i*l.perBatch + j))[0]
			r.Value = prose(uint64(r.Offset), l.valueSize)
			if !l.headers {
				r.Key = nil
			}
			recs = append(recs, r)
		}
		if l.headers {
			recs = withHeaders(recs)
		}
		data = append(data, v2(p, recs)...)
	}
	return data
}

// count reads all of data and returns how many records it holds.
func count(s *Scratch, data []byte) (n int) {
	var (
		d Decoder
		r Record
	)
	d.Init(data, nil, nil)
	for must(d.NextBatch(s, 0)) {
		for d.Next(s, &r) {
			n++
			s.Recycle()
		}
	}
	return n
}

func TestDecodingAllocatesNothingForEachRecord(t *testing.T) {
	if buffer.Checked {
		// sync.Pool drops items at random under -race, and only codecs use it.
		testAllocations(t, []packer{plain})
	} else {
		testAllocations(t, packers)
	}
}

func testAllocations(t *testing.T, ps []packer) {
	t.Helper()
	eachMode(t, ps, func(t *testing.T, p packer, s *Scratch) {
		// A collection empties the pools, and refilling them would be counted.
		defer debug.SetGCPercent(debug.SetGCPercent(-1))
		for _, headers := range []bool{false, true} {
			l := load{batches: 10, perBatch: 150, valueSize: 100, headers: headers}
			data, most := l.encode(p), 0
			if !s.Reuse && p.codec != codecNone {
				most += l.batches // the memory that the records keep
			}
			if !s.Reuse && headers {
				most += l.batches // slabs
			}
			var n int
			require.LessOrEqual(t, int(testing.AllocsPerRun(10, func() { n = count(s, data) })), most)
			require.Equal(t, 1500, n)
		}
	})
}

func TestParsingAllocatesNothingForEachPartition(t *testing.T) {
	body := replyWith(slices.Repeat([][]byte{v2(plain, sample(0))}, 1000)...)
	require.LessOrEqual(t, testing.AllocsPerRun(10, func() { must(ParseFetch(body, MaxFetchVersion)) }), 5.0)
}

func BenchmarkDecode(b *testing.B) {
	run := func(name string, p packer, l load) {
		data := l.encode(p)
		for _, reuse := range []bool{false, true} {
			b.Run(fmt.Sprintf("%s/%s/reuse=%t", name, p.name, reuse), func(b *testing.B) {
				s, n := &Scratch{Reuse: reuse}, 0
				b.ReportAllocs()
				for b.Loop() {
					n += count(s, data)
				}
				b.ReportMetric(float64(b.Elapsed())/float64(n), "ns/record")
			})
		}
	}
	for _, p := range packers {
		run("100B", p, load{batches: 60, perBatch: 150, valueSize: 100})
	}
	run("1KB", plain, load{batches: 60, perBatch: 16, valueSize: 1000})
	run("headers", plain, load{batches: 60, perBatch: 150, valueSize: 100, headers: true})
	run("single", plain, load{batches: 5000, perBatch: 1, valueSize: 100})
}

func BenchmarkParseFetch(b *testing.B) {
	body := replyWith(slices.Repeat([][]byte{v2(plain, sample(0))}, 1000)...)
	b.ReportAllocs()
	for b.Loop() {
		must(ParseFetch(body, MaxFetchVersion))
	}
}
