package reading

import (
	"slices"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

// The batches are large enough to be decompressed on other goroutines, which are
// still at work when a Seek drops their chunk and when the reader leaves.
func TestBatchesThatAreDecompressedAheadArriveWholeAndInOrder(t *testing.T) {
	const batches, perBatch = 20, 4
	padding := noise(4 << 10)
	value := func(partition int32, offset int64) []byte {
		return slices.Concat(cluster.Value(partition, offset), padding)
	}
	for name, read := range eachReader {
		t.Run(name, func(t *testing.T) {
			aloneOnFake(t, func(t *testing.T, e *env) {
				topic, p := e.Topic(2), e.Producer(cluster.Codec(sarama.CompressionGZIP))
				for first := int64(0); first < batches*perBatch; first += perBatch {
					var recs []cluster.Record
					for offset := first; offset < first+perBatch; offset++ {
						recs = append(recs, cluster.Record{Value: value(0, offset)}, cluster.Record{Partition: 1, Value: value(1, offset)})
					}
					p.Produce(topic, recs...)
				}
				c := e.loner(kloop.WithMaxPollRecords(1))
				var next [2]int64
				seeked := false
				read(e, e.assignAll(c, topic, kloop.WithBufferReuse()), 2*batches*perBatch, func(rec kloop.Record) {
					require.Equal(t, next[rec.Partition], rec.Offset)
					require.Equal(t, value(rec.Partition, rec.Offset), rec.Value)
					next[rec.Partition]++
					if rec.Offset == 9 && !seeked {
						require.NoError(t, c.Seek(e.Context(), part(topic, rec.Partition), kloop.AtOffset(2)))
						next[rec.Partition], seeked = 2, true
					}
				})
				require.NoError(t, c.Close())
			})
		})
	}
}
