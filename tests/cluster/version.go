package cluster

import (
	"fmt"
	"os"
	"slices"

	"github.com/stretchr/testify/require"
)

func versionFromEnv() string {
	if IsReal() {
		return os.Getenv("KAFKA_VERSION")
	}
	return os.Getenv("KLOOP_KFAKE_VERSION")
}

// AtLeast reports whether the cluster speaks the given release, such as "4.0",
// or a later one. Uncapped kfake, and real Kafka without KAFKA_VERSION, count as
// the latest.
func (c *Cluster) AtLeast(release string) bool {
	c.t.Helper()
	want := c.majorMinor(release)
	return c.cfg.version == "" || slices.Compare(c.majorMinor(c.cfg.version), want) >= 0
}

// NeedVersion skips the test on a cluster older than the given release. KIP-848
// needs "4.0", and static membership "2.3".
func (c *Cluster) NeedVersion(release string) {
	c.t.Helper()
	if !c.AtLeast(release) {
		c.t.Skipf("needs Kafka %s, and the cluster speaks %s", release, c.cfg.version)
	}
}

func (c *Cluster) majorMinor(release string) []int {
	c.t.Helper()
	var major, minor int
	_, err := fmt.Sscanf(release, "%d.%d", &major, &minor)
	require.NoError(c.t, err, "%q is not a Kafka release", release)
	return []int{major, minor}
}
