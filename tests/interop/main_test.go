// Package interop_test runs kloop on real Kafka beside other clients: Kafka's
// own, sarama and franz-go. It needs tests/with-kafka. KLOOP_FULL=1 selects the
// full sizes.
package interop_test

import (
	"bufio"
	"bytes"
	"flag"
	"fmt"
	"io"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/kloop/kloop/tests/cluster"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "4") // a new default: these tests mostly wait
	// sarama's consumer starts this, whatever its metrics registry.
	goleak.VerifyTestMain(m, goleak.IgnoreTopFunction("github.com/rcrowley/go-metrics.(*meterArbiter).tick"))
}

func full() bool { return os.Getenv("KLOOP_FULL") == "1" }

func realKafka(t *testing.T) *cluster.Cluster {
	t.Helper()
	t.Parallel()
	if full() {
		return cluster.Real(t, cluster.Patience(15*time.Minute))
	}
	return cluster.Real(t, cluster.Patience(4*time.Minute))
}

// repeat calls step ten times a second, or as fast as it can, until stop is
// called or the test ends. An error fails the test.
func repeat(t *testing.T, step func() error) (stop func()) {
	stopping := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		tick := time.NewTicker(100 * time.Millisecond)
		defer tick.Stop()
		for assert.NoError(t, step()) {
			select {
			case <-tick.C:
			case <-stopping:
				return
			}
		}
	})
	stop = sync.OnceFunc(func() {
		close(stopping)
		running.Wait()
	})
	t.Cleanup(stop)
	return stop
}

// startJava runs a program from testdata until the test ends. It returns the
// program's input and output.
func startJava(t *testing.T, c *cluster.Cluster, file string, args ...string) (io.Writer, *bufio.Scanner) {
	t.Helper()
	cmd := c.JavaCommand("testdata/"+file, args...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		if t.Failed() {
			fmt.Fprintf(t.Output(), "%s logged:\n%.4000s\n", file, &stderr)
		}
	})
	return stdin, bufio.NewScanner(stdout)
}
