package batch

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/internal/fault"
)

func unpack(s *Scratch, c codec, src []byte) ([]byte, error) {
	b, buf, err := s.decompress(c, magicV2, src, 0, s.maxBatch())
	defer buf.Release()
	if s.Reuse {
		b = bytes.Clone(b)
	}
	return b, err
}

func TestTheCapIsExactForEveryCodec(t *testing.T) {
	noise := make([]byte, 70_000)
	must(rand.NewChaCha8([32]byte{}).Read(noise))
	inputs := [][]byte{prose(1, 2), prose(1, 15), prose(1, 1023), prose(1, 140_000), noise, bytes.Repeat([]byte("ab"), 400_000)}
	eachMode(t, compressors, func(t *testing.T, p packer, s *Scratch) {
		for _, want := range inputs {
			src := p.pack(want)
			for _, s.MaxBatch = range []int{0, len(want)} {
				got, err := unpack(s, p.codec, src)
				require.NoError(t, err)
				require.True(t, bytes.Equal(want, got), "%d bytes", len(want))
			}
			s.MaxBatch--
			_, err := unpack(s, p.codec, src)
			require.ErrorIs(t, err, fault.ErrBatchTooLarge)
			require.ErrorContains(t, err, "WithMaxBatchBytes")
		}
	})
}

func TestDecompressedBatchesWasteLittle(t *testing.T) {
	eachMode(t, compressors, func(t *testing.T, p packer, s *Scratch) {
		for _, n := range []int{100, 5000, 70_000} {
			b, _, err := s.decompress(p.codec, magicV2, p.pack(prose(1, n)), 0, s.maxBatch())
			require.NoError(t, err)
			require.LessOrEqual(t, cap(b), n+n/4+smallWaste)
		}
	})
}

func TestABombIsRefusedBeforeItsMemoryIsSpent(t *testing.T) {
	eachMode(t, compressors, func(t *testing.T, p packer, s *Scratch) {
		bomb := bytes.Repeat(p.pack(bytes.Repeat([]byte("ab"), 50_000)), 1000)
		if p.name == rawSnappy.name {
			bomb = p.pack(make([]byte, 8<<20))
		}
		s.MaxBatch = 256 << 10
		var err error
		spent := allocated(func() { _, err = unpack(s, p.codec, bomb) })
		require.ErrorIs(t, err, fault.ErrBatchTooLarge)
		require.Less(t, spent, uint64(2<<20))
	})
}

func TestAClaimedSizeIsNotTrusted(t *testing.T) {
	const claim = 60 << 20
	gz := gzipped.pack([]byte("x"))
	binary.LittleEndian.PutUint32(gz[len(gz)-4:], claim)
	for c, src := range map[codec][]byte{
		codecGzip:   gz,
		codecSnappy: append(binary.AppendUvarint(nil, claim), 0, 'x'),
		codecLZ4:    lz4Raw(lz4Version|lz4ContentSize, binary.LittleEndian.AppendUint64(nil, claim), []byte{0x10, 'x'}),
		codecZstd:   append(binary.LittleEndian.AppendUint32([]byte{0x28, 0xb5, 0x2f, 0xfd, 0xa0}, claim), 9, 0, 0, 'x'),
	} {
		var err error
		spent := allocated(func() { _, err = unpack(&Scratch{}, c, src) })
		require.ErrorIs(t, err, fault.ErrCorrupt)
		require.ErrorContains(t, err, codecNames[c])
		require.Less(t, spent, uint64(1<<20))
	}
}

func TestJoinedStreamsAreReadToTheEnd(t *testing.T) {
	eachMode(t, []packer{gzipped, javaSnappy, javaLZ4, summedLZ4, sizedZstd, streamZstd}, func(t *testing.T, p packer, s *Scratch) {
		want := prose(1, 5000)
		got, err := unpack(s, p.codec, slices.Concat(p.pack(want[:4000]), p.pack(want[4000:])))
		require.NoError(t, err)
		require.Equal(t, want, got)
	})
}

func TestACutStreamNeverPassesForWhole(t *testing.T) {
	eachMode(t, compressors, func(t *testing.T, p packer, s *Scratch) {
		src := p.pack(encodeRecords(sample(0, 1)))
		for n := range src {
			_, passed, err := decode(s, v2(packer{codec: p.codec, pack: plain.pack}, sample(0, 1), payload(src[:n])), 0)
			require.ErrorIs(t, err, fault.ErrCorrupt, "cut at %d", n)
			require.Zero(t, passed)
		}
	})
}

// lz4Raw frames compressed blocks.
func lz4Raw(flags byte, size []byte, blocks ...[]byte) []byte {
	b := append([]byte{0x04, 0x22, 0x4d, 0x18, flags, 0x40}, size...)
	b = append(b, byte(xxh32(b[4:])>>8))
	for _, block := range blocks {
		b = append(binary.LittleEndian.AppendUint32(b, uint32(len(block))), block...)
	}
	return append(b, 0, 0, 0, 0)
}

func TestLinkedLZ4BlocksSeeTheOnesBefore(t *testing.T) {
	blocks := [][]byte{[]byte("\x80abcdefgh"), []byte("\x04\x08\x00\x5012345")}
	got, err := unpack(&Scratch{}, codecLZ4, lz4Raw(lz4Version, nil, blocks...))
	require.NoError(t, err)
	require.Equal(t, "abcdefghabcdefgh12345", string(got))
	_, err = unpack(&Scratch{}, codecLZ4, lz4Raw(lz4Version|lz4Independent, nil, blocks...))
	require.ErrorIs(t, err, fault.ErrCorrupt)
}

func TestLZ4ChecksumsAreVerified(t *testing.T) {
	size := len(summedLZ4.pack(prose(1, 100)))
	for at, says := range map[int]string{14: "header checksum", size - 9: "block checksum", size - 1: "content checksum"} {
		src := summedLZ4.pack(prose(1, 100))
		src[at] ^= 1
		_, err := unpack(&Scratch{}, codecLZ4, src)
		require.ErrorContains(t, err, says)
	}
}

func TestOnlyFormatV0MayHaveTheWrongLZ4HeaderChecksum(t *testing.T) {
	wrong := packer{codec: codecLZ4, pack: func(b []byte) []byte {
		src := javaLZ4.pack(b)
		src[6] = byte(xxh32(src[:6]) >> 8)
		return src
	}}
	got, _, err := decode(&Scratch{}, oldSet(0, 0, wrong, sample(1, 2)), 0)
	require.NoError(t, err)
	require.Equal(t, asOld(0, sample(1, 2)), got)
	_, _, err = decode(&Scratch{}, oldSet(1, 0, wrong, sample(1, 2)), 0)
	require.ErrorIs(t, err, fault.ErrCorrupt)
}

func TestCodecsLeaveNothingBehindInASynctestBubble(t *testing.T) {
	for _, p := range compressors {
		data := v2(p, sample(0))
		for range 2 {
			synctest.Test(t, func(t *testing.T) {
				got, _, err := decode(&Scratch{}, data, 0)
				require.NoError(t, err)
				require.Equal(t, sample(0), got)
			})
		}
	}
}
