package ranges

import (
	"encoding/binary"
	"hash/crc32"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/internal/kafka"
)

var topicID = kafka.TopicID{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16}

// golden has strings that are stored in users' clusters. Never change one.
var golden = map[string]Set{
	"kloop-ranges:1:AQIDBAUGBwgJCgsMDQ4PEAAAAAIAAAAAAAAAZAAAAAcB9AMCAWXX5Hc": {topicID, 2, 100, 7, []Range{{101, 601}, {603, 604}}},
	"kloop-ranges:1:AQIDBAUGBwgJCgsMDQ4PEAAAAAAAAAAAAAAAAAAAAAAAAbsF354":     {topicID, 0, 0, 0, []Range{{0, 1}}},
	"kloop-ranges:1:AQIDBAUGBwgJCgsMDQ4PEH____8AAAEAAAAAAH____-AgICAgCD______7___38iDbjW": {
		topicID, math.MaxInt32, 1 << 40, math.MaxInt32, []Range{{1 << 41, math.MaxInt64}},
	},
}

func TestVersion1StaysAsItIs(t *testing.T) {
	for text, set := range golden {
		require.Equal(t, text, set.Encode())
		decoded, ok := Decode(text)
		require.True(t, ok, text)
		require.Equal(t, set, decoded)
	}
}

func TestAnyChangedOrMissingCharacterIsNoticed(t *testing.T) {
	for text := range golden {
		damaged := []string{text + "A", text + "\n", text + "=", " " + text, strings.Replace(text, ":1:", ":2:", 1)}
		for i := range len(text) {
			damaged = append(damaged, text[:i], text[:i]+text[i+1:])
			for c := range byte(128) {
				damaged = append(damaged, text[:i]+string(c)+text[i+1:])
			}
		}
		for _, other := range damaged {
			if _, ok := Decode(other); ok && other != text {
				t.Errorf("%q was read", other)
			}
		}
	}
}

// seal gives a payload its prefix and a right checksum.
func seal(b []byte) string {
	return prefixV1 + encoding.EncodeToString(binary.BigEndian.AppendUint32(slices.Clone(b), crc32.Checksum(b, castagnoli)))
}

func TestAMalformedListIsRefusedThoughItsChecksumIsRight(t *testing.T) {
	withList := func(list ...byte) string { return seal(append(make([]byte, listAt), list...)) }
	_, ok := Decode(withList(1, 1))
	require.True(t, ok)
	for name, text := range map[string]string{
		"no range":              withList(),
		"half a range":          withList(1, 1, 1),
		"an empty range":        withList(1, 0),
		"ranges that touch":     withList(1, 1, 0, 1),
		"a number cut short":    withList(1, 0x80),
		"a padded number":       withList(1, 0x81, 0),
		"an offset overflowing": withList(binary.AppendUvarint([]byte{1}, math.MaxInt64)...),
		"too many ranges":       withList(slices.Repeat([]byte{1, 1}, MaxCount)...),
		"a negative base":       Set{Base: -1, List: []Range{{1, 2}}}.Encode(),
		"no epoch":              Set{Epoch: -1, List: []Range{{1, 2}}}.Encode(),
	} {
		_, ok := Decode(text)
		require.False(t, ok, name)
	}
}

func TestFitKeepsAsManyRangesAsTheLimitAllows(t *testing.T) {
	var list []Range
	for i := range int64(MaxCount) {
		list = append(list, Range{10 + 2*i, 11 + 2*i})
	}
	for _, limit := range []int{0, 10, 65, 66, 67, 68, 69, 70, 1000, MaxLength} {
		n := Fit(5, list, limit)
		require.Greater(t, len(Set{Base: 5, List: list[:n+1]}.Encode()), limit)
		if n > 0 {
			require.LessOrEqual(t, len(Set{Base: 5, List: list[:n]}.Encode()), limit)
		}
	}
	require.Equal(t, 1512, Fit(5, list, MaxLength))
}

// The input is tried as metadata, and as a payload that has the right checksum.
func FuzzDecode(f *testing.F) {
	for text := range golden {
		payload, err := encoding.DecodeString(strings.TrimPrefix(text, prefixV1))
		require.NoError(f, err)
		f.Add([]byte(text))
		f.Add(payload[:len(payload)-checksumSize])
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, text := range []string{string(data), seal(data)} {
			set, ok := Decode(text)
			if !ok {
				continue
			}
			require.GreaterOrEqual(t, set.Base, int64(0))
			after := set.Base - 1
			for _, r := range set.List {
				require.Greater(t, r.From, after)
				require.Greater(t, r.End, r.From)
				after = r.End
			}
			require.Len(t, set.List, Fit(set.Base, set.List, len(text)))
		}
	})
}
