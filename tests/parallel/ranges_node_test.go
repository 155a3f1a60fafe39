//go:build unix

package parallel_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop"
	"github.com/kloop/kloop/tests/cluster"
	"github.com/kloop/kloop/tests/kit"
)

// ownNode returns a real node that the test may kill, and that takes little metadata:
//
//	KLOOP_OWN_NODE=1 tests/with-kafka --set offset.metadata.max.bytes=200 go test ./tests/parallel -run OnItsOwnNode
func ownNode(t *testing.T) *kit.Env {
	if os.Getenv("KLOOP_OWN_NODE") == "" {
		t.Skip("needs a Kafka node of its own")
	}
	c := cluster.Real(t)
	return kit.NewEnv(t, c, kloop.ProtocolClassic)
}

func TestRangesShrinkToTheBrokersLimitOnItsOwnNode(t *testing.T) {
	e := ownNode(t)
	topic, c := keyedTopic(e, strings.Repeat("xa", 100)), e.Consumer()
	runWithKeyDown(e, c, topic, 100)
	require.NoError(t, c.Commit(e.Context()))
	require.Equal(t, cluster.Commit{LeaderEpoch: -1}, stored(e, topic))
	require.NoError(t, c.Close())
	require.NotEmpty(t, stored(e, topic).Metadata)

	rest := readRest(e, topic)
	require.Less(t, len(rest), 200)
	for offset := int64(0); offset < 200; offset += 2 {
		require.Contains(t, rest, offset)
	}
}

func TestRecordsThatReplaceLostOnesAreNotSkippedOnItsOwnNode(t *testing.T) {
	e := ownNode(t)
	cut, whole := keyedTopic(e, "axb"), keyedTopic(e, "axbcd")
	node := e.Node(e.Brokers()[0])
	segments, err := filepath.Glob(filepath.Join(node.Dir, "*", cut+"-0", "*.log"))
	require.NoError(t, err)
	require.Len(t, segments, 1)
	before, err := os.Stat(segments[0])
	require.NoError(t, err)
	e.Produce(cut, keyed("cd")...)
	leaveRanges(e, cut, 4)
	leaveRanges(e, whole, 4)

	// A power cut loses the last batch, and new records take its offsets.
	node.Signal(syscall.SIGKILL)
	require.NoError(t, os.Truncate(segments[0], before.Size()))
	node.Start()
	require.Equal(t, span(3, 6), e.Produce(cut, keyed("new")...))
	require.Equal(t, span(1, 6), readRest(e, cut))
	require.Equal(t, []int64{1}, readRest(e, whole))
}
