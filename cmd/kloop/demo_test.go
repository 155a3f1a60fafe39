package main

import (
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/kloop/kloop/tests/cluster"
)

func requireHandovers(t *testing.T, args ...string) string {
	t.Helper()
	status, stdout, stderr := invoke(t, args...)
	require.Equal(t, exitOK, status, stdout+stderr)
	require.Contains(t, stdout, "passes from A to B")
	require.Contains(t, stdout, "passes from B to A")
	require.Contains(t, stdout, "missed 0, repeated 0\n")
	require.Empty(t, stderr)
	return stdout
}

func TestDemoNeedsNoCluster(t *testing.T) {
	t.Parallel()
	requireHandovers(t, "demo")
}

func TestDemoLeavesNoTopicOnAGivenCluster(t *testing.T) {
	t.Parallel()
	c := cluster.New(t)
	topic := regexp.MustCompile(`kloop-demo-\w+`).FindString(requireHandovers(t, "demo", "--brokers", c.Bootstrap()))
	require.NotEmpty(t, topic)
	c.Await("the topic to go", func() bool { return c.Partitions(topic) == 0 })
}

func TestDemoFailsWhenTheBrokerForgetsCommits(t *testing.T) {
	t.Parallel()
	c := cluster.Fake(t)
	c.Kfake().ControlKey(kmsg.OffsetCommit.Int16(), func(req kmsg.Request) (kmsg.Response, error, bool) {
		for _, topic := range req.(*kmsg.OffsetCommitRequest).Topics {
			for i := range topic.Partitions {
				topic.Partitions[i].Offset = 1
			}
		}
		return nil, nil, false
	})
	status, stdout, stderr := invoke(t, "demo", "--brokers", c.Bootstrap())
	require.Equal(t, exitFailed, status)
	require.Regexp(t, `missed 0, repeated [1-9]`, stdout)
	require.NotContains(t, stdout, "ok:")
	require.Contains(t, stderr, "the check failed")
}

func TestTheCheckCountsEachKindOfFault(t *testing.T) {
	for want, offsets := range map[string][]int64{
		"1 missed, 0 repeated, 0 out of order, 0 altered": {0, 2},
		"1 missed, 1 repeated, 0 out of order, 0 altered": {0, 0, 2},
		"0 missed, 0 repeated, 1 out of order, 0 altered": {0, 2, 1},
		"0 missed, 0 repeated, 0 out of order, 1 altered": {0, 1, 2, 3},
	} {
		l := newLedger()
		for offset := range int64(3) {
			l.addProduced(0, offset, cluster.Value(0, offset))
		}
		for _, offset := range offsets {
			l.addRead("A", 0, offset, cluster.Value(0, offset))
		}
		require.ErrorContains(t, l.count().check(), want)
	}
}
