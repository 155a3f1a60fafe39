package batch

import (
	"encoding/binary"
	"math/bits"
)

const (
	xxPrime1 uint32 = 2654435761
	xxPrime2 uint32 = 2246822519
	xxPrime3 uint32 = 3266489917
	xxPrime4 uint32 = 668265263
	xxPrime5 uint32 = 374761393
)

// xxh32 is xxHash32 with seed 0, the checksum of LZ4 frames, which the lz4
// module does not export.
func xxh32(b []byte) uint32 {
	h, size := xxPrime5, uint32(len(b))
	if len(b) >= 16 {
		var seed uint32
		v1, v2, v3, v4 := seed+xxPrime1+xxPrime2, seed+xxPrime2, seed, seed-xxPrime1
		for i := 0; i <= len(b)-16; i += 16 {
			stripe := b[i : i+16 : i+16]
			v1 = xxRound(v1, stripe[0:])
			v2 = xxRound(v2, stripe[4:])
			v3 = xxRound(v3, stripe[8:])
			v4 = xxRound(v4, stripe[12:])
		}
		h = bits.RotateLeft32(v1, 1) + bits.RotateLeft32(v2, 7) + bits.RotateLeft32(v3, 12) + bits.RotateLeft32(v4, 18)
		b = b[len(b)&^15:]
	}
	h += size
	for ; len(b) >= 4; b = b[4:] {
		h = bits.RotateLeft32(h+binary.LittleEndian.Uint32(b)*xxPrime3, 17) * xxPrime4
	}
	for _, c := range b {
		h = bits.RotateLeft32(h+uint32(c)*xxPrime5, 11) * xxPrime1
	}
	h = (h ^ h>>15) * xxPrime2
	h = (h ^ h>>13) * xxPrime3
	return h ^ h>>16
}

func xxRound(v uint32, lane []byte) uint32 {
	return bits.RotateLeft32(v+binary.LittleEndian.Uint32(lane)*xxPrime2, 13) * xxPrime1
}
