package shareloop

import (
	"encoding/binary"
	"hash/crc32"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/internal/fault"
	"github.com/kloop/kloop/internal/share"
	"github.com/kloop/kloop/internal/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// recordBatch returns a batch that spans first to last and has records at the given offsets.
func recordBatch(first, last int64, offsets ...int64) []byte {
	b := kmsg.RecordBatch{FirstOffset: first, Magic: 2, LastOffsetDelta: int32(last - first), NumRecords: int32(len(offsets))}
	for _, offset := range offsets {
		rec := kmsg.Record{OffsetDelta: int32(offset - first), Value: []byte("v")}
		rec.Length = int32(len(rec.AppendTo(nil)) - 1)
		b.Records = rec.AppendTo(b.Records)
	}
	const lengthAt, crcAt = 8, 17
	raw := b.AppendTo(nil)
	binary.BigEndian.PutUint32(raw[lengthAt:], uint32(len(raw)-lengthAt-4))
	binary.BigEndian.PutUint32(raw[crcAt:], crc32.Checksum(raw[crcAt+4:], crc32.MakeTable(crc32.Castagnoli)))
	return raw
}

// fetchBody returns a reply with one partition. Each range is a first and a last offset.
func fetchBody(data []byte, ranges ...[2]int64) []byte {
	part := kmsg.ShareFetchResponseTopicPartition{Records: data}
	for _, r := range ranges {
		part.AcquiredRecords = append(part.AcquiredRecords, acquired{FirstOffset: r[0], LastOffset: r[1], DeliveryCount: 1})
	}
	topic := kmsg.ShareFetchResponseTopic{Partitions: []kmsg.ShareFetchResponseTopicPartition{part}}
	return (&kmsg.ShareFetchResponse{Version: share.Version, Topics: []kmsg.ShareFetchResponseTopic{topic}}).AppendTo(nil)
}

func decodeBody(body []byte) (share.Reply, []delivery) {
	return new(decoder).decode(&share.Request{}, wire.Reply{Body: body, Version: share.Version})
}

// A gap is gone for good once it is acknowledged, so only an offset that the
// reply shows to be empty may be taken for one.
func TestOnlyOffsetsThatWereReadPastCountAsEmpty(t *testing.T) {
	compacted, next := recordBatch(0, 5, 0, 2, 3), recordBatch(8, 9, 8, 9)
	damaged := slices.Clone(next)
	damaged[len(damaged)-1]++
	records := func(first, last int64) share.Range { return share.Range{First: first, Last: last} }
	empty := func(first, last int64) share.Range {
		return share.Range{First: first, Last: last, Content: share.Empty}
	}
	unreadable := func(first, last int64) share.Range {
		return share.Range{First: first, Last: last, Content: share.Unreadable}
	}
	for name, test := range map[string]struct {
		body []byte
		want []share.Range
	}{
		"compaction": {
			fetchBody(slices.Concat(compacted, next), [2]int64{0, 8}),
			[]share.Range{records(0, 0), empty(1, 1), records(2, 3), empty(4, 7), records(8, 8)},
		},
		"another member's records between": {
			fetchBody(slices.Concat(compacted, next), [2]int64{9, 9}, [2]int64{1, 2}),
			[]share.Range{empty(1, 1), records(2, 2), records(9, 9)},
		},
		"a missing batch":   {fetchBody(compacted, [2]int64{3, 9}), []share.Range{records(3, 3), empty(4, 5), unreadable(6, 9)}},
		"a damaged batch":   {fetchBody(slices.Concat(compacted, damaged), [2]int64{5, 9}), []share.Range{empty(5, 5), unreadable(6, 9)}},
		"damage further on": {fetchBody(slices.Concat(compacted, next[:20]), [2]int64{3, 5}), []share.Range{records(3, 3), empty(4, 5)}},
		"no data":           {fetchBody(nil, [2]int64{0, 1 << 60}), []share.Range{unreadable(0, 1<<60)}},
	} {
		reply, _ := decodeBody(test.body)
		part := reply.Partitions[0]
		require.Equal(t, test.want, part.Ranges, name)
		if test.want[len(test.want)-1].Content == share.Unreadable {
			require.ErrorIs(t, part.DecodeErr, fault.ErrCorrupt, name)
		} else {
			require.NoError(t, part.DecodeErr, name)
		}
	}
}

func TestUnsoundRangesAcquireNothing(t *testing.T) {
	for _, ranges := range [][][2]int64{{{0, 1}, {1, 1}}, {{-1, 0}}, {{1, 0}}, {{0, math.MaxInt64}}} {
		reply, deliveries := decodeBody(fetchBody(recordBatch(0, 1, 0, 1), ranges...))
		require.Error(t, reply.Partitions[0].Err, "%v", ranges)
		require.Empty(t, deliveries)
	}
}

func FuzzShareFetchReply(f *testing.F) {
	f.Add(fetchBody(slices.Concat(recordBatch(0, 5, 0, 2, 3), recordBatch(8, 9, 8, 9)), [2]int64{0, 2}, [2]int64{4, 9}))
	f.Fuzz(func(t *testing.T, body []byte) {
		reply, deliveries := decodeBody(body)
		unmatched := 0
		for _, d := range deliveries {
			unmatched += len(d.records)
		}
		for _, part := range reply.Partitions {
			next := int64(0)
			for _, r := range part.Ranges {
				require.True(t, next <= r.First && r.First <= r.Last, "%v", part.Ranges)
				next = r.Last + 1
				if r.Content == share.Records {
					unmatched -= int(r.Last - r.First + 1)
				}
			}
		}
		require.Zero(t, unmatched, "each record has one lock")
	})
}
