package interop_test

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/kloop/kloop/tests/cluster"
)

// A writeFunc has each of its writers append the records numbered from up to to,
// to every partition. A record's key names its writer, such as java-lz4.
type writeFunc func(from, to int) error

// payload is the value of a writer's nth record in a partition.
func payload(writer string, partition int32, n int) string {
	return strings.Repeat(fmt.Sprintf("%s %d %d;", writer, partition, n), 5)
}

// saramaWriters writes in each compression setting with sarama's producer.
func saramaWriters(c *cluster.Cluster, topic string, partitions int32) writeFunc {
	producers := map[string]*cluster.Producer{}
	for _, codec := range cluster.Codecs {
		producers["sarama-"+codec.String()] = c.Producer(cluster.Codec(codec))
	}
	return func(from, to int) error {
		for writer, producer := range producers {
			var records []cluster.Record
			for n := from; n < to; n++ {
				for p := range partitions {
					records = append(records, cluster.Record{Partition: p, Key: []byte(writer), Value: []byte(payload(writer, p, n))})
				}
			}
			if _, err := producer.TryProduce(topic, records...); err != nil {
				return err
			}
		}
		return nil
	}
}

// javaWriters does the same with Kafka's own producer.
func javaWriters(t *testing.T, c *cluster.Cluster, topic string, partitions int32) writeFunc {
	stdin, stdout := startJava(t, c, "Writer.java", c.Bootstrap(), topic, strconv.Itoa(int(partitions)))
	return func(from, to int) error {
		if _, err := fmt.Fprintln(stdin, from, to); err != nil {
			return err
		}
		if !stdout.Scan() {
			return errors.New("Writer.java has ended")
		}
		return nil
	}
}

// requireCodecsInLog has franz-go confirm that the log holds each writer's
// batches in the compression that its name says.
func requireCodecsInLog(t *testing.T, c *cluster.Cluster, topic string, writers int) {
	t.Helper()
	client, err := kgo.NewClient(kgo.SeedBrokers(c.Brokers()...), kgo.DisableClientMetrics(),
		kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{topic: {0: kgo.NewOffset().AtStart()}}))
	require.NoError(t, err)
	defer client.Close()
	for seen := map[string]bool{}; len(seen) < writers; {
		fetches := client.PollFetches(c.Context())
		require.NoError(t, fetches.Err())
		for rec := range fetches.RecordsAll() {
			_, codec, _ := strings.Cut(string(rec.Key), "-")
			require.Equal(t, codec, sarama.CompressionCodec(rec.Attrs.CompressionType()).String(), "written by %s", rec.Key)
			seen[string(rec.Key)] = true
		}
	}
}
