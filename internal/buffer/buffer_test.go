package buffer

import (
	"bytes"
	"runtime"
	"runtime/debug"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func filled(n int) (buf *Buf, want []byte) {
	buf, want = Get(n), bytes.Repeat([]byte{7}, n)
	copy(buf.B, want)
	return buf, want
}

func TestEachClassHasOneSizeAndWastesAtMostAnEighth(t *testing.T) {
	last := minPooled
	for want := 1; want < classes; want++ {
		class, size := classOf(last + 1)
		require.Equal(t, want, class)
		require.Greater(t, size, last)
		require.LessOrEqual(t, size, last+last/8)
		class, last = classOf(size)
		require.Equal(t, want, class)
		require.Equal(t, size, last)
	}
	require.Equal(t, maxPooled, last)
}

func TestGetGivesTheLengthAskedForWhateverTheLastHolderDid(t *testing.T) {
	for _, n := range []int{0, 1, 64, 65, 1000, 1024, 1 << 20} {
		for range 10 {
			b := Get(n)
			require.Len(t, b.B, n)
			b.B = b.B[n:]
			b.Release()
		}
	}
}

func TestAllocationsAreWholeAndApart(t *testing.T) {
	var all [][]byte
	for i := range 100 {
		b := Alloc(i * 997)
		require.Len(t, b, i*997)
		copy(b, bytes.Repeat([]byte{byte(i)}, len(b)))
		all = append(all, b)
	}
	runtime.GC()
	for i, b := range all {
		require.Equal(t, len(b), bytes.Count(b, []byte{byte(i)}))
	}
}

func TestBytesLastUntilTheLastRelease(t *testing.T) {
	b, want := filled(5000)
	var wg sync.WaitGroup
	for range 8 {
		b.Retain()
		wg.Go(func() {
			defer b.Release()
			other := Get(5000)
			clear(other.B)
			other.Release()
			assert.Equal(t, want, b.B)
		})
	}
	b.Release()
	wg.Wait()
}

func TestEscapedBytesAreNeverReusedOrOverwritten(t *testing.T) {
	b, want := filled(5000)
	kept := b.B
	b.Escape()
	b.Release()
	for range 10 {
		clear(Get(5000).B)
	}
	require.Equal(t, want, kept)
}

func TestRaceBuildsExposeMisuse(t *testing.T) {
	if !Checked {
		t.Skip("needs -race")
	}
	b, _ := filled(5000)
	kept := b.B
	b.Release()
	require.Equal(t, bytes.Repeat([]byte{poison}, 5000), kept)
	require.Panics(t, b.Release)
}

func TestNilIsSafe(t *testing.T) {
	var b *Buf
	require.NotPanics(t, func() { b.Retain(); b.Escape(); b.Release() })
}

func TestAReleasedBufferIsUsedAgain(t *testing.T) {
	if Checked {
		t.Skip("sync.Pool drops items at random under -race")
	}
	require.Zero(t, testing.AllocsPerRun(100, func() { Get(1 << 16).Release() }))
}

var sink []byte

func BenchmarkGet(b *testing.B) {
	const size = 1 << 20
	b.Run("pooled", func(b *testing.B) {
		for b.Loop() {
			Get(size).Release()
		}
	})
	b.Run("escaped", func(b *testing.B) {
		for b.Loop() {
			buf := Get(size)
			buf.Escape()
			buf.Release()
		}
	})
	b.Run("make", func(b *testing.B) {
		for b.Loop() {
			sink = make([]byte, size)
		}
	})
}

func TestHugeBuffersOfChangingSizesDoNotPileUp(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // a pool keeps a buffer for each processor
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	var before, after runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&before)
	for megabytes := 5; megabytes <= 12; megabytes++ {
		Get(megabytes << 20).Release()
	}
	runtime.GC() // the pools keep their buffers until the next one
	runtime.ReadMemStats(&after)
	require.Less(t, after.HeapAlloc, before.HeapAlloc+13<<20)
}
