package batch

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/internal/fault"
)

// fullReply sets every field that a version has, and unknown tags at each level.
func fullReply(version int16) []byte {
	full := kmsg.NewFetchResponseTopicPartition()
	full.Partition, full.ErrorCode, full.PreferredReadReplica = 3, 6, 2
	full.HighWatermark, full.LastStableOffset, full.LogStartOffset = 100, 90, 5
	full.AbortedTransactions = []kmsg.FetchResponseTopicPartitionAbortedTransaction{{ProducerID: 8, FirstOffset: 9}, {ProducerID: 1, FirstOffset: 2}}
	full.AbortedTransactions[0].UnknownTags.Set(1, []byte("x"))
	full.CurrentLeader.LeaderID, full.CurrentLeader.LeaderEpoch = 4, 11
	full.DivergingEpoch.Epoch, full.SnapshotID.Epoch = 12, 13
	full.UnknownTags.Set(99, []byte("later"))
	full.RecordBatches = v2(plain, sample(5, 6))

	k := kmsg.FetchResponse{Version: version, ThrottleMillis: 50, ErrorCode: 70, SessionID: 77}
	k.Topics = []kmsg.FetchResponseTopic{
		{Topic: "orders", TopicID: [16]byte{1, 15: 2}, Partitions: []kmsg.FetchResponseTopicPartition{full, kmsg.NewFetchResponseTopicPartition()}},
		{Topic: "idle", TopicID: [16]byte{3}},
		{Topic: "bills", TopicID: [16]byte{4}, Partitions: []kmsg.FetchResponseTopicPartition{full}},
	}
	k.Topics[0].UnknownTags.Set(0, []byte("y"))
	k.Brokers = []kmsg.FetchResponseBroker{{NodeID: 4, Host: "four", Port: 9094, Rack: new("east")}, {NodeID: 5, Host: "five", Port: 9095}}
	k.UnknownTags.Set(5, nil)
	return k.AppendTo(nil)
}

func replyWith(data ...[]byte) []byte {
	topic := kmsg.FetchResponseTopic{}
	for _, d := range data {
		p := kmsg.NewFetchResponseTopicPartition()
		p.RecordBatches = d
		topic.Partitions = append(topic.Partitions, p)
	}
	return (&kmsg.FetchResponse{Version: MaxFetchVersion, Topics: []kmsg.FetchResponseTopic{topic}}).AppendTo(nil)
}

func TestParseFetchAgreesWithKmsgOnEveryVersion(t *testing.T) {
	for version := int16(MinFetchVersion); version <= MaxFetchVersion; version++ {
		body := fullReply(version)
		k := kmsg.FetchResponse{Version: version}
		require.NoError(t, k.ReadFrom(body))
		want := &Fetch{ThrottleMillis: k.ThrottleMillis, ErrorCode: k.ErrorCode, SessionID: k.SessionID}
		for _, b := range k.Brokers {
			want.Nodes = append(want.Nodes, Node{b.NodeID, b.Host, b.Port})
		}
		for _, topic := range k.Topics {
			for _, p := range topic.Partitions {
				part := Partition{
					Topic: topic.Topic, TopicID: topic.TopicID, Index: p.Partition, ErrorCode: p.ErrorCode,
					HighWatermark: p.HighWatermark, LastStable: p.LastStableOffset, LogStart: p.LogStartOffset,
					PreferredReplica: p.PreferredReadReplica, LeaderID: p.CurrentLeader.LeaderID, LeaderEpoch: p.CurrentLeader.LeaderEpoch,
					Span: Span{End: -1},
				}
				if len(p.RecordBatches) > 0 {
					part.Data, part.Span = p.RecordBatches, Span{End: 7, Batches: 1, Epochs: []EpochStart{{testEpoch, 5}}}
				}
				for _, a := range p.AbortedTransactions {
					part.Aborted = append(part.Aborted, Aborted{a.ProducerID, a.FirstOffset})
				}
				want.Partitions = append(want.Partitions, part)
			}
		}
		got, err := ParseFetch(body, version)
		require.NoError(t, err)
		require.Equal(t, want, got, "v%d", version)

		for n := range body {
			_, err = ParseFetch(body[:n], version)
			require.Error(t, err, "v%d cut at %d", version, n)
		}
	}
}

func TestUnknownFetchVersionsAreRefused(t *testing.T) {
	for _, version := range []int16{MinFetchVersion - 1, MaxFetchVersion + 1} {
		_, err := ParseFetch(fullReply(version), version)
		require.ErrorContains(t, err, "only v4 to v18")
	}
}

func TestSpanTellsWhatTheWholeBatchesCover(t *testing.T) {
	later := func(k *kmsg.RecordBatch) { k.PartitionLeaderEpoch = 9 }
	whole := slices.Concat(oldSet(1, 0, plain, sample(0, 1)), v2(plain, sample(2, 3)), v2(gzipped, sample(4)), v2(plain, sample(8, 9), later))
	next := v2(plain, sample(10))
	padding := slices.Concat(bytes.Repeat([]byte{0xff}, 8), []byte{0, 0, 1, 0}, make([]byte, 30))
	tails := []struct {
		data             []byte
		partial, corrupt bool
	}{
		{nil, false, false},
		{next[:5], true, false},
		{next[:len(next)-1], true, false},
		{padding, true, false},
		{make([]byte, 40), false, true},
		{v2(plain, sample(9)), false, true},
	}
	for _, tail := range tails {
		f, err := ParseFetch(replyWith(slices.Concat(whole, tail.data), next[:30], next), MaxFetchVersion)
		require.NoError(t, err)
		p := f.Partitions[0]
		require.Equal(t, whole, p.Data)
		if tail.corrupt {
			require.ErrorIs(t, p.Span.Err, fault.ErrCorrupt)
			p.Span.Err = nil
		}
		cutOff := 0
		if tail.partial {
			cutOff = len(tail.data)
		}
		require.Equal(t, Span{End: 10, Batches: 5, CutOff: cutOff, Epochs: []EpochStart{{-1, 0}, {testEpoch, 2}, {9, 8}}}, p.Span)
		require.Equal(t, Span{End: -1, CutOff: 30}, f.Partitions[1].Span)
		require.Equal(t, Span{End: 11, Batches: 1, Epochs: []EpochStart{{testEpoch, 10}}}, f.Partitions[2].Span)
	}
}

func TestHostileCountsInAReplyAllocateLittle(t *testing.T) {
	be := func(words ...uint32) (b []byte) {
		for _, w := range words {
			b = binary.BigEndian.AppendUint32(b, w)
		}
		return b
	}
	topic := append(be(0, 1), 0, 0)
	for says, body := range map[string][]byte{
		"topics do not fit":               be(0, math.MaxInt32),
		"partitions do not fit":           slices.Concat(topic, be(math.MaxInt32)),
		"aborted transactions do not fit": slices.Concat(topic, be(1), make([]byte, 22), be(math.MaxInt32, 0)),
		"over the limit":                  slices.Concat(topic, be(MaxPartitions+1), make([]byte, 30*(MaxPartitions+1))),
	} {
		var err error
		spent := allocated(func() { _, err = ParseFetch(body, 4) })
		require.ErrorContains(t, err, says)
		require.Less(t, spent, uint64(64<<10))
	}
}
