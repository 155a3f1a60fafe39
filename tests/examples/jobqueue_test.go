package examples_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
)

func TestJobQueueRestartsAfterSIGTERMWithEachJobDoneOnce(t *testing.T) {
	t.Parallel()
	const jobs = 40
	c := cluster.New(t)
	topic, group := c.Topic(1), c.ShareGroup()
	recs := []cluster.Record{{Value: []byte("not JSON")}}
	for i := range jobs {
		recs = append(recs, cluster.Record{Value: fmt.Appendf(nil, `{"name": "%d", "seconds": 0.1}`, i)})
	}
	c.Produce(topic, recs...)

	first := start(t, c, "jobqueue", "-topic", topic, "-group", group)
	first.awaitLines(4)
	first.shutDown()
	require.Contains(t, first.stderr.String(), "the record is rejected")
	require.Zero(t, c.ShareMembers(group))

	// A last job for the second process, in case the first has done all the others.
	c.Produce(topic, cluster.Record{Value: fmt.Appendf(nil, `{"name": "%d"}`, jobs)})
	second := start(t, c, "jobqueue", "-topic", topic, "-group", group)
	second.awaitLines(jobs + 1 - len(first.stdout.Lines()))
	second.shutDown()
	require.Empty(t, second.stderr.String())
	done := first.stdout.String() + second.stdout.String()
	for i := range jobs + 1 {
		require.Contains(t, done, fmt.Sprintf(`"%d" done`, i))
	}
	require.Len(t, append(first.stdout.Lines(), second.stdout.Lines()...), jobs+1)
}
