package examples_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
)

func TestDeadLetterGetsARecordAfterThreeTries(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster.Cluster) {
		topic, dead, group := c.Topic(1), c.Topic(1), c.Name("group")
		c.Produce(topic,
			cluster.Record{Key: []byte("a"), Value: []byte("ten"), Headers: []cluster.Header{{Key: "trace", Value: []byte("7")}}},
			cluster.Record{Key: []byte("a"), Value: []byte("20")},
			cluster.Record{Key: []byte("b"), Value: []byte("30")})
		p := start(t, c, "deadletter", "-topic", topic, "-dead", dead, "-group", group)
		p.awaitLines(5)
		p.shutDown()

		lines := p.stdout.Lines()
		require.Contains(t, lines, "charged b 30")
		ofKeyA := slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(line, " b ") })
		require.Equal(t, []string{"failed a", "failed a", "failed a", "charged a 20"}, ofKeyA)
		require.Equal(t, map[int32]int64{0: 3}, c.Committed(group, topic))
		require.Equal(t, map[int32]int64{0: 1}, c.EndOffsets(dead))

		reader, err := kloop.NewConsumer(c.Brokers())
		require.NoError(t, err)
		defer func() { require.NoError(t, reader.Close()) }()
		sub, err := reader.Assign(c.Context(), map[kloop.TopicPartition]kloop.Position{{Topic: dead}: kloop.AtStart()})
		require.NoError(t, err)
		letters, err := sub.Poll(c.Context())
		require.NoError(t, err)
		require.Equal(t, "a", string(letters[0].Key))
		require.Equal(t, "ten", string(letters[0].Value))
		require.Equal(t, []kloop.Header{
			{Key: "trace", Value: []byte("7")},
			{Key: "origin", Value: []byte(topic + "/0@0")},
			{Key: "error", Value: []byte(`strconv.Atoi: parsing "ten": invalid syntax`)},
		}, letters[0].Headers)
	})
}
