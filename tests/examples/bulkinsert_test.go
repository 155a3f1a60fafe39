package examples_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
)

func TestBulkInsertFlushesOnRebalanceAndOnSIGTERM(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster.Cluster) {
		topic, group := c.Topic(2), c.Name("group")
		args := []string{"-topic", topic, "-group", group, "-every", "1h"}
		c.Fill(topic, 10)
		first := start(t, c, "bulkinsert", args...)
		first.awaitText(" 20 rows are waiting")
		require.Empty(t, first.stdout.Lines())

		second := start(t, c, "bulkinsert", args...)
		first.awaitLines(20)
		c.AwaitGroup(group, func(g cluster.Group) bool {
			return len(g.Members) == 2 && len(g.Members[0].Assignment[topic]) == 1 && len(g.Members[1].Assignment[topic]) == 1
		})
		require.Equal(t, c.EndOffsets(topic), c.Committed(group, topic))
		first.shutDown()

		c.AwaitGroup(group, func(g cluster.Group) bool { return len(g.Members) == 1 && g.Assigned() == 2 })
		c.Fill(topic, 3)
		second.awaitText(" 6 rows are waiting")
		require.Empty(t, second.stdout.Lines())
		second.shutDown()

		var want []string
		for i := range 26 {
			want = append(want, fmt.Sprintf("%d@%d %s", i%2, i/2, cluster.Value(int32(i%2), int64(i/2))))
		}
		require.ElementsMatch(t, want, append(first.stdout.Lines(), second.stdout.Lines()...))
		require.Equal(t, c.EndOffsets(topic), c.Committed(group, topic))
	})
}

func TestBulkInsertFlushesBySizeAndByTime(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic := c.Topic(1)
	c.Fill(topic, 10)
	for _, limits := range [][]string{{"-rows", "1", "-every", "1h"}, {"-rows", "1000", "-every", "100ms"}} {
		group := c.Name("group")
		p := start(t, c, "bulkinsert", append(limits, "-topic", topic, "-group", group)...)
		p.await("a commit", func() bool { return c.Committed(group, topic)[0] == 10 })
		p.shutDown()
		require.Len(t, p.stdout.Lines(), 10)
	}
}
