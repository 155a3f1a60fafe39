package examples_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
)

func TestTwoTopicsReadsCancellationsAfterJobsHaveStopped(t *testing.T) {
	eachProtocol(t, func(t *testing.T, c *cluster.Cluster) {
		jobs, cancels, group := c.Topic(1), c.Topic(1), c.Name("group")
		job := func(name, takes string) { c.Produce(jobs, cluster.Record{Key: []byte(name), Value: []byte(takes)}) }
		p := start(t, c, "twotopics", "-jobs", jobs, "-cancels", cancels, "-group", group)
		c.AwaitGroup(group, func(g cluster.Group) bool { return g.Assigned() == 2 })
		job("short", "1ms")
		p.awaitText("finished short")
		job("long", "1h")
		p.awaitText("started long")

		p.sigterm()
		p.awaitText("taking no more jobs")
		job("late", "1ms")
		c.Produce(cancels, cluster.Record{Key: []byte("long")})
		require.NoError(t, p.wait())

		require.Equal(t, []string{"started short", "finished short", "started long", "cancelled long"}, p.stdout.Lines())
		require.Equal(t, map[int32]int64{0: 2}, c.Committed(group, jobs))
		require.Equal(t, map[int32]int64{0: 1}, c.Committed(group, cancels))
		require.Empty(t, c.Group(group).Members)
	})
}
