package crc32c

import (
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func noise(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

func TestChecksumAgreesWithTheStandardLibrary(t *testing.T) {
	data := noise(3 << 20)
	check := func(start, n int) {
		b := data[start : start+n]
		require.Equal(t, crc32.Checksum(b, table), Checksum(b), "%d bytes from %d", n, start)
	}
	for n := range 5000 {
		check(n%67, n)
	}
	for _, n := range []int{1 << 20, 2 << 20} {
		for _, extra := range []int{-1, 0, 1, 255, 256, 1023, 1024, 1025} {
			check(21, n+extra)
		}
	}
}

func TestEveryBitChangesTheChecksum(t *testing.T) {
	data := noise(1500)
	whole := Checksum(data)
	for bit := range 8 * len(data) {
		data[bit/8] ^= 1 << (bit % 8)
		require.NotEqual(t, whole, Checksum(data), "bit %d", bit)
		data[bit/8] ^= 1 << (bit % 8)
	}
}

// BenchmarkChecksum reads batches of 64 KiB that are in the cache, and that are not.
func BenchmarkChecksum(b *testing.B) {
	const batch = 64 << 10
	for _, size := range []int{batch, 256 << 20} {
		data := noise(size)
		run := func(name string, sum func([]byte) uint32) {
			b.Run(fmt.Sprintf("%s/%dKiB", name, size>>10), func(b *testing.B) {
				b.SetBytes(batch)
				for at := 0; b.Loop(); at = (at + batch) % size {
					sum(data[at : at+batch])
				}
			})
		}
		run("standard", func(b []byte) uint32 { return crc32.Checksum(b, table) })
		run("own", Checksum)
	}
}
