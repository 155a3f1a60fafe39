//go:build unix

package cluster

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/stretchr/testify/require"
)

// Node is a broker process that tests/with-kafka started. Signalling it
// disturbs every test on the cluster, so such tests need a cluster of their own.
type Node struct {
	c   *Cluster
	Dir string // holds server.properties, log and pid
}

// Node returns the broker at an address from [Cluster.Brokers], [Cluster.Leader]
// or [Cluster.Coordinator]. The test is skipped unless it runs under tests/with-kafka.
func (c *Cluster) Node(addr string) Node {
	c.t.Helper()
	dir := os.Getenv("KAFKA_DIR")
	if c.fake != nil || dir == "" {
		c.t.Skip("needs broker processes: run it under tests/with-kafka")
	}
	i := slices.Index(c.brokers, addr)
	require.NotEqual(c.t, -1, i, "%s is not among the brokers %v", addr, c.brokers)
	return Node{c, filepath.Join(dir, strconv.Itoa(i+1))}
}

// Signal sends the node SIGKILL, SIGTERM, SIGSTOP, SIGCONT or another signal.
func (n Node) Signal(sig syscall.Signal) {
	t := n.c.t
	t.Helper()
	text, err := os.ReadFile(filepath.Join(n.Dir, "pid"))
	require.NoError(t, err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(text)))
	require.NoError(t, err)
	// The id of a node that has ended may now be another process's.
	cmdline, _ := os.ReadFile(filepath.Join("/proc", strconv.Itoa(pid), "cmdline"))
	require.Contains(t, string(cmdline), n.Dir+"/", "the node is not running")
	require.NoError(t, syscall.Kill(pid, sig))
}

// Start waits for a killed or terminated node to end, starts it again with its
// data and ports, and returns once it serves clients.
func (n Node) Start() {
	n.c.t.Helper()
	out, err := exec.CommandContext(n.c.ctx, filepath.Join(n.Dir, "start")).CombinedOutput()
	require.NoError(n.c.t, err, "%s", out)
}
