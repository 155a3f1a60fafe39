package examples_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/kloop/kloop/tests/cluster"
)

// The program's topic and group are fixed, so it needs a cluster of its own.
func TestQuickstartPrintsAndCommitsOnCtrlC(t *testing.T) {
	t.Parallel()
	c := cluster.Fake(t)
	c.CreateTopic("orders", 1)
	c.Produce("orders", cluster.Record{Value: []byte("tea")}, cluster.Record{Value: []byte("milk")})

	p := start(t, c, "quickstart")
	p.awaitLines(2)
	require.NoError(t, p.cmd.Process.Signal(os.Interrupt))
	require.NoError(t, p.wait())
	require.Equal(t, []string{"0@0 tea", "0@1 milk"}, p.stdout.Lines())
	require.Equal(t, map[int32]int64{0: 2}, c.Committed("billing", "orders"))
	require.Empty(t, c.Group("billing").Members)
}
