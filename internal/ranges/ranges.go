// Package ranges is the format in which a commit's metadata lists the finished
// offsets beyond the committed one. docs/finished-ranges.md specifies it.
//
// The format is stored in users' clusters, so version 1 must stay readable.
package ranges

import (
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"math"
	"strings"

	"github.com/kloop/kloop/internal/kafka"
)

const (
	// MaxLength is the default of the broker's offset.metadata.max.bytes.
	MaxLength = 4096
	// MaxCount is more ranges than ever fit into MaxLength.
	MaxCount = MaxLength * 3 / 4 / 2

	prefix   = "kloop-ranges:"
	prefixV1 = prefix + "1:"

	partitionAt  = len(kafka.TopicID{})
	baseAt       = partitionAt + 4
	epochAt      = baseAt + 8
	listAt       = epochAt + 4
	checksumSize = 4
)

var (
	encoding   = base64.RawURLEncoding
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// Range is the offsets from From up to, but not including, End.
type Range struct{ From, End int64 }

// Set is the finished ranges of one commit.
type Set struct {
	TopicID   kafka.TopicID
	Partition int32
	// Base is the offset of the commit.
	Base int64
	// Epoch is the leader epoch of the last finished record.
	Epoch int32
	// List is sorted and not empty. Its ranges do not touch, and none is empty or
	// starts before Base.
	List []Range
}

// End is the offset after the last finished record.
func (s Set) End() int64 { return s.List[len(s.List)-1].End }

// HasPrefix reports whether metadata is kloop's and not an application's. It may
// still be damaged, or of a later version.
func HasPrefix(metadata string) bool { return strings.HasPrefix(metadata, prefix) }

// Fit returns how many of the first ranges can be encoded in limit characters.
func Fit(base int64, list []Range, limit int) int {
	room := encoding.DecodedLen(max(limit-len(prefixV1), 0)) - listAt - checksumSize
	var scratch [2 * binary.MaxVarintLen64]byte
	for i, r := range list {
		room -= len(appendRange(scratch[:0], base, r))
		if room < 0 {
			return i
		}
		base = r.End
	}
	return len(list)
}

func appendRange(b []byte, after int64, r Range) []byte {
	b = binary.AppendUvarint(b, uint64(r.From-after))
	return binary.AppendUvarint(b, uint64(r.End-r.From))
}

// Encode returns the set as a commit's metadata.
func (s Set) Encode() string {
	b := s.TopicID[:]
	b = binary.BigEndian.AppendUint32(b, uint32(s.Partition))
	b = binary.BigEndian.AppendUint64(b, uint64(s.Base))
	b = binary.BigEndian.AppendUint32(b, uint32(s.Epoch))
	after := s.Base
	for _, r := range s.List {
		b, after = appendRange(b, after, r), r.End
	}
	b = binary.BigEndian.AppendUint32(b, crc32.Checksum(b, castagnoli))
	return prefixV1 + encoding.EncodeToString(b)
}

// Decode reads a commit's metadata. It reports false for anything that Encode
// would not have written.
func Decode(metadata string) (Set, bool) {
	text, found := strings.CutPrefix(metadata, prefixV1)
	if !found || len(metadata) > MaxLength {
		return Set{}, false
	}
	b, err := encoding.DecodeString(text)
	if err != nil || len(b) <= listAt+checksumSize {
		return Set{}, false
	}
	s := Set{
		TopicID:   kafka.TopicID(b[:partitionAt]),
		Partition: int32(binary.BigEndian.Uint32(b[partitionAt:])),
		Base:      int64(binary.BigEndian.Uint64(b[baseAt:])),
		Epoch:     int32(binary.BigEndian.Uint32(b[epochAt:])),
	}
	if s.Partition < 0 || s.Base < 0 || s.Epoch < 0 {
		return Set{}, false
	}
	s.List = decodeList(b[listAt:len(b)-checksumSize], s.Base)
	// Encoding it again checks the checksum too.
	if s.List == nil || s.Encode() != metadata {
		return Set{}, false
	}
	return s, true
}

// decodeList returns nil if the list is malformed.
func decodeList(b []byte, base int64) (list []Range) {
	// The numbers are the distances between the bounds of the ranges.
	var bounds []int64
	for at := base; len(b) > 0; {
		distance, n := binary.Uvarint(b)
		if n <= 0 || distance > uint64(math.MaxInt64-at) || distance == 0 && len(bounds) > 0 {
			return nil
		}
		at, b = at+int64(distance), b[n:]
		bounds = append(bounds, at)
	}
	if len(bounds)%2 != 0 {
		return nil
	}
	for i := 0; i < len(bounds); i += 2 {
		list = append(list, Range{bounds[i], bounds[i+1]})
	}
	return list
}
